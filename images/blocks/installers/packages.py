"""packages.py ACTION REQUEST [WORD...]: installs with uv what a JSON file asks for.

prepare           fetches what the projects need for their builds
metadata          builds the projects whose dependencies cannot be read, to find those out
dependencies      installs them
groups NAME...    adds those dependency groups
code              installs the projects themselves, under /staged
"""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from locks import exported, normal, without_directories
from resume import Resumed
from times import settle, time_by_content
from tools import TOOLS, downloads, run, version_if_outside, write_manifests

UV = TOOLS / "uv/bin/uv"
CACHE = downloads("uv")
METADATA = Path("/src/metadata")
MEMBERS = Path("/src/members.json")  # The directories that locks have asked for, each with its marker.
REQUEST = json.loads(Path(sys.argv[2]).read_text())
PROJECTS, PYTHON = REQUEST["projects"], f"{REQUEST['prefix']}/bin/python"
READ = write_manifests()
RESUMED = Resumed(sys.argv[1] == "dependencies", [REQUEST["options"], READ["settings"]], READ["own_files"])
HELD_BACK = [f"--no-build-isolation-package={name}" for name in READ["no_isolation"]]


def configure():
    """uv reads none of pip's settings."""
    env = os.environ
    for secret in Path("/run/secrets").glob("[A-Z]*"):  # For ${NAME} in a requirement or an index.
        env.setdefault(secret.name, secret.read_text().strip())
    if Path("/run/secrets/netrc").exists():
        env.setdefault("NETRC", "/run/secrets/netrc")
    REQUEST["options"] = list(map(os.path.expandvars, REQUEST["options"]))
    if any(option.startswith("--index-url=") for option in REQUEST["options"]):
        env.pop("UV_DEFAULT_INDEX", None)
    elif "UV_DEFAULT_INDEX" not in env and "PIP_INDEX_URL" in env:
        env.setdefault("UV_INDEX_URL", env["PIP_INDEX_URL"])
    for ours, pips in ("UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL"), ("UV_INSECURE_HOST", "PIP_TRUSTED_HOST"):
        if pips in env:
            env.setdefault(ours, env[pips])
    if "PIP_FIND_LINKS" in env:
        env.setdefault("UV_FIND_LINKS", ",".join(env["PIP_FIND_LINKS"].split()))
    env.setdefault("UV_HTTP_TIMEOUT", "180")
    # As pip does. A project that names indexes for uv means them as uv does.
    env.setdefault("UV_INDEX_STRATEGY", READ["index_strategy"] or "unsafe-best-match")
    env.update(UV_PYTHON=PYTHON, UV_PYTHON_DOWNLOADS="never", UV_NO_PROGRESS="1", UV_LINK_MODE="copy")
    env.update(UV_CACHE_DIR="/src/cache", PATH=f"{Path(PYTHON).parent}:{env['PATH']}")


def uv(*words, cwd="/"):
    return run(UV, *words, cwd=cwd)


def listing(name, lines):
    (path := Path("/src", name)).write_text("".join(f"{line}\n" for line in lines))
    return path


def build_options():
    """A project's own code is built, whatever is said of wheels."""
    return [option for option in REQUEST["options"] if not re.match(r"--(no|only)-binary", option)]


def prepare():
    for requirements in (entry["build_requires"] for entry in READ["code"]):
        uv("pip", "install", "-q", "--target=/tmp/unused", *build_options(), *requirements)
    shutil.rmtree("/tmp/unused", ignore_errors=True)
    if HELD_BACK:  # Such a package still expects these, which a virtual environment no longer has.
        uv("pip", "install", "-q", "--target=/src/backend", *build_options(), "setuptools", "wheel")


def build(*words):
    """Build and install the projects' own code. The cache mostly has what that needs, and then no index is asked."""
    words = ["pip", "install", "--no-deps", "--no-sources", *build_options(), *HELD_BACK, *map(str, words)]
    done = subprocess.run([UV, *words, "--offline"], stderr=subprocess.PIPE, text=True)
    if done.returncode and re.search("(?i)network (was|is|connectivity)|not found in the cache", done.stderr):
        uv(*words)
    elif done.returncode:
        sys.exit(done.stderr)


def metadata():
    """Write a wheel for each project that only has its requirements, and so does not change with its code."""
    METADATA.mkdir()
    for number, project in enumerate(PROJECTS):
        if project["static"] or project["path"] in READ["locks"]:
            continue
        build(f"--target=/src/built/{number}", project["path"])
        [info] = Path(f"/src/built/{number}").glob("*.dist-info")
        head = (info / "METADATA").read_text(encoding="utf-8").partition("\n\n")[0]
        stand_in, own = f"imgbuild_project_{number}", info.name.partition("-")[0].replace("_", "[-_.]")
        lines = re.findall(r"(?m)^(?:Requires-Dist|Provides-Extra): .*\n?", head)
        needs = re.sub(rf"(?i)(?<=: ){own}(?=\[)", stand_in, "".join(lines))
        files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {stand_in}\nVersion: 0\n{needs}",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }
        with zipfile.ZipFile(METADATA / f"{stand_in}-0-py3-none-any.whl", "w") as wheel:
            for name, text in files.items():
                wheel.writestr(zipfile.ZipInfo(f"{stand_in}-0.dist-info/{name}"), text)


def install(*batches):
    """Each batch is the words of one `uv pip install`. What builds without isolation waits for all the rest."""
    own = [project["name"] for project in PROJECTS if project["name"] and len(PROJECTS) > 1]
    common = [f"--cache-dir={CACHE}", "--link-mode=hardlink", "--no-editable", *REQUEST["options"]]
    for held in (READ["no_isolation"], []) if HELD_BACK else ([],):
        excluded = [*REQUEST["without"], *own, *held]
        for words in filter(None, batches):
            is_pylock = str(words[1]).rpartition("/")[2].startswith("pylock.")  # uv takes that as it is.
            excludes = ["--excludes", listing("excludes.txt", excluded)] if excluded and not is_pylock else []
            RESUMED.check([UV, "pip", "install", *common, *HELD_BACK, *words, *excludes], settings_directory())
            uv("pip", "install", *common, *HELD_BACK, *words, *excludes, cwd=settings_directory())


def settings_directory():
    Path(directory := PROJECTS[0]["path"] if PROJECTS else "/").mkdir(parents=True, exist_ok=True)
    return directory


def exactly(name, lines):
    """As constraints too, since a project's `override-dependencies` would replace a requirement."""
    versions = [line for line in lines if re.match(r"[\w.-]+==", line)]
    return ["-r", listing(f"{name}.txt", lines), "-c", listing(f"{name}-versions.txt", versions), "--no-deps"]


def install_lock(lock, project, groups):
    if lock["kind"] == "pylock":
        file, lines = without_directories(lock, REQUEST["without"])
        chosen = [f"--extra={name}" for name in project["extras"] if name in lock["extras"]]
        install(["-r", file, *chosen, *(f"--group={name}" for name in groups)])
    members, by_index = json.loads(MEMBERS.read_text()) if MEMBERS.exists() else {}, {}
    for line, options in lines if lock["kind"] == "pylock" else exported(lock, project, groups):
        path, _, marker = (part.strip() for part in line.partition(";"))
        if any(path == entry["path"] for entry in READ["code"]):
            members[path] = marker
        elif path != project["path"]:
            by_index.setdefault(options, []).append(line)
    MEMBERS.write_text(json.dumps(members))
    install(
        *([*exactly(f"locked-{number}", lines), *options] for number, (options, lines) in enumerate(by_index.items()))
    )


def requirements_of(project, number):
    """Return the words that make uv install the dependencies of a project that has no lock."""
    words = groups_of(project, project.get("groups", ()))
    if project["static"]:
        return ["-r", f"{project['path']}/pyproject.toml", *(f"--extra={name}" for name in project["extras"]), *words]
    wheel = next(METADATA.glob(f"imgbuild_project_{number}-*.whl"))
    return [
        "-r",
        listing(f"project-{number}.txt", [f"{wheel.name[:-19]}[{','.join(project['extras'])}] @ {wheel.as_uri()}"]),
        *words,
    ]


def groups_of(project, names):
    return [word for name in names for word in ("--group", f"{project['path']}/pyproject.toml:{name}")]


def frozen():
    return {line for line in uv("pip", "freeze", "-q").splitlines() if not RESUMED.hides(name_of(line))}


def name_of(line):
    return normal(re.match(r"[\w.-]*", line)[0])


def dependencies():
    for project in PROJECTS:
        if version := version_if_outside(PYTHON, project["python"]):
            sys.exit(f"{project['name'] or 'The project'} needs Python {project['python']}, and this one is {version}.")
    before, inputs, sources, by_locks = frozen(), [], [], set()
    for number, project in enumerate(PROJECTS):
        if (lock := READ["locks"].get(project["path"])) is None:
            inputs += (words := requirements_of(project, number))
            # Only the project says which index a package is from, so it is read beside the pins too.
            sources += words if project["static"] and project["indexes"] else []
        elif lock["exists"] or "pins" not in REQUEST:
            install_lock(lock, project, project.get("groups", ()))
            by_locks = frozen() - before if lock["exists"] else by_locks
    indexes = [f"--index={url}" for lock in READ["locks"].values() if not lock["exists"] for url in lock["indexes"]]
    if "pins" in REQUEST:
        pins = [pin for pin in REQUEST["pins"] if name_of(pin) not in set(map(name_of, by_locks))]
        install([*exactly("pins", pins), *sources, *indexes] if pins else [])
    elif inputs or REQUEST["requirements"]:
        constraints = [*REQUEST["constraints"], *sorted(frozen() - before)]
        asked = ["-r", listing("requirements.txt", REQUEST["requirements"])] if REQUEST["requirements"] else []
        install([*asked, *inputs, *(["-c", listing("constraints.txt", constraints)] if constraints else [])])
    if stand_ins := [line.split()[0] for line in frozen() if line.startswith("imgbuild-project-")]:
        uv("pip", "uninstall", "-q", *stand_ins)
    RESUMED.finish(set(map(name_of, frozen() - before)))
    if "record" in REQUEST:
        record(sorted(frozen() - before - by_locks), sorted(by_locks), [*sources, *indexes])


def record(installed, by_locks, sources):
    """Write what has been installed for `imgbuild lock`, with the hashes that no lock of the project's has."""
    words = [
        "--generate-hashes",
        "--no-header",
        "--no-annotate",
        f"--cache-dir={CACHE}",
        *REQUEST["options"],
        *HELD_BACK,
    ]
    words += (word for word in [*exactly("installed", installed), *sources] if word != "-r")
    text = uv("pip", "compile", "-q", *words, cwd=settings_directory()) if installed else ""
    lines = [line for line in re.sub(r" *\\\n *", " ", text).splitlines() if name_of(line) in map(name_of, installed)]
    Path(REQUEST["record"]).parent.mkdir(parents=True, exist_ok=True)
    Path(REQUEST["record"]).write_text("".join(f"{line}\n" for line in [*lines, *by_locks]))


def groups(*names):
    """What is installed stays as it is, so that tests meet the packages that jobs get."""
    project = next(project for project in PROJECTS if project["path"] == READ["main"])
    if lock := READ["locks"].get(project["path"]):
        install_lock(lock, project, [*project.get("groups", ()), *names])
    else:
        installed = uv("pip", "list", "-q", "--format=freeze").splitlines()
        install(["-c", listing("installed.txt", installed), *groups_of(project, names)])


def code():
    staged, members = f"/staged{REQUEST['prefix']}", json.loads(MEMBERS.read_text()) if MEMBERS.exists() else {}
    lines, trees = [], f"{REQUEST['prefix']}/src/project"
    for entry in (entry for entry in READ["code"] if entry["always"] or entry["path"] in members):
        path, marker = entry["path"], members.get(entry["path"])
        if entry["editable"]:  # Its tree must be where the image will have it.
            path = trees + (
                path[len("/src/project") :] if f"{path}/".startswith("/src/project/") else f"/.outside{path}"
            )
            shutil.copytree(
                entry["path"], path, symlinks=True, dirs_exist_ok=True, ignore=already_in(entry["path"], path)
            )
        lines.append(f"{'-e ' * entry['editable']}{Path(path).as_uri()}{f' ; {marker}' if marker else ''}")
    Path(staged).mkdir(parents=True, exist_ok=True)
    if lines:
        build("--no-config", f"--prefix={staged}", "-r", listing("code.txt", lines))
    Path(staged, ".lock").unlink(missing_ok=True)
    if Path(trees).exists():
        Path(staged, "src").mkdir()
        shutil.move(trees, f"{staged}/src/")
    # By their hashes, since not every engine keeps the times of files.
    compiling = ["-qq", "--invalidation-mode=checked-hash", "-d", f"{REQUEST['prefix']}/lib", f"{staged}/lib"]
    subprocess.run([PYTHON, "-m", "compileall", *compiling])
    time_by_content(staged)


def forget():
    """Of uv's cache, only downloaded wheels outlast a step. What it has built fits only that one image."""
    if CACHE.exists():
        for directory in CACHE.glob("*-v[0-9]*"):
            if not directory.name.startswith(("wheels-", "archive-")):
                shutil.rmtree(directory, ignore_errors=True)
        linked = {os.path.realpath(path) for path in CACHE.glob("wheels-*/**/*") if path.is_symlink()}
        for directory in (path for path in CACHE.glob("archive-*/*") if str(path) not in linked):
            shutil.rmtree(directory, ignore_errors=True)


def already_in(source, target):
    """One editable tree may hold another."""
    return lambda directory, names: [
        name for name in names if Path(target + directory[len(source) :], name).is_symlink()
    ]


configure()
forget()
if HELD_BACK and sys.argv[1] != "prepare":
    os.environ["PYTHONPATH"] = ":".join(filter(None, [os.environ.get("PYTHONPATH"), "/src/backend"]))
if Path(PYTHON).exists() or not any(lock["kind"] == "pixi" for lock in READ["locks"].values()):
    {action.__name__: action for action in (prepare, metadata, dependencies, groups, code)}[sys.argv[1]](*sys.argv[3:])
else:  # This environment of pixi's has no Python, though another one has.
    Path("/staged").mkdir(exist_ok=True)
if sys.argv[1] in ("dependencies", "groups") and Path(PYTHON).exists():
    settle(REQUEST["prefix"], PYTHON)
forget()
shutil.rmtree("/tmp/uv", ignore_errors=True)
