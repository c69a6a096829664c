"""The GitHub workflow that `init --github` writes."""

import json
import os
import re
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from imgbuild.errors import hidden
from imgbuild.progress import Progress
from imgbuild.system import git

WORKFLOW = Path(".github/workflows/images.yml")


def workflow_text(recipe: Path, progress: Progress) -> str:
    """A pull request from a fork gets no variables of the repository, so the file itself says where imgbuild is."""
    text = Path(__file__).with_name(WORKFLOW.name).read_text("utf-8")
    if recipe != Path("imgbuild.yaml"):
        text = text.replace("\nenv:\n", f"\nenv:\n  IMGBUILD_RECIPE: {_quoted(str(recipe))}\n", 1)
    if (requirement := os.environ.get("IMGBUILD_REQUIREMENT") or own_requirement()) and hidden(
        requirement
    ) == requirement:
        return text.replace("IMGBUILD_REQUIREMENT || ''", f"IMGBUILD_REQUIREMENT || {_quoted(requirement)}", 1)
    progress.warn(
        "no public address of this imgbuild is known. Write one between the quotes on the IMGBUILD_REQUIREMENT line "
        f"of {WORKFLOW}, or pull requests from forks will fail."
    )
    return text


def own_requirement() -> str:
    """Return what pip could install this imgbuild from on another machine, or "" if that is unknown."""
    try:
        origin = json.loads(metadata.distribution("imgbuild").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return ""
    url, commit = origin.get("url", ""), origin.get("vcs_info", {}).get("commit_id", "")
    if url.startswith("file:") and ((checkout := Path(unquote(urlsplit(url).path))) / ".git").exists():
        url, commit = git.web_address(checkout), commit or git.revision(checkout)
    url = re.sub(r"^ssh://(?:[\w.-]+@)?([\w.-]+)(?::\d+)?", r"https://\1", url)
    return "" if not re.match(r"https?://", url) else f"git+{url}@{commit}" if commit else url


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
