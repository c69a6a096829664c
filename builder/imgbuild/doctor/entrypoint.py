"""What an entrypoint does with the command that it is given."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from imgbuild.doctor.finding import ADAPT, Finding, listed
from imgbuild.doctor.patient import Patient
from imgbuild.doctor.script import ARGUMENTS, Event, Shell
from imgbuild.doctor.startup import settings
from imgbuild.shell import join

SHELL = re.compile(r"(ba|da|a|k|z)?sh")
INIT = re.compile(r"tini(-static)?|dumb-init|catatonit|docker-init|env")
LAUNCHER = (
    rf"exec|eval|nice|setpriv|{INIT.pattern}|{SHELL.pattern}|(gosu|su-exec|sudo( -\S+)* -u) \S+|sudo|\S+ run( [^\0 ]+)*"
)
HANDS_OVER = re.compile(rf"(((\S*/)?({LAUNCHER})|-\S*|\w+=\S*) )*+{re.escape(ARGUMENTS)}")
RUNNERS = ("conda", "mamba", "micromamba", "pixi", "uv", "poetry")
"""`NAME run COMMAND` starts the command in an environment."""
RUNTIMES = ("docker", "enroot", "apptainer")
MAX_SCRIPTS = 5


@dataclass(frozen=True)
class Entrypoint:
    hands_over: bool
    starts_its_own: bool = False
    """Not handing over, it does not even take the command as arguments, or is a script that runs something else."""
    settings: tuple[tuple[str, str], ...] = ()
    """What only it sets, and where."""
    background: tuple[Event, ...] = ()
    place: str = ""


def read_entrypoint(patient: Patient) -> Entrypoint:
    words, source = list(filter(None, patient.runtime.entrypoint)), patient.entrypoint_source
    shell, own = Shell.of(patient.files, patient.env, HOME=patient.home, PWD=patient.runtime.workdir or "/"), []
    for _ in range(MAX_SCRIPTS):
        while words and (INIT.fullmatch(posixpath.basename(words[0])) or re.match(r"-|\w+=", words[0])):
            name, equals, _ = words.pop(0).partition("=")
            own += [(name, source)] * bool(equals)
        if not words or (posixpath.basename(words[0]) in RUNNERS and "run" in words[1:2]):
            own += [(f"what `{join(words)}` sets", source)] * bool(words)
            return _read(patient, shell, own, hands_over=True)
        name, script, words = _script(patient, words)
        if script is None:
            return _read(patient, shell, own, hands_over=False)
        first = len(shell.events)
        shell.run(script, name, [*words, ARGUMENTS])
        commands = [event for event in shell.events[first:] if event.kind == "command"]
        if not any(HANDS_OVER.fullmatch(event.value) for event in commands):
            last = commands[-1] if commands else Event("command", "", "", name, 0, name)
            words = last.value.split(" ")
            if words.pop() != ARGUMENTS or not any(_head(patient, word) == b"#!" for word in words[:2]):
                return _read(patient, shell, own, hands_over=False, starts_its_own=True, place=last.place)
    return Entrypoint(False)


def _read(
    patient: Patient,
    shell: Shell,
    own: list[tuple[str, str]],
    hands_over: bool,
    starts_its_own: bool = False,
    place: str = "",
) -> Entrypoint:
    found = (*own, *((name, event.place) for name, event in settings(patient, shell.events, stock=False)))
    background = tuple(event for event in shell.events if event.kind == "background")
    return Entrypoint(hands_over, starts_its_own, found, background, place)


def _head(patient: Patient, word: str) -> bytes:
    return patient.files.read(patient.program(word) or "", 2)


def _script(patient: Patient, words: list[str]) -> tuple[str, bytes | None, list[str]]:
    """The shell script that these words run, if they run one: its name, its text and its arguments."""
    program, *rest = words
    if SHELL.fullmatch(posixpath.basename(program)):
        options = [rest.pop(0) for _ in range(len(rest)) if rest[0].startswith("-")]
        if not rest:
            return program, None, []
        if any(re.fullmatch(r"-\w*c\w*", option) for option in options):
            return patient.entrypoint_source, rest[0].encode(), rest[2:]
        path = patient.program(f"./{rest[0]}" if "/" not in rest[0] else rest[0]) or ""
        return path, patient.files.read(path) if path else None, rest[1:]
    path = patient.program(program) or ""
    text = patient.files.read(path)
    return path, text if re.match(rb"#!.*\b(ba|da|a|k|z)?sh\b", text) else None, rest


def entrypoint(patient: Patient, found: Entrypoint) -> Iterator[Finding]:
    shown, source = f"The entrypoint ({join(patient.runtime.entrypoint)[:200]})", patient.entrypoint_source
    strip = f"{ADAPT} removes it."
    evidence = tuple(dict.fromkeys(filter(None, [source, found.place])))
    if found.starts_its_own:
        message = f"{shown} starts something of its own, and your command never runs."
        yield Finding("entrypoint", "error", message, strip, evidence, RUNTIMES)
    elif not found.hands_over:
        message = f"{shown} takes over: your command becomes its arguments. pyxis and `apptainer exec` skip it."
        yield Finding("entrypoint", "warning", message, strip, evidence, RUNTIMES)
    elif found.background:
        started = listed(f"`{event.name[:60]}`" for event in found.background)
        places = tuple(event.place for event in found.background)
        yield Finding("entrypoint", "error", f"{shown} starts {started} beside your job.", strip, places, RUNTIMES)
    if found.settings and not found.starts_its_own:
        yield Finding(
            "entrypoint",
            "warning",
            f"{shown} is skipped by pyxis, `apptainer exec` and `docker exec`, "
            f"so a job runs without {listed(name for name, _ in found.settings)}.",
            f"{ADAPT} bakes what it sets, and removes it.",
            tuple(dict.fromkeys(place for _, place in found.settings)),
            ("docker", "pyxis", "apptainer"),
        )
