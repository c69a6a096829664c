"""The rule hidden-files: software in a directory over which runtimes mount another."""

import os
import posixpath
import re
import stat
from collections.abc import Iterator

from imgbuild.doctor.finding import ADAPT, Finding, listed
from imgbuild.doctor.hazards.hazard import MAX_TRIED, Hazard, Repairs, Try, tree_at, with_bits
from imgbuild.doctor.homes import is_private, named_paths
from imgbuild.doctor.image import ExaminedImage
from imgbuild.doctor.startup import SYSTEM_FILES, Startup
from imgbuild.environment import HOME, MOVED

MOUNTED_OVER = ("/tmp", "/var/tmp", "/dev", "/proc", "/sys", "/tmp_log", "/final_log")
MAX_SCRIPT = 1 << 16
# Files that may say where software is, beside the start-up files and the scripts on PATH.
REFERRERS = re.compile(
    rf".*\.(pth|egg-link)|.*/__editable__[^/]*\.py|{HOME}/(values\.sh|options\.sh)|/etc/profile\.d/.*|/\.singularity\.d/env/.*"
    r"|/etc/(ld\.so\.conf\.d/.*|environment)"
)


def _is_mounted_over(path: str) -> bool:
    return f"{path}/".startswith(tuple(f"{directory}/" for directory in MOUNTED_OVER))


def _candidates(image: ExaminedImage) -> list[str]:
    tops = (f"{directory}/{name}" for directory in MOUNTED_OVER for name in image.files.names(directory))
    return [top for top in tops if any(node.entry.size for node in tree_at(image, top).values())]


def _mention_pattern(tops: list[str]) -> re.Pattern[bytes]:
    return re.compile(rb"(?<![\w./-])(%b)(?![\w.-])" % b"|".join(re.escape(os.fsencode(top)) for top in tops))


def _scripts(image: ExaminedImage, startup: Startup, more: tuple[str, ...] = ()) -> Iterator[tuple[str, bytes]]:
    """Yield the text files through which programs are found, and those below `more`."""
    startups = {*SYSTEM_FILES, *(event.file for event in startup.events)}
    on_path = {image.files.realpath(path) for path in f"{image.env['PATH']}:{startup.path}".split(":")}
    on_path -= {"/usr/bin", "/usr/sbin"}
    for path, node in list(image.files.walk()):
        if path in startups or posixpath.dirname(path) in on_path or REFERRERS.fullmatch(path) or path.startswith(more):
            is_small = node.entry.kind == stat.S_IFREG and node.entry.size <= MAX_SCRIPT
            if is_small and b"\0" not in (text := image.files.read(path)):
                yield path, text


def _hidden(image: ExaminedImage, startup: Startup) -> list[str]:
    """Return the entries of MOUNTED_OVER's directories that the rest of the image refers to."""
    if not (tops := _candidates(image)):
        return []
    texts = [text for path, text in _scripts(image, startup) if not path.startswith(tuple(f"{top}/" for top in tops))]
    texts += (os.fsencode(image.files.realpath(path)) for path in filter(None, named_paths(image, startup)))
    links = (path for path, node in list(image.files.walk()) if node.entry.kind == stat.S_IFLNK)
    texts += (os.fsencode(image.files.realpath(path)) for path in links if not _is_mounted_over(path))
    return sorted({os.fsdecode(top) for text in texts for top in _mention_pattern(tops).findall(text)})


def _findings(image: ExaminedImage, startup: Startup) -> Iterator[Finding]:
    if hidden := _hidden(image, startup):
        message = f"The image uses {listed(hidden)}, which a job does not see: another directory is mounted over it."
        fix = f"{ADAPT} copies it to {MOVED}, and points links, variables and scripts there. Or install it under /opt."
        yield Finding("hidden-files", "error", message, fix=fix, evidence=tuple(hidden))


def _repair(repairs: Repairs) -> None:
    image, startup = repairs.image, repairs.startup
    if not (tops := _hidden(image, startup)):
        return
    mention = _mention_pattern(tops)

    def moved(text: bytes) -> bytes:
        return mention.sub(MOVED.encode() + rb"\1", text)

    def moved_text(text: str) -> str:
        return os.fsdecode(moved(os.fsencode(text)))

    for path, node in (pair for top in tops for pair in tree_at(image, top).items()):
        mode = node.entry.mode & 0o700 if is_private(image, path, node) else with_bits(node, 0o444)
        mode &= 0o7777 if node.children is not None else 0o1777  # Nobody gains a setuid program.
        repairs.put(MOVED + path, node.entry._replace(mode=mode), node.content)
    for path, node in list(image.files.walk()):
        if node.entry.kind == stat.S_IFLNK and not _is_mounted_over(path):
            # A relative link may lead into what has moved, or out of it.
            start = posixpath.dirname(path.removeprefix(MOVED))
            target = posixpath.normpath(posixpath.join(start, os.fsdecode(node.entry.target)))
            if moved_text(target) != target or path.startswith(f"{MOVED}/"):
                repairs.put(path, node.entry._replace(target=os.fsencode(moved_text(target))))
    for path, text in _scripts(image, startup, (f"{MOVED}/",)):
        if moved(text) != text and not _is_mounted_over(path) and (node_there := image.files.at(path)):
            repairs.put(path, node_there.entry, moved(text))
    runtime = image.runtime
    repairs.configure(
        env={name: moved_text(value) for name, value in runtime.env.items()},
        entrypoint=tuple(map(moved_text, runtime.entrypoint)),
        cmd=tuple(map(moved_text, runtime.cmd)),
        workdir=moved_text(runtime.workdir),
    )
    repairs.notes.append(f"Copied to {MOVED}, since a job would not see it: {listed(tops)}")


def _checks(image: ExaminedImage, startup: Startup) -> list[Try]:
    moved = [path for directory in MOUNTED_OVER for path in image.files.glob(f"{MOVED}{directory}/*")]
    return [Try("read", path) for path in [*_hidden(image, startup), *moved][:MAX_TRIED]]


HAZARD = Hazard(_findings, _repair, _checks)
