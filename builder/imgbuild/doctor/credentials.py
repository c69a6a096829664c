"""The rule credentials: keys, tokens and passwords that anyone with the image can read."""

import json
import stat
from collections.abc import Iterator
from typing import Any

from imgbuild.doctor.finding import EVERY_RUNTIME, Finding, listed
from imgbuild.doctor.image import ExaminedImage
from imgbuild.environment.credentials import HEAD, holds_credential, holds_password, is_packaged, is_suspect
from imgbuild.environment.rules import is_secret
from imgbuild.oci.files import Files
from imgbuild.oci.merge import Node


def is_credential_file(files: Files, path: str, node: Node[Any]) -> bool:
    if node.children is not None or is_packaged(path) or node.entry.kind != stat.S_IFREG:
        return False
    return holds_credential(path, next(files.chunks(node), b"")[:HEAD])


def _history_with_passwords(image: ExaminedImage) -> Iterator[str]:
    """Docker records each build argument in the history of the steps that follow it."""
    history = json.loads(image.oci.config.data).get("history") if image.oci else None
    for number, step in enumerate(history if isinstance(history, list) else ()):
        if isinstance(step, dict) and holds_password(str(step.get("created_by")).encode(errors="replace")):
            yield f"config.history[{number}]"


def credentials(image: ExaminedImage) -> Iterator[Finding]:
    """Only files with telling names are read. No finding shows a value."""
    walk = image.files.walk()
    paths = sorted(path for path, node in walk if is_suspect(path) and is_credential_file(image.files, path, node))
    variables = [name for name, value in image.env.items() if len(value) >= 8 and is_secret(name, value)]
    variables = [name for name in variables if "GPG_KEY" not in name]  # Official images name public keys so.
    steps = list(_history_with_passwords(image))
    if names := [*paths, *variables, *steps]:
        message = f"Anyone who can pull the image can read what looks like a credential: {listed(names)}."
        fix = "Revoke it, and build again without it: a later layer cannot delete it. Steps can use `build --secret`."
        evidence = (*paths, *map(image.variable, variables), *steps)
        yield Finding("credentials", "warning", message, fix=fix, evidence=evidence, runtimes=EVERY_RUNTIME)
