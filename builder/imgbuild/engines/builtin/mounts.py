"""A `run` step's mounts, as directories on the node's own disk."""

import contextlib
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from imgbuild import plan as p
from imgbuild.engines.builtin.container import Mount
from imgbuild.engines.builtin.snapshot import Snapshot
from imgbuild.errors import Error
from imgbuild.oci.files import Files
from imgbuild.oci.members import members_of
from imgbuild.sandbox.unpack import unpack
from imgbuild.system import cache, local

_caches_in_use = threading.Lock()  # Programs such as apt refuse to share theirs.


@contextlib.contextmanager
def step_mounts(
    mounts: Sequence[p.Mount], snapshot_of: Callable[[str], Snapshot], *, with_owners: bool
) -> Iterator[list[Mount]]:
    with contextlib.ExitStack() as stack:
        found = []
        for mount in mounts:
            source = stack.enter_context(local.scratch()) / "mounted"
            if mount.stage:
                _unpack(snapshot_of(mount.stage).files(), mount, source, with_owners=with_owners)
            elif mount.cache:
                source = stack.enter_context(_cache(mount.cache))
            else:
                source.mkdir()
                source.chmod(0o1777)
            found.append((str(source), mount.to, mount.writable or not mount.stage))
        if any(mount.cache for mount in mounts):
            stack.enter_context(_caches_in_use)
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


@contextlib.contextmanager
def _cache(name: str) -> Iterator[Path]:
    """It is kept as one of the unpacked trees, and is pruned with them."""
    tree = local.root() / local.tree_name(f"cache-{hashlib.sha256(name.encode()).hexdigest()[:16]}")
    if not local.is_whole(tree):
        with local.scratch() as scratch:
            local.start_tree(scratch / "tree").chmod(0o777)
            local.keep_tree(scratch / "tree", tree, 0, is_final=False)
    cache.mark_used(tree)
    yield tree / "root"
    with contextlib.suppress(OSError):
        (tree / "size").write_text(str(sum(path.lstat().st_size for path in tree.rglob("*"))))
