"""Debian and Ubuntu bases made with mmdebstrap from the distribution's signed archive, with no registry."""

import contextlib
import re
import shutil
import tarfile
import time
from dataclasses import dataclass
from pathlib import Path

from imgbuild.engines.host import HostSettings
from imgbuild.errors import Error
from imgbuild.oci.image import DEFAULT_PATH, Config, Image, Layer, RuntimeConfig, config_from_document, timestamp
from imgbuild.oci.platform import DEBIAN_NAMES, Platform, native
from imgbuild.oci.reference import Reference
from imgbuild.oci.writer import add_file, write_archive
from imgbuild.progress import Task
from imgbuild.runtimes import Unavailable, sandbox
from imgbuild.sandbox.namespace import Request
from imgbuild.system import cache, local, owners, process
from imgbuild.system.digests import file_digest
from imgbuild.system.subordinate import has_subordinate_ids

LABEL = "imgbuild.base.bootstrapped"
RELEASES = {
    "debian": {"11": "bullseye", "12": "bookworm", "13": "trixie", "14": "forky", "latest": "trixie"},
    "ubuntu": {"20.04": "focal", "22.04": "jammy", "24.04": "noble", "26.04": "resolute"},
}
SLIM = (
    *(f"path-exclude=/usr/share/{directory}/*" for directory in ("doc", "info", "locale", "man")),
    "path-include=/usr/share/doc/*/copyright",
    # update-alternatives fails without the directories that its manual pages would go to.
    "path-include=/usr/share/man/man[1-9]",
)
# mmdebstrap copies the first two from the host. The last keeps packages from starting services in a build.
REPLACED_FILES = {
    "./etc/hostname": (b"localhost\n", 0o644),
    "./etc/resolv.conf": (b"", 0o644),
    "./usr/sbin/policy-rc.d": (b"#!/bin/sh\nexit 101\n", 0o755),
}
HOST_DIRECTORIES = ("/bin", "/etc", "/lib", "/lib64", "/run", "/sbin", "/usr", "/var/lib")
USE_MIRROR = 'cd "$1/etc/apt" && cp sources.list sources.own && sed -i -E "$IMGBUILD_MIRRORS" sources.list'
RESTORE_SOURCES = 'cd "$1/etc/apt" && mv sources.own sources.list'


@dataclass(frozen=True)
class Distribution:
    name: str
    release: str
    slim: bool
    platform: Platform

    @property
    def _tag(self) -> str:
        return f"{self.release}-slim" if self.slim else self.release

    @property
    def reference(self) -> Reference:
        tag = self._tag if self.platform == native() else f"{self._tag}-{self.platform.architecture}"
        return Reference("localhost", f"imgbuild-bootstrap/{self.name}", tag)

    @property
    def archive(self) -> Path:
        return cache.directory("bases") / f"{self.name}-{self._tag}-{self.platform.architecture}.tar"

    def config(self, *diff_ids: str) -> Config:
        runtime = RuntimeConfig({"PATH": DEFAULT_PATH}, cmd=("bash",), labels={LABEL: f"{self.name} {self.release}"})
        step = {"created": timestamp(int(time.time())), "created_by": "imgbuild"}
        document = {"created": step["created"], "config": runtime.document(), "history": [step]}
        rootfs = {"type": "layers", "diff_ids": diff_ids}
        return config_from_document({**self.platform.document(), **document, "rootfs": rootfs})


def distribution_of(base: Reference, platform: Platform) -> Distribution | None:
    """Return what to bootstrap in place of a base, or None if its tag names no known release."""
    name = base.path.rpartition("/")[2]
    releases = RELEASES.get(name, {})
    version = base.version.removesuffix("-slim")
    release = releases.get(version, version)
    if release not in releases.values():
        return None
    return Distribution(name, release, slim=base.version.endswith("-slim"), platform=platform)


def require_mmdebstrap() -> None:
    process.require("mmdebstrap", "--bootstrap", "On Debian and Ubuntu: apt-get install mmdebstrap")


def bootstrap(distribution: Distribution, host: HostSettings, task: Task) -> None:
    """Write the distribution's `archive`, which every engine can load."""
    require_mmdebstrap()
    options = ["--variant=minbase", f"--architectures={DEBIAN_NAMES[distribution.platform.architecture]}"]
    options += ["--components=main,universe"] if distribution.name == "ubuntu" else []
    options += [f"--dpkgopt={rule}" for rule in SLIM] if distribution.slim else []
    options += [f"--setup-hook={USE_MIRROR}", f"--customize-hook={RESTORE_SOURCES}"] if host.mirrors else []
    # mmdebstrap reads none of the host's apt settings, and would write its own into the image.
    env = {**host.variables, "IMGBUILD_MIRRORS": host.mirror_edits}
    for scheme in ("http", "https"):
        if proxy := host.apt_proxies.get(f"Acquire::{scheme}::Proxy"):
            env[f"{scheme}_proxy"] = proxy
    with cache.scratch() as scratch:
        root, layer = scratch / "root.tar", scratch / "layer.tar"
        made = _mmdebstrap([*options, distribution.release], root, env, task)
        if made.status:
            unsigned = re.search(r"NO_PUBKEY|not signed|keyring", made.output)
            advice = f"It needs a current {distribution.name} archive keyring and distro-info-data." if unsigned else ""
            summary = f"mmdebstrap cannot make {distribution.name} {distribution.release}"
            raise Error(summary, details=made.tail, advice=advice)
        _clean(root, layer)
        diff_id = file_digest(layer)
        image = Image(distribution.config(diff_id), (Layer(diff_id, lambda: layer.open("rb")),))
        write_archive(image, distribution.archive, task.advance, [str(distribution.reference)], durable=True)


def _mmdebstrap(arguments: list[str], output: Path, env: dict[str, str], task: Task) -> process.Result:
    """Without subordinate ids it would use fakechroot, which fails on a newer glibc. In our sandbox it is root."""
    box = None
    if not has_subordinate_ids():
        with contextlib.suppress(Unavailable):
            box = sandbox.most_capable("auto")
    if not box or not box.keeps_owners:
        return process.follow(["mmdebstrap", *arguments, str(output)], task.output, env=env)
    program = Path(shutil.which("mmdebstrap") or "").resolve()
    system = [name for name in HOST_DIRECTORIES if Path(name).exists()]
    mounts = [*((name, name, False) for name in system), (str(program.parent), "/program", False)]
    with local.scratch() as scratch:
        for name in (*box.mount_points, "/tmp", *(target for _, target, _ in mounts)):
            (scratch / f"root{name}").mkdir(parents=True)
        argv = [f"/program/{program.name}", "--mode=root", *arguments, "/root.tar"]
        request = Request(str(scratch / "root"), argv, {**env, "PATH": DEFAULT_PATH}, network=True, mounts=mounts)
        if not (made := box.follow(request, task.output, process.Children())).status:
            shutil.move(scratch / "root/root.tar", output, shutil.copyfile)
        return made


def _clean(source: Path, target: Path) -> None:
    with tarfile.open(source) as root, tarfile.open(target, "w") as layer:
        for member in root:
            if member.name not in REPLACED_FILES and not member.name.startswith("./dev/"):
                kept = {key: text for key, text in member.pax_headers.items() if not key.endswith(owners.ATTRIBUTE)}
                member.pax_headers = kept
                layer.addfile(member, root.extractfile(member) if member.isreg() else None)
        for name, (content, mode) in REPLACED_FILES.items():
            add_file(layer, name, content, mode)
