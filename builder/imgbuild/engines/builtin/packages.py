"""Downloaded packages, kept between builds under their sha256. install-packages.sh is the other half."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from imgbuild.errors import Error
from imgbuild.system import atomic, cache
from imgbuild.system.digests import file_digest

INSIDE = "/run/imgbuild-packages"


@contextlib.contextmanager
def package_mounts(scratch: Path) -> Iterator[list[tuple[str, str, bool]]]:
    """Yield a step's mounts. The step cannot write to the cache: we copy its downloads there, even if it fails."""
    kept, new = cache.directory("packages"), scratch / "packages"
    (new / "partial").mkdir(parents=True)
    yield [(str(kept), f"{INSIDE}/kept", False), (str(new), f"{INSIDE}/new", True)]
    for path in new.glob("*.deb"):
        if path.is_symlink():
            cache.mark_used(kept / path.readlink().name)
        elif path.is_file():
            name = file_digest(path).removeprefix("sha256:")
            # A full disk only means that the package is downloaded again.
            with (
                contextlib.suppress(Error),
                path.open("rb") as source,
                atomic.replace(kept / name, 0o600, durable=False) as file,
            ):
                shutil.copyfileobj(source, file)
