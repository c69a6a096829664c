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

MAX_OPENED = 64 << 20
"""A layer changes a file's mode only by holding all of it again."""


def opened(files: Files, closed: Mapping[str, Node[Any]], written: Mapping[str, Written]) -> dict[str, Written]:
    """These paths after `chmod a+rX`. If the files among them are large, only the directories."""
    fits = sum(node.entry.size for node in closed.values()) <= MAX_OPENED
    found = {}
    for path, node in closed.items():
        mode = node.entry.mode | (0o555 if node.entry.mode & 0o111 or node.children is not None else 0o444)
        if node.children is not None:
            found[path] = Written(mode, None)
        elif fits and files.is_file(path):
            found[path] = Written(mode, written[path].content if path in written else b"".join(files.chunks(node)))
    return found


def new_layer(files: Files, written: Mapping[str, Written], time: int) -> Layer:
    """What was there keeps its owner. Directories above are listed as they were, or an engine would reset their modes."""
    parents = {str(parent) for path in written for parent in PurePosixPath(path).parents[:-1]}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for path in sorted({*parents, *written}):
            member, content = tarfile.TarInfo(path.lstrip("/")), written[path].content if path in written else None
            member.mode, member.mtime = 0o755, time
            if node := files.at(path):
                member.mode, member.uid, member.gid = node.entry.mode, node.entry.uid, node.entry.gid
                member.pax_headers = {os.fsdecode(XATTR + key): os.fsdecode(value) for key, value in node.entry.xattrs}
                if content is not None and content == files.read(path, len(content) + 1) and node.entry.mtime:
                    member.mtime = node.entry.mtime
            member.mode = written[path].mode if path in written else member.mode
            member.type, member.size = tarfile.DIRTYPE if content is None else tarfile.REGTYPE, len(content or b"")
            archive.addfile(member, io.BytesIO(content or b""))
    data = buffer.getvalue()
    return Layer(digest_of(data), lambda: io.BytesIO(data), size=len(data))
