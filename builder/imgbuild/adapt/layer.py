"""The one layer that `adapt` adds."""

import io
import os
import tarfile
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from imgbuild.adapt.capture import Written
from imgbuild.oci.files import Files
from imgbuild.oci.image import Layer, digest_of
from imgbuild.oci.merge import Node
from imgbuild.oci.tar import XATTR

MAX_CHMOD_BYTES = 64 << 20  # To change a file's mode, a layer must hold the whole file again.


def made_readable(
    files: Files, nodes: Mapping[str, Node[Any]], written: Mapping[str, Written], *, writable: bool = False
) -> dict[str, Written]:
    """Return these paths as after `chmod a+rX`, or `a+rwX`. Beyond MAX_CHMOD_BYTES, return only the directories."""
    fits = sum(node.entry.size for node in nodes.values()) <= MAX_CHMOD_BYTES
    found = {}
    for path, node in nodes.items():
        mode = node.entry.mode | (0o555 if node.entry.mode & 0o111 or node.children is not None else 0o444)
        mode |= 0o222 if writable else 0
        if node.children is not None:
            found[path] = Written(mode, None)
        elif fits and files.is_file(path):
            found[path] = Written(mode, written[path].content if path in written else b"".join(files.chunks(node)))
    return found


def made_private(files: Files, nodes: Mapping[str, Node[Any]]) -> dict[str, Written]:
    """Return these paths as after `chmod go=`."""
    return {
        path: Written(node.entry.mode & 0o700, None if node.children is not None else b"".join(files.chunks(node)))
        for path, node in nodes.items()
    }


def new_layer(files: Files, written: Mapping[str, Written], time: int) -> Layer:
    """Existing paths keep their owners. Parents are included unchanged, or an engine would reset their modes."""
    parents = {str(parent) for path in written for parent in PurePosixPath(path).parents[:-1]}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for path in sorted({*parents, *written}):
            node = files.at(path)
            new = written.get(path) or Written(node.entry.mode if node else 0o755, None)
            member, content = tarfile.TarInfo(path.lstrip("/")), new.content or b""
            member.type = tarfile.DIRTYPE if new.content is None else tarfile.REGTYPE
            if new.link:
                member.type, member.linkname = tarfile.SYMTYPE, new.link
            member.mode, member.mtime, member.size = new.mode, time, len(content)
            if node:
                member.uid, member.gid = node.entry.uid, node.entry.gid
                member.pax_headers = {os.fsdecode(XATTR + key): os.fsdecode(value) for key, value in node.entry.xattrs}
                if new.content == files.read(path, len(content) + 1):
                    member.mtime = node.entry.mtime or time
            archive.addfile(member, io.BytesIO(content))
    data = buffer.getvalue()
    return Layer(digest_of(data), lambda: io.BytesIO(data), size=len(data))
