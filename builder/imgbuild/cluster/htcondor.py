"""A job for HTCondor: one submit file, whose arguments hold the script that starts Apptainer.

The container universe would leave the mounts to the pool's administrator.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from imgbuild import shell
from imgbuild.cluster.image import apptainer_url
from imgbuild.cluster.request import UNMOUNTABLE, Request, absolute
from imgbuild.cluster.slurm import SEED, shipped
from imgbuild.errors import bad_input
from imgbuild.oci.reference import Reference

TRANSFER_SECONDS = 600  # Extra time after the command's own limit, for sending the results back.
MAX_TASKS = 100_000
# HTCondor reads the image's file only when a task starts, which may be after a rebuild.
SAME_IMAGE = (
    'if grep -qF "$0" /.singularity.d/labels.json; then echo "job: the image ID is $0" >&2; exec "$@"; fi; '
    'echo "job: the image has been rebuilt since this array was written; it was $0" >&2; exit 1'
)
# condor_ssh_to_job arrives beside the container. This writes ./enter, which starts it again as the job did.
WRITE_ENTER = r"""{ echo '#!/bin/bash'; export -p; echo '(($#)) || set -- sh -c "exec \$(command -v bash || echo sh)"'
printf 'cd %q && exec' "$PWD"; printf ' %q' "${start[@]}" "${variables[@]}"; echo ' "$@"'; } >enter
chmod 700 enter; :"""
ONLY_IN_BATCH = re.compile(r"universe|executable|arguments|initialdir|transfer_\w+|output|error|log")


def submit_file(request: Request) -> str:
    lines = [f"{key} = {value}" for key, value in _settings(request).items()]
    return "\n".join(["# Written by `imgbuild job`. Submit it with condor_submit.", *lines, _queue(request)])


def _queue(request: Request) -> str:
    if not request.resources.array:
        return "queue"
    numbers = list[int]()
    for part in request.resources.array.partition("%")[0].split(","):
        first, *rest = map(int, re.split("[-:]", part))
        span = range(first, (rest[0] if rest else first) + 1, *rest[1:])
        if not 0 < len(span[: MAX_TASKS + 1]) <= MAX_TASKS - len(numbers):
            raise bad_input(f"under HTCondor, --array takes from 1 to {MAX_TASKS:,} tasks")
        numbers += span
    return f"queue Task in ({', '.join(map(str, dict.fromkeys(numbers)))})"


def interactive_line(request: Request) -> str:
    """HTCondor itself opens the shell, in the container; it takes no command and makes no mounts."""
    if request.command != ("bash",) or request.home or request.results or request.binds or request.env:
        raise bad_input("an interactive job under HTCondor takes no command, --home, --results, --bind or --env")
    if request.setup or request.resources.array:
        raise bad_input("an interactive job under HTCondor takes neither --setup nor --array")
    image = request.image.location
    settings = {key: value for key, value in _settings(request).items() if not ONLY_IN_BATCH.fullmatch(key)}
    settings["container_image"] = apptainer_url(image) if isinstance(image, Reference) else _checked_path(image)
    if request.stage:
        settings["transfer_input_files"] = _checked_path(request.stage)
    pairs = (f"{key}={value}" for key, value in {"universe": "container", **settings}.items())
    return shell.join(["condor_submit", "-interactive", *pairs])


def _settings(request: Request) -> dict[str, str]:
    _check(request)
    resources, location = request.resources, request.image.location
    scratch = absolute(os.environ["SCRATCH"]) if os.environ.get("SCRATCH") else None
    parent, name = (request.results.parent, request.results.name) if request.results else (scratch, None)
    inputs = [path for path in (location, request.stage) if isinstance(path, Path)]
    if len({path.name for path in inputs} | {name}) <= len(inputs):
        raise bad_input("HTCondor puts the image, --stage and --results into one directory, so their names must differ")
    stem = "job-$(Cluster).$(Task)" if resources.array else "job-$(Cluster).$(Process)"
    directory = _checked_path(name) if name else stem
    if name and resources.array:  # One directory for each task.
        numbered = re.sub("%[Aj]", "$(Cluster)", directory).replace("%a", "$(Task)")
        directory = numbered if "%a" in name else f"{numbered}-$(Cluster).$(Task)"
    arguments = [_script(request), "job", directory, *(["$(Task)"] if resources.array else [])]
    settings = {
        "universe": "vanilla",
        "executable": "/bin/bash",
        "transfer_executable": "false",
        "arguments": f'"-c {" ".join(map(_submit_argument, arguments))}"',
        "initialdir": parent and _checked_path(parent),
        "should_transfer_files": "YES",
        "transfer_input_files": ", ".join(map(_checked_path, inputs)),
        "transfer_output_files": directory,
        "when_to_transfer_output": "ON_EXIT",
        "output": f"{stem}.out",
        "error": f"{stem}.err",
        "log": "job-$(Cluster).log",
        "getenv": ", ".join(request.inherited),
        "max_materialize": (resources.array or "").partition("%")[2],
        "requirements": "HasSingularity",
        "request_cpus": resources.cpus_per_task,
        "request_memory": resources.mem and resources.mem.upper(),
        "request_gpus": resources.gpu_count,
        "allowed_execute_duration": resources.seconds and resources.seconds + TRANSFER_SECONDS,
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
    if request.keep_caches:
        raise bad_input("--keep-caches needs Slurm", advice="On a shared filesystem, --home keeps what is under HOME.")
    if resources.partition or ":" in (resources.gpus or ""):
        advice = "Choose machines with --requirements=EXPRESSION, and GPUs with --require-gpus=EXPRESSION."
        raise bad_input("HTCondor has neither partitions nor types of GPU", advice=advice)


def _script(request: Request) -> str:
    """One line of bash. $1 is the directory that HTCondor sends back, and $2 the number of an array's task."""
    image, stage, work = request.image, request.stage, ".imgbuild"
    if request.resources.array and image.by_digest:
        image = replace(image, location=image.by_digest)
    location = image.location
    steps = [f'mkdir -p -- "$1" {work}/home {work}/tmp {work}/dataset', f'ln -s "$PWD/$1" {work}/results']
    # A job may start without PATH, and bash does not export its default.
    steps += ["export PATH", *(f"eval {_bash_word(line)}" for line in request.setup)]
    if stage:
        move = f"mv {_bash_word(f'./{stage.name}')} {work}/dataset"
        steps.append(f"{move} -T" if stage.is_dir() else move)
    mounts = [f"{work}/results:/tmp_log", f"{work}/results:/final_log", f"{work}/tmp:/tmp"]
    if all(bind.target != "/dataset" for bind in request.binds):
        mounts.append(f"{work}/dataset:/dataset")
    for number, bind in enumerate(request.binds):
        steps.append(f"ln -s {_bash_word(str(bind.source))} {work}/{number}")
        mounts.append(bind.option(f"{work}/{number}"))
    for directory in image.writable:
        steps.append(f"mkdir -p {work}/writable{directory}")
        if all(bind.target != directory for bind in request.binds):
            mounts.append(f"{work}/writable{directory}:{directory}")
    home_inside = "/home/job"
    if request.home:
        home = str(request.home)
        steps += [f"rmdir {work}/home", f"mkdir -p {_bash_word(home)}", f"ln -s {_bash_word(home)} {work}/home"]
        home_inside = home_inside if UNMOUNTABLE.search(home) else home
    gpu = request.resources.gpu_count or any(re.fullmatch(r"(?i)--request.gpus", name) for name, _ in request.options)
    words = [f"--bind={mount}" for mount in mounts]
    arguments = image.apptainer_arguments if isinstance(location, Reference) else [f"./{location.name}"]
    words += arguments
    steps.append(f'export {{APPTAINER,SINGULARITY}}_CACHEDIR="$PWD/{work}/cache"')
    command = request.command_with_env("TMPDIR=/tmp")
    if request.resources.array:
        steps.append('export ARRAY_TASK_ID="$2"')
        if image.id and isinstance(location, Path):
            command = ["/bin/sh", "-c", SAME_IMAGE, image.id, *command]
    start = f'"`command -v apptainer || echo singularity`" exec --home="$PWD"/{work}/home:{_bash_word(home_inside)}'
    if image.writable:
        seed = [f"--bind={work}/writable:{SEED}", *arguments, "/bin/sh", "-c", shipped("seed"), "seed", *image.writable]
        steps.append(f"{start} {_bash_words(seed)}")
    if gpu:
        start += " `test -e /dev/kfd -a ! -e /dev/nvidiactl && echo --rocm || echo --nv `"
    variables = replace(request, command=("sh",)).command_with_env("TMPDIR=/tmp")[:-1]
    steps += [f"start=({start} {_bash_words(words)})", f"variables=({_bash_words(variables)})"]
    # The time limit is enforced here, because HTCondor sends nothing back from a job that it kills.
    limit = f"timeout -k 30 {request.resources.seconds} " if request.resources.seconds else ""
    steps += [f"eval {_bash_word(WRITE_ENTER)}", f'exec {limit}"${{start[@]}}" {_bash_words(command)}']
    return " && ".join(steps)


def _bash_words(words: Iterable[str]) -> str:
    return " ".join(map(_bash_word, words))


def _bash_word(text: str) -> str:
    """Quote for bash, hex-escaping quotes, $ and line breaks, which a submit file would interpret."""
    if re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        return text
    plain = re.compile(rb"[\w @%+=:,./<>|&;*?!~^(){}\[\]-]")
    escaped = (chr(byte) if plain.match(bytes([byte])) else f"\\x{byte:02x}" for byte in os.fsencode(text))
    return f"$'{''.join(escaped)}'"


def _submit_argument(text: str) -> str:
    return "'" + text.replace("'", "''").replace('"', '""') + "'"


def _checked_path(path: str | Path) -> str:
    if re.search(r'[,"$\x00-\x1f]|\s$|\\$', str(path)):
        raise bad_input(f"a submit file cannot name {path}", advice='Make a link to it with no , " or $ in its name.')
    return str(path)
