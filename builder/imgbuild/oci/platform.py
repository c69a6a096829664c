"""The CPU architecture that an image is built for."""

import os
import re
from dataclasses import dataclass
from typing import Self

from imgbuild.errors import bad_input, suggest

DEBIAN_NAMES = {
    "386": "i386",
    "amd64": "amd64",
    "arm": "armhf",
    "arm64": "arm64",
    "ppc64le": "ppc64el",
    "riscv64": "riscv64",
    "s390x": "s390x",
}
KERNEL_NAMES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm", "i686": "386"}


@dataclass(frozen=True)
class Platform:
    architecture: str
    variant: str = ""

    def __str__(self) -> str:
        return f"linux/{self.architecture}/{self.variant}".rstrip("/")

    def document(self) -> dict[str, str]:
        """Return the platform's fields in an index or a config."""
        return {"architecture": self.architecture, "os": "linux"} | ({"variant": self.variant} if self.variant else {})

    def accepts(self, other: Self) -> bool:
        variants = {self.variant, other.variant} - {""}
        return self.architecture == other.architecture and len(variants) < 2


def native() -> Platform:
    machine = os.uname().machine
    return Platform(KERNEL_NAMES.get(machine, machine))


def parse_platform(text: str | None) -> Platform:
    """Parse `linux/arm64`, `arm64` or `aarch64`. The default is this machine's platform."""
    if not text:
        return native()
    name, _, variant = text.removeprefix("linux/").partition("/")
    architecture = KERNEL_NAMES.get(name, name)
    if architecture not in DEBIAN_NAMES or not re.fullmatch(r"(v[0-9.]+)?", variant):
        raise bad_input(f'unknown platform "{text}"', advice=suggest(text, (f"linux/{a}" for a in DEBIAN_NAMES)))
    return Platform(architecture, variant)
