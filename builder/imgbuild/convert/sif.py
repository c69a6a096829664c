"""Writes the part of a SIF that comes before its squashfs. All numbers are little-endian.

0       header        128 bytes, starting with a "#!" line that makes the file runnable
4096    descriptors   48 slots of 585 bytes; the free ones take signatures later
32176   objects       a definition, inspect-metadata.json, oci-config.json
...     partition     the squashfs, at the next multiple of 4096
"""

import hashlib
import json
import struct
import uuid

from imgbuild.convert import metadata
from imgbuild.oci.image import Config

# launch line, magic, version, architecture, UUID, two times, free and total slots, two areas' starts and sizes
HEADER = struct.Struct("<32s10s3s3s16s8q")
# kind, used, id, group, link, start, size, padded size, two times, uid, gid, name, extra
DESCRIPTOR = struct.Struct("<i?III7q128s384s")
LAUNCH = b"#!/usr/bin/env run-singularity\n"
SLOTS = 48
ALIGNMENT = 4096
DESCRIPTORS_AT = 4096
DATA_AT = DESCRIPTORS_AT + SLOTS * DESCRIPTOR.size
FIRST_GROUP = 0xF0000001
DEFINITION, PARTITION, JSON = 0x4001, 0x4004, 0x4006
SQUASHFS, PRIMARY_SYSTEM = 1, 2
ARCHITECTURES = {"386": 1, "amd64": 2, "arm": 3, "arm64": 4, "ppc64le": 6, "s390x": 11, "riscv64": 12}


def sif_head(config: Config, time: int, identity: str, partition_size: int) -> bytes:
    """Return all bytes before the partition. The file's UUID is derived from `identity`."""
    architecture = b"%02d" % ARCHITECTURES.get(config.platform.architecture, 0)
    slots: list[bytes] = []
    objects = b""

    def slot(kind: int, name: str, size: int, padding: int = 0, extra: bytes = b"") -> bytes:
        start = DATA_AT + len(objects) + padding
        numbers = (len(slots) + 1, FIRST_GROUP, 0, start, size, padding + size, time, time, 0, 0)
        return DESCRIPTOR.pack(kind, True, *numbers, name.encode(), extra)

    for kind, name, data in _objects(config):
        slots.append(slot(kind, name, len(data)))
        objects += data
    padding = -(DATA_AT + len(objects)) % ALIGNMENT
    extra = struct.pack("<ii3s", SQUASHFS, PRIMARY_SYSTEM, architecture)
    slots.append(slot(PARTITION, "", partition_size, padding=padding, extra=extra))
    objects += bytes(padding)

    file_id = uuid.UUID(bytes=hashlib.sha256(identity.encode()).digest()[:16], version=4)
    header = HEADER.pack(
        *(LAUNCH, b"SIF_MAGIC", b"01", architecture, file_id.bytes, time, time, SLOTS - len(slots), SLOTS),
        *(DESCRIPTORS_AT, SLOTS * DESCRIPTOR.size, DATA_AT, len(objects) + partition_size),
    )
    return (header.ljust(DESCRIPTORS_AT, b"\0") + b"".join(slots)).ljust(DATA_AT, b"\0") + objects


def _objects(config: Config) -> list[tuple[int, str, bytes]]:
    definition = f"{metadata.CONVERTED} {config.digest}\n"
    attributes = {
        "deffile": definition,
        "environment": {metadata.APPTAINER_ENV: metadata.apptainer_environment(config.runtime)},
        "labels": metadata.labels(config),
        "runscript": metadata.runscript(config.runtime),
    }
    return [
        (DEFINITION, "", definition.encode()),
        (JSON, "inspect-metadata.json", _json({"data": {"attributes": attributes}, "type": "container"})),
        (JSON, "oci-config.json", _json(config.runtime.document())),
    ]


def _json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
