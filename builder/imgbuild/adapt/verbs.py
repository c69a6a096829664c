"""Installs the verbs libraries with an image's own package manager, in a sandbox that has the network."""

import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from imgbuild import shell
from imgbuild.adapt.capture import Written, add_mount_points, run_unpacked
from imgbuild.convert.merged import MergedFiles
from imgbuild.engines.host import host_settings
from imgbuild.plan.verbs import PACKAGES
from imgbuild.progress import Progress
from imgbuild.render.stage import HELPERS
from imgbuild.runtimes import Unavailable, sandbox
from imgbuild.sandbox.namespace import Request
from imgbuild.system import local

KEPT_DIRECTORIES = ("/etc", "/lib", "/lib64", "/usr", "/var/lib")  # Only changes below these go into the image.
NETWORK_FILES = ("/etc/hosts", "/etc/resolv.conf")


def add_verbs(files: MergedFiles, sandbox_name: str, time: int, progress: Progress) -> list[str]:
    """Add the packages' files to `files`, and return their paths. If that fails, doctor's finding stays."""
    try:
        written = _install(files, sandbox.most_capable(sandbox_name), progress)
    except Unavailable as reason:
        progress.warn(f"cannot install the verbs libraries: {reason}")
        return []
    entries = [
        file.entry(files.at(path), time)._replace(path=os.fsencode(path), size=len(file.content or b""))
        for path, file in written.items()
    ]
    files.tree.apply(entries, [None if file.link else file.content for file in written.values()])
    return list(written)


def _install(files: MergedFiles, box: sandbox.Sandbox, progress: Progress) -> dict[str, Written]:
    add_mount_points(files)
    names = [word for manager, packages in PACKAGES for word in (f"--{manager}", *packages)]
    script = (
        "cp --remove-destination /tmp/etc/* /etc/ || :; touch /tmp/started; sh /tmp/install-packages.sh --for-fabric"
    )
    with local.scratch() as scratch:
        (tmp := scratch / "tmp").joinpath("etc").mkdir(parents=True)
        (tmp / "step").write_bytes(host_settings().script(has_secrets=False, is_clean=False))
        shutil.copy(HELPERS / "install-packages.sh", tmp)
        for path in filter(os.path.exists, NETWORK_FILES):
            shutil.copy(path, tmp / "etc")
        env = {} if box.keeps_owners else {"IMGBUILD_ONE_UID": "yes"}
        argv, mounts = ["/bin/sh", "/tmp/step", "system", f"{script} {shell.join(names)}"], [(str(tmp), "/tmp", True)]
        tmp.chmod(0o1777)
        wanted = Request("", argv, env, network=True, mounts=mounts)
        with run_unpacked(files, wanted, [box], progress, doing="Installing the verbs libraries") as (rootfs, result):
            if result.status:
                raise Unavailable(" ".join(result.output.strip().splitlines()[-2:-1]) or result.last_line)
            return dict(_changed(rootfs.directory, files, since=(tmp / "started").stat().st_ctime_ns))


def _changed(root: Path, files: MergedFiles, *, since: int) -> Iterator[tuple[str, Written]]:
    for top in (top for top in KEPT_DIRECTORIES if not Path(f"{root}{top}").is_symlink()):
        for directory, directories, names in os.walk(f"{root}{top}"):
            for outside in (Path(directory, name) for name in (*directories, *names)):
                status, path = outside.lstat(), f"/{outside.relative_to(root)}"
                if status.st_ctime_ns < since or path in NETWORK_FILES:
                    continue
                old = files.at(path)
                is_same_kind = old and old.entry.kind == stat.S_IFMT(status.st_mode)
                mode = old.entry.mode if old and is_same_kind else stat.S_IMODE(status.st_mode)
                if stat.S_ISLNK(status.st_mode):
                    yield path, Written(mode, b"", str(outside.readlink()))
                elif stat.S_ISREG(status.st_mode):
                    yield path, Written(mode, outside.read_bytes())
                elif not old:
                    yield path, Written(mode, None)
