"""The rules for start-up files: bashrc-env, bashrc-alias and path-reset."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from imgbuild import environment
from imgbuild.doctor.finding import ADAPT, EVERY_RUNTIME, Finding, listed
from imgbuild.doctor.patient import Patient
from imgbuild.doctor.script import Event, Shell
from imgbuild.expansion import UNKNOWN, expand
from imgbuild.oci.image import DEFAULT_PATH

SYSTEM_FILES = ("/etc/profile", "/etc/bash.bashrc", "/etc/bashrc")
SYSTEM_FOLDERS = {*DEFAULT_PATH.split(":"), "/usr/local/games", "/usr/games", "/snap/bin"}
OF_THE_SHELL = re.compile(
    r"_.*|PWD|OLDPWD|SHLVL|HOME|HOSTNAME|USER|LOGNAME|MAIL|SHELL|TERM|COLORTERM|LINES|COLUMNS|PS\d|PROMPT_\w+|HIST\w+"
    r"|\w*COLOR\w*|LESS\w*|PAGER|EDITOR|VISUAL|GPG_TTY|SSH_\w+|which_declare|TMOUT|IGNOREEOF|INPUTRC|(?i:imgbuild_.*)"
)
OF_THE_DISTRIBUTION = re.compile(
    r"LANG\w*|LC_\w+|CHARSET|DEBUGINFOD_\w+|XDG_\w+|MANPATH|INFOPATH|MODULE\w*|LOADEDMODULES|LMOD_\w+|BASH_ENV|ENV|FPATH"
    r"|CPU|HOST\w*|OSTYPE|MACHTYPE|MORE|MINICOM|PYTHONSTARTUP|CONFIG_SITE|G_\w+|XKEYSYMDB|XNLSPATH|MANPATHISSET|PROFILEREAD"
)
"""What stock packages set in /etc."""
HARMLESS_EVAL = re.compile(r"lesspipe|dircolors|complet|starship|direnv|fzf|zoxide|ssh-agent|\balias\b|\brc\b")
SYSTEM_PROGRAM = re.compile(r"(/usr)?/s?bin/")
COMFORTS = re.compile(
    r"v?dir|ls|tree|\w*grep|diff|rm|cp|mv|ln|mkdir|ch(mod|own|grp)|cat|less|more|tail|df|du|free|ps|ip|which|clear"
    r"|sudo|vim?|nano|notify-send"
)


@dataclass(frozen=True)
class Startup:
    events: list[Event]
    """What interactive and login shells get, and baking has not dealt with."""
    path: str
    """An interactive shell's."""


def read_startup(patient: Patient) -> Startup:
    shell = Shell.of(patient.files, patient.env, HOME=patient.home)
    # A profile often reads a bashrc, whose settings should be told under the bashrc's name.
    for path in ["/etc/profile", *patient.files.glob("/etc/profile.d/*.sh"), *SYSTEM_FILES[1:]]:
        shell.source(path)
        shell.variables["PS1"] = "$ "
    for home in reversed(patient.homes):
        shell.variables["HOME"] = home
        for path in reversed(patient.startup_files(home)):
            shell.source(path)
    return Startup(list(_unbaked(patient, shell.events)), f"{shell.variables['PATH']}:{patient.env['PATH']}")


def _unbaked(patient: Patient, events: list[Event]) -> Iterator[Event]:
    """Baking has run the files, and so knows better, unless one was left out or has changed since."""
    if patient.baked_at is None:
        yield from events
        return
    options = bake_options(patient)
    named = tuple(file.lstrip("?~") for file in options["_files"])
    records = patient.files.text(f"{environment.HOME}/report").split("\0")
    judged = {name for kind, name in zip(records[::3], records[1::3], strict=False) if kind != "image"} - {"PATH"}
    for event in events:
        usual = event.root.startswith("/etc/") or _is_shielded(patient, event.root)
        paths = (event.root, event.file, event.root.partition(".d/")[0])
        read = any(path.endswith(named) for path in paths) if named else usual
        changed = (node := patient.files.find(event.file)) is not None and node.entry.mtime > patient.baked_at
        if read and options["_read_files"] and not changed:
            continue
        activated = "conda" in event.name and event.kind != "export" and "CONDA_SHLVL" in patient.env
        if not activated and not {event.name, f"alias {event.name}"} & judged:
            yield event


def bake_options(patient: Patient) -> dict[str, tuple[str, ...]]:
    """What bake.sh has recorded of its options; nothing, if it has not run."""
    shell = Shell.of(patient.files, {})
    shell.run(patient.files.read(f"{environment.HOME}/options.sh"), "options", ())
    names = ("_files", "_read_files", "_excluded", "_declared")
    return {name: tuple(shell.variables.get(name, "").split()) for name in names}


def _is_shielded(patient: Patient, path: str) -> bool:
    """Baking puts a line of its own at the top of each start-up file."""
    return environment.HOME.encode() in patient.files.read(path, 100)


def settings(patient: Patient, events: Iterable[Event], *, stock: bool = True) -> Iterator[tuple[str, Event]]:
    """What these events add to the image's own variables, each with a name. `stock`: /etc may be packages'."""
    seen = {*SYSTEM_FOLDERS, *patient.env["PATH"].split(":")}
    for event in events:
        packaged = stock and event.root.startswith("/etc/")
        if event.kind == "activate" or (event.kind == "eval" and not packaged and not HARMLESS_EVAL.search(event.name)):
            yield f"what `{event.name.splitlines()[0][:60]}` sets", event
        elif event.kind != "export" or OF_THE_SHELL.fullmatch(event.name):
            continue
        elif event.name == "PATH":
            # Stock files add ~/bin and the like, whether it is there or not.
            for folder in (folder for folder in event.value.split(":") if folder not in seen and folder):
                seen.add(folder)
                if patient.files.find(folder) or not re.search(rf"/(root|home/\w+)/(\.local/)?bin|{UNKNOWN}", folder):
                    yield f"{folder} on PATH", event
        elif not (packaged and OF_THE_DISTRIBUTION.fullmatch(event.name)) and not _is_in_env(patient, event):
            yield event.name, event


def _is_in_env(patient: Patient, event: Event) -> bool:
    if (value := patient.env.get(event.name)) is None:
        return False
    return UNKNOWN in event.value or set(event.value.split(":")) <= {*value.split(":"), ""}


def bashrc_env(patient: Patient, startup: Startup) -> Iterator[Finding]:
    by_file: dict[str, list[tuple[str, Event]]] = {}
    for name, event in settings(patient, startup.events):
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


def aliases(patient: Patient, startup: Startup) -> Iterator[tuple[Event, str]]:
    """Those that name a program, with that program."""
    texts = {event.name: event for event in startup.events if event.kind == "alias"}
    values = patient.env | {event.name: event.value for event in startup.events if event.kind == "export"}
    for name, event in texts.items():
        word, followed = name, set()
        while word in texts and word not in followed:
            followed.add(word)
            word = next((word for word in texts[word].value.split() if "=" not in word), "")
        home = patient.home if event.root.startswith("/etc/") else posixpath.dirname(event.root)
        word = expand(re.sub("^~/", "${HOME}/", word), (values | {"HOME": home}).get)
        program = patient.program(word, startup.path) if word else None
        comfort = program and SYSTEM_PROGRAM.match(program) and COMFORTS.fullmatch(posixpath.basename(program))
        if program and not comfort and re.fullmatch(r"\w[\w.+@-]*", name):
            yield event, program


def bashrc_alias(patient: Patient, startup: Startup) -> Iterator[Finding]:
    made = patient.files.names(environment.ALIAS_FOLDER)
    if found := [event for event, _ in aliases(patient, startup) if event.name not in made]:
        yield Finding(
            "bashrc-alias",
            "warning",
            f"These are aliases, so a job finds no such command, or another one: {listed(e.name for e in found)}.",
            f"{ADAPT} makes them real commands.",
            tuple(dict.fromkeys(event.place for event in found)),
            EVERY_RUNTIME,
        )


def path_reset(patient: Patient) -> Iterator[Finding]:
    if _is_shielded(patient, "/etc/profile"):
        return
    shell = Shell.of(patient.files, patient.env, HOME=patient.home)
    for path in ["/etc/profile", *patient.files.glob("/etc/profile.d/*.sh")]:
        shell.source(path)
    final = {*shell.variables["PATH"].split(":"), *SYSTEM_FOLDERS, ""}
    if UNKNOWN not in final and (lost := [folder for folder in patient.env["PATH"].split(":") if folder not in final]):
        resets = [e for e in shell.events if e.name == "PATH" and lost[0] not in e.value.split(":")]
        yield Finding(
            "path-reset",
            "warning",
            f"A login shell resets PATH, and drops {listed(lost)}. enroot and pyxis start every command in one.",
            f"{ADAPT} makes /etc/profile keep the PATH that it was given.",
            (*(event.place for event in resets[:1]), patient.variable("PATH")),
            ("enroot", "pyxis"),
        )
