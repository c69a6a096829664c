"""A stage's files as one plain tree, for machines without overlays.

The tree is kept between builds, with a list of what each file in it is. Before a step, only the files that are not
what the stage needs are replaced. So whatever a killed or failed step has left behind does no harm.
"""

import contextlib
import hashlib
import marshal
import os
import secrets
import stat
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from imgbuild.engines.builtin.changes import Signature, signature
from imgbuild.engines.builtin.snapshot import Snapshot
from imgbuild.oci.files import Files
from imgbuild.oci.members import members_of
from imgbuild.oci.merge import Node
from imgbuild.sandbox.unpack import unpack
from imgbuild.system import cache, local
from imgbuild.system.trees import Nested, flattened


class PlainTree:
    overlay = ()

    def __init__(self, snapshot: Snapshot, scratch: Path, *, with_owners: bool) -> None:
        self._tree, self._with_owners = scratch / "tree", with_owners
        self._name = local.tree_name(f"plain-{'owners' if with_owners else 'bare'}-{snapshot.key(snapshot.base_count)}")
        self.root = self.writable = self._tree / "root"
        self.signatures: dict[bytes, Signature] = {}
        self._prefix = os.fsencode(self.root) + b"/"
        self._size = 0
        self._update(snapshot, self._claim())

    def _claim(self) -> dict[bytes, tuple[bytes, Signature]]:
        """Take the last-used tree that no other step has, or start a new one. Return its list of files."""
        for item in reversed(local.items()):
            with contextlib.suppress(OSError):
                if item.path.name.startswith(self._name):
                    item.path.rename(self._tree)
                    break
        with contextlib.suppress(OSError, ValueError, EOFError):
            return dict(marshal.loads((self._tree / "files").read_bytes()))
        cache.remove_tree(self._tree)
        local.start_tree(self._tree)
        return {}

    def _update(self, snapshot: Snapshot, listed: dict[bytes, tuple[bytes, Signature]]) -> None:
        files = snapshot.files()
        wanted = {os.fsencode(path[1:]): node for path, node in files.walk()}
        identities = {name: _identity(node) for name, node in wanted.items() if node.children is None}
        os.chmod(self.root, 0o755)
        right = set(
            flattened(self._clean(b"", wanted, {n: s for n, (i, s) in listed.items() if identities.get(n) == i}))
        )
        missing = ((f"/{os.fsdecode(name)}", node) for name, node in wanted.items() if name not in right)
        # Under Docker's overlay, a step that writes to one name of a lower layer's file leaves its other names alone.
        unpack(members_of(missing, files.chunks, hard_links=False), self.root, with_owners=self._with_owners)
        for name in identities:
            with contextlib.suppress(PermissionError):  # It is then taken for changed, which costs only space.
                self.signatures[name] = listed[name][1] if name in right else signature(os.lstat(self._prefix + name))
        listed = {name: (identities[name], found) for name, found in self.signatures.items()}
        (self._tree / "files").write_bytes(marshal.dumps(listed))
        self._size = sum(node.entry.size for node in wanted.values())
        self._wait_for_the_clock()

    def _clean(self, prefix: bytes, wanted: dict[bytes, Node[Any]], right: dict[bytes, Signature]) -> Nested[bytes]:
        """Remove what is wrong below a directory, and yield the files that are right."""
        for child in list(os.scandir(self._prefix + prefix)):
            name, status = prefix + child.name, child.stat(follow_symlinks=False)
            if not stat.S_ISDIR(status.st_mode):
                if right.get(name) == signature(status):
                    yield name
                else:
                    os.unlink(child.path)
                continue
            os.chmod(child.path, 0o700)  # Unpacking gives every directory its attributes anew.
            if name not in wanted or wanted[name].children is None:
                cache.remove_tree(Path(os.fsdecode(child.path)))
                continue
            with contextlib.suppress(OSError):
                for attribute in os.listxattr(child.path):
                    if attribute.startswith("user."):
                        os.removexattr(child.path, attribute)
            yield self._clean(name + b"/", wanted, right)

    def _wait_for_the_clock(self) -> None:
        """Some filesystems count whole seconds. A change must get a later time than any file has now."""
        marker = self._tree / "files"
        start = marker.stat().st_ctime_ns
        while marker.stat().st_ctime_ns == start:
            time.sleep(0.001)
            marker.touch()

    def check(self) -> None:
        """The tree is this step's alone."""

    def split_off(self, paths: Iterable[str], before: Files) -> Path | None:
        return None

    def keep(self, upper: Path) -> None:
        """The next step brings the whole tree up to date."""

    def finish(self) -> None:
        local.keep_tree(self._tree, local.root() / f"{self._name}-{secrets.token_hex(4)}", self._size, is_final=False)


def _identity(node: Node[Any]) -> bytes:
    place = (node.content[0].diff_id, *node.content[1:]) if node.content else None
    return hashlib.blake2s(repr((node.entry[1:], place)).encode(), digest_size=16).digest()
