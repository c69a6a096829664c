"""What git knows about a directory. Every answer is "" where it knows nothing."""

import os
import re
import shutil
from pathlib import Path

from imgbuild.system import process


def revision(directory: Path) -> str:
    return _ask(directory, "rev-parse", "--verify", "--quiet", "HEAD")


def description(directory: Path) -> str:
    """Return TAG-COUNT-gCOMMIT, for the last tag that holds a number."""
    return _ask(directory, "describe", "--tags", "--long", "--match", "*[0-9]*")


def web_address(directory: Path) -> str:
    """Return the origin as a web URL without credentials, or "" if it is a local path."""
    remote = _ask(directory, "config", "remote.origin.url")
    url = re.sub(r"^(?:ssh://)?[\w.-]+@([\w.-]+)(?::\d+/|[:/])", r"https://\1/", remote)
    return re.sub(r"(?<=//)[^/]*@|\?.*", "", url).removesuffix(".git") if re.match(r"https?://", url) else ""


def changes(directory: Path) -> list[str]:
    """Return git's two letters and the path, relative to this directory, of each file that differs from the commit."""
    prefix = _ask(directory, "rev-parse", "--show-prefix")
    listed = _run(directory, "--no-optional-locks", "status", "--porcelain", "-z", "--no-renames", "--", ".")
    return [f"{line[:3]}{line[3:].removeprefix(prefix) or '.'}" for line in os.fsdecode(listed).split("\0") if line]


def tracks(file: Path) -> bool:
    return bool(_ask(file.parent, "ls-files", "--", f":(literal){file.name}"))


def _ask(directory: Path, *words: str) -> str:
    return text if (text := _run(directory, *words).decode(errors="replace").strip()).isprintable() else ""


def _run(directory: Path, *words: str) -> bytes:
    if not shutil.which("git"):
        return b""
    found = process.run(["git", "-C", str(directory), "-c", "core.fsmonitor=", *words], timeout=10)
    return b"" if found.status else found.stdout
