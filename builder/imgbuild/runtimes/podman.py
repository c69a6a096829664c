"""podman."""

import resource
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from imgbuild.launch import Start
from imgbuild.runtimes import oci_cli

if TYPE_CHECKING:
    from imgbuild.launch.image import LaunchImage
    from imgbuild.run.image import RunImage

CDI_DIRECTORIES = ("/etc/cdi", "/var/run/cdi")


def here(source: "RunImage", gpu: str) -> "tuple[LaunchImage, Start]":
    _, config = source.in_engine("podman")
    words = ["podman", "run", "--user=0:0", "--network=host", "--security-opt=label=disable"]
    if sys.platform == "linux":  # By default podman raises these limits, which fails inside a job or a container.
        most = int(Path("/proc/sys/kernel/pid_max").read_text())
        for name, limit in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
            ours = resource.getrlimit(limit)[1]
            words.append(f"--ulimit={name}={ours if 0 < ours < most else most}")
    words += ["--pid=host"]  # As for Docker's --init, which here would need one more package.
    has_toolkit = any(any(Path(directory).glob("*nvidia*")) for directory in CDI_DIRECTORIES)
    nvidia = ["--device=nvidia.com/gpu=all"] if has_toolkit else []
    # It may be able to hold images, and yet not to start them.
    return oci_cli.start(words, config, gpu, nvidia=nvidia, uid=0, always_try=True)
