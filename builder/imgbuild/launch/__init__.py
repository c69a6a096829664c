"""The one value that says how a user's command starts, whatever runs it.

`script.py` writes it into a bash script. The rules that apply it are in `scripts/`, since most of them must wait for
the job's number and for the node. `main.sh` is the place to start reading.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from imgbuild.launch.sweep import Sweep

if TYPE_CHECKING:
    from imgbuild.launch.image import LaunchImage

WHERE_STARTED = Path()  # As a working directory: the one in which the script starts.
GLVND = "/job_glvnd"  # Where glvnd.sh makes its links.
SEED = "/.imgbuild-seed"  # Where seed.sh copies to.


@dataclass(frozen=True)
class Bind:
    source: Path
    target: str  # A relative one is in the directory where the command starts.
    read_only: bool = False


@dataclass(frozen=True)
class Launch:
    """Every path is one of the machine that runs the command."""

    image: "LaunchImage"
    command: Sequence[str]  # With none, a shell.
    workdir: Path | None = WHERE_STARTED  # None for the job's own directory.
    project: Path | None = None  # Copied into the job's own directory.
    subdirectory: str = ""  # Where in the working directory the command starts.
    results: str = ""  # With sbatch's % patterns. Empty for job-N.
    parent: Path | None = None  # Where job-N is made.
    home: Path | None = None  # None for home/ in the job's own directory.
    home_inside: str = ""  # Empty for the same path as outside.
    stage: Path | None = None
    stage_inside: str = ""  # Where in the working directory it appears, besides /dataset.
    binds: Sequence[Bind] = ()
    env: Mapping[str, str | None] = field(default_factory=dict)  # None takes the value from the job's environment,
    fallbacks: Mapping[str, str] = field(default_factory=dict)  # or else from here.
    values_file: Path | None = None  # If the values are to stay out of the script, this file has them.
    # What a command gets of the host's variables. None for all that are not about the host's software.
    context: Mapping[str, str] | None = None
    kept: Path | None = None  # Holds copies of the image's writable directories already, which outlast the command.
    setup: Sequence[str] = ()  # Shell commands for the host.
    keep_caches: bool = False
    interactive: bool = False
    host_mpi: str = ""  # The prefix of the site's MPI, or "auto".
    allow_tcp: bool = False
    # The rest is for `submit`.
    record: Path | None = None  # The directory of the job's record.
    downloads: Path | None = None  # Mounted as ~/.cache.
    sweep: Sweep = field(default_factory=Sweep)
    resume: int | None = None  # How often the job may be queued again,
    resume_signal: str = "USR1"  # after the command has got this.


@dataclass(frozen=True)
class Start:
    """How one runtime starts an image."""

    script: Path  # It has the functions that container.sh lists.
    image: str | Path  # As that script takes it. A Path is a file or directory that every node must have.
    words: Sequence[str] = ()  # For that script.
    env: Mapping[str, str] = field(default_factory=dict)  # For the runtime itself.
    uid: int | None = None  # The user inside the container, if that is another than outside.
    is_plugin: bool = False  # Whether srun itself starts the container.
    top: Path | None = None  # A squashfs that goes over the image's file.
    lacks: str = ""  # What the runtime would need to pass the GPU on.
