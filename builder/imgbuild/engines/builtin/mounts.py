"""A `run` step's mounts, as directories on the node's own disk."""

import contextlib
import fcntl
import hashlib
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from imgbuild import plan as p
from imgbuild.engines.builtin.container import Mount
from imgbuild.engines.builtin.snapshot import Snapshot
from imgbuild.engines.protocol import Job
from imgbuild.errors import Error
from imgbuild.oci.files import Files
from imgbuild.oci.members import members_of
from imgbuild.sandbox.unpack import unpack
from imgbuild.system import cache, local, owners, trees


@contextlib.contextmanager
def step_mounts(
    mounts: Sequence[p.Mount], job: Job, snapshot_of: Callable[[str], Snapshot], *, with_owners: bool
) -> Iterator[list[Mount]]:
    with contextlib.ExitStack() as stack:
        for name in sorted({mount.cache for mount in mounts if mount.cache}):
            # Programs such as apt refuse to share theirs. The scratch directory is local, so it can have locks.
            fcntl.flock(stack.enter_context((local.root() / f"lock-{_key(name)}").open("w")), fcntl.LOCK_EX)
        found = []
        for mount in mounts:
            source = stack.enter_context(local.scratch()) / "mounted"
            if mount.stage:
                _unpack(snapshot_of(mount.stage).files(), mount, source, with_owners=with_owners)
            elif mount.cache:
                source = stack.enter_context(_cache(mount, source.parent, with_owners=with_owners))
            elif mount.secret:
                source.write_bytes(job.secrets[mount.secret])
                _set_owner_and_mode(source, mount, with_owners=with_owners)
            elif mount.ssh:
                source = job.agents[mount.ssh]
            else:
                source.mkdir()
                source.chmod(0o1777)
            found.append((str(source), mount.to, mount.writable or not (mount.stage or mount.secret)))
        yield found


def _unpack(files: Files, mount: p.Mount, target: Path, *, with_owners: bool) -> None:
    if (node := files.find(top := files.realpath(mount.source))) is None:
        raise Error(f"the stage {mount.stage} has no {mount.source}")
    below = files.walk(top) if node.children is not None else ()
    nodes = [
        (f"/{target.name}", node),
        *((f"/{target.name}{path.removeprefix(top.rstrip('/'))}", n) for path, n in below),
    ]
    unpack(members_of(nodes, files.chunks), target.parent, with_owners=with_owners)


def _set_owner_and_mode(path: Path, mount: p.Mount, *, with_owners: bool) -> None:
    if mount.owner and with_owners:
        owners.write(os.fsencode(path), stat.S_IFREG, owners.Mark(*mount.owner))
    path.chmod(mount.effective_mode)


def _key(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:16]


@contextlib.contextmanager
def _cache(mount: p.Mount, scratch: Path, *, with_owners: bool) -> Iterator[Path]:
    """It is kept as one of the unpacked trees, and is pruned with them. Each owner and mode has its own."""
    tree = local.root() / local.tree_name(f"cache-{_key(f'{mount.cache} {mount.owner} {mount.mode}')}")
    local.claim(tree, scratch)
    if not local.is_whole(tree):
        _set_owner_and_mode(local.start_tree(scratch / "tree"), mount, with_owners=with_owners)
        local.keep_tree(scratch / "tree", tree, 0, is_final=False)
    cache.mark_used(tree)
    yield tree / "root"
    with contextlib.suppress(OSError):
        (tree / "size").write_text(str(_size_of(tree)))


def _size_of(tree: Path) -> int:
    entries = (entry for _, listed in trees.directories(str(tree)) for entry in listed)
    return sum(entry.stat(follow_symlinks=False).st_size for entry in entries)


@contextlib.contextmanager
def moved_in(name: str, place: Path | None) -> Iterator[None]:
    """Move a cache into a step's own files, so that the step can link to what it holds, and it takes no more room.

    A step that finds it taken starts an empty one.
    """
    if place is None:
        yield
        return
    tree = local.root() / local.tree_name(f"downloads-{_key(name)}")
    with local.scratch() as scratch:
        with contextlib.suppress(OSError):
            tree.rename(scratch / "old")
            if local.is_whole(scratch / "old"):
                (scratch / "old/root").rename(place)
        yield
        with contextlib.suppress(OSError):
            place.rename(root := local.start_tree(scratch / "new"))
            local.keep_tree(root.parent, tree, _size_of(root))
        cache.remove_tree(place)
