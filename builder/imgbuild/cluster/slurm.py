"""A job for Slurm: a batch script made of the request's settings and the shipped scripts, or one srun line."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from imgbuild import environment, shell
from imgbuild.cluster.image import apptainer_url
from imgbuild.cluster.request import JOB_DIRECTORIES, UNMOUNTABLE, Bind, Request
from imgbuild.errors import bad_input
from imgbuild.oci.reference import DOCKER_HUB, Reference
from imgbuild.system import process

SCRIPTS = Path(__file__).with_name("scripts")
WARNING_SECONDS = 120
GLVND = "/job_glvnd"  # Where glvnd.sh makes its links.
SEED = "/.imgbuild-seed"  # Where seed.sh copies to.
# For one srun line. Only the node knows which program and which make of GPU it has.
START_APPTAINER = 'exec "$(command -v apptainer || echo singularity)" exec "$@"'
GPU_OPTION = 'if [ -e /dev/kfd ] && [ ! -e /dev/nvidiactl ]; then set -- --rocm "$@"; else set -- --nv "$@"; fi'


def batch_script(request: Request) -> str:
    image, lines = request.image, ["#!/bin/bash", "# Written by `imgbuild job`. Submit it with sbatch."]
    lines += (f"#SBATCH {_directive(name, value)}" for name, value in _options(request))
    if not any(name == "--signal" for name, _ in request.options):
        ahead = min(WARNING_SECONDS, (request.resources.seconds or 86400) // 2)
        lines.append(f"#SBATCH --signal=B:USR1@{max(ahead, 1)}")
    if request.setup:  # These come first, so that they cannot change the variables below.
        failure = '{ echo "job: --setup failed: $line" >&2 && exit 1; }'
        lines += [
            "",
            f"for line in {shell.join(request.setup)}; do",
            f'    eval "$line" || {failure}',
            "done",
            "set +eu",
        ]
    binds = [(str(bind.source), bind.target, "ro" if bind.read_only else "rw") for bind in request.binds]
    settings = {
        "image": _image_name(image.location, request.runtime),
        "kind": image.kind,
        "immutable": "yes" if image.immutable else "",
        "by_digest": _image_name(image.by_digest, request.runtime) if image.by_digest else "",
        "mpi": image.mpi or "",
        "sets_capabilities": "yes" if image.gpu else "",
        "writes": "yes" if image.writable else "",
        "home": str(request.home or ""),
        "stage": str(request.stage or ""),
        "results": results_pattern(request.results) if request.results else "",
        "results_parent": str(request.results_parent or ""),
        "caches": image.name if request.keep_caches else "",
    }
    lists = {
        "binds": [word for bind in binds for word in bind],
        # pyxis can make its own copy of the image writable, which saves a second start. Caches must outlast that copy.
        "writable": image.writable if request.runtime != "pyxis" or request.keep_caches else (),
        "inherited": request.inherited,
        "command": request.command_with_env("TMPDIR=/tmp"),
    }
    lines += ["", *(f"{name}={shell.quote(value)}" for name, value in settings.items())]
    lines += (f"{name}=({shell.join(words)})" for name, words in lists.items())
    lines += [
        "",
        "IFS= read -r -d '' task <<'END'",
        shipped("mpiexec", environment.SCRIPTS),
        shipped("glvnd"),
        shipped("task"),
        "END",
    ]
    lines += ["", "IFS= read -r -d '' seed <<'END'", shipped("seed"), "END"]
    return "\n".join([*lines, *(f"\n{shipped(name)}" for name in (request.runtime, "host", "node", "array", "slurm"))])


def shipped(name: str, directory: Path = SCRIPTS) -> str:
    """Return one of the scripts, without its directions for shellcheck."""
    return re.sub(r"(?m)^ *# shellcheck.*\n", "", (directory / f"{name}.sh").read_text()).rstrip()


def results_pattern(results: Path) -> str:
    """Escape each % in the part of the path that the current directory has given."""
    given = next(parent for parent in (Path.cwd(), *Path.cwd().parents) if results.is_relative_to(parent))
    return str(Path(str(given).replace("%", "%%"), results.relative_to(given)))


def interactive_line(request: Request) -> str:
    """Return an srun command. Nothing is copied to the node: directories are mounted from where they are."""
    if request.is_array or request.keep_caches:
        raise bad_input("an interactive job takes neither --array nor --keep-caches")
    image, home = request.image, request.home
    job_mounts = zip((request.stage, request.results, request.results), JOB_DIRECTORIES, strict=True)
    binds = [*(Bind(source, target) for source, target in job_mounts if source), *request.binds]
    words = ["srun", *(word for option in _options(request) for word in _words(*option))]
    words += [f"--mpi={image.mpi}", "--pty"] if image.mpi else ["--pty"]
    for path in [*(bind.source for bind in binds), home]:
        if path and UNMOUNTABLE.search(str(path)):
            raise bad_input(f"one line cannot mount {path}", advice="Make a link to it with a plainer name.")
    mounts = [bind.option(bind.source) for bind in binds]
    variables = _gpu_variables(request) if request.runtime == "pyxis" else []
    if request.runtime == "pyxis":
        words.append(f"--container-image={_image_name(image.location, request.runtime)}")
        if image.mpi == "pmix":
            words.append("--no-container-remap-root")
        words += ["--container-writable"] if image.writable else []
        if home:
            mounts.append(f"{home}:{home}")
        # enroot's PMI hook would give one task's rank to all tasks of its node.
        per_task = ["PMI_RANK", "PMI_FD"] if image.mpi == "pmi2" else []
        lists = {"--container-mounts": mounts, "--container-env": [*request.inherited, *per_task]}
        words += (f"{option}={','.join(values)}" for option, values in lists.items() if values)
        words += request.command_with_env(f"HOME={home}") if home else request.command_with_env()
    else:
        words += ["sh", "-c", f"{GPU_OPTION}; {START_APPTAINER}" if _wants_gpu(request) else START_APPTAINER, "sh"]
        words += (f"--bind={mount}" for mount in mounts)
        words += ["--writable-tmpfs"] if image.writable else []
        if home:
            words.append(f"--home={home}")
        words += [*image.apptainer_arguments, *request.command_with_env()]
    if image.mpi == "pmix":
        variables.append("SLURM_PMIX_TMPDIR=/tmp")
    elif image.mpi == "pmi2" and not any(name == "HYDRA_LAUNCHER" for name, _ in request.env):
        variables.append("HYDRA_LAUNCHER=fork")
    unset = [name for name in _host_variables(bind.source for bind in binds) if name not in request.inherited]
    if isinstance(image.location, Reference):  # The runtime may need the host's certificates to pull it.
        unset = [name for name in unset if not name.startswith("SSL_CERT_")]
    variables = [*(word for name in unset for word in ("-u", name)), *variables]
    line = shell.join(["env", *variables, *words] if variables else words)
    directories = [str(path) for path in (request.results, home) if path]
    before = [f"eval {shell.quote(command)}" for command in request.setup]
    return " && ".join([*before, *([f"mkdir -p {shell.join(directories)}"] if directories else []), line])


def _host_variables(mounted: Iterable[Path]) -> list[str]:
    """Name those of our own variables that a batch script would unset."""
    script = f'{shipped("host")}\nhost_variables "$PWD" "$@"'
    return process.run(["bash", "-c", script, "bash", *map(str, mounted)]).text.split()


def _options(request: Request) -> Iterator[tuple[str, str | None]]:
    for name, value in request.resources.given().items():
        if name != "gpus" or request.resources.gpu_count:
            yield f"--{name}", value
    for name, other in request.options:
        if name.startswith("+"):
            raise bad_input(f"{name} is an attribute for HTCondor, not an option for Slurm")
        yield name, other


def _words(name: str, value: str | None) -> list[str]:
    return [name] if value is None else [f"{name}={value}"] if name.startswith("--") else [name, value]


def _directive(name: str, value: str | None) -> str:
    """Quote an option by sbatch's own rules, under which a bare # ends the line."""
    if value is not None and not re.fullmatch(r"[\w%@+=:,./\[\]&|*-]+", value):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return " ".join(_words(name, value))


def _wants_gpu(request: Request) -> bool:
    others = (f"{name}={value}" for name, value in request.options)
    asked = r"(-G|--gpus-per-\w+|--ntasks-per-gpu)=|--(gres|tres-per-task)=.*gpu"
    return request.resources.gpu_count > 0 or any(re.match(asked, option) for option in others)


def _gpu_variables(request: Request) -> list[str]:
    """Configure enroot's NVIDIA hook, which fails on a node without NVIDIA's tools unless no GPU is requested."""
    if not _wants_gpu(request):
        return ["NVIDIA_VISIBLE_DEVICES=void"]
    capabilities = [] if request.image.gpu else ["NVIDIA_DRIVER_CAPABILITIES=compute,utility"]
    return ["NVIDIA_VISIBLE_DEVICES=all", *capabilities]


def _image_name(location: Path | Reference, runtime: str) -> str:
    if not isinstance(location, Reference):
        return str(location)
    if runtime == "apptainer":
        return apptainer_url(location)
    name = f"{location.path}:{location.version}"
    return name if location.host == DOCKER_HUB else f"{location.host}#{name}"
