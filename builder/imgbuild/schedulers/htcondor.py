"""HTCondor: a submit file that carries the job's script.

The container universe would leave the mounts to the pool's administrator.
"""

import os
import re
from dataclasses import replace
from pathlib import Path

from imgbuild import shell
from imgbuild.errors import bad_input
from imgbuild.launch import WHERE_STARTED, script
from imgbuild.launch.command import named_files
from imgbuild.launch.given import absolute
from imgbuild.progress import Progress
from imgbuild.schedulers import SCRIPTS
from imgbuild.schedulers.job import Job

HAS_PLUGINS = False
TRANSFER_SECONDS = 600  # Extra time after the command's own limit, for sending the results back.
MAX_TASKS = 100_000
INPUTS = ("--transfer-input-files", "--transfer_input_files")


def check(job: Job, progress: Progress) -> None:
    resources = job.resources
    if {resources.nodes, resources.ntasks} - {None, "1"}:
        advice = "Ask for --cpus-per-task, and start the ranks with the image's own mpiexec."
        raise bad_input("under HTCondor a job is one task on one node", advice=advice)
    if job.launch.keep_caches:
        raise bad_input("--keep-caches needs Slurm", advice="On a shared filesystem, --home keeps what is under HOME.")
    if resources.partition or ":" in (resources.gpus or ""):
        advice = "Choose machines with --requirements=EXPRESSION, and GPUs with --require-gpus=EXPRESSION."
        raise bad_input("HTCondor has neither partitions nor types of GPU", advice=advice)
    if job.launch.interactive and resources.array:
        raise bad_input("an interactive job takes no --array")


def batch_text(job: Job) -> str:
    lines = ["# Written by `imgbuild job`. Submit it with condor_submit."]
    lines.append(f"# It runs: {ascii(shell.join(job.launch.command))[1:-1]} #")  # A final \ would continue the line.
    return "\n".join([*lines, *(f"{key} = {value}" for key, value in _settings(job).items()), _queue(job)])


def interactive_line(job: Job) -> str:
    call = ["interactive", batch_text(job), shell.join(job.launch.command)]
    text = f"{script.bundle(SCRIPTS / 'htcondor-interactive.sh')}{shell.join(call)}\n"
    return f"{script.packed(text)} {shell.join(['bash', '-c', script.loader()])}"


def _queue(job: Job) -> str:
    if not job.resources.array:
        return "queue"
    numbers = list[int]()
    for part in job.resources.array.partition("%")[0].split(","):
        first, *rest = map(int, re.split("[-:]", part))
        span = range(first, (rest[0] if rest else first) + 1, *rest[1:])
        if not 0 < len(span[: MAX_TASKS + 1]) <= MAX_TASKS - len(numbers):
            raise bad_input(f"under HTCondor, --array takes from 1 to {MAX_TASKS:,} tasks")
        numbers += span
    return f"queue Task in ({', '.join(map(str, dict.fromkeys(numbers)))})"


def _destination(job: Job) -> tuple[Path, str]:
    """Return the directory that HTCondor sends the results to, and their pattern inside it."""
    if not job.launch.results:
        return absolute(os.environ.get("SCRATCH") or "."), ""
    results = Path(job.launch.results)
    fixed = (parent for parent in results.parents if "%" not in str(parent).replace("%%", ""))
    parent = next(parent for parent in fixed if Path(str(parent).replace("%%", "%")).is_dir())
    return Path(str(parent).replace("%%", "%")), str(results.relative_to(parent))


def _with_macros(pattern: str, *, is_array: bool) -> str:
    """Spell a name so that HTCondor makes of it what with_numbers does in the job."""

    def macro(match: re.Match[str]) -> str:
        if match[2] == "j" and is_array:
            return "$(Cluster).$(Task)"
        name = "Cluster" if match[2] != "a" else "Task" if is_array else "Process"
        return "%" if match[2] == "%" else f"$INT({name},%0{match[1]}d)" if match[1] else f"$({name})"

    return re.sub(r"%(\d*)([%jAa])", macro, _checked_path(pattern))


def _own_inputs(job: Job) -> list[Path]:
    """List what a machine without the submit directory gets of it: the script's directory, and what the user names."""
    scripts = (absolute(named.path) for named in named_files(job.launch.command) if named.is_run)
    found = [Path.cwd() / path.relative_to(Path.cwd()).parts[0] for path in scripts if Path.cwd() in path.parents]
    found += (absolute(name.strip()) for name in (job.option(*INPUTS) or "").split(",") if name.strip())
    return [path for path in dict.fromkeys(found) if path != job.launch.stage]


def _settings(job: Job) -> dict[str, str]:
    launch, resources, is_array = job.launch, job.resources, bool(job.resources.array)
    (initial, results), own = _destination(job), _own_inputs(job)
    number = "$(Task)" if is_array else "$(Process)"
    stem = f"job-$(Cluster).{number}"
    sent_back = _with_macros(Path(results).parts[0], is_array=is_array) if results else stem
    inputs = [*(path for path in (launch.image.location, launch.stage) if isinstance(path, Path)), *own]
    if len({path.name for path in inputs} | {sent_back}) <= len(inputs):
        raise bad_input("HTCondor puts the image, --stage and --results into one directory, so their names must differ")
    arguments = [script.loader(), "job", sent_back, "$(Cluster)", number, "$(log)"]
    environment = " ".join([script.packed(_script(job, initial, results, own)), job.option("--environment") or ""])
    settings = {
        "universe": "vanilla",
        "executable": "/bin/bash",
        "transfer_executable": "false",
        "arguments": f'"-c {" ".join(map(_submit_argument, arguments))}"',
        "initialdir": _checked_path(initial),
        "should_transfer_files": "YES",
        "transfer_input_files": ", ".join(map(_checked_path, inputs)),
        "transfer_output_files": sent_back,
        "when_to_transfer_output": "ON_EXIT_OR_EVICT",
        "erase_output_and_error_on_restart": "false",
        "want_graceful_removal": "true",
        "output": f"{stem}.out",
        "error": f"{stem}.err",
        "log": "job-$(Cluster).log",
        "getenv": ", ".join(name for name, value in launch.env.items() if value is None),
        "max_materialize": (resources.array or "").partition("%")[2],
        "requirements": "HasSingularity",
        "request_cpus": resources.cpus_per_task,
        "request_memory": resources.mem and resources.mem.upper(),
        "request_gpus": resources.gpu_count,
        "allowed_execute_duration": resources.seconds and resources.seconds + TRANSFER_SECONDS,
    }
    for option, value in (pair for pair in job.options if pair[0] not in (*INPUTS, "--environment")):
        key = option.lstrip("-").replace("-", "_").lower() if option.startswith("--") else option
        if value is None or key.startswith("-"):
            raise bad_input(f"{option}: HTCondor takes --NAME=VALUE or +ATTRIBUTE=VALUE")
        settings[key] = f"({settings[key]}) && ({value})" if key == "requirements" else value
    settings["environment"] = '"' + re.sub(r' "(.*)"$', r" \1", environment).strip() + '"'
    return {key: str(value) for key, value in settings.items() if value}


def _script(job: Job, initial: Path, results: str, own: list[Path]) -> str:
    """Its arguments are the directory that HTCondor sends back, the two numbers of the job, and its event log."""
    launch, resources, image, required = job.launch, job.resources, job.launch.image, ""
    if resources.array and image.by_digest:
        image = replace(image, location=image.by_digest)
    elif resources.array and image.id:  # HTCondor reads the file only when a task starts, which may be after a rebuild.
        required = script.assignment("required_id", image.id)
    workdir = Path.cwd() if launch.workdir == WHERE_STARTED else launch.workdir
    job = replace(job, launch=replace(launch, image=image, results=results, workdir=workdir))
    has_gpus = resources.gpu_count or any(re.fullmatch(r"(?i)--request.gpus", name) for name, _ in job.options)
    settings = [resources.array or "", str(initial), str(resources.seconds or ""), "yes" if has_gpus else ""]
    call = f'htcondor_job "$2" "$3" "$4" {shell.join([*settings, *(path.name for path in own)])}'
    first = [SCRIPTS / "htcondor-arrival.sh"]
    return required + script.render(job.launch, job.start, SCRIPTS / "htcondor.sh", call, first=first)


def _submit_argument(text: str) -> str:
    return "'" + text.replace("'", "''").replace('"', '""') + "'"


def _checked_path(path: str | Path) -> str:
    if re.search(r'[,"$\x00-\x1f]|\s$|\\$', str(path)):
        raise bad_input(f"a submit file cannot name {path}", advice='Make a link to it with no , " or $ in its name.')
    return str(path)
