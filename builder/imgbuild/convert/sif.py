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
from dataclasses import dataclass

from imgbuild.convert import metadata
from imgbuild.oci.image import Config

HEADER = struct.Struct("<32s10s3s3s16s8q")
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


@dataclass(frozen=True)
class Sif:
    config: Config
    time: int
    identity: str
    """Text that differs whenever the content does; the file's UUID comes from it."""

    def _objects(self) -> list[tuple[int, str, bytes]]:
        runtime = self.config.runtime
        definition = f"{metadata.CONVERTED} {self.config.digest}\n"
        attributes = {
            "deffile": definition,
            "environment": {metadata.APPTAINER_ENV: metadata.apptainer_environment(runtime)},
            "labels": metadata.labels(self.config),
            "runscript": metadata.runscript(runtime),
        }
        return [
            (DEFINITION, "", definition.encode()),
            (JSON, "inspect-metadata.json", _json({"data": {"attributes": attributes}, "type": "container"})),
            (JSON, "oci-config.json", _json(runtime.document())),
        ]

    @property
    def partition_at(self) -> int:
        end = DATA_AT + sum(len(data) for _, _, data in self._objects())
        return end + -end % ALIGNMENT

    def head(self, partition_size: int) -> bytes:
        """Everything up to `partition_at`."""
        architecture = b"%02d" % ARCHITECTURES.get(self.config.platform.architecture, 0)
        objects, position = self._objects(), DATA_AT
        slots: list[bytes] = []

        def describe(kind: int, name: str, start: int, size: int, extra: bytes = b"") -> None:
            padded = start - position + size
            numbers = (len(slots) + 1, FIRST_GROUP, 0, start, size, padded, self.time, self.time, 0, 0)
            slots.append(DESCRIPTOR.pack(kind, True, *numbers, name.encode(), extra))

        for kind, name, data in objects:
            describe(kind, name, position, len(data))
            position += len(data)
        start = self.partition_at
        describe(PARTITION, "", start, partition_size, struct.pack("<ii3s", SQUASHFS, PRIMARY_SYSTEM, architecture))

        identity = uuid.UUID(bytes=hashlib.sha256(self.identity.encode()).digest()[:16], version=4)
        header = HEADER.pack(
            *(LAUNCH, b"SIF_MAGIC", b"01", architecture, identity.bytes, self.time, self.time),
            *(SLOTS - len(slots), SLOTS, DESCRIPTORS_AT, SLOTS * DESCRIPTOR.size),
            *(DATA_AT, start + partition_size - DATA_AT),
        )
        tables = (header.ljust(DESCRIPTORS_AT, b"\0") + b"".join(slots)).ljust(DATA_AT, b"\0")
        return (tables + b"".join(data for _, _, data in objects)).ljust(start, b"\0")


def _json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
