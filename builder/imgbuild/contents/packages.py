"""The packages in an image, from the records of dpkg, rpm, apk, pip and conda."""

import contextlib
import csv
import json
import posixpath
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from packaging.utils import canonicalize_name

from imgbuild.contents import rpm
from imgbuild.oci.files import Files

MAX_RECORD = 64 << 20
NOT_FROM_PIP = ("conda", "debian", "rpm")  # Their packages have pip's records too.


@dataclass(frozen=True)
class Package:
    manager: str
    name: str
    version: str
    prefix: str = ""  # Its environment, for pip and conda.
    needs: tuple[str, ...] = ()
    provides: tuple[str, ...] = ()
    automatic: bool = False  # It is known to be there only as a dependency.
    is_local: bool = False  # pip has installed it from a directory or a URL, and not from an index.
    files: list[str] = field(default_factory=list, compare=False, hash=False)


def _stanzas(text: str) -> Iterator[dict[str, str]]:
    return (dict(re.findall(r"(?m)^([\w-]+): ?(.*)", stanza)) for stanza in text.split("\n\n"))


def _dpkg_packages(status: str) -> Iterator[Package]:
    def names(*fields: str) -> tuple[str, ...]:
        return tuple(re.findall(r"(?:^|[,|]) *([\w.+-]+)", ",".join(fields)))

    installed = [stanza for stanza in _stanzas(status) if stanza.get("Status", "").endswith(" installed")]
    native = next((stanza.get("Architecture") for stanza in installed if stanza.get("Package") == "dpkg"), None)
    for stanza in (stanza for stanza in installed if "Package" in stanza):
        is_foreign = native and stanza.get("Architecture", "all") not in ("all", native)
        yield Package(
            "apt",
            stanza["Package"] + (f":{stanza['Architecture']}" if is_foreign else ""),
            stanza.get("Version", ""),
            needs=names(stanza.get("Depends", ""), stanza.get("Pre-Depends", "")),
            provides=names(stanza.get("Provides", "")),
        )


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


def packages_in(files: Files) -> Iterator[Package]:
    """Conda's packages come after pip's, since they have pip's records too."""
    yield from _dpkg(files)
    yield from (package for package in _rpm(files) if package.name != "gpg-pubkey")
    yield from _apk(files)
    records = [path for path, _ in files.walk() if path.endswith(".dist-info") or "/conda-meta/" in path]
    for path in sorted(records, key=lambda path: "/conda-meta/" in path):
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, csv.Error, RecursionError):
            if re.search(r"/conda-meta/[^/]+\.json$", path):
                yield _conda(files, path)
            elif re.search(r"-packages/[^/]+$", path) and _is_from_pip(files, path):
                yield _pip(files, path)


def _is_from_pip(files: Files, path: str) -> bool:
    installer = files.text(f"{path}/INSTALLER").strip()
    return installer not in NOT_FROM_PIP if installer else not path.startswith("/usr/lib")


def _text(files: Files, path: str) -> str:
    return files.read(path, MAX_RECORD).decode(errors="surrogateescape")


def _dpkg(files: Files) -> Iterator[Package]:
    states = _stanzas(_text(files, "/var/lib/apt/extended_states"))
    automatic = {stanza.get("Package") for stanza in states if stanza.get("Auto-Installed") == "1"}
    lists: dict[str, list[str]] = {}
    for path in files.glob("/var/lib/dpkg/info/*.list"):
        lists[posixpath.basename(path).removesuffix(".list")] = _text(files, path).splitlines()
    by_short_name = {name.partition(":")[0]: paths for name, paths in sorted(lists.items(), reverse=True)}
    for package in _dpkg_packages(_text(files, "/var/lib/dpkg/status")):
        paths = lists.get(package.name) or by_short_name.get(package.name, [])
        yield replace(package, automatic=package.name.partition(":")[0] in automatic, files=paths)


def _rpm(files: Files) -> Iterator[Package]:
    for name, _, version in (line.partition(" ") for line in files.text("/rpm").splitlines()):  # From records.sh.
        yield Package("rpm", name, version)
    for header in rpm.headers(files):
        epoch = "".join(f"{number}:" for number in header[rpm.EPOCH])
        name, version, release, architecture = ("".join(header[tag]) for tag in rpm.NAMING)
        paths = [
            header[rpm.DIRECTORIES][index] + last
            for index, last in zip(header[rpm.INDEXES], header[rpm.NAMES], strict=False)
        ]
        needs, provides = tuple(header[rpm.REQUIRES]), tuple(header[rpm.PROVIDES])
        yield Package("rpm", name, f"{epoch}{version}-{release}.{architecture}", "", needs, provides, files=paths)


def _apk(files: Files) -> Iterator[Package]:
    for stanza in _text(files, "/lib/apk/db/installed").split("\n\n"):
        fields, paths = {}, []
        for key, value in re.findall(r"(?m)^(\w):(.*)", stanza):
            fields[key] = value
            paths += [f"/{fields.get('F', '')}/{value}"] if key == "R" else []
        needs, provides = (tuple(re.findall(r"(?:^| )([^ =<>~!]+)", fields.get(key, ""))) for key in "Dp")
        if "P" in fields:
            yield Package("apk", fields["P"], fields.get("V", ""), needs=needs, provides=provides, files=paths)


def _pip(files: Files, path: str) -> Package:
    site, head = posixpath.dirname(path), _text(files, f"{path}/METADATA").partition("\n\n")[0]
    name, version = posixpath.basename(path).removesuffix(".dist-info").rsplit("-", 1)
    needs = tuple(map(canonicalize_name, re.findall(r"(?m)^Requires-Dist: ([\w.-]+)(?!.*extra ==)", head)))
    rows = filter(None, csv.reader(_text(files, f"{path}/RECORD").splitlines()))
    paths = [posixpath.normpath(posixpath.join(site, row[0])) for row in rows]
    prefix, is_local = re.sub(r"/lib(64)?/python[^/]*/[^/]*$", "", site), files.is_file(f"{path}/direct_url.json")
    return Package("pip", canonicalize_name(name), version, prefix, needs, is_local=is_local, files=paths)


def _conda(files: Files, path: str) -> Package:
    prefix, _, stem = path.removesuffix(".json").rpartition("/conda-meta/")
    record, (name, version, build) = json.loads(_text(files, path) or "{}"), stem.rsplit("-", 2)
    needs = tuple(re.split(r"[ =<>!\[]", spec)[0] for spec in record.get("depends") or ())
    paths = [f"{prefix}/{file}" for file in record.get("files") or ()]
    return Package("conda", name, f"{version}={build}", prefix, needs, files=paths)
