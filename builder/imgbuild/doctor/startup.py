"""The rules for start-up files: bashrc-env, bashrc-alias and path-reset."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from imgbuild import environment
from imgbuild.doctor.finding import ADAPT, EVERY_RUNTIME, Finding, listed
from imgbuild.doctor.image import ExaminedImage
from imgbuild.environment import rules
from imgbuild.oci.image import DEFAULT_PATH
from imgbuild.shell.expansion import UNKNOWN, expand
from imgbuild.shell.script import Event, Shell

SYSTEM_FILES = ("/etc/profile", "/etc/bash.bashrc", "/etc/bashrc")
SYSTEM_DIRECTORIES = {*DEFAULT_PATH.split(":"), "/usr/local/games", "/usr/games", "/snap/bin"}
OF_THE_DISTRIBUTION = re.compile(
    r"LANG\w*|LC_\w+|CHARSET|DEBUGINFOD_\w+|XDG_\w+|MANPATH|INFOPATH|MODULE\w*|LOADEDMODULES|LMOD_\w+|BASH_ENV|ENV|FPATH"
    r"|CPU|HOST\w*|OSTYPE|MACHTYPE|MORE|MINICOM|PYTHONSTARTUP|CONFIG_SITE|G_\w+|XKEYSYMDB|XNLSPATH|MANPATHISSET|PROFILEREAD"
)
"""What stock packages set in /etc."""
HARMLESS_EVAL = re.compile(r"lesspipe|dircolors|complet|starship|direnv|fzf|zoxide|ssh-agent|\balias\b|\brc\b")


@dataclass(frozen=True)
class Startup:
    events: list[Event]
    """What interactive and login shells get, and baking has not dealt with."""
    path: str
    """An interactive shell's."""


def read_startup(image: ExaminedImage) -> Startup:
    shell = Shell.of(image.files, image.env, HOME=image.home)
    # A profile often reads a bashrc, whose settings should be told under the bashrc's name.
    for path in ["/etc/profile", *image.files.glob("/etc/profile.d/*.sh"), *SYSTEM_FILES[1:]]:
        shell.source(path)
        shell.variables["PS1"] = "$ "
    for home in reversed(image.homes):
        shell.variables["HOME"] = home
        for path in reversed(image.startup_files(home)):
            shell.source(path)
    return Startup(list(_unbaked(image, shell.events)), f"{shell.variables['PATH']}:{image.env['PATH']}")


def _unbaked(image: ExaminedImage, events: list[Event]) -> Iterator[Event]:
    """Baking has run the files, and so knows better, unless one was left out or has changed since."""
    if image.baked_at is None:
        yield from events
        return
    options = bake_options(image)
    named = tuple(file.lstrip("?~") for file in options["_files"])
    records = image.files.text(f"{environment.HOME}/report").split("\0")
    judged = {name for kind, name in zip(records[::3], records[1::3], strict=False) if kind != "image"} - {"PATH"}
    for event in events:
        usual = event.root.startswith("/etc/") or _is_shielded(image, event.root)
        paths = (event.root, event.file, event.root.partition(".d/")[0])
        read = any(path.endswith(named) for path in paths) if named else usual
        changed = (node := image.files.find(event.file)) is not None and node.entry.mtime > image.baked_at
        if read and options["_read_files"] and not changed:
            continue
        activated = "conda" in event.name and event.kind != "export" and "CONDA_SHLVL" in image.env
        if not activated and not {event.name, f"alias {event.name}"} & judged:
            yield event


def bake_options(image: ExaminedImage) -> dict[str, tuple[str, ...]]:
    """What bake.sh has recorded of its options; nothing, if it has not run."""
    shell = Shell.of(image.files, {})
    shell.run(image.files.read(f"{environment.HOME}/options.sh"), "options", ())
    names = ("_files", "_read_files", "_excluded", "_declared")
    return {name: tuple(shell.variables.get(name, "").split()) for name in names}


def _is_shielded(image: ExaminedImage, path: str) -> bool:
    """Baking puts a line of its own at the top of each start-up file."""
    return environment.HOME.encode() in image.files.read(path, 100)


def settings(image: ExaminedImage, events: Iterable[Event], *, stock: bool = True) -> Iterator[tuple[str, Event]]:
    """What these events add to the image's own variables, each with a name. `stock`: /etc may be packages'."""
    seen = {*SYSTEM_DIRECTORIES, *image.env["PATH"].split(":")}
    for event in events:
        packaged = stock and event.root.startswith("/etc/")
        if event.kind == "activate" or (event.kind == "eval" and not packaged and not HARMLESS_EVAL.search(event.name)):
            yield f"what `{event.name.splitlines()[0][:60]}` sets", event
        elif (
            event.kind != "export" or rules.belongs_to_the_shell(event.name) or rules.is_secret(event.name, event.value)
        ):
            continue
        elif event.name == "PATH":
            # Stock files add ~/bin and the like, whether it is there or not.
            for directory in (directory for directory in event.value.split(":") if directory not in seen and directory):
                seen.add(directory)
                if image.files.find(directory) or not re.search(
                    rf"/(root|home/\w+)/(\.local/)?bin|{UNKNOWN}", directory
                ):
                    yield f"{directory} on PATH", event
        elif not (packaged and OF_THE_DISTRIBUTION.fullmatch(event.name)) and not _is_in_env(image, event):
            yield event.name, event


def _is_in_env(image: ExaminedImage, event: Event) -> bool:
    if (value := image.env.get(event.name)) is None:
        return False
    return UNKNOWN in event.value or set(event.value.split(":")) <= {*value.split(":"), ""}


def bashrc_env(image: ExaminedImage, startup: Startup) -> Iterator[Finding]:
    by_file: dict[str, list[tuple[str, Event]]] = {}
    for name, event in settings(image, startup.events):
        by_file.setdefault(event.root, []).append((name, event))
    for root, found in by_file.items():
        kind = "an interactive" if root.endswith("bashrc") else "a login"
        yield Finding(
            "bashrc-env",
            "warning",
            f"Only {kind} shell reads {root}, so a job runs without {listed(name for name, _ in found)}.",
            f"{ADAPT} bakes them into ENV and /etc/profile.d.",
            tuple(dict.fromkeys(event.place for _, event in found)),
            EVERY_RUNTIME if root.endswith("bashrc") else ("docker", "apptainer"),
        )


def aliases(image: ExaminedImage, startup: Startup) -> Iterator[tuple[Event, str]]:
    """Those that name a program, with that program."""
    texts = {event.name: event for event in startup.events if event.kind == "alias"}
    values = image.env | {event.name: event.value for event in startup.events if event.kind == "export"}
    for name, event in texts.items():
        word, followed = name, set()
        while word in texts and word not in followed:
            followed.add(word)
            word = next((word for word in texts[word].value.split() if "=" not in word), "")
        home = image.home if event.root.startswith("/etc/") else posixpath.dirname(event.root)
        word = expand(re.sub("^~/", "${HOME}/", word), (values | {"HOME": home}).get)
        program = image.program(word, startup.path) if word else None
        if program and not rules.is_cosmetic(program) and re.fullmatch(r"\w[\w.+@-]*", name):
            yield event, program


def bashrc_alias(image: ExaminedImage, startup: Startup) -> Iterator[Finding]:
    made = image.files.names(environment.ALIAS_DIRECTORY)
    if found := [event for event, _ in aliases(image, startup) if event.name not in made]:
        yield Finding(
            "bashrc-alias",
            "warning",
            f"These are aliases, so a job finds no such command, or another one: {listed(e.name for e in found)}.",
            f"{ADAPT} makes them real commands.",
            tuple(dict.fromkeys(event.place for event in found)),
            EVERY_RUNTIME,
        )


def path_reset(image: ExaminedImage) -> Iterator[Finding]:
    if _is_shielded(image, "/etc/profile"):
        return
    shell = Shell.of(image.files, image.env, HOME=image.home)
    for path in ["/etc/profile", *image.files.glob("/etc/profile.d/*.sh")]:
        shell.source(path)
    final = {*shell.variables["PATH"].split(":"), *SYSTEM_DIRECTORIES, ""}
    if UNKNOWN not in final and (
        lost := [directory for directory in image.env["PATH"].split(":") if directory not in final]
    ):
        resets = [e for e in shell.events if e.name == "PATH" and lost[0] not in e.value.split(":")]
        yield Finding(
            "path-reset",
            "warning",
            f"A login shell resets PATH, and drops {listed(lost)}. enroot and pyxis start every command in one.",
            f"{ADAPT} makes /etc/profile keep the PATH that it was given.",
            (*(event.place for event in resets[:1]), image.variable("PATH")),
            ("enroot", "pyxis"),
        )
