"""The tree that a stack of layers converts to, as the kernel and unsquashfs see it."""

import contextlib
import os
import random
import stat
import struct
import tarfile
import zlib
from pathlib import Path

import pytest

from imgbuild import Outputs, convert_image, open_source
from testbed.layouts import entry, layout
from testbed.machine import imgbuild, new_directory, run, write
from testbed.runtimes import listing, mounted

pytestmark = pytest.mark.usefixtures("work")
ADDED = (".singularity.d", "dev", "etc", "home", "proc", "root", "sys", "tmp", "var")
BLOCK = 128 * 1024
SPARSE = ("0.0", "0.1", "1.0")


@contextlib.contextmanager
def converted(layers, **options):
    directory = new_directory("image")
    with open_source(str(layout(directory, layers))) as image:
        convert_image(image, Outputs(sqsh=directory / "out.sqsh", **options))
    with mounted(directory / "out.sqsh") as root:
        yield root


def own(found):
    return {path: facts for path, facts in found.items() if path.split("/")[0] not in ADDED}


def described(root):
    lines, inodes = [], {}
    for path, (mode, content) in sorted(own(listing(root)).items()):
        first = inodes.setdefault((root / path).lstat().st_ino, path)
        if first != path:
            lines.append(f"{path} => {first}")
        else:
            lines.append({"d": f"{path}/", "l": f"{path} -> {content}"}.get(mode[0]) or f"{path}={content.decode()}")
    return lines


@pytest.mark.parametrize(
    ("layers", "tree"),
    [
        ([["a=1", "d/", "d/x=1"], [".wh.a", "d/.wh.x"]], ["d/"]),
        ([["o/", "o/old=1"], ["o/", "o/new=2", "o/.wh..wh..opq"]], ["o/", "o/new=2"]),
        ([["keep=1"], ["n/", "n/.wh.never", "n/f=1"]], ["keep=1", "n/", "n/f=1"]),
        ([["d/", "d/old=1"], [".wh.d", "d/", "d/new=2"]], ["d/", "d/new=2"]),
        ([["a=one", "b => a"], [".wh.a"]], ["b=one"]),
        ([["a=one", "b => a"], ["a=two"]], ["a=two", "b=one"]),
        ([["a=one"], ["b => a"]], ["a=one", "b => a"]),
        ([["d/", "d/x=1", "e/"], ["d -> e"]], ["d -> e", "e/"]),
        ([["dup=first", "dup=second"]], ["dup=second"]),
        ([["u/", "u/lib/", "lib -> u/lib"], ["lib/new=1"]], ["lib -> u/lib", "u/", "u/lib/", "u/lib/new=1"]),
        ([["e/", "e/x=1", "d -> e"], ["d/", "d/.wh..wh..opq", "d/y=2"]], ["d/", "d/y=2", "e/", "e/x=1"]),
        ([["f=1"], ["f/g=2"]], ["f/", "f/g=2"]),
        ([["../out=1", "/abs=1", "up -> /..", "up/x=1"]], ["abs=1", "out=1", "up -> /..", "x=1"]),
        ([[], ["./", "./empty"]], ["empty="]),
    ],
)
def test_layers_merge_to_the_right_tree(layers, tree):
    with converted(layers) as root:
        assert described(root) == tree


@pytest.mark.testbed
def test_writing_through_a_link_is_reported_and_needs_no_root():
    layout("image", [["u/", "lib -> u", entry("shadow=x", mode=0)], ["lib/new=1"]])
    assert "through the symbolic link /lib" in imgbuild("convert", "image", "--sqsh", "a.sqsh", user=True).stderr
    with mounted("a.sqsh") as root:
        assert listing(root)["shadow"] == ("----------", b"x")


def test_a_directory_keeps_its_mode_when_a_later_layer_omits_it():
    with converted([[entry("scratch/", mode=0o1777)], ["scratch/f=1"]]) as root:
        assert stat.S_IMODE((root / "scratch").stat().st_mode) == 0o1777


def test_no_block_holds_a_deleted_file():
    noise = random.Random(1).randbytes(3 * BLOCK)
    layout("image", [["secret=hunter2", "other=survivor", entry("big", noise)], [".wh.secret", "big=small"]])
    imgbuild("convert", "image", "--sqsh", "a.sqsh")
    data = Path("a.sqsh").read_bytes()
    blocks = [data]
    for start in (position for position, byte in enumerate(data) if byte == 0x78):
        with contextlib.suppress(zlib.error):
            blocks.append(zlib.decompressobj().decompress(data[start:]))
    everything = b"".join(blocks)
    assert b"survivor" in everything
    assert b"hunter2" not in everything and noise[:64] not in everything


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_files_of_every_size_come_back_whole(compression):
    generator = random.Random(2)
    sizes = [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK, 9 * BLOCK + 5, *range(1000, 90_000, 7000)]
    files = {f"noise{size}": generator.randbytes(size) for size in sizes}
    files |= {f"text{size}": (b"%d words " % size * size)[:size] for size in sizes}
    files |= {
        "zeros": bytes(2 * BLOCK),
        "holes": bytes(2 * BLOCK) + b"x" + bytes(2 * BLOCK),
        "twin": files["noise1000"],
    }
    layout("image", [[entry(name, data) for name, data in files.items()], [".wh.text8000"]])
    del files["text8000"]
    imgbuild("convert", "image", "--sqsh", "a.sqsh", "--compression", compression)
    run("unsquashfs", "-d", "unpacked", "a.sqsh")
    with mounted("a.sqsh") as root:
        assert listing(root) == listing("unpacked")
        assert {path: content for path, (_, content) in own(listing(root)).items()} == files


def test_noise_that_repeats_is_still_compressed():
    layout("image", [[entry("weights", random.Random(0).randbytes(9001) * 500)]])
    imgbuild("convert", "image", "--sqsh", "a.sqsh")
    assert Path("a.sqsh").stat().st_size < 9001 * 100


@pytest.mark.testbed
def test_special_files_names_and_attributes_survive():
    capability = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0).decode(errors="surrogateescape")
    xattrs = {"SCHILY.xattr.security.capability": capability, "SCHILY.xattr.user.note": "é"}
    layer = [
        entry("ping=x", mode=0o4755, pax_headers=xattrs, uid=1000, gid=70000),
        entry("marked/", pax_headers={"SCHILY.xattr.user.a": "b", "SCHILY.xattr.trusted.overlay.opaque": "y"}),
        entry("pipe", type=tarfile.FIFOTYPE),
        entry("disk", type=tarfile.BLKTYPE, devmajor=259, devminor=70000),
        entry("dev/null", type=tarfile.CHRTYPE, devmajor=1, devminor=3),
        *("caf\udce9=latin", "n" * 255 + "=long", "far -> " + "t/" * 1000),
    ]
    with converted([layer], keep_owners=True) as root:
        ping = (root / "ping").stat()
        assert (ping.st_mode, ping.st_uid, ping.st_gid, ping.st_mtime) == (0o104755, 1000, 70000, 1_700_000_000)
        assert "cap_net_raw=ep" in run("getcap", root / "ping").stdout
        assert (os.getxattr(root / "ping", "user.note"), os.listxattr(root / "marked")) == ("é".encode(), ["user.a"])
        assert (root / "pipe").is_fifo() and (root / "disk").stat().st_rdev == os.makedev(259, 70000)
        assert not list((root / "dev").iterdir())
        assert ((root / "caf\udce9").read_text(), (root / ("n" * 255)).read_text()) == ("latin", "long")
        assert os.readlink(root / "far") == "t/" * 1000  # noqa: PTH115
    with converted([layer]) as root:
        assert ((root / "ping").stat().st_uid, (root / "ping").stat().st_gid) == (0, 0)


@pytest.mark.testbed
def test_every_name_in_a_huge_directory_can_be_looked_up():
    names = [f"d/file-{number}" for number in range(200_000)]
    with converted([[f"{name}={name}" for name in names]]) as root:
        assert len(list((root / "d").iterdir())) == len(names)
        for name in random.Random(3).sample(names, 2000):
            assert (root / name).read_text() == name


def test_files_with_the_same_content_are_stored_once_and_stay_apart():
    generator = random.Random(4)
    big, small = generator.randbytes(8 * BLOCK), generator.randbytes(BLOCK // 2)
    other = big[:-4] + b"else"
    files = {"a": big, "c": big, "e": other, **{f"small{n}": small for n in range(20)}}
    layout("image", [[entry(name, data) for name, data in files.items()], [entry("d", big), ".wh.a", ".wh.small0"]])
    imgbuild("convert", "image", "--sqsh", "a.sqsh")
    assert Path("a.sqsh").stat().st_size < 17 * BLOCK
    with mounted("a.sqsh") as root:
        assert [(root / name).read_bytes() for name in ("e", "c", "d", "small19")] == [other, big, big, small]
        assert not (root / "c").samefile(root / "d")


@pytest.mark.parametrize("options", ["gnu", "oldgnu", "ustar", "v7", *(f"pax --sparse-version={v}" for v in SPARSE)])
def test_every_format_of_gnu_tar_is_read(options):
    depth = {"v7": 1, "ustar": 3}.get(options, 8)
    directory = Path("tree", *["a-long-name-" * 4] * depth)
    write(directory / "file", "text")
    (directory / "twin").symlink_to("file" if depth < 8 else f"/{directory}/file")
    with (directory / "holes").open("wb") as file:
        for number in range(60):  # More extents than one header, or one record of the map, has room for.
            file.seek(number * 70_000 + 9000)
            file.write(b"%d" % number)
        file.truncate(5_000_000)
    sparse = ["--sparse", "--owner=:3000000", "--mtime=@9000000000"] if depth == 8 else []
    archive = run("tar", *f"--format={options}".split(), *sparse, "-cf", "-", "tree", text=False).stdout
    with converted([archive], keep_owners=True) as root:
        assert listing(root / "tree") == listing("tree")
        assert (root / directory / "file").stat().st_uid == (3_000_000 if sparse else 0)


def test_a_sparse_file_stays_sparse():
    size = (4 << 30) + 5
    with Path("huge").open("wb") as file:
        file.write(b"start")
        file.seek(size - 3)
        file.write(b"end")
    archive = run("tar", "--sparse", "-cf", "-", "huge", text=False).stdout
    with converted([archive]) as root, (root / "huge").open("rb") as file:
        assert (file.read(6), file.seek(-4, os.SEEK_END), file.read()) == (b"start\0", size - 4, b"\0end")
        assert (root / "huge").stat().st_blocks * 512 < 1 << 20
