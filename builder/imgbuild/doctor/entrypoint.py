"""The rule entrypoint: what an entrypoint does with the command that it is given."""

import functools
import json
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
# `NAME run COMMAND` starts the command in an environment.
RUNNERS = ("conda", "mamba", "micromamba", "pixi", "uv", "poetry")
READS_ARGUMENTS = re.compile(rb"\$\{?[1@*]|\bgetopts\b")
RUNTIMES = ("docker", "enroot", "apptainer")
MAX_SCRIPTS = 5


@dataclass(frozen=True)
class Entrypoint:
    is_wrapper: bool  # It runs the command that it is given.
    own_command_at: str | None = None  # Where it runs something else, and passes the command on to nothing.
    settings: tuple[tuple[str, str], ...] = ()  # What it sets that ENV lacks, and where.
    background: tuple[Event, ...] = ()


def read_entrypoint(image: ExaminedImage) -> Entrypoint:
    words, source = list(filter(None, image.runtime.entrypoint)), image.entrypoint_source
    shell = Shell.of(image.files, image.env, HOME=image.home, PWD=image.runtime.workdir or "/")
    is_wrapper, own_command_at, found = False, None, list[tuple[str, str]]()
    for _ in range(MAX_SCRIPTS):
        rest = rules.after_launchers(words)
        found += (
            (word.partition("=")[0], source) for word in words[: len(words) - len(rest)] if re.match(r"\w+=", word)
        )
        words = rest
        if not words or (posixpath.basename(words[0]) in RUNNERS and "run" in words[1:2]):
            if words:
                found.append((f"what `{join(words)}` sets", source))
            is_wrapper = True
            break
        if _runs_a_line(words):
            is_wrapper = True
            break
        name, script, words = _script(image, words)
        if script is None:
            break
        first = len(shell.events)
        shell.run(script, name, [*words, ARGUMENTS])
        commands = [event for event in shell.events[first:] if event.kind == "command"]
        if not any(rules.runs_arguments(event.value, ARGUMENTS) for event in commands):
            # Its last command may pass the arguments on to another script.
            *words, last = commands[-1].value.split(" ") if commands else [""]
            words = words[1:] if words[:1] == ["exec"] else words
            if last != ARGUMENTS or not words or _script(image, words)[1] is None:
                if not READS_ARGUMENTS.search(re.sub(rb"(?m)^\s*#.*", b"", script)):
                    own_command_at = commands[-1].place if commands else name
                break
    else:
        return Entrypoint(is_wrapper=False)
    found += ((name, event.place) for name, event in settings(image, shell.events, skip_packaged=False))
    background = tuple(event for event in shell.events if event.kind == "background")
    return Entrypoint(is_wrapper, own_command_at, settings=tuple(found), background=background)


def _runs_a_line(words: list[str]) -> bool:
    """Whether it is like `bash -lc`, which takes the command for its script."""
    return bool(SHELL.fullmatch(posixpath.basename(words[0])) and re.fullmatch(r"(--?\w+ )*-\w*c", " ".join(words[1:])))


def _script(image: ExaminedImage, words: list[str]) -> tuple[str, bytes | None, list[str]]:
    """The shell script that these words run, if they run one: its name, its text and its arguments."""
    program, *rest = words
    if SHELL.fullmatch(posixpath.basename(program)):
        options = [rest.pop(0) for _ in range(len(rest)) if rest[0].startswith("-")]
        if not rest:
            return program, None, []
        if any(re.fullmatch(r"-\w*c\w*", option) for option in options):
            return image.entrypoint_source, rest[0].encode(), rest[2:]
        path = image.program(rest[0] if "/" in rest[0] else f"./{rest[0]}")
        return path, image.files.read(path) if path else None, rest[1:]
    path = image.program(program)
    text = image.files.read(path)
    return path, text if re.match(rf"#!.*\b{SHELL.pattern}\b".encode(), text) else None, rest


def _serves(image: ExaminedImage) -> bool:
    """Whether the image says that it is a server: it has a port or a health check."""
    settings = (json.loads(image.oci.config.data).get("config") or {}) if image.oci else {}
    check = settings.get("Healthcheck")
    return bool(settings.get("ExposedPorts") or (isinstance(check, dict) and check.get("Test") not in (None, ["NONE"])))


def entrypoint(image: ExaminedImage) -> Iterator[Finding]:
    found, source = read_entrypoint(image), image.entrypoint_source
    shown = f"The entrypoint ({join(image.runtime.entrypoint)[:200]})"
    fix = f"{ADAPT} removes it, and keeps it as the command `entrypoint`."
    finding = functools.partial(Finding, "entrypoint", fix=fix, runtimes=RUNTIMES)
    if found.own_command_at is not None:
        message = f"{shown} starts something of its own, and your command never runs."
        yield finding("error", message, evidence=tuple(dict.fromkeys(filter(None, [source, found.own_command_at]))))
    elif found.background:
        message = f"{shown} starts {listed(f'`{event.name[:60]}`' for event in found.background)} beside your job."
        yield finding("error", message, evidence=tuple(event.place for event in found.background))
    elif not found.is_wrapper and _serves(image):
        message = f"{shown} starts a server, and your command only becomes its arguments."
        yield finding("error", message, evidence=(source,))
    elif not found.is_wrapper:
        message = f"{shown} is a tool: your command becomes its arguments. pyxis and `apptainer exec` skip it."
        yield finding("warning", message, evidence=(source,))
    if found.settings:
        lost = listed(name for name, _ in found.settings)
        yield finding(
            "warning",
            f"{shown} is skipped by pyxis, `apptainer exec` and `docker exec`, so a job runs without {lost}.",
            fix=f"{ADAPT} bakes what it sets, and removes it.",
            evidence=tuple(dict.fromkeys(place for _, place in found.settings)),
            runtimes=("docker", "pyxis", "apptainer"),
        )
