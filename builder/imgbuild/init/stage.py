"""What a Dockerfile's instructions have made of one stage so far."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from imgbuild.init.draft import Steps

SH = ("/bin/sh", "-c")

Made = Iterator[dict[str, Any] | str]
"""Steps, and remarks as text."""


@dataclass
class Stage:
    base: str
    known: bool
    """Whether an engine has the base, so that `env` is complete."""
    env: dict[str, str]
    steps: Steps = field(default_factory=list)
    args: dict[str, str | None] = field(default_factory=dict)
    shell: tuple[str, ...] = SH
    entrypoint: tuple[str, ...] | None = None
    cmd: tuple[str, ...] | None = None
    own_cmd: bool = False
    needs: list[str] = field(default_factory=list)
    """The stages that it copies from."""
