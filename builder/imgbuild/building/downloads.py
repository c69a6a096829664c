"""`fetch` steps, downloaded once into the cache under their sha256."""

from __future__ import annotations

import hashlib
from pathlib import Path

from imgbuild import atomic, cache, web
from imgbuild.describe import without_login
from imgbuild.errors import Error
from imgbuild.plan import Fetch
from imgbuild.progress import Progress


def download(step: Fetch, progress: Progress) -> Path:
    path = cache.folder("downloads") / step.sha256
    if path.exists():
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() == step.sha256:
                cache.mark_used(path)
                return path
    shown, at = without_login(step.url), step.origin.at
    digest = hashlib.sha256()
    try:
        with web.Session() as session, session.fetch("GET", step.url) as response:
            if not response.ok:
                raise Error(f"cannot download {shown}: {response.status_code} {response.reason}", at=at)
            length = response.headers.get("Content-Length", "")
            total = int(length) if length.isdigit() else None
            with progress.task(f"Downloading {shown}", total) as task, atomic.replace(path) as out:
                while chunk := response.raw.read(1 << 20):
                    digest.update(chunk)
                    task.advance(out.write(chunk))
                if digest.hexdigest() != step.sha256:
                    raise Error(
                        f"{shown} does not have the sha256 that the recipe states",
                        at=at,
                        details=f"  stated  {step.sha256}\n  actual  {digest.hexdigest()}",
                        advice="Find out why the file differs before you change the recipe.",
                    )
    except web.FAILURES as error:
        advice = f"On a machine without a network, put the file at {path}."
        raise Error(f"cannot download {shown}: {web.reason(error)}", at=at, advice=advice) from error
    return path
