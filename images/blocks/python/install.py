"""install.py ACTION REQUEST: installs with uv what a JSON file asks for. The environment's own Python runs it.

prepare        installs uv, and fetches what the projects need for their builds
metadata       builds the projects whose dependencies cannot be read, to find those out
dependencies   installs them
code           installs the projects themselves, under /staged
"""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

TOOLS = Path("/opt/imgbuild-tools")
METADATA = Path("/src/metadata")
REQUEST = json.loads(Path(sys.argv[2]).read_text())
PROJECTS = REQUEST["projects"]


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
    env.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")  # As pip does.
    env.update(UV_PYTHON=sys.executable, UV_PYTHON_DOWNLOADS="never", UV_NO_PROGRESS="1", UV_LINK_MODE="copy")
    env.update(UV_CACHE_DIR=str(TOOLS / "cache"), PATH=f"{Path(sys.executable).parent}:{env['PATH']}")


def uv(*words, cwd="/"):
    """Return what it prints. Its messages go to stderr."""
    done = subprocess.run([TOOLS / "bin/uv", *map(str, words)], stdout=subprocess.PIPE, text=True, cwd=cwd)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def listing(name, lines):
    (path := Path("/src", name)).write_text("".join(f"{line}\n" for line in lines))
    return path


def prepare():
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-cache-dir", "--disable-pip-version-check"]
    install += ["--only-binary=:all:", f"--target={TOOLS}", f"uv=={sys.argv[3]}"]
    env = {**os.environ, "PIP_ROOT_USER_ACTION": "ignore"}
    if not (TOOLS / "bin/uv").exists() and subprocess.run(install, env=env).returncode:
        if not env.pop("PIP_INDEX_URL", None):
            sys.exit(1)
        print("The host's package index has no uv, so pip's default index is asked for it.", flush=True)
        if subprocess.run(install, env=env).returncode:
            sys.exit(1)
    for project in PROJECTS:
        if project["package"]:
            uv("pip", "install", "-q", "--target=/tmp/unused", *REQUEST["options"], *project["build_requires"])
    subprocess.run(["rm", "-rf", "/tmp/unused"], check=True)


def write_manifests():
    for path, text in json.loads(Path("/src/manifests.json").read_text()).items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text, encoding="utf-8")


def build(project, number):
    """Return its wheel. The cache mostly has what the build needs, and then the index is not asked."""
    directory = Path(f"/src/wheels/{number}")
    words = ["build", "--wheel", "--out-dir", str(directory), *REQUEST["options"], project["path"]]
    done = subprocess.run([TOOLS / "bin/uv", *words, "--offline"], stderr=subprocess.PIPE, text=True)
    if done.returncode and re.search("(?i)network (was|is|connectivity)|not found in the cache", done.stderr):
        uv(*words)
    elif done.returncode:
        sys.exit(done.stderr)
    return next(directory.glob("*.whl"))


def metadata():
    """Write a wheel for each project that only has its requirements, and so does not change with its code."""
    write_manifests()
    METADATA.mkdir()
    for number, project in enumerate(PROJECTS):
        if project["static"]:
            continue
        with zipfile.ZipFile(build(project, number)) as wheel:
            [name] = [name for name in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)]
            head = wheel.read(name).decode().partition("\n\n")[0]
        stand_in, own = f"imgbuild_project_{number}", name.partition("-")[0].replace("_", "[-_.]")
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


def requirements_of(project, number):
    """Return the words that make `uv pip install` install a project's dependencies."""
    path, extras = Path(project["path"]), [f"--extra={name}" for name in project["extras"]]
    if not project["static"]:
        wheel = next(METADATA.glob(f"imgbuild_project_{number}-*.whl"))
        return [f"imgbuild_project_{number}[{','.join(project['extras'])}] @ {wheel.as_uri()}"]
    if not (path / "uv.lock").exists():
        return ["-r", path / "pyproject.toml", *extras]
    exporting = ["--frozen", "--no-emit-project", "--no-default-groups", "--no-editable", "--no-header", *extras]
    exported = re.sub(r"(?m)^(?=\.\.?/)", f"{path}/", uv("export", "-q", *exporting, cwd=path))
    return ["-r", listing(f"exported-{number}.txt", [exported])]


def check_python():
    from pip._vendor.packaging.specifiers import SpecifierSet

    version = ".".join(map(str, sys.version_info[:3]))
    for project in PROJECTS:
        if version not in SpecifierSet(project["python"]):
            sys.exit(
                f"{project['name']} needs Python {project['python']}, and this one is {version}.\n"
                "The conda block installs any Python, as in `packages: [python=3.11]`, and takes `project` too."
            )


def frozen():
    return set(uv("pip", "freeze", "-q").splitlines())


def dependencies():
    write_manifests()
    check_python()
    before, cwd = frozen(), PROJECTS[0]["path"] if PROJECTS else "/"  # There, uv finds the project's settings.
    # Unlike pyproject.toml, an exported uv.lock and our pins do not say which index a package is from.
    indexes = [f"--extra-index-url={url}" for project in PROJECTS for url in project["indexes"]]
    if "pins" in REQUEST:
        words = ["--no-deps", "-r", listing("pins.txt", REQUEST["pins"]), *indexes]
    else:
        own = [project["name"] for project in PROJECTS if project["name"] and len(PROJECTS) > 1]
        words = ["-r", listing("requirements.txt", REQUEST["requirements"])] if REQUEST["requirements"] else []
        words += [word for number, project in enumerate(PROJECTS) for word in requirements_of(project, number)]
        words += indexes if any(Path(project["path"], "uv.lock").exists() for project in PROJECTS) else []
        words += ["-c", listing("constraints.txt", REQUEST["constraints"])] if REQUEST["constraints"] else []
        words += ["--excludes", listing("excludes.txt", REQUEST["without"] + own)] if REQUEST["without"] + own else []
    cache = "--cache-dir=/tmp/uv"
    uv(
        "pip",
        "install",
        cache,
        "--link-mode=hardlink",
        "--no-editable",
        "--compile-bytecode",
        *REQUEST["options"],
        *words,
        cwd=cwd,
    )
    if stand_ins := [line.split()[0] for line in frozen() if line.startswith("imgbuild-project-")]:
        uv("pip", "uninstall", "-q", *stand_ins)
    if "record" in REQUEST:
        record(sorted(frozen() - before), [cache, *REQUEST["options"], *indexes])
    subprocess.run(["rm", "-rf", "/tmp/uv"], check=True)


def record(installed, options):
    """Write what has been installed, with the hashes of its files, for `imgbuild lock`."""
    hashing = ["--no-deps", "--generate-hashes", "--no-header", "--no-annotate", "--no-config"]
    text = uv("pip", "compile", "-q", *hashing, *options, listing("installed.txt", installed)) if installed else ""
    Path(REQUEST["record"]).parent.mkdir(parents=True, exist_ok=True)
    Path(REQUEST["record"]).write_text(re.sub(r" *\\\n *", " ", text))


def code():
    write_manifests()
    wheels = [build(project, number) for number, project in enumerate(PROJECTS) if project["package"]]
    staged = f"/staged{REQUEST['prefix']}"
    uv("pip", "install", "--no-deps", "--offline", "--no-config", f"--prefix={staged}", *wheels)
    Path(staged, ".lock").unlink(missing_ok=True)
    # By their hashes, since not every engine keeps the times of files.
    compiling = ["-qq", "--invalidation-mode=checked-hash", "-d", f"{REQUEST['prefix']}/lib", f"{staged}/lib"]
    subprocess.run([sys.executable, "-m", "compileall", *compiling])


configure()
{"prepare": prepare, "metadata": metadata, "dependencies": dependencies, "code": code}[sys.argv[1]]()
