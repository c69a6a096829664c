"""imgbuild's own sandbox as a runtime, which needs user namespaces and nothing else."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, cast

from imgbuild.convert.recorded import runtime_of
from imgbuild.convert.stacked import open_parts
from imgbuild.launch import Start
from imgbuild.launch.image import LaunchImage, with_config, with_files
from imgbuild.oci.image import DEFAULT_PATH
from imgbuild.runtimes import SCRIPTS, Unavailable, sandbox
from imgbuild.sandbox.namespace import Request

if TYPE_CHECKING:
    from imgbuild.engines.builtin.engine import Builtin
    from imgbuild.run.image import RunImage

HOST_FILES = ("/dev", "/proc", "/sys", "/var/tmp", "/etc/hosts", "/etc/resolv.conf")


def here(source: "RunImage", gpu: str) -> tuple[LaunchImage, Start]:
    if sys.platform != "linux":
        raise Unavailable("it needs Linux")
    found = sandbox.most_capable("namespace")
    if "builtin" in source.engines and found.has_overlay:  # Its layers are unpacked already.
        engine, config = source.in_engine("builtin")
        files, layers = cast("Builtin", engine).overlay(config.digest, source.scratch, with_owners=found.keeps_owners)
        image = with_files(with_config(LaunchImage("engine", config.digest), config), files)
        image.require_shell()
        root, overlay, env = layers.root, layers.overlay, config.runtime.env
    else:
        image, root, overlay = source.converted("sqsh"), source.unpacked("sqsh"), []
        with open_parts(source.parts("sqsh").lower, image.top) as squashfs:
            env = runtime_of(squashfs)[0].env
    request = Request(
        str(root),
        argv=(),
        env={"PATH": DEFAULT_PATH, **env, "IMGBUILD_START_UP": "yes"},
        user=(os.getuid(), os.getgid(), ()),
        mounts=[(path, path, True) for path in HOST_FILES if Path(path).exists()],
        overlay=overlay,
        isolated=False,
    )
    lacks = "NVIDIA's libraries, which Apptainer and enroot bring along" if gpu == "nvidia" else ""
    return image, Start(SCRIPTS / "namespace.sh", str(root), found.command(request, source.scratch), lacks=lacks)
