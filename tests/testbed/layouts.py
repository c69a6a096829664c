"""OCI layouts written by hand, for layers that no builder would make."""

import gzip
import hashlib
import io
import json
import re
import subprocess
import tarfile
from pathlib import Path

import zstandard

COMPRESSORS = {"": bytes, "+gzip": lambda data: gzip.compress(data, 1, mtime=0), "+zstd": zstandard.compress}


def entry(text, content=None, **fields):
    """`a=text` is a file, `d/` a directory, `l -> t` a symbolic link, `h => t` a hard link; a bare name is empty."""
    member = tarfile.TarInfo(text)
    member.mode, member.mtime = 0o644, 1_700_000_000
    if " -> " in text or " => " in text:
        member.name, arrow, member.linkname = text.split(" ")
        member.type = tarfile.SYMTYPE if arrow == "->" else tarfile.LNKTYPE
        member.mode = 0o777 if arrow == "->" else 0o644
    elif text.endswith("/"):
        member.type, member.mode = tarfile.DIRTYPE, 0o755
    elif content is None:
        member.name, _, written = text.partition("=")
        content = written.encode()
    member.size = len(content or b"")
    for name, value in fields.items():
        setattr(member, name, value)
    return member, content


def tar(entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for member, content in (entry(item) if isinstance(item, str) else item for item in entries):
            archive.addfile(member, io.BytesIO(content) if content else None)
    return buffer.getvalue()


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def blob_path(directory, descriptor):
    return Path(directory, "blobs", *descriptor["digest"].split(":"))


def add_blob(directory, data, kind):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    descriptor = {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest(data), "size": len(data)}
    blob_path(directory, descriptor).parent.mkdir(parents=True, exist_ok=True)
    blob_path(directory, descriptor).write_bytes(data)
    return descriptor


def add_image(directory, layers, config=None, compression="+gzip", architecture="amd64", spoil=lambda data: data):
    """Layers are tar files, or lists of entries. Returns the manifest's descriptor."""
    tars = [layer if isinstance(layer, bytes) else tar(layer) for layer in layers]
    document = {
        "architecture": architecture,
        "os": "linux",
        "created": "2024-01-02T03:04:05.123456789Z",
        "config": config or {},
        "rootfs": {"type": "layers", "diff_ids": [digest(data) for data in tars]},
        "history": [{"created_by": "a test"} for _ in tars],
    }
    stored = [spoil(COMPRESSORS[compression](data)) for data in tars]
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": add_blob(directory, document, "config.v1+json"),
        "layers": [add_blob(directory, data, f"layer.v1.tar{compression}") for data in stored],
    }
    return add_blob(directory, manifest, "manifest.v1+json")


def write_index(directory, descriptor):
    named = {**descriptor, "annotations": {"org.opencontainers.image.ref.name": "latest"}}
    Path(directory, "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    Path(directory, "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [named]}))
    return Path(directory)


def layout(directory, layers, *arguments, **options):
    return write_index(directory, add_image(directory, layers, *arguments, **options))


def manifest_of(directory):
    descriptor = json.loads(Path(directory, "index.json").read_text())["manifests"][0]
    return json.loads(blob_path(directory, descriptor).read_text())


def host_programs(*paths):
    """Entries for some of this machine's programs, and for the libraries that they need."""
    linked = subprocess.run(["ldd", *paths], capture_output=True, text=True, check=False).stdout
    files = dict.fromkeys([*paths, *re.findall(r"(/\S+) \(0x", linked)])
    return [entry(path.lstrip("/"), Path(path).read_bytes(), mode=0o755) for path in files]
