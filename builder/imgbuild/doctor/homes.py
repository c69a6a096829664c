"""The rules home-files and home-packages: what another user, with another home, can still use."""

import posixpath
import re
import stat
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import Any

from imgbuild.doctor.credentials import is_credential_file
from imgbuild.doctor.finding import ADAPT, EVERY_RUNTIME, Finding, listed
from imgbuild.doctor.image import ExaminedImage
from imgbuild.doctor.startup import Startup, aliases
from imgbuild.environment import HOME, rules
from imgbuild.environment.credentials import is_private_place, is_suspect
from imgbuild.oci.merge import Node

USER_PACKAGES = ".local/lib/python*/site-packages"
PROGRAMS = (".local/bin", "bin", ".cargo/bin", "go/bin", "*conda*/bin", "*forge*/bin", ".pyenv/bin", ".julia/packages")
# The parent of a directory that holds one piece of software. The system's own closed files are meant to be so.
INSTALLED_UNDER = re.compile(
    r"/(opt|srv|usr/local|usr/(lib|lib64|libexec|share|src|bin)|var/(lib|opt))/(?=.)"
    r"|/(?!(bin|boot|dev|etc|home|lib\w*|opt|proc|root|run|sbin|srv|sys|tmp|usr|var|\..*)(/|$))(?=.)"
)


def _is_world_readable(node: Node[Any]) -> bool:
    """Whether others may read it, and also enter or run it if its owner may."""
    needed = stat.S_IROTH | stat.S_IXOTH if node.entry.mode & stat.S_IXUSR else stat.S_IROTH
    return node.entry.kind == stat.S_IFLNK or node.entry.mode & needed == needed


def named_paths(image: ExaminedImage, startup: Startup) -> list[str]:
    """The paths to which the image's variables, aliases, links and commands point."""
    values = [value for name, value in image.env.items() if name != "HOME"]
    values += [event.value for event in startup.events if event.kind == "export" and event.name != "HOME"]
    named = [word for value in values for word in re.split(r"[:\s]", value) if word.startswith("/")]
    named += [image.runtime.workdir, *(program for _, program in aliases(image, startup))]
    words = [word for text in (*image.runtime.entrypoint, *image.runtime.cmd) for word in text.split()]
    named += [image.files.realpath(program) for program in filter(None, map(image.program, words))]
    links = [*image.files.glob("/usr/local/bin/*"), *image.files.glob("/usr/bin/*")]
    return named + [real for path in links if not (real := image.files.realpath(path)).startswith(("/usr/", "/bin/"))]


def used_elsewhere(image: ExaminedImage, startup: Startup) -> dict[str, list[str]]:
    """For each directory such as /opt, under which software is installed, the paths in it that the image uses."""
    found: dict[str, list[str]] = {}
    homes = tuple(f"{home}/" for home in image.homes)
    for path in dict.fromkeys(map(image.files.realpath, filter(None, named_paths(image, startup)))):
        place = None if f"{path}/".startswith(homes) or is_private_place(path) else INSTALLED_UNDER.match(path)
        if place and image.files.find(path):
            found.setdefault(place[0].rstrip("/") or "/", []).append(path)
    return found


def used_paths(image: ExaminedImage, startup: Startup) -> dict[str, list[str]]:
    return used_elsewhere(image, startup) | used_in_homes(image, startup)


def used_in_homes(image: ExaminedImage, startup: Startup) -> dict[str, list[str]]:
    """For each home directory, the programs and directories in it that the image uses."""
    named = named_paths(image, startup)
    found = {}
    for home in dict.fromkeys([*image.homes, *image.files.glob("/home/*")]):
        usual = [path for name in (*PROGRAMS, USER_PACKAGES) for path in image.files.glob(f"{home}/{name}")]
        paths = dict.fromkeys(posixpath.normpath(path) for path in [*named, *usual] if path.startswith(f"{home}/"))
        public = (path for path in paths if not is_private_place(path))
        if present := [path for path in public if image.files.is_file(path) or image.files.names(path)]:
            found[home] = present
    return found


def unreadable(image: ExaminedImage, home: str, paths: list[str]) -> dict[str, Node[Any]]:
    """What is not world-readable, among the home itself and its subtrees that hold these paths.

    What may hold a credential is meant to be so, and is left out.
    """
    home, found = image.files.realpath(home), dict[str, Node[Any]]()
    for real in map(image.files.realpath, paths):
        parts = posixpath.relpath(real, home).split("/")
        # Go one level deeper in these, since they also hold other programs' private settings.
        depth = 2 if parts[0] in (".local", ".config", ".cache") else 1
        tops = [posixpath.join(home, *parts[:number]) for number in range(depth + 1)]
        if parts[0] != ".." and tops[-1] not in found:
            found |= {top: node for top in tops if (node := image.files.at(top))}
            found |= dict(image.files.walk(tops[-1]))
    closed = ((path, node) for path, node in found.items() if path != "/" and not _is_world_readable(node))
    closed = ((path, node) for path, node in closed if node.children is not None or not node.entry.mode & 0o6000)
    return {path: node for path, node in closed if not is_private(image, path, node)}


def exposed_by(image: ExaminedImage, home: str, opened: Collection[str]) -> dict[str, Node[Any]]:
    """What may hold a credential, and is kept private only by a directory among `opened`."""
    found: dict[str, Node[Any]] = {}
    for path, node in image.files.walk(image.files.realpath(home)):
        if (is_private_place(path) or is_suspect(path) or path in image.env.values()) and node.entry.mode & 0o077:
            parents = list(map(str, PurePosixPath(path).parents))
            is_reached = any(parent in opened for parent in parents) and not any(map(is_private_place, parents))
            if is_reached and node.entry.kind != stat.S_IFLNK and is_private(image, path, node):
                found[path] = node
    return found


def is_private(image: ExaminedImage, path: str, node: Node[Any]) -> bool:
    """Whether it may hold a credential: by its place, its content, or the name of a variable that points to it."""
    is_named = node.children is None and any(rules.is_private(*pair) for pair in image.env.items() if pair[1] == path)
    return is_named or is_private_place(path) or is_credential_file(image.files, path, node)


def lost_packages(image: ExaminedImage) -> list[str]:
    """The `pip install --user` directories that Python will not find under another HOME."""
    found = [path for home in image.homes for path in image.files.glob(f"{home}/{USER_PACKAGES}")]
    reached = [*image.env.get("PYTHONPATH", "").split(":"), image.env.get("PYTHONUSERBASE", "")]
    return [path for path in found if image.files.names(path) and not any(map(path.startswith, filter(None, reached)))]


def home_packages(image: ExaminedImage, startup: Startup) -> Iterator[Finding]:
    if image.baked_at is not None and b"/etc/rc" not in image.files.read(f"{HOME}/startup.sh", 1 << 16):
        message = "An older imgbuild baked it, so under enroot the .profile of your mounted home runs in it."
        fix, evidence = f"Build it again, or run {ADAPT}.", (f"{HOME}/startup.sh",)
        yield Finding("home-packages", "note", message, fix=fix, evidence=evidence, runtimes=("enroot", "pyxis"))
    python = image.program("python3", startup.path) or image.program("python", startup.path)
    venv = image.files.text(f"{posixpath.dirname(posixpath.dirname(python))}/pyvenv.cfg")
    chosen = {"PYTHONNOUSERSITE", "PYTHONUSERBASE"} & set(image.env) or "system-site-packages = false" in venv
    r = "" if "R_LIBS_USER" in image.env else image.program("Rscript", startup.path)
    # An image from a generated Dockerfile has these in its start-up script alone.
    defaults = image.files.text(f"{HOME}/values.sh")
    found = {"~/.local": "" if chosen or "default PYTHON" in defaults else python}
    found["~/R"] = "" if "default R_LIBS_USER" in defaults else r
    if found := {place: program for place, program in found.items() if program}:
        message = f"Where your home is mounted, its packages in {' and '.join(found)} replace the image's own."
        fix = f"{ADAPT} sets PYTHONNOUSERSITE and R_LIBS_USER, as every build does."
        yield Finding("home-packages", "warning", message, fix=fix, evidence=tuple(found.values()))


def home_files(image: ExaminedImage, startup: Startup) -> Iterator[Finding]:
    move = "Install under /opt or /usr/local instead."
    for home, paths in used_in_homes(image, startup).items():
        if private := unreadable(image, home, paths):
            message = f"On a cluster you are not the owner of {home}, and cannot read {listed(paths)}."
            evidence = tuple(f"{path} has mode {node.entry.mode:o}" for path, node in list(private.items())[:3])
            fix = f"{ADAPT} makes them readable, unless they are large; then run `chmod -R a+rX` in a build. {move}"
            yield Finding("home-files", "warning", message, fix=fix, evidence=evidence, runtimes=EVERY_RUNTIME)
        elif home == "/root" or home.startswith("/home/"):
            when = "a job runs as root with your home mounted" if home == "/root" else "a site mounts its own /home"
            fix = f"Pass `--no-container-mount-home` or Apptainer's `--no-home`. {move}"
            message = f"Where {when}, that hides {listed(paths)}."
            yield Finding("home-files", "note", message, fix=fix, evidence=tuple(paths))
    if packages := lost_packages(image):
        message = f"In a job HOME is yours, so Python does not look in {listed(packages)}."
        fix = f"{ADAPT} sets PYTHONUSERBASE. {move}"
        yield Finding("home-files", "warning", message, fix=fix, evidence=tuple(packages))
