"""The directories in which an image's programs expect to write."""

import posixpath
import re
from collections.abc import Iterable, Mapping

LABEL = "imgbuild.writable"
_PATH = re.compile(r"(/(?!\.\.(/|$))[\w.@+-]+)+/?")
# The runtimes or the job mount these themselves.
_MOUNTED = re.compile(r"/(tmp|var/tmp|dataset|tmp_log|final_log)|/(dev|proc|sys)(/.*)?")


def writable_in(labels: Mapping[str, object], volumes: Iterable[str] = ()) -> tuple[str, ...]:
    """Those of the label, and the declared volumes. A directory inside another one is left out."""
    named = [*str(labels.get(LABEL, "")).split(), *volumes]
    paths = dict.fromkeys(posixpath.normpath(path) for path in named if _PATH.fullmatch(path))
    paths = dict.fromkeys(path for path in paths if path != "/" and not _MOUNTED.fullmatch(path))
    return tuple(path for path in paths if not any(path.startswith(f"{other}/") for other in paths))


def with_volumes(labels: Mapping[str, str], volumes: Iterable[str]) -> dict[str, str]:
    """Return the labels, with the volumes added to ours."""
    directories = writable_in(labels, volumes)
    return dict(labels) if directories == writable_in(labels) else {**labels, LABEL: " ".join(directories)}
