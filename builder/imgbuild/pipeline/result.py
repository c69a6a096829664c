"""What a build or a push has made."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Built:
    """One variant, for one platform."""

    variant: str
    image: str | None = None
    """None with Apptainer, which makes only a SIF."""
    digest: str | None = None
    """The manifest's digest after a push; otherwise the image's ID."""
    sqsh: Path | None = None
    sif: Path | None = None
    engine: str | None = None
    pushed: bool = False
    gpu: bool = False
    """Whether the .sqsh and SIF ask their runtime for NVIDIA's driver."""
    seconds: float = 0.0
    platform: str | None = None
    sbom: Path | None = None
    artifacts: tuple[str, ...] = ()
    """The names under which the files were published."""
    error: str | None = None
    """Why this variant failed, if it was one of several."""
    generic_artifacts: tuple[str, ...] = ()
    """Those of `artifacts` whose registry has refused their own media types."""
