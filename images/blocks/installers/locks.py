"""A project's own lock as lines of requirements, each with the index that has its files. Its own tool reads it."""

import json
import os
import re
import sys
from pathlib import Path
from urllib.parse import unquote

from tools import TOOLS, fetch, parse_toml, run

PYPI = re.compile(r"//pypi\.\w+/simple")  # For that, the host's mirror stands in.


def exported(lock, project, groups):
    """Yield each line with uv's options for its index, which are empty for the default one."""
    root = Path(lock["file"]).parent
    lines, sources = {"uv": from_uv, "poetry": from_poetry, "pixi": from_pixi}[lock["kind"]](
        lock, project, groups, root
    )
    for line in filter(
        None, map(str.strip, re.sub(r"\s*\\\n\s*", " ", re.sub(r"(?m)^\s*#.*", "", lines)).splitlines())
    ):
        if local := re.match(r"(?:-e +)?(?:\S+ @ )?(?:file://)?([./][^;]*?)( *;.*?)?( +--hash.*)?$", line):
            yield f"{os.path.normpath(root / unquote(local[1]))}{local[2] or ''}", ()
            continue
        name, version = [*re.split(r"\[.*?\]==|==|[ ;]", line), ""][:2]
        fitting = (
            options
            for other, options, digests in sources.get(normal(name), ())
            if other == version and (not digests or any(digest in line for digest in digests))
        )
        yield line, next(fitting, ())


def without_directories(lock, left_out):
    """Return a pylock.toml that has no directories, since those are installed later, and a line for each of them."""
    root, kept, lines = Path(lock["file"]).parent, [], []
    for part in re.split(r"(?m)^(?=\[\[packages\]\])", Path(lock["file"]).read_text(encoding=lock["encoding"])):
        [package] = parse_toml(part).get("packages", [{}])[:1] or [{}]
        if "directory" in package:
            lines.append((f"{os.path.normpath(root / package['directory']['path'])};{package.get('marker', '')}", ()))
        elif normal(package.get("name", "")) not in map(normal, left_out):
            kept.append(part)
    (file := root / "pylock.imgbuild.toml").write_text(
        "packages = []\n" * (not re.search(r"(?m)^\[*packages\b", text := "".join(kept))) + text, "utf-8"
    )
    return file, lines


def normal(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def index_options(url, lock):
    name = lock["indexes"].get(url.rstrip("/"))
    if PYPI.search(url) or (name is None and lock["has_own_index"]):
        return ()
    # With its name, uv finds the index's credentials.
    return (f"--index={name}={url}" if name else f"--index={url}", "--index-strategy=first-index")


def from_uv(lock, project, groups, root):
    words = [f"--package={project['name']}", "--no-emit-project"] if project["name"] else ["--all-packages"]
    words += [*(f"--extra={name}" for name in project["extras"]), *(f"--group={name}" for name in groups)]
    lines = run(
        TOOLS / "uv/bin/uv", "export", "-q", "--frozen", "--no-default-groups", "--no-editable", *words, cwd=root
    )
    sources = {}
    for package in parse_toml(Path(lock["file"]).read_text(lock["encoding"] or "utf-8")).get("package", ()):
        if url := package["source"].get("registry"):
            files = [*package.get("wheels", ()), package.get("sdist", {})]
            if "://" not in url or url.rstrip("/") in lock["flat"]:
                place = url if "://" in url else root / url
                options = (f"--find-links={place}", *["--no-index"] * ("wheels" in package))
                is_simple = "://" not in url and (place / package["name"]).is_dir()
                options = index_options(place.as_uri(), lock) if is_simple else options
            else:
                options = index_options(url, lock)
            digests = [file["hash"] for file in files if "hash" in file]
            sources.setdefault(package["name"], []).append((package["version"], options, digests))
    return lines, sources


def from_poetry(lock, project, groups, root):
    env = {**os.environ, "PYTHONPATH": str(fetch("poetry", "poetry<3", "poetry-plugin-export<2")), "PYTHONHOME": ""}
    env.update(POETRY_VIRTUALENVS_CREATE="false", POETRY_KEYRING_ENABLED="false", POETRY_CACHE_DIR="/tmp/uv/poetry")
    poetry = [sys.executable, "-sB", "-m", "poetry", "--no-interaction"]
    if not Path(lock["file"]).exists():
        run(*poetry, "lock", cwd=root, env=env)
    words = [*(f"--extras={name}" for name in project["extras"]), *(f"--with={name}" for name in groups)]
    run(*poetry, "export", "--without-urls", "--output=/src/poetry.txt", *words, cwd=root, env=env)
    sources = {}
    for package in parse_toml(Path(lock["file"]).read_text(lock["encoding"] or "utf-8")).get("package", ()):
        source = package.get("source", {})
        options = index_options(source["url"], lock) if source.get("type") == "legacy" else ()
        digests = [file["hash"] for file in package.get("files", ())]
        sources.setdefault(normal(package["name"]), []).append((package["version"], options, digests))
    return Path("/src/poetry.txt").read_text(), sources


def from_pixi(lock, project, groups, root):
    """conda.py has asked pixi already."""
    lines, sources = [], {}
    for found in json.loads(Path("/src/pixi.json").read_text()):
        url, digest = re.sub(r"^direct\+", "", found["url"]), f" --hash=sha256:{found['sha256']}"
        if "://" not in url:
            lines.append(url if url.startswith((".", "/")) else f"./{url}")
        elif found["index_url"] and PYPI.search(found["index_url"]):
            lines.append(f"{found['name']}=={found['version']}{digest}")
        else:
            url = in_git(url) if url.startswith("git+") else url
            lines.append(f"{found['name']} @ {url}{digest * bool(found['sha256'] and not url.startswith('git+'))}")
    return "\n".join(lines), sources


def in_git(url):
    """Return pip's form of REPOSITORY?subdirectory=DIRECTORY&rev=NAME#COMMIT."""
    directory = re.search(r"subdirectory=[^&#]*", url)
    return f"{url.partition('?')[0].partition('#')[0]}@{url.rpartition('#')[2]}" + (
        f"#{directory[0]}" if directory else ""
    )
