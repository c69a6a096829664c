"""pyxis's importer: `get URI` gives the path of a squashfs, and `release` says that the step is done with it.

Each user has a cache of their own. A step holds its file by a hard link, which pruning respects.
"""

import contextlib
import fcntl
import grp
import hashlib
import os
import pwd
import re
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from imgbuild.errors import Error, bad_input
from imgbuild.oci.reference import DOCKER_HUB, Reference
from imgbuild.progress import Progress
from imgbuild.registry.credentials import Access, Credentials, config_home
from imgbuild.sources import Conversion, Source, engine_name, registry_name
from imgbuild.system import abandoned, cache, local, places, process

DEFAULT_PARENT = "/var/tmp"
HELD_SECONDS = 14 * 86400  # After this, a link is taken for one whose step ended without a release.
DOCKER_HUB_HOSTS = ("auth.docker.io", "registry-1.docker.io", DOCKER_HUB)
NETRC_LINE = re.compile(r"(?m)^machine\s+(\S+)\s+login\s+(\S+)\s+password[ \t]+(.*\S)")


def get(uri: str, progress: Progress) -> Path:
    directory, link = _enter_own_cache(), _link_name()
    user, source = _split_user(uri)
    access = Access()
    if reference := registry_name(source):
        is_insecure = not re.fullmatch(r"(?i)no?|f(alse)?|", os.environ.get("ENROOT_ALLOW_HTTP", ""))
        access = Access(reference.host, is_insecure, given=_enroot_credentials(reference, user))
    elif not engine_name(source):
        raise bad_input(f'"{uri}" starts with none of docker://, dockerd:// and podman://')
    conversion = Conversion(os.environ.get("IMGBUILD_COMPRESSION") or "gzip", access=access)
    (directory / "steps").mkdir(exist_ok=True)
    with cache.pruned_afterwards(progress), _one_at_a_time(directory, source):
        for old in (directory / "steps").iterdir():
            with contextlib.suppress(OSError):
                if old.name == link or abandoned.is_old(old.stat(), HELD_SECONDS):
                    old.unlink()
        try:
            (directory / "steps" / link).hardlink_to(conversion.file(Source(source), "sqsh", progress))
        except FileNotFoundError:  # Another step has pruned it in between.
            (directory / "steps" / link).hardlink_to(conversion.file(Source(source), "sqsh", progress))
    return directory / "steps" / link


def release() -> None:
    with contextlib.suppress(FileNotFoundError):
        (_enter_own_cache() / "steps" / _link_name()).unlink()
        cache.prune(cache.limit())


def _link_name() -> str:
    job, step = os.environ.get("SLURM_JOB_ID", ""), os.environ.get("SLURM_STEP_ID", "")
    if not job.isdigit() or not re.fullmatch(r"[\w-]*", step):
        raise bad_input("SLURM_JOB_ID and SLURM_STEP_ID name no step", advice="pyxis runs this program, on a node.")
    return f"{os.uname().nodename}-{job}.{step}.sqsh"


def _enter_own_cache() -> Path:
    """Point the cache at a directory that only this user can enter, and that no other can move."""
    parent, uid = places.expanded(os.environ.get("IMGBUILD_CACHE") or DEFAULT_PARENT).resolve(), os.geteuid()
    advice = "Set IMGBUILD_CACHE in enroot.conf to a directory of root's with mode 1777, on the node's own disk."
    try:
        parent.mkdir(0o700, parents=True, exist_ok=True)
        if _unsafe_part(parent):  # Such as a group's directory, which the user has chosen for other commands.
            parent = Path(DEFAULT_PARENT).resolve()
        if unsafe := _unsafe_part(parent):
            raise Error(f"cannot keep images in {parent}: other users can replace what is in {unsafe}", advice=advice)
        usual = parent / f"imgbuild-pyxis-{uid}"
        with contextlib.suppress(FileExistsError):
            usual.mkdir(0o700)
        # Anybody may have taken that name first.
        found = usual if _is_private(usual) else next(filter(_is_private, sorted(parent.glob(f"{usual.name}.*"))), None)
        directory = found or Path(tempfile.mkdtemp(prefix=f"{usual.name}.", dir=parent))
    except OSError as error:
        raise Error(f"cannot keep images in {parent}: {error.strerror}", advice=advice) from error
    os.umask(0o077)
    os.environ["IMGBUILD_CACHE"] = str(directory)
    return directory


def _is_private(path: Path) -> bool:
    status = path.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _unsafe_part(path: Path) -> Path | None:
    return next(filter(_others_may_rename_in, (path, *path.parents)), None)


def _others_may_rename_in(directory: Path) -> bool:
    status, writers = directory.stat(), stat.S_IWOTH | stat.S_IWGRP
    with contextlib.suppress(KeyError):
        if grp.getgrgid(status.st_gid).gr_name == pwd.getpwuid(status.st_uid).pw_name:  # The owner's private group.
            writers = stat.S_IWOTH
    is_open = bool(status.st_mode & writers) and not status.st_mode & stat.S_ISVTX
    return is_open or status.st_uid not in (0, os.geteuid())


@contextlib.contextmanager
def _one_at_a_time(directory: Path, source: str) -> Iterator[None]:
    """Let steps that start together wait for one conversion. On a network filesystem, a lock could hang."""
    with (directory / f"lock-{hashlib.sha256(os.fsencode(source)).hexdigest()[:2]}").open("w") as lock:
        if not local.NETWORK_FILESYSTEMS.fullmatch(local.filesystem_of(directory)):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _split_user(uri: str) -> tuple[str | None, str]:
    found = re.fullmatch(r"(docker://)([^/#]+)@(?!sha256:)([^@]*(?:@sha256:\w+)?)", uri)
    return (found[2], found[1] + found[3]) if found else (None, uri)


def _enroot_credentials(reference: Reference, user: str | None) -> Credentials | None:
    """Read enroot's netrc file as enroot does: an entry is one line, and a shell expands a password with a $."""
    path = Path(os.environ.get("ENROOT_CONFIG_PATH") or config_home() / "enroot", ".credentials")
    if not os.access(path, os.R_OK):
        return None
    hosts = DOCKER_HUB_HOSTS if reference.host == DOCKER_HUB else (reference.host, re.sub(r":\d+$", "", reference.host))
    for host, login, password in NETRC_LINE.findall(path.read_text("utf-8-sig", errors="replace")):
        if host in hosts and user in (None, login):
            secret = process.run(["sh", "-c", f"echo {password}"]).text if password[0] == "$" else password.split()[0]
            return Credentials(str(path), login, secret)
    return None
