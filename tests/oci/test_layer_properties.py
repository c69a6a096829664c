"""Generated stacks of layers against umoci's result, and generated damage against the readers."""

import contextlib
import json
import shutil

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from imgbuild import Error, Outputs, convert_image, open_source
from imgbuild.convert.merged import open_files
from imgbuild.convert.readback import open_converted
from imgbuild.progress import SILENT
from testbed.layouts import add_blob, blob_path, entry, layout, manifest_of, tar, write_index
from testbed.machine import new_directory, run
from testbed.runtimes import listing, mounted

NAMES = ("a", "b", "c")
PATHS = st.lists(st.sampled_from(NAMES), min_size=1, max_size=3).map(tuple)
CHANGES = st.tuples(
    st.sampled_from(["file", "big", "directory", "link", "twin", "delete", "empty"]), PATHS, st.integers(0, 99)
)


def layer_from(changes):
    """Entries as a builder writes them: whiteouts first, each path once, and after the directories that hold it."""
    whiteouts, entries, written = [], {}, []
    for kind, parts, number in changes:
        path, parents = "/".join(parts), ["/".join(parts[:depth]) for depth in range(1, len(parts))]
        if path in entries or any(name in entries and not entries[name][0].isdir() for name in parents):
            continue
        for name in [*parents, *([path] if kind in ("directory", "empty") else [])]:
            entries.setdefault(name, entry(f"{name}/", mode=0o700 + number % 64))
        if kind in ("delete", "empty"):
            whiteouts.append(
                "/".join([*parts[:-1], f".wh.{parts[-1]}"]) if kind == "delete" else f"{path}/.wh..wh..opq"
            )
        elif kind == "link":
            entries[path] = entry(f"{path} -> elsewhere{number}")
        elif kind == "twin" and written:
            entries[path] = entry(f"{path} => {written[number % len(written)]}")
        elif kind != "directory":
            entries[path] = entry(path, b"%d " % number * (70_000 if kind == "big" else number))
            written.append(path)
    directories = [item for item in entries.values() if item[0].isdir()]
    return [*directories, *whiteouts, *(item for item in entries.values() if not item[0].isdir())]


def convert(directory):
    with open_source(str(directory / "image")) as image:
        convert_image(image, Outputs(sqsh=directory / "out.sqsh"))


def own(root):
    return {path: facts for path, facts in listing(root).items() if path.split("/")[0] in NAMES}


@pytest.mark.testbed
@settings(max_examples=60)
@given(st.lists(st.lists(CHANGES, min_size=1, max_size=8), min_size=2, max_size=4))
def test_any_stack_gives_the_tree_that_umoci_unpacks(stack):
    directory = new_directory("stack")
    layout(directory / "image", [layer_from(changes) for changes in stack])
    convert(directory)
    run("umoci", "raw", "unpack", "--image", f"{directory}/image:latest", directory / "umoci")
    run("unsquashfs", "-d", directory / "unsquashed", directory / "out.sqsh")
    with mounted(directory / "out.sqsh") as root:
        assert own(root) == own(directory / "unsquashed") == own(directory / "umoci")
    shutil.rmtree(directory)


def in_any_order(changes):
    """Entries as no builder would write them: repeated, before their parents, and through links."""
    entries, last_file = [], None
    for kind, parts, number in changes:
        path = "./" * (number % 5 == 0) + "/".join(parts)
        entries += (entry("/".join(parts[:depth]) + "/", mode=0o700 + number % 8) for depth in range(1, number % 4))
        if kind in ("delete", "empty"):
            entries.append("/".join([*parts[:-1], f".wh.{parts[-1]}" if kind == "delete" else ".wh..wh..opq"]))
        elif kind == "twin" and last_file:
            entries.append(f"{path} => {last_file}")
        elif kind in ("link", "directory"):
            entries.append(f"{path} -> /{NAMES[number % 3]}" if kind == "link" else f"{path}/")
        else:
            entries.append(f"{(last_file := path)}={number}")
    return entries


@settings(max_examples=300)
@given(st.lists(st.lists(CHANGES, min_size=1, max_size=10).map(in_any_order), min_size=1, max_size=3))
@example([["a/", "a/b/", "a/b/x=1", "a/b/", "a/b/y=2"]])
@example([["a/", "a/b/", "a/b/x=1"], ["a/", "a/b=file", "a/b/", "a/b/y=2"]])
@example([["a -> /"], ["a/a/", "a/a/b/", "a/a/b/c=1"]])
def test_a_tree_that_is_read_on_demand_is_the_one_that_is_converted(stack):
    def facts(opened):
        try:
            with opened() as files:
                found = ((path, node) for path, node in files.walk() if path[1:2] in NAMES and path[2:3] in ("", "/"))
                return {path: (*node.entry[1:3], node.entry.target, files.read(path)) for path, node in found}
        except Error as error:
            return error.summary.split()[1:3]

    @contextlib.contextmanager
    def on_demand():
        with open_source(str(directory / "image")) as image, open_files(image, SILENT) as files:
            yield files

    def converted():
        convert(directory)
        return open_converted(directory / "out.sqsh")

    directory = new_directory("stack")
    layout(directory / "image", stack)
    assert facts(on_demand) == facts(converted)
    shutil.rmtree(directory)


def converts_or_is_refused(directory):
    """Anything but an Error fails the test, and so does a file that unsquashfs cannot list."""
    with contextlib.suppress(Error):
        convert(directory)
        run("unsquashfs", "-ll", directory / "out.sqsh")
    shutil.rmtree(directory)


HEADERS = tar(
    [
        "d/",
        "d/" + "n" * 120 + "=1",
        "l -> d",
        entry("x=1", pax_headers={"SCHILY.xattr.user.a": "b", "mtime": "1.5", "size": "1"}),
        "h => x",
    ]
)
BYTES = st.sampled_from([b"\0", b"\xff", b"\x80", b"7", b"-", b"/", b"S", b"L", b"x", b"g", b"3", b"inf"])


@pytest.mark.heavy
@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 345), BYTES), min_size=1, max_size=4))
def test_a_layer_with_damaged_headers_never_crashes_the_reader(edits):
    data = bytearray(HEADERS)
    for block, offset, replacement in edits:
        start = block * 512
        is_header = data[start + 257 : start + 262] == b"ustar"
        data[start + offset : start + offset + len(replacement)] = replacement
        if is_header:  # With a right checksum, the damage gets past the first test.
            data[start + 148 : start + 156] = b" " * 8
            data[start + 148 : start + 155] = b"%06o\0" % sum(data[start : start + 512])
    directory = new_directory("damaged")
    layout(directory / "image", [bytes(data)])
    converts_or_is_refused(directory)


JUNK = st.sampled_from(
    [None, True, -1, 1e400, "", "x", "\0", "\ud800", "9999-12-31T23:59:59Z", [], [1], [{}], {}, {"a": 1}]
)
FIELDS = ["config", "layers", "manifests", "rootfs", "created", "os", "architecture", "digest", "size", "mediaType"]


@pytest.mark.heavy
@settings(max_examples=300)
@given(st.sampled_from([*FIELDS, "diff_ids", "Env", "Cmd", "Labels", "WorkingDir"]), JUNK, st.booleans())
def test_a_manifest_or_config_with_junk_never_crashes_the_reader(field, junk, in_config):
    def spoiled(value):
        if isinstance(value, dict):
            return {key: junk if key == field else spoiled(item) for key, item in value.items()}
        return [spoiled(item) for item in value] if isinstance(value, list) else value

    directory = new_directory("junk")
    image = layout(directory / "image", [["a=1"]], {"Env": ["A=1"], "Cmd": ["x"], "Labels": {}, "WorkingDir": "/"})
    manifest = manifest_of(image)
    if in_config:
        config = json.loads(blob_path(image, manifest["config"]).read_text())
        manifest["config"] = add_blob(image, spoiled(config), "config.v1+json")
    else:
        manifest = spoiled(manifest) | ({field: junk} if field == "manifests" else {})
    write_index(image, add_blob(image, manifest, "manifest.v1+json"))
    converts_or_is_refused(directory)
