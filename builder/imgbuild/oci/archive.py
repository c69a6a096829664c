"""Images on disk: OCI layouts, their tar files, and what `docker save` writes."""

import contextlib
import functools
import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from imgbuild.errors import Error, bad_input, suggest
from imgbuild.oci.image import Image, Layer, parse_config, parse_json, parsing, read_document
from imgbuild.oci.manifest import load_image
from imgbuild.oci.platform import Platform
from imgbuild.oci.reference import parse_reference

NAME_ANNOTATIONS = ("org.opencontainers.image.ref.name", "io.containerd.image.name")
DAMAGED = (tarfile.TarError, EOFError, zlib.error, OSError, RecursionError)


class _Files:
    """The files of a directory or of a tar archive."""

    def __init__(self, path: Path, tar: tarfile.TarFile | None) -> None:
        self.path = path
        self.tar = tar
        self.members = {posixpath.normpath(member.name): member for member in tar or ()}

    def __contains__(self, name: str) -> bool:
        return name in self.members if self.tar else (self.path / name).is_file()

    def open(self, name: str) -> IO[bytes]:
        try:
            if not self.tar:
                return (self.path / name).open("rb")
            if stream := self.tar.extractfile(self.members[posixpath.normpath(name)]):
                return stream
        except (KeyError, FileNotFoundError):
            pass
        except DAMAGED as error:
            raise Error(f"cannot read {name} in {self.path}: {error}") from error
        raise Error(f"{self.path} is incomplete: it lacks {name}")

    def size(self, name: str) -> int | None:
        member = self.members.get(posixpath.normpath(name))
        return (member.size or None) if member else None

    def read(self, name: str) -> bytes:
        with self.open(name) as stream:
            return read_document(stream, f"{name} in {self.path}")

    def json(self, name: str) -> Any:
        return parse_json(self.read(name), f"{name} in {self.path}")


@contextlib.contextmanager
def open_archive(path: Path, name: str, platform: Platform) -> Iterator[Image]:
    """Open the image called `name`, or the only one. The format is detected from the contents."""
    with contextlib.ExitStack() as stack:
        try:
            if not path.is_dir() and (kind := converted_kind(path)):
                summary = f"{path} is {'a SIF' if kind == 'sif' else 'a squashfs'}, not an archive"
                raise bad_input(summary, advice="Name it by its path alone.")
            files = _Files(path, None if path.is_dir() else stack.enter_context(tarfile.open(path)))
        except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
            raise bad_input(f"cannot read {path}: {error.strerror}") from error
        except DAMAGED as error:
            raise Error(f"{path} is not a whole tar archive: {str(error).splitlines()[0].rstrip(':')}") from error
        with parsing(str(path), *DAMAGED):
            if "index.json" in files:
                image = _oci_image(files, name, platform)
            elif "manifest.json" in files:
                image = _docker_image(files, name)
            else:
                advice = "Give what `docker save` or `skopeo copy` writes; `docker export` writes no image."
                raise bad_input(f"{path} is not an image: it has no index.json or manifest.json", advice=advice)
        yield image


def names_in(archive: Path) -> list[str]:
    """Return the names of the image in a docker archive that `open_archive` has accepted."""
    with tarfile.open(archive) as tar:
        return list(_Files(archive, tar).json("manifest.json")[0].get("RepoTags") or ())


def converted_kind(path: Path) -> str | None:
    """Return "sqsh" or "sif" by the file's magic number, or None."""
    with path.open("rb") as file:
        head = file.read(64)
    return "sqsh" if head.startswith(b"hsqs") else "sif" if b"SIF_MAGIC" in head else None


def _oci_image(files: _Files, name: str, platform: Platform) -> Image:
    index = files.json("index.json")
    entries = index["manifests"]
    if name or not all("platform" in entry for entry in entries):
        names = [[entry.get("annotations", {}).get(key, "") for key in NAME_ANNOTATIONS] for entry in entries]
        same = len({entry["digest"] for entry in entries}) == 1
        index = {"manifests": [entries[0] if same and not name else _pick(files, entries, names, name)]}

    def blob(digest: str) -> IO[bytes]:
        return files.open("blobs/" + digest.replace(":", "/"))

    return load_image(index, platform, manifest=blob, blob=blob)


def _docker_image(files: _Files, name: str) -> Image:
    entries = files.json("manifest.json")
    entry = _pick(files, entries, [entry.get("RepoTags") or [] for entry in entries], name)
    config = parse_config(files.read(entry["Config"]))
    stated = posixpath.basename(entry["Config"]).removesuffix(".json").removeprefix("sha256:")
    if len(stated) == 64 and config.digest != f"sha256:{stated}":
        raise Error(f"the config in {files.path} has the digest {config.digest}, not sha256:{stated}")
    layers = (
        Layer(diff_id, functools.partial(files.open, member), size=files.size(member))
        for diff_id, member in zip(config.diff_ids, map(str, entry["Layers"]), strict=True)
    )
    return Image(config, tuple(layers))


def _pick(files: _Files, entries: list[Any], names: list[list[str]], wanted: str) -> Any:
    if not wanted and len(entries) == 1:
        return entries[0]
    for entry, aliases in zip(entries, names, strict=True):
        if wanted and any(name == wanted or _normalised(name) == _normalised(wanted) for name in aliases if name):
            return entry
    known = [name for aliases in names for name in aliases if name]
    summary = f'{files.path} has no image "{wanted}"' if wanted else f"{files.path} holds {len(entries)} images"
    raise bad_input(summary, advice=suggest(wanted, known, "Put one of these names after the path and a colon"))


def _normalised(name: str) -> str:
    with contextlib.suppress(Error):
        reference = parse_reference(name)
        return f"{reference.repository}:{reference.version}"
    return name
