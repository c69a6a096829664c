"""The packages in an image, from the records of dpkg, apk, pip and conda."""

import contextlib
import csv
import json
import posixpath
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from packaging.utils import canonicalize_name

from imgbuild.oci.files import Files

MAX_RECORD = 64 << 20


@dataclass(frozen=True)
class Package:
    manager: str
    name: str
    version: str
    prefix: str = ""  # Its environment, for pip and conda.
    needs: tuple[str, ...] = ()
    provides: tuple[str, ...] = ()
    automatic: bool = False  # It is known to be there only as a dependency.
    files: list[str] = field(default_factory=list, compare=False, hash=False)


def _stanzas(text: str) -> Iterator[dict[str, str]]:
    return (dict(re.findall(r"(?m)^([\w-]+): ?(.*)", stanza)) for stanza in text.split("\n\n"))


def dpkg_packages(status: str) -> dict[str, Package]:
    def names(*fields: str) -> tuple[str, ...]:
        return tuple(re.findall(r"(?:^|[,|]) *([\w.+-]+)", ",".join(fields)))

    return {
        found["Package"]: Package(
            "apt",
            found["Package"],
            found.get("Version", ""),
            needs=names(found.get("Depends", ""), found.get("Pre-Depends", "")),
            provides=names(found.get("Provides", "")),
        )
        for found in _stanzas(status)
        if "Package" in found and found.get("Status", "").endswith(" installed")
    }


def reached_from(name: str, packages: Mapping[str, Package]) -> dict[str, str]:
    """Return all that a package needs, directly or not, each with the one that needs it on the shortest way."""
    named = {alias: package for package in packages.values() for alias in package.provides} | dict(packages)
    found, pending = {name: ""}, deque([name])
    while pending:
        package = named.get(current := pending.popleft())
        for needed in (named[other].name for other in (package.needs if package else ()) if other in named):
            if needed not in found:
                found[needed] = current
                pending.append(needed)
    return found


def packages_in(files: Files, paths: Iterator[str]) -> Iterator[Package]:
    """`paths` are all of the image's. Conda's packages come after pip's, since they have pip's records too."""
    yield from _dpkg(files)
    yield from _apk(files)
    records = [path for path in paths if path.endswith(".dist-info") or "/conda-meta/" in path]
    for path in sorted(records, key=lambda path: "/conda-meta/" in path):
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, csv.Error, RecursionError):
            if re.search(r"/conda-meta/[^/]+\.json$", path):
                yield _conda(files, path)
            elif re.search(r"-packages/[^/]+$", path) and files.text(f"{path}/INSTALLER").strip() not in (
                "conda",
                "debian",
            ):
                yield from _pip(files, path)


def _text(files: Files, path: str) -> str:
    return files.read(path, MAX_RECORD).decode(errors="surrogateescape")


def _dpkg(files: Files) -> Iterator[Package]:
    states = _stanzas(_text(files, "/var/lib/apt/extended_states"))
    automatic = {found.get("Package") for found in states if found.get("Auto-Installed") == "1"}
    lists: dict[str, list[str]] = {}
    for path in files.glob("/var/lib/dpkg/info/*.list"):
        lists.setdefault(posixpath.basename(path)[:-5].partition(":")[0], []).extend(_text(files, path).splitlines())
    for name, package in dpkg_packages(_text(files, "/var/lib/dpkg/status")).items():
        yield replace(package, automatic=name in automatic, files=lists.get(name, []))


def _apk(files: Files) -> Iterator[Package]:
    for stanza in _text(files, "/lib/apk/db/installed").split("\n\n"):
        fields, paths = {}, []
        for key, value in re.findall(r"(?m)^(\w):(.*)", stanza):
            fields[key] = value
            paths += [f"/{fields.get('F', '')}/{value}"] if key == "R" else []
        needs, provides = (tuple(re.findall(r"(?:^| )([^ =<>~!]+)", fields.get(key, ""))) for key in "Dp")
        if "P" in fields:
            yield Package("apk", fields["P"], fields.get("V", ""), needs=needs, provides=provides, files=paths)


def _pip(files: Files, path: str) -> Iterator[Package]:
    site, head = posixpath.dirname(path), _text(files, f"{path}/METADATA").partition("\n\n")[0]
    fields, rows = next(_stanzas(head)), list(filter(None, csv.reader(_text(files, f"{path}/RECORD").splitlines())))
    needs = tuple(map(canonicalize_name, re.findall(r"(?m)^Requires-Dist: ([\w.-]+)(?!.*extra ==)", head)))
    if rows:
        paths = [posixpath.normpath(posixpath.join(site, row[0])) for row in rows]
        prefix = re.sub(r"/lib(64)?/python[^/]*/[^/]*$", "", site)
        yield Package("pip", canonicalize_name(fields["Name"]), fields["Version"], prefix, needs, files=paths)


def _conda(files: Files, path: str) -> Package:
    record, prefix = json.loads(_text(files, path)), path.rpartition("/conda-meta/")[0]
    needs = tuple(re.split(r"[ =<>!\[]", spec)[0] for spec in record.get("depends") or ())
    paths = [f"{prefix}/{name}" for name in record.get("files") or ()]
    return Package("conda", str(record["name"]), f"{record['version']}={record['build']}", prefix, needs, files=paths)
