"""What Docker's and podman's command lines have in common."""

import contextlib
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from imgbuild.errors import Error
from imgbuild.launch import Start
from imgbuild.oci.image import Config
from imgbuild.runtimes import SCRIPTS, Unavailable
from imgbuild.system import cache, process

if TYPE_CHECKING:
    from imgbuild.launch.image import LaunchImage


def start(
    words: Sequence[str], config: Config, gpu: str, *, nvidia: Sequence[str], uid: int | None, always_try: bool
) -> "tuple[LaunchImage, Start]":
    """`words` end with `run` and its options. `nvidia` has those for such a GPU, if they can work here."""
    from imgbuild.launch.image import LaunchImage, with_config, with_listing

    if {"PMI_FD", "PMIX_RANK"} & set(os.environ) and os.environ.get("SLURM_STEP_NUM_TASKS") != "1":
        raise Unavailable("an MPI rank in its containers cannot reach the launcher")
    words = [*words, "--rm", "--pull=never", "--no-healthcheck"]
    listing = None if always_try else cache.read_record("outputs", f"listing {config.digest}")
    listing = listing or _read_listing(words, config)
    image = with_config(LaunchImage("engine", config.digest), config)
    accounts = "\n".join(re.findall(r"(?m)^account (.*)", listing))
    image = with_listing(image, accounts, re.findall(r"(?m)^/.*", listing))
    # MPI and PyTorch need more shared memory than the usual 64 MB. It is only a limit.
    words += ["--interactive", "--shm-size=16g"]
    words += {"nvidia": nvidia, "amd": ["--device=/dev/kfd", "--device=/dev/dri"]}.get(gpu, [])
    lacks = "the NVIDIA Container Toolkit" if gpu == "nvidia" and not nvidia else ""
    return image, Start(SCRIPTS / "oci-cli.sh", config.digest, words, uid=uid, lacks=lacks)


def _read_listing(words: Sequence[str], config: Config) -> str:
    from imgbuild.launch.image import LaunchImage

    found = process.run([*words, "--entrypoint=/bin/sh", config.digest, "-c", (SCRIPTS / "oci-look.sh").read_text()])
    if found.status:
        LaunchImage("engine", config.digest, has_shell="/bin/sh" not in found.output).require_shell()
        raise Unavailable(found.last_line)
    with contextlib.suppress(Error):
        cache.write_record("outputs", f"listing {config.digest}", found.text)
    return found.text
