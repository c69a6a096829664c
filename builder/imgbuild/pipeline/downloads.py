"""`fetch` steps, downloaded once into the cache under their sha256."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import requests

from imgbuild.errors import Error
from imgbuild.plan import Fetch
from imgbuild.plan.describe import without_credentials
from imgbuild.progress import Progress
from imgbuild.system import cache, web
from imgbuild.system.digests import file_digest
from imgbuild.system.download import Download, WrongDigest, save


def download(step: Fetch, progress: Progress) -> Path:
    """Return the cached file, after downloading it if need be."""
    path, digest = cache.directory("downloads") / step.sha256, f"sha256:{step.sha256}"
    if path.exists() and file_digest(path) == digest:
        cache.mark_used(path)
        return path
    url, at = without_credentials(step.url), step.origin.at

    @contextlib.contextmanager
    def reporting() -> Iterator[None]:
        try:
            yield
        except web.FAILURES as error:
            advice = f"On a machine without a network, put the file at {path}."
            raise Error(f"cannot download {url}: {web.reason(error)}", at=at, advice=advice) from error
        except WrongDigest as found:
            summary = f"{url} does not have the sha256 that the recipe states"
            details = f"  stated  {step.sha256}\n  actual  {str(found).removeprefix('sha256:')}"
            advice = "Find out why the file differs before you change the recipe."
            raise Error(summary, at=at, details=details, advice=advice) from None

    @reporting()  # Also called while saving, where requests' exceptions would be taken for write errors.
    def request(headers: dict[str, str]) -> requests.Response:
        if not (response := session.fetch("GET", step.url, headers=headers)).ok:
            raise Error(f"cannot download {url}: {response.status_code} {response.reason}", at=at)
        return response

    with web.Session() as session, reporting(), contextlib.closing(Download(request, progress.note)) as body:
        with progress.task(f"Downloading {url}", body.size) as task:
            save(body.read, path, digest, task.advance)
        return path
