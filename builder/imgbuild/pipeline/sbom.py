"""An image's bill of materials, written by syft."""

from pathlib import Path

from imgbuild.oci.image import Image
from imgbuild.oci.writer import write_archive
from imgbuild.pipeline.options import BuildOptions
from imgbuild.plan import Plan
from imgbuild.progress import Progress
from imgbuild.system import atomic, cache, process


def require_syft() -> None:
    process.require("syft", "--sbom", "conda-forge has it, and so does its makers' site.")


def write_sbom(source: Image | Path, plan: Plan, options: BuildOptions, progress: Progress) -> None:
    """If one is asked for. A path is a SIF."""
    if (path := options.sbom_path(plan)) is None:
        return
    reference = options.reference(plan)
    with progress.task(f"Writing {path}") as task, cache.scratch() as scratch:
        if isinstance(source, Image):
            write_archive(source, scratch / "image.tar", task.advance)
        given = f"docker-archive:{scratch / 'image.tar'}" if isinstance(source, Image) else f"singularity:{source}"
        names = ["--source-name", reference.repository, "--source-version", reference.tag]
        variables = {"SYFT_CHECK_FOR_APP_UPDATE": "false", "TMPDIR": str(scratch)}
        found = process.run(["syft", "scan", given, "--output", f"{options.sbom}-json", *names], env=variables)
        if found.status:
            process.Result(found.status, found.stderr).checked("syft cannot read the image")
        with atomic.replace(path) as file:
            file.write(found.stdout)
