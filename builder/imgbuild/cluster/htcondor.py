"""A job for HTCondor: one submit file, whose arguments hold the script that starts Apptainer.

The container universe would leave the mounts to the pool's administrator.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from imgbuild import shell
from imgbuild.cluster.needs import apptainer_url
from imgbuild.cluster.request import AWKWARD, Request, absolute
from imgbuild.errors import bad_input
from imgbuild.oci.reference import Reference

TRANSFER_SECONDS = 600
"""How long a job may go on after its command has been stopped."""
ONLY_IN_BATCH = re.compile(r"universe|executable|arguments|initialdir|transfer_\w+|output|error|log")


def submit_file(request: Request) -> str:
    lines = [f"{key} = {value}" for key, value in _settings(request).items()]
    return "\n".join(["# Written by `imgbuild job`. Submit it with condor_submit.", *lines, "queue"])


def interactive_line(request: Request) -> str:
    """HTCondor itself opens the shell, in the container; it takes no command and makes no mounts."""
    if request.command != ("bash",) or request.home or request.results or request.binds or request.env:
        raise bad_input("an interactive job under HTCondor takes no command, --home, --results, --bind or --env")
    place = request.image.place
    settings = {key: value for key, value in _settings(request).items() if not ONLY_IN_BATCH.fullmatch(key)}
    settings["container_image"] = apptainer_url(place) if isinstance(place, Reference) else _text(str(place))
    settings |= {"transfer_input_files": _text(str(request.stage))} if request.stage else {}
    pairs = (f"{key}={value}" for key, value in {"universe": "container", **settings}.items())
    return shell.join(["condor_submit", "-interactive", *pairs])


def _settings(request: Request) -> dict[str, str]:
    _check(request)
    resources, place = request.resources, request.image.place
    parent, name = (request.results.parent, request.results.name) if request.results else (_scratch(), None)
    inputs = [path for path in (place, request.stage) if isinstance(path, Path)]
    if len({path.name for path in inputs} | {name}) <= len(inputs):
        raise bad_input("HTCondor puts the image, --stage and --results into one directory, so their names must differ")
    directory = _text(name) if name else "job-$(Cluster).$(Process)"
    settings = {
        "universe": "vanilla",
        "executable": "/bin/bash",
        "transfer_executable": "false",
        "arguments": f'"-c {_argument(_script(request))} job {_argument(directory)}"',
        "initialdir": parent and _text(str(parent)),
        "should_transfer_files": "YES",
        "transfer_input_files": ", ".join(_text(str(path)) for path in inputs),
        "transfer_output_files": directory,
        "when_to_transfer_output": "ON_EXIT",
        "output": "job-$(Cluster).$(Process).out",
        "error": "job-$(Cluster).$(Process).err",
        "log": "job-$(Cluster).log",
        "getenv": ", ".join(request.inherited),
        "requirements": "HasSingularity",
        "request_cpus": resources.cpus_per_task,
        "request_memory": resources.mem and resources.mem.upper(),
        "request_gpus": resources.gpu_count and str(resources.gpu_count),
        "allowed_execute_duration": resources.seconds and str(resources.seconds + TRANSFER_SECONDS),
    }
    for option, value in request.options:
        key = option.lstrip("-").replace("-", "_").lower() if option.startswith("--") else option
        if value is None or key.startswith("-"):
            raise bad_input(f"{option}: HTCondor takes --NAME=VALUE or +ATTRIBUTE=VALUE")
        settings[key] = f"({settings[key]}) && ({value})" if key == "requirements" else value
    return {key: str(value) for key, value in settings.items() if value}


def _check(request: Request) -> None:
    resources = request.resources
    if request.runtime != "apptainer":
        raise bad_input("pyxis is part of Slurm; under HTCondor the runtime is apptainer")
    if {resources.nodes, resources.ntasks} - {None, "1"}:
        advice = "Ask for --cpus-per-task, and start the ranks with the image's own mpiexec."
        raise bad_input("under HTCondor a job is one task on one node", advice=advice)
    if resources.partition or ":" in (resources.gpus or ""):
        advice = "Choose machines with --requirements=EXPRESSION, and GPUs with --require-gpus=EXPRESSION."
        raise bad_input("HTCondor has neither partitions nor types of GPU", advice=advice)


def _scratch() -> Path | None:
    return absolute(os.environ["SCRATCH"]) if os.environ.get("SCRATCH") else None


def _script(request: Request) -> str:
    """One line of bash. $1 is the directory that HTCondor sends back, which serves as /tmp_log and /final_log."""
    place, stage, own = request.image.place, request.stage, ".imgbuild"
    steps = [f'mkdir -p -- "$1" {own}/home {own}/tmp {own}/dataset', f'ln -s "$PWD/$1" {own}/results']
    if stage:
        steps.append(f"mv {_word(f'./{stage.name}')} {own}/dataset {'-T' * stage.is_dir()}".strip())
    mounts = [f"{own}/results:/tmp_log", f"{own}/results:/final_log", f"{own}/tmp:/tmp"]
    mounts += [f"{own}/dataset:/dataset"] * all(bind.target != "/dataset" for bind in request.binds)
    for number, bind in enumerate(request.binds):
        steps.append(f"ln -s {_words([str(bind.source), f'{own}/{number}'])}")
        mounts.append(f"{own}/{number}:{bind.target}{':ro' * bind.read_only}")
    for number, directory in enumerate(request.image.writable):
        steps.append(f"mkdir {own}/writable{number}")
        mounts.append(f"{own}/writable{number}:{directory}")
    home = "/home/job"
    if request.home:
        steps += [f"rmdir {own}/home", f"mkdir -p {_word(str(request.home))}"]
        steps.append(f"ln -s {_word(str(request.home))} {own}/home")
        home = home if AWKWARD.search(str(request.home)) else str(request.home)
    gpu = request.resources.gpu_count or any(re.fullmatch(r"(?i)--request.gpus", name) for name, _ in request.options)
    words = [*["--nv"] * bool(gpu), *(f"--bind={mount}" for mount in mounts)]
    if isinstance(place, Reference):
        words += [*request.image.transport, apptainer_url(place)]
    else:
        words.append(f"./{place.name}")
    # HTCondor sends nothing back from a job that it has stopped itself.
    limit = f"timeout -k 30 {request.resources.seconds} " * bool(request.resources.seconds)
    # A job may get no PATH, and bash keeps its own default to itself.
    steps.append(f'export PATH APPTAINER_CACHEDIR="$PWD/{own}/cache"')
    start = f'exec {limit}"`command -v apptainer || echo singularity`" exec --home="$PWD"/{own}/home:{_word(home)}'
    return " && ".join([*steps, f"{start} {_words([*words, *request.inside('TMPDIR=/tmp')])}"])


def _words(words: Iterable[str]) -> str:
    return " ".join(map(_word, words))


def _word(text: str) -> str:
    """A word for bash with no quote, $ or line break in it, since a submit file would act on each of those."""
    if re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        return text
    plain = re.compile(rb"[\w @%+=:,./<>|&;*?!~^(){}\[\]-]")
    escaped = (chr(byte) if plain.match(bytes([byte])) else f"\\x{byte:02x}" for byte in os.fsencode(text))
    return f"$'{''.join(escaped)}'"


def _argument(text: str) -> str:
    return "'" + text.replace("'", "''").replace('"', '""') + "'"


def _text(path: str) -> str:
    if re.search(r'[,"$\x00-\x1f]|\s$|\\$', path):
        raise bad_input(f"a submit file cannot name {path}", advice='Make a link to it with no , " or $ in its name.')
    return path
