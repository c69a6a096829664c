"""What an entrypoint does with the command that it is given."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from imgbuild.doctor.finding import ADAPT, Finding, listed
from imgbuild.doctor.image import ExaminedImage
from imgbuild.doctor.startup import settings
from imgbuild.environment import rules
from imgbuild.shell import join
from imgbuild.shell.script import ARGUMENTS, Event, Shell

SHELL = re.compile(r"(ba|da|a|k|z)?sh")
INIT = re.compile(r"tini(-static)?|dumb-init|catatonit|docker-init|env")
RUNNERS = ("conda", "mamba", "micromamba", "pixi", "uv", "poetry")
"""`NAME run COMMAND` starts the command in an environment."""
RUNTIMES = ("docker", "enroot", "apptainer")
MAX_SCRIPTS = 5


@dataclass(frozen=True)
class Entrypoint:
    is_wrapper: bool
    starts_its_own: bool = False
    """Not handing over, it does not even take the command as arguments, or is a script that runs something else."""
    settings: tuple[tuple[str, str], ...] = ()
    """What only it sets, and where."""
    background: tuple[Event, ...] = ()
    place: str = ""


def read_entrypoint(image: ExaminedImage) -> Entrypoint:
    words, source = list(filter(None, image.runtime.entrypoint)), image.entrypoint_source
    shell, own = Shell.of(image.files, image.env, HOME=image.home, PWD=image.runtime.workdir or "/"), []
    for _ in range(MAX_SCRIPTS):
        while words and (INIT.fullmatch(posixpath.basename(words[0])) or re.match(r"-|\w+=", words[0])):
            name, equals, _ = words.pop(0).partition("=")
            own += [(name, source)] * bool(equals)
        if not words or (posixpath.basename(words[0]) in RUNNERS and "run" in words[1:2]):
            own += [(f"what `{join(words)}` sets", source)] * bool(words)
            return _read(image, shell, own, is_wrapper=True)
        name, script, words = _script(image, words)
        if script is None:
            return _read(image, shell, own, is_wrapper=False)
        first = len(shell.events)
        shell.run(script, name, [*words, ARGUMENTS])
        commands = [event for event in shell.events[first:] if event.kind == "command"]
        if not any(_runs_arguments(event.value) for event in commands):
            last = commands[-1] if commands else Event("command", "", "", name, 0, name)
            words = last.value.split(" ")
            if words.pop() != ARGUMENTS or not any(_head(image, word) == b"#!" for word in words[:2]):
                return _read(image, shell, own, is_wrapper=False, starts_its_own=True, place=last.place)
    return Entrypoint(False)


def _read(
    image: ExaminedImage,
    shell: Shell,
    own: list[tuple[str, str]],
    is_wrapper: bool,
    starts_its_own: bool = False,
    place: str = "",
) -> Entrypoint:
    found = (*own, *((name, event.place) for name, event in settings(image, shell.events, stock=False)))
    background = tuple(event for event in shell.events if event.kind == "background")
    return Entrypoint(is_wrapper, starts_its_own, found, background, place)


def _runs_arguments(command: str) -> bool:
    return command.endswith(ARGUMENTS) and rules.only_launches(command.removesuffix(ARGUMENTS))


def _head(image: ExaminedImage, word: str) -> bytes:
    return image.files.read(image.program(word) or "", 2)


def _script(image: ExaminedImage, words: list[str]) -> tuple[str, bytes | None, list[str]]:
    """The shell script that these words run, if they run one: its name, its text and its arguments."""
    program, *rest = words
    if SHELL.fullmatch(posixpath.basename(program)):
        options = [rest.pop(0) for _ in range(len(rest)) if rest[0].startswith("-")]
        if not rest:
            return program, None, []
        if any(re.fullmatch(r"-\w*c\w*", option) for option in options):
            return image.entrypoint_source, rest[0].encode(), rest[2:]
        path = image.program(f"./{rest[0]}" if "/" not in rest[0] else rest[0]) or ""
        return path, image.files.read(path) if path else None, rest[1:]
    path = image.program(program) or ""
    text = image.files.read(path)
    return path, text if re.match(rb"#!.*\b(ba|da|a|k|z)?sh\b", text) else None, rest


def entrypoint(image: ExaminedImage, found: Entrypoint) -> Iterator[Finding]:
    shown, source = f"The entrypoint ({join(image.runtime.entrypoint)[:200]})", image.entrypoint_source
    strip = f"{ADAPT} removes it."
    evidence = tuple(dict.fromkeys(filter(None, [source, found.place])))
    if found.starts_its_own:
        message = f"{shown} starts something of its own, and your command never runs."
        yield Finding("entrypoint", "error", message, strip, evidence, RUNTIMES)
    elif not found.is_wrapper:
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
