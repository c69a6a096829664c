"""Writes a squashfs 4.0 filesystem. All numbers are little-endian, and the parts follow in this order:

    superblock        96 bytes
    data              data and fragment blocks (blocks.py)
    inode table       metadata; a directory's inode comes after those of its contents
    directory table   metadata; runs of up to 256 names whose inodes share a metadata block
    fragment table    metadata, then the position of each of its blocks
    id table          the same, for user and group ids
    xattr table       metadata with the pairs, metadata with the sets, then a header and positions
    padding           to a multiple of 4096, which loop devices need

Metadata is a stream cut into 8 KiB blocks, each compressed separately after a 16-bit length. A reference into
it is the position of a block in its table, and an offset in that block once decompressed.
"""

import os
import stat
import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from imgbuild.convert.blocks import NO_TAIL, Inode, Layout
from imgbuild.convert.codec import BLOCK, Codec
from imgbuild.convert.extents import Extent, Target, copying
from imgbuild.errors import Error
from imgbuild.oci.tar import Entry

MAGIC = b"hsqs"
METADATA_BLOCK = 8192
METADATA_UNCOMPRESSED = 0x8000
PADDING = 4096
NONE_32 = 0xFFFFFFFF
NONE_64 = 0xFFFFFFFFFFFFFFFF
NO_XATTRS = 0x0200
UNWRITTEN = -1
ROOT_INODE = 1
MAX_NAMES_IN_RUN = 256
MAX_IDS = 0xFFFF
DOTS_SIZE = 3  # The kernel makes up "." and "..", and counts these bytes for them in a directory's size.
TYPES = {stat.S_IFDIR: 1, stat.S_IFREG: 2, stat.S_IFLNK: 3, stat.S_IFBLK: 4, stat.S_IFCHR: 5, stat.S_IFIFO: 6}
EXTENDED = 7  # Added to a type for the longer inode, which has room for xattrs, link counts and 64-bit sizes.
XATTR_PREFIXES = (b"user.", b"trusted.", b"security.")
BUILDER_XATTRS = (
    b"user.imgbuild-acl.",
    b"trusted.overlay.",
    b"user.overlay.",
    b"user.fuseoverlayfs.",
    b"security.selinux",
)

# magic, inodes, time, block size, fragments, compressor, log2 of the block size, flags, ids, major and minor version,
# root inode, bytes used, then the positions of the id, xattr, inode, directory, fragment and export tables
SUPERBLOCK = struct.Struct("<4sIIIIHHHHHHQQQQQQQQ")
INODE = struct.Struct("<HHHHII")  # type, mode, uid index, gid index, mtime, number
DIRECTORY = struct.Struct("<IIHHI")  # listing's block, links, size, listing's offset, parent
LONG_DIRECTORY = struct.Struct("<IIIIHHI")  # links, size, block, parent, index count, offset, xattrs
DIRECTORY_INDEX = struct.Struct("<III")  # offset in the listing, block, length of the name - 1
FILE = struct.Struct("<IIII")  # start, fragment, offset in it, size
LONG_FILE = struct.Struct("<QQQIIII")  # start, size, bytes in holes, links, fragment, offset, xattrs
LISTING_HEADER = struct.Struct("<III")  # names - 1, inodes' block, first inode number
LISTING_ENTRY = struct.Struct("<HhHH")  # inode's offset, its number from the run's, type, length - 1
FRAGMENT = struct.Struct("<QII")  # start, size word, unused
XATTR_SET = struct.Struct("<QII")  # reference to the pairs, count, size


@dataclass(frozen=True)
class Settings:
    codec: Codec
    time: int  # the filesystem's creation time
    max_mtime: int  # newer files are clamped to this
    keep_owners: bool


class _MetadataWriter:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self.done = bytearray()
        self.open = bytearray()
        self.starts: list[int] = []

    def reference(self) -> int:
        return len(self.done) << 16 | len(self.open)

    def write(self, data: bytes) -> None:
        self.open += data
        while len(self.open) >= METADATA_BLOCK:
            self._close_block()

    def finish(self) -> bytearray:
        if self.open:
            self._close_block()
        return self.done

    def _close_block(self) -> None:
        block = bytes(self.open[:METADATA_BLOCK])
        del self.open[:METADATA_BLOCK]
        packed = self._codec.compress(block)
        self.starts.append(len(self.done))
        if len(packed) < len(block):
            self.done += struct.pack("<H", len(packed)) + packed
        else:
            self.done += struct.pack("<H", len(block) | METADATA_UNCOMPRESSED) + block


def _sorted_children(directory: Inode) -> list[tuple[bytes, Inode]]:
    return sorted((directory.children or {}).items())


class _Tables:
    """It numbers the tree's nodes in place, so a tree can be written only once."""

    def __init__(self, root: Inode, settings: Settings) -> None:
        self.settings = settings
        self.inodes = _MetadataWriter(settings.codec)
        self.listings = _MetadataWriter(settings.codec)
        self.xattr_pairs = _MetadataWriter(settings.codec)
        self.xattr_sets: dict[tuple[tuple[bytes, bytes], ...], tuple[int, bytes]] = {}
        self.ids = {0: 0}
        self.nodes, root.number = [root], ROOT_INODE
        self.extra_links: dict[Inode, int] = {}
        self.directories: list[tuple[Inode, Inode | None]] = []
        pending: list[tuple[Inode, Inode | None]] = [(root, None)]
        while pending:
            directory, parent = pending.pop()
            self.directories.append((directory, parent))
            for _, node in _sorted_children(directory):
                if hasattr(node, "number"):
                    self.extra_links[node] = self.extra_links.get(node, 0) + 1
                    continue
                self.nodes.append(node)
                node.number = len(self.nodes)
                if node.children is not None:
                    pending.append((node, directory))
        self.references = array("q", [UNWRITTEN]) * (len(self.nodes) + 1)  # by inode number
        self.types = bytearray(len(self.nodes) + 1)  # likewise

    def write_tree(self, layout: Layout) -> None:
        for directory, parent in reversed(self.directories):
            children = _sorted_children(directory)
            for _, node in children:
                if self.references[node.number] == UNWRITTEN:
                    self._write_leaf(node, layout)
            self._write_directory(directory, children, parent.number if parent else len(self.nodes) + 1)

    def _write_inode(self, number: int, entry: Entry, body: bytes, extended: bool) -> None:
        settings = self.settings
        uid, gid = (self._id(entry.uid), self._id(entry.gid)) if settings.keep_owners else (0, 0)
        mtime = entry.mtime if 0 <= entry.mtime <= settings.max_mtime else min(max(entry.mtime, 0), settings.max_mtime)
        kind = self.types[number] = TYPES[entry.kind]
        self.references[number] = self.inodes.reference()
        self.inodes.write(INODE.pack(kind + EXTENDED if extended else kind, entry.mode, uid, gid, mtime, number) + body)

    def _write_leaf(self, node: Inode, layout: Layout) -> None:
        entry = node.entry
        links = 1 + self.extra_links.get(node, 0)
        xattrs = self._xattrs(entry.xattrs) if entry.xattrs else NONE_32
        extended = xattrs != NONE_32
        if entry.kind == stat.S_IFREG:
            tail = layout.tails[node.number]
            fragment, offset = (NONE_32, 0) if tail == NO_TAIL else divmod(tail, BLOCK)
            start, words, holes = 0, b"", 0
            if run := layout.blocks.get(node):
                start, holes = run.start, run.words.count(0) * BLOCK
                words = struct.pack(f"<{len(run.words)}I", *run.words)
            extended = extended or links > 1 or holes > 0 or start > NONE_32 or entry.size > NONE_32
            if extended:
                holes = min(holes, max(entry.size - 1, 0))
                body = LONG_FILE.pack(start, entry.size, holes, links, fragment, offset, xattrs)
            else:
                body = FILE.pack(start, fragment, offset, entry.size)
            self._write_inode(node.number, entry, body + words, extended)
            return
        body = struct.pack("<I", links)
        if entry.kind == stat.S_IFLNK:
            body += struct.pack("<I", len(entry.target)) + entry.target
        elif entry.kind != stat.S_IFIFO:
            major, minor = entry.device
            body += struct.pack("<I", (major & 0xFFF) << 8 | minor & 0xFF | (minor & 0xFFF00) << 12)
        self._write_inode(node.number, entry, body + struct.pack("<I", xattrs) if extended else body, extended)

    def _write_directory(self, directory: Inode, children: list[tuple[bytes, Inode]], parent: int) -> None:
        block, offset = len(self.listings.done), len(self.listings.open)
        size = indexed = position = 0
        index: list[bytes] = []
        while position < len(children):
            first_name, first = children[position]
            # One index entry for each metadata block lets a look-up skip to the right one.
            if size - indexed >= METADATA_BLOCK and len(index) < 0xFFFF:
                index.append(DIRECTORY_INDEX.pack(size, len(self.listings.done), len(first_name) - 1) + first_name)
                indexed = size
            number = first.number
            inode_block, names = self.references[number] >> 16, []
            for name, node in children[position : position + MAX_NAMES_IN_RUN]:
                distance = node.number - number
                reference = self.references[number + distance]
                if reference >> 16 != inode_block or not -0x8000 <= distance < 0x8000:
                    break
                entry = LISTING_ENTRY.pack(reference & 0xFFFF, distance, self.types[node.number], len(name) - 1)
                names.append(entry + name)
            run = LISTING_HEADER.pack(len(names) - 1, inode_block, number) + b"".join(names)
            self.listings.write(run)
            size += len(run)
            position += len(names)
        size += DOTS_SIZE
        links = 2 + sum(node.children is not None for _, node in children)
        xattrs = self._xattrs(directory.entry.xattrs)
        if index or size > 0xFFFF or xattrs != NONE_32:
            body = LONG_DIRECTORY.pack(links, size, block, parent, len(index), offset, xattrs)
            self._write_inode(directory.number, directory.entry, body + b"".join(index), extended=True)
        else:
            self._write_inode(
                directory.number, directory.entry, DIRECTORY.pack(block, links, size, offset, parent), extended=False
            )

    def _id(self, number: int) -> int:
        if number not in self.ids and (len(self.ids) == MAX_IDS or not 0 <= number <= NONE_32):
            raise Error(f"a squashfs cannot hold the owner {number}: it takes {MAX_IDS:,} ids of 32 bits")
        return self.ids.setdefault(number, len(self.ids))

    def _xattrs(self, given: tuple[tuple[bytes, bytes], ...]) -> int:
        kept = (pair for pair in given if pair[0].startswith(XATTR_PREFIXES) and len(pair[0]) <= 255)
        pairs = tuple(sorted(pair for pair in kept if not pair[0].startswith(BUILDER_XATTRS)))
        if not pairs:
            return NONE_32
        if pairs not in self.xattr_sets:
            reference = self.xattr_pairs.reference()
            for key, value in pairs:
                prefix, dot, name = key.partition(b".")
                head = struct.pack("<HH", XATTR_PREFIXES.index(prefix + dot), len(name))
                self.xattr_pairs.write(head + name + struct.pack("<I", len(value)) + value)
            size = sum(len(key) + 1 + len(value) for key, value in pairs)
            self.xattr_sets[pairs] = len(self.xattr_sets), XATTR_SET.pack(reference, len(pairs), size)
        return self.xattr_sets[pairs][0]


def write_squashfs(root: Inode, targets: Sequence[Target], settings: Settings, advance: Callable[[int], None]) -> int:
    """Write the same filesystem to every target, and return its size."""
    tables = _Tables(root, settings)
    layout = Layout(tables.nodes, SUPERBLOCK.size)
    (out, base), *others = targets
    with copying(layout.extents, [Target(file, start + SUPERBLOCK.size) for file, start in targets], advance):
        out.seek(base + layout.end)
        layout.write_rest(out, settings.codec)
        tables.write_tree(layout)
        superblock = _append_tables(tables, layout, Target(out, base))
        out.write(bytes((base - out.tell()) % PADDING))
        out.flush()
    size = out.tell() - base
    rest = [Extent(out, base + layout.end, size - layout.end)]
    with copying(rest, [Target(file, start + layout.end) for file, start in others], advance):
        for file, start in targets:
            os.pwrite(file.fileno(), superblock, start)
    return size


def _append_tables(tables: _Tables, layout: Layout, target: Target) -> bytes:
    """Write the tables after the data, and return the superblock."""
    (out, base), settings = target, tables.settings

    def append(data: bytes | bytearray) -> int:
        start = out.tell() - base
        out.write(data)
        return start

    def append_table(data: bytes, header: bytes = b"") -> int:
        table = _MetadataWriter(settings.codec)
        table.write(data)
        start = append(table.finish())
        return append(header + b"".join(struct.pack("<Q", start + block) for block in table.starts))

    inodes_at = append(tables.inodes.finish())
    listings_at = append(tables.listings.finish())
    fragments_at = append_table(b"".join(FRAGMENT.pack(run.start, run.words[0], 0) for run in layout.fragments))
    ids_at = append_table(struct.pack(f"<{len(tables.ids)}I", *tables.ids))
    xattrs_at = NONE_64
    if tables.xattr_sets:
        header = struct.pack("<QII", append(tables.xattr_pairs.finish()), len(tables.xattr_sets), 0)
        xattrs_at = append_table(b"".join(record for _, record in tables.xattr_sets.values()), header)
    return SUPERBLOCK.pack(
        *(MAGIC, len(tables.nodes), min(settings.time, NONE_32), BLOCK, len(layout.fragments)),
        *(settings.codec.squashfs_id, BLOCK.bit_length() - 1, 0 if tables.xattr_sets else NO_XATTRS),
        *(len(tables.ids), 4, 0, tables.references[ROOT_INODE], out.tell() - base),
        *(ids_at, xattrs_at, inodes_at, listings_at, fragments_at, NONE_64),
    )
