"""The few files that say what an image holds, for one whose layers only its engine can read cheaply."""

import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from imgbuild.oci.files import Files
from imgbuild.oci.merge import Node, Tree
from imgbuild.oci.tar import Entry

SCRIPT = Path(__file__).with_suffix(".sh")


class Records(Files):
    """What records.sh has printed."""

    def __init__(self, printed: bytes) -> None:
        found = {path: content for path, _, content in (part.partition(b"\n") for part in printed.split(b"\0"))}
        tree: Tree[bytes] = Tree(lambda warning: None)
        tree.apply([Entry(path, stat.S_IFREG) for path in found], found.values())
        super().__init__(tree.root)

    def chunks(self, file: Node[Any]) -> Iterator[bytes]:
        yield cast(bytes, file.content)

    @property
    def pythons(self) -> list[str]:
        """The environments on PATH that have a Python, in PATH's order."""
        directories = dict.fromkeys(self.text("/PATH").split(":"))
        return [name.removesuffix("/bin") for name in directories if self.is_file(f"{name}/python3")]
