"""What git knows about a directory. Every answer is "" where it knows nothing."""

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


def tracks(file: Path) -> bool:
    return bool(_ask(file.parent, "ls-files", "--", f":(literal){file.name}"))


def _ask(directory: Path, *words: str) -> str:
    found = (
        process.run(["git", "-C", str(directory), "-c", "core.fsmonitor=", *words], timeout=10)
        if shutil.which("git")
        else None
    )
    return found.text if found and not found.status and found.text.isprintable() else ""
