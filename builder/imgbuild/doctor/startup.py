"""The rules for start-up files: bashrc-env, bashrc-alias and path-reset."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from imgbuild import environment
from imgbuild.doctor.finding import ADAPT, EVERY_RUNTIME, Finding, listed
from imgbuild.doctor.image import ExaminedImage
from imgbuild.environment import rules
from imgbuild.environment.report import records_in
from imgbuild.oci.image import DEFAULT_PATH
from imgbuild.shell.expansion import UNKNOWN, expand
from imgbuild.shell.script import Event, Shell

SYSTEM_FILES = ("/etc/profile", "/etc/bash.bashrc", "/etc/bashrc")
SYSTEM_DIRECTORIES = {*DEFAULT_PATH.split(":"), "/usr/local/games", "/usr/games", "/snap/bin"}
PACKAGED_VARIABLES = re.compile(
    r"LANG\w*|LC_\w+|CHARSET|DEBUGINFOD_\w+|XDG_\w+|MANPATH|INFOPATH|MODULE\w*|LOADEDMODULES|LMOD_\w+|BASH_ENV|ENV|FPATH"
    r"|CPU|HOST\w*|OSTYPE|MACHTYPE|MORE|MINICOM|PYTHONSTARTUP|CONFIG_SITE|G_\w+|XKEYSYMDB|XNLSPATH|MANPATHISSET|PROFILEREAD"
    r"|_+(LMOD|LMFILES|MODULES|Module)\w*|\w*COLOR\w*|LESS\w*|PAGER|EDITOR|VISUAL|SSH_\w+|TMOUT|IGNOREEOF|INPUTRC"
)
# Stock files add ~/bin and the like to PATH, even where it does not exist.
USUAL_ON_PATH = re.compile(rf"/(root|home/\w+)/(\.local/)?bin|{UNKNOWN}")
HARMLESS_EVAL = re.compile(r"lesspipe|dircolors|complet|starship|direnv|fzf|zoxide|ssh-agent|\balias\b|\brc\b")


@dataclass(frozen=True)
class Startup:
    events: list[Event]  # What interactive and login shells do that is not baked yet.
    path: str  # PATH in an interactive shell.


def read_startup(image: ExaminedImage) -> Startup:
    shell = Shell.of(image.files, image.env, HOME=image.home)
    # A profile often sources a bashrc. Reading the bashrc first reports its settings under its own name.
    for path in ["/etc/profile", *image.files.glob("/etc/profile.d/*.sh"), *SYSTEM_FILES[1:]]:
        shell.source(path)
        shell.variables["PS1"] = "$ "
    for home in reversed(image.homes):
        shell.variables["HOME"] = home
        for path in reversed(image.startup_files(home)):
            shell.source(path)
    events = shell.events if image.baked_at is None else list(_unbaked(image, shell.events, image.baked_at))
    return Startup(events, f"{shell.variables['PATH']}:{image.env['PATH']}")


def _unbaked(image: ExaminedImage, events: list[Event], baked_at: int) -> Iterator[Event]:
    """Drop the events that baking has handled. A file that it skipped, or that has changed since, still counts."""
    options = bake_options(image)
    named = tuple(file.lstrip("?~") for file in options["_files"])
    records = records_in(image.files.text(f"{environment.HOME}/report"))
    judged = {name for kind, name, _ in records if kind != "image"} - {"PATH"}
    for event in events:
        usual = event.root.startswith("/etc/") or _has_bake_line(image, event.root)
        paths = (event.root, event.file, event.root.partition(".d/")[0])
        read = any(path.endswith(named) for path in paths) if named else usual
        changed = (node := image.files.find(event.file)) is not None and node.entry.mtime > baked_at
        if read and options["_read_files"] and not changed:
            continue
        activated = "conda" in event.name and event.kind != "export" and "CONDA_SHLVL" in image.env
        if not activated and not {event.name, f"alias {event.name}"} & judged:
            yield event


def bake_options(image: ExaminedImage) -> dict[str, tuple[str, ...]]:
    """The options that bake.sh recorded in the image. They are empty if it has not run."""
    shell = Shell.of(image.files, {})
    shell.run(image.files.read(f"{environment.HOME}/options.sh"), "options", ())
    return {name: tuple(shell.variables.get(name, "").split()) for name in ("_files", "_read_files", "_declared")}


def _has_bake_line(image: ExaminedImage, path: str) -> bool:
    """Baking puts a line of its own at the top of each start-up file."""
    return environment.HOME.encode() in image.files.read(path, 100)


def settings(image: ExaminedImage, events: list[Event], *, skip_packaged: bool = True) -> Iterator[tuple[str, Event]]:
    """Name what these events add to ENV. `skip_packaged` leaves out what a distribution sets in /etc."""
    seen = {*SYSTEM_DIRECTORIES, *image.env["PATH"].split(":"), ""}
    for event in events:
        packaged = skip_packaged and event.root.startswith("/etc/")
        if event.kind == "activate" or (event.kind == "eval" and not packaged and not HARMLESS_EVAL.search(event.name)):
            yield f"what `{event.name.splitlines()[0][:60]}` sets", event
        if event.kind != "export" or rules.belongs_to_the_shell(event.name) or rules.is_secret(event.name, event.value):
            continue
        if event.name == "PATH":
            for directory in event.value.split(":"):
                if directory not in seen and (image.files.find(directory) or not USUAL_ON_PATH.search(directory)):
                    yield f"{directory} on PATH", event
                seen.add(directory)
        elif not (packaged and PACKAGED_VARIABLES.fullmatch(event.name)) and not _is_in_env(image, event):
            yield event.name, event


def _is_in_env(image: ExaminedImage, event: Event) -> bool:
    value = image.env.get(event.name)
    return value is not None and (UNKNOWN in event.value or set(event.value.split(":")) <= {*value.split(":"), ""})


def bashrc_env(image: ExaminedImage, startup: Startup) -> Iterator[Finding]:
    by_file: dict[str, list[tuple[str, Event]]] = {}
    for name, event in settings(image, startup.events):
        by_file.setdefault(event.root, []).append((name, event))
    for root, found in by_file.items():
        kind = "an interactive" if root.endswith("bashrc") else "a login"
        message = f"Only {kind} shell reads {root}, so a job runs without {listed(name for name, _ in found)}."
        fix = f"{ADAPT} bakes them into ENV and /etc/profile.d."
        evidence = tuple(dict.fromkeys(event.place for _, event in found))
        runtimes = EVERY_RUNTIME if root.endswith("bashrc") else ("docker", "apptainer")
        yield Finding("bashrc-env", "warning", message, fix=fix, evidence=evidence, runtimes=runtimes)


def aliases(image: ExaminedImage, startup: Startup) -> Iterator[tuple[Event, str]]:
    """Yield each alias that runs a program of the image, with that program's path."""
    texts = {event.name: event for event in startup.events if event.kind == "alias"}
    values = image.env | {event.name: event.value for event in startup.events if event.kind == "export"}
    for name, event in texts.items():
        word, followed = name, set()
        while word in texts and word not in followed:
            followed.add(word)
            word = next((word for word in texts[word].value.split() if "=" not in word), "")
        home = image.home if event.root.startswith("/etc/") else posixpath.dirname(event.root)
        word = expand(re.sub("^~/", "${HOME}/", word), (values | {"HOME": home}).get)
        program = image.program(word, startup.path) if word else ""
        if program and not rules.is_cosmetic(program) and re.fullmatch(r"\w[\w.+@-]*", name):
            yield event, program


def bashrc_alias(image: ExaminedImage, startup: Startup) -> Iterator[Finding]:
    made = image.files.names(environment.ALIAS_DIRECTORY)
    if found := [event for event, _ in aliases(image, startup) if event.name not in made]:
        message = f"These are aliases, so a job finds no such command, or another one: {listed(e.name for e in found)}."
        fix, evidence = f"{ADAPT} makes them real commands.", tuple(dict.fromkeys(event.place for event in found))
        yield Finding("bashrc-alias", "warning", message, fix=fix, evidence=evidence, runtimes=EVERY_RUNTIME)


def path_reset(image: ExaminedImage) -> Iterator[Finding]:
    if _has_bake_line(image, "/etc/profile"):
        return
    shell = Shell.of(image.files, image.env, HOME=image.home)
    for path in ["/etc/profile", *image.files.glob("/etc/profile.d/*.sh")]:
        shell.source(path)
    final = {*shell.variables["PATH"].split(":"), *SYSTEM_DIRECTORIES, ""}
    lost = [directory for directory in image.env["PATH"].split(":") if directory not in final]
    if lost and UNKNOWN not in final:
        resets = [e.place for e in shell.events if e.name == "PATH" and lost[0] not in e.value.split(":")]
        message = f"A login shell resets PATH, and drops {listed(lost)}. enroot and pyxis start every command in one."
        fix = f"{ADAPT} makes /etc/profile keep the PATH that it was given."
        evidence = (*resets[:1], image.variable("PATH"))
        yield Finding("path-reset", "warning", message, fix=fix, evidence=evidence, runtimes=("enroot", "pyxis"))
