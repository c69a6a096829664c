"""What an image says of how it was made."""

from __future__ import annotations

import json
import re
import shutil
from pathlib import Path

from imgbuild import process
from imgbuild.describe import describe, fingerprint, without_login
from imgbuild.oci.image import digest_of
from imgbuild.oci.reference import parse_reference
from imgbuild.plan import Labels, Plan
from imgbuild.render.lower import scripts

OCI = "org.opencontainers.image."
INPUTS = "imgbuild.inputs"
"""A digest of the plan, of all that it copies, and of imgbuild's own scripts."""
BASE_CONTENTS = "imgbuild.base.contents"
BOOTSTRAPPED = "bootstrapped"
"""Stands for the contents of such a base, which differ at every making."""
SUBSTITUTE = "imgbuild.base.substitutes"
"""On an image whose base was bootstrapped during an outage; it names the base that was meant."""
RECORD_FORMAT = 1


def record(plan: Plan) -> bytes:
    """The resolved recipe, as the image holds it."""
    return json.dumps({"format": RECORD_FORMAT, **describe(plan, portable=True)}, indent=1).encode() + b"\n"


def inputs(recorded: bytes) -> str:
    return fingerprint([digest_of(recorded), *(digest_of(path.read_bytes()) for path in scripts())])


def standard_labels(plan: Plan, tag: str, recorded: bytes, more: dict[str, str]) -> dict[str, str]:
    """A label that the recipe sets is left to it. One that is empty hides the base's."""
    base = parse_reference(plan.pinned(plan.base))
    labels = {
        f"{OCI}title": plan.name,
        f"{OCI}version": tag,
        f"{OCI}base.name": base.repository + (f":{base.tag or 'latest'}" if base.tag or not base.digest else ""),
        f"{OCI}base.digest": base.digest,
        f"{OCI}source": _web_address(_git(plan.recipe.parent, "config", "remote.origin.url")),
        f"{OCI}revision": _git(plan.recipe.parent, "rev-parse", "--verify", "--quiet", "HEAD"),
        INPUTS: inputs(recorded),
        BASE_CONTENTS: "",
        **more,
    }
    own = {name for step in plan.steps if isinstance(step, Labels) for name, _ in step.labels}
    return {name: text for name, text in labels.items() if name not in own}


def _git(folder: Path, *words: str) -> str:
    found = process.run(["git", "-C", str(folder), *words], timeout=10) if shutil.which("git") else None
    return found.text if found and not found.status and found.text.isprintable() else ""


def _web_address(remote: str) -> str:
    """A remote may hold a token, or be a folder on this machine."""
    url = re.sub(r"^(?:ssh://)?[\w.-]+@([\w.-]+)(?::\d+/|[:/])", r"https://\1/", remote)
    return without_login(url).removesuffix(".git") if re.match(r"https?://", url) else ""
