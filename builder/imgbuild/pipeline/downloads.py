"""`fetch` steps, downloaded once into the cache under their sha256."""

from pathlib import Path

import requests

from imgbuild.errors import Error, afresh_if_stale
from imgbuild.plan import Fetch
from imgbuild.plan.describe import without_credentials
from imgbuild.progress import Progress
from imgbuild.system import cache, web
from imgbuild.system.digests import file_digest
from imgbuild.system.download import WrongDigest, downloading, drain
from imgbuild.system.ranges import Resource


def download(step: Fetch, progress: Progress) -> Path:
    """Return the cached file, after downloading it if need be."""
    path, digest = cache.directory("downloads") / step.sha256, f"sha256:{step.sha256}"
    if path.exists() and file_digest(path) == digest:
        cache.mark_used(path)
        return path
    url, at = without_credentials(step.url), step.origin.own_place

    def request(headers: dict[str, str]) -> requests.Response:
        return session.send_once("GET", step.url, headers=headers)

    def check(response: requests.Response) -> None:
        if not response.ok:
            raise Error(f"cannot download {url}: {response.status_code} {response.reason}", at=at)

    def fetch() -> None:
        with (
            downloading(Resource(request, check, progress.note), digest, to=path, mode=0o666) as body,
            progress.task(f"Downloading {url}", body.size) as task,
        ):
            drain(body, task.advance)

    try:
        with web.Session() as session:
            afresh_if_stale(fetch)
    except web.FAILURES as error:
        advice = f"On a machine without a network, put the file at {path}."
        raise Error(f"cannot download {url}: {web.reason(error)}", at=at, advice=advice) from None
    except WrongDigest as found:
        summary = f"{url} does not have the sha256 that the recipe states"
        details = f"  stated  {step.sha256}\n  actual  {str(found).removeprefix('sha256:')}"
        advice = "Find out why the file differs before you change the recipe."
        raise Error(summary, at=at, details=details, advice=advice) from None
    cache.mark_fetched(path)
    return path
