"""A sandbox on a stage's files, set up as Docker sets up a step's container."""

import contextlib
import os
import posixpath
import stat
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imgbuild.contents import accounts
from imgbuild.engines.builtin.changes import Changes
from imgbuild.engines.builtin.overlay import Overlay
from imgbuild.engines.builtin.plain import PlainTree
from imgbuild.engines.builtin.snapshot import Snapshot
from imgbuild.errors import Error
from imgbuild.oci.files import Files
from imgbuild.oci.image import DEFAULT_PATH
from imgbuild.oci.members import members_of
from imgbuild.oci.merge import Node
from imgbuild.oci.tar import Entry
from imgbuild.runtimes.sandbox import Sandbox, owners_log
from imgbuild.sandbox.namespace import HOSTNAME, Request
from imgbuild.sandbox.unpack import unpack

Mount = tuple[str, str, bool]


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    env: Mapping[str, str]
    workdir: str
    user: str
    network: bool
    may_change_user: bool


class Container:
    """Run `request` in the sandbox. Then read `changes`, if they are wanted, and call `finish`."""

    def __init__(
        self, sandbox: Sandbox, snapshot: Snapshot, command: Command, *, mounts: Sequence[Mount], scratch: Path
    ) -> None:
        self._sandbox, self._snapshot = sandbox, snapshot
        kind = Overlay if sandbox.has_overlay else PlainTree
        self._tree = tree = kind(snapshot, scratch, with_owners=sandbox.keeps_owners)
        self._files = files = snapshot.files()
        account = accounts.account(files, command.user)
        mounts = [*_network_files(scratch), ("/sys", "/sys", False), *mounts]
        mounts = [(source, files.realpath(target), writable) for source, target, writable in mounts]
        points = dict.fromkeys(sandbox.mount_points, True)
        points |= {target: Path(source).is_dir() for source, target, _ in mounts}
        nodes = _with_parents(files, points)
        self._stubs = [path for path in nodes if not files.at(path)]
        nodes |= _with_parents(files, {files.realpath(command.workdir): True})
        directories_and_stubs = (
            (path, node) for path, node in nodes.items() if _is_directory(node) or not files.at(path)
        )
        unpack(members_of(directories_and_stubs, lambda node: ()), tree.writable, with_owners=sandbox.keeps_owners)
        self._new_owner = None if sandbox.keeps_owners else account[:2]
        env = {"PATH": DEFAULT_PATH, **command.env, "HOME": command.env.get("HOME") or account.home}
        env |= {} if sandbox.keeps_owners else {"IMGBUILD_ONE_UID": "yes"}
        self.request = Request(
            str(tree.root),
            list(command.argv),
            env,
            workdir=command.workdir,
            user=account[:3],
            network=command.network,
            mounts=mounts,
            overlay=tree.overlay,
            may_change_user=command.may_change_user,
        )

    def place(self, path: str) -> Path | None:
        """Make a directory that the image lacks, which is no part of the changes, and return where it is."""
        if self._files.find(path := self._files.realpath(path)):
            return None
        nodes = _with_parents(self._files, {path: True})
        self._stubs += (name for name in nodes if not self._files.at(name) and name not in self._stubs)
        unpack(members_of(nodes.items(), lambda node: ()), self._tree.writable, with_owners=self._sandbox.keeps_owners)
        return self._tree.writable / path[1:]

    def changes(self, outputs: Iterable[str]) -> tuple[Changes | None, Changes]:
        """Return those in the directories `outputs`, if they can be a layer of their own, and the rest."""
        self._tree.check()
        for path in reversed(self._stubs):
            stub = self._tree.writable / path[1:]
            # A directory in which the step has put files of its own stays. So does what it has made a link to.
            with contextlib.suppress(OSError):
                if stub.resolve() == self._tree.writable.resolve() / path[1:]:
                    stub.rmdir() if stub.is_dir() else stub.unlink()
        apart = self._tree.split_off(outputs, self._files)
        rest = Changes(self._tree.writable, self._files, self._tree.signatures, self._new_owner)
        return Changes(apart, self._files, None, self._new_owner) if apart else None, rest

    def has_changed(self, paths: Iterable[str]) -> bool:
        """Whether the step may have changed one of these paths, apart from what `changes` has split off."""
        return any(os.path.lexists(self._tree.writable / path[1:]) for path in paths)

    def keep(self, changes: Changes) -> None:
        """Keep the changes unpacked for the next step. They must be the snapshot's last layer by now."""
        self._tree.keep(changes.directory)

    def lost_owners(self) -> str:
        """Say which owner the command has set in vain, if any. Its changes must be in the snapshot by now."""
        if not self._new_owner:
            return ""
        if not self._sandbox.logs_owners:
            return "may have set some"
        log, files = owners_log(self.request), self._snapshot.files()
        for line in filter(None, os.fsdecode(log.read_bytes() if log.exists() else b"").split("\0")):
            *wanted, path = line.split(" ", 2)
            node = files.find(path)
            kept = (node.entry.uid, node.entry.gid) if node else self._new_owner
            if any(int(one) not in (-1, other) for one, other in zip(wanted, kept, strict=True)):
                return f"has set that of {path}" if path else f"has become the user {wanted[0]}"
        return ""

    def finish(self) -> None:
        self._tree.finish()


def _network_files(scratch: Path) -> Iterator[Mount]:
    for name, more in (("hosts", f"\n127.0.0.1 localhost {HOSTNAME}\n"), ("resolv.conf", "")):
        ours = Path("/etc", name)
        (scratch / name).write_bytes((ours.read_bytes() if os.access(ours, os.R_OK) else b"") + more.encode())
        (scratch / name).chmod(0o644)
        yield str(scratch / name), str(ours), False


def _with_parents(files: Files, paths: Mapping[str, bool]) -> dict[str, Node[Any]]:
    """Return a node for each path, which is a directory or not, and for its parents. Missing ones are made up."""
    nodes: dict[str, Node[Any]] = {}

    def add(path: str, is_directory: bool) -> None:
        if path != "/" and path not in nodes:
            add(posixpath.dirname(path), True)
            kind = stat.S_IFDIR if is_directory else stat.S_IFREG
            nodes[path] = node = files.at(path) or Node(Entry(b"", kind, mtime=int(time.time())))
            if _is_directory(node) != is_directory:
                raise Error(f"cannot run a step: the image's {path} is {'not ' if is_directory else ''}a directory")

    for path, is_directory in paths.items():
        add(path, is_directory)
    return nodes


def _is_directory(node: Node[Any]) -> bool:
    return node.children is not None
