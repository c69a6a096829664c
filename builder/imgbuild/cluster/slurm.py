"""A job for Slurm: a batch script made of the request's settings and the shipped scripts, or one srun line."""

import re
from collections.abc import Iterator
from pathlib import Path

from imgbuild import shell
from imgbuild.cluster.needs import apptainer_url
from imgbuild.cluster.request import AWKWARD, OWN_DIRECTORIES, Bind, Request
from imgbuild.errors import bad_input
from imgbuild.oci.reference import DOCKER_HUB, Reference

SCRIPTS = Path(__file__).with_name("scripts")
WARNING_SECONDS = 120
HOST_ONLY = "PYTHONPATH PYTHONHOME VIRTUAL_ENV CONDA_PREFIX LD_PRELOAD OPAL_PREFIX BASH_ENV LOADEDMODULES _LMFILES_"
"""Both runtimes let these in, and they name the host's software."""


def batch_script(request: Request) -> str:
    image, lines = request.image, ["#!/bin/bash", "# Written by `imgbuild job`. Submit it with sbatch."]
    lines += (f"#SBATCH {_directive(name, value)}" for name, value in _options(request))
    if not any(name == "--signal" for name, _ in request.options):
        ahead = min(WARNING_SECONDS, (request.resources.seconds or 86400) // 2)
        lines.append(f"#SBATCH --signal=B:USR1@{max(ahead, 1)}")
    binds = [(str(bind.source), bind.target, "ro" if bind.read_only else "rw") for bind in request.binds]
    settings = {
        "image": _name(request),
        "kind": image.kind,
        "mpi": image.mpi or "",
        "gpu": "yes" * _wants_gpu(request),
        "home": str(request.home or ""),
        "stage": str(request.stage or ""),
        "results": str(request.results or ""),
    }
    lists = {
        "binds": [word for bind in binds for word in bind],
        "writable": image.writable,
        "inherited": request.inherited,
        "host_only": [name for name in HOST_ONLY.split() if name not in request.inherited],
        "command": request.inside("TMPDIR=/tmp"),
    }
    lines += ["", *(f"{name}={shell.quote(value)}" for name, value in settings.items())]
    lines += (f"{name}=({shell.join(words)})" for name, words in lists.items())
    if request.runtime == "pyxis":
        lines += (f"export {word}" for word in _gpu_variables(request))
    parts = [(SCRIPTS / f"{name}.sh").read_text() for name in (request.runtime, "slurm")]
    return "\n".join([*lines, *(re.sub(r"(?m)^ *# shellcheck.*\n", "", f"\n{part}").rstrip() for part in parts)])


def interactive_line(request: Request) -> str:
    """Nothing is copied: the directories are mounted from where they are."""
    words = ["srun", *(word for option in _options(request) for word in _words(*option))]
    words += [*[f"--mpi={request.image.mpi}"] * bool(request.image.mpi), "--pty"]
    own = zip((request.stage, request.results, request.results), OWN_DIRECTORIES, strict=True)
    binds = [*(Bind(source, target) for source, target in own if source), *request.binds]
    for path in [*(bind.source for bind in binds), *filter(None, [request.home])]:
        if AWKWARD.search(str(path)):
            raise bad_input(f"one line cannot mount {path}", advice="Make a link to it with a plainer name.")
    mounts = [f"{bind.source}:{bind.target}{':ro' * bind.read_only}" for bind in binds]
    variables = _gpu_variables(request) if request.runtime == "pyxis" else []
    if request.runtime == "pyxis":
        mounts += [f"{request.home}:{request.home}"] * bool(request.home)
        words.append(f"--container-image={_name(request)}")
        words += ["--no-container-remap-root"] * (request.image.mpi == "pmix")
        words += [f"--container-mounts={','.join(mounts)}"] * bool(mounts)
        words += [f"--container-env={','.join(request.inherited)}"] * bool(request.inherited)
        words += request.inside(*[f"HOME={request.home}"] * bool(request.home))
    else:
        words += ["apptainer", "exec", *["--nv"] * _wants_gpu(request), *(f"--bind={mount}" for mount in mounts)]
        words += [*[f"--home={request.home}"] * bool(request.home), *request.image.transport, _name(request)]
        words += request.inside()
    if request.image.mpi == "pmix":
        variables.append("SLURM_PMIX_TMPDIR=/tmp")
    words = ["env", *variables, *words] if variables else words
    making = [str(path) for path in (request.results, request.home) if path]
    return f"{f'mkdir -p {shell.join(making)} && ' * bool(making)}{shell.join(words)}"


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
    """sbatch has a quoting of its own, and ends the line at a bare #."""
    if value is not None and not re.fullmatch(r"[\w%@+=:,./\[\]&|*-]+", value):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return " ".join(_words(name, value))


def _wants_gpu(request: Request) -> bool:
    others = (f"{name}={value}" for name, value in request.options)
    asked = r"(-G|--gpus-per-\w+|--ntasks-per-gpu)=|--(gres|tres-per-task)=.*gpu"
    return request.resources.gpu_count > 0 or any(re.match(asked, option) for option in others)


def _gpu_variables(request: Request) -> list[str]:
    """For enroot's hook, which fails on a node without NVIDIA's tools unless it is told that no GPU is wanted."""
    if not _wants_gpu(request):
        return ["NVIDIA_VISIBLE_DEVICES=void"]
    return ["NVIDIA_VISIBLE_DEVICES=all", *["NVIDIA_DRIVER_CAPABILITIES=compute,utility"] * (not request.image.gpu)]


def _name(request: Request) -> str:
    place = request.image.place
    if not isinstance(place, Reference):
        return str(place)
    if request.runtime == "apptainer":
        return apptainer_url(place)
    return f"{f'{place.host}#' * (place.host != DOCKER_HUB)}{place.path}:{place.version}"
