"""What a build says about the base's entrypoint, once it has been removed."""

from imgbuild.engines.protocol import Engine
from imgbuild.environment.report import Report, parse_report, survey_command
from imgbuild.oci.image import RuntimeConfig
from imgbuild.plan import Plan
from imgbuild.progress import Progress
from imgbuild.shell import join


def note_entrypoint(
    engine: Engine, image: str, plan: Plan, *, base: RuntimeConfig, report: Report, progress: Progress
) -> None:
    progress.note(f"Removed the base's entrypoint: {join(base.entrypoint)}")
    if plan.entrypoint != "bake":
        found = parse_report(engine.run(image, survey_command(base, files=False)).stdout)
        if lost := [name for name, value in found.baked.items() if report.image.get(name) != value]:
            progress.warn(f"it set {', '.join(lost)}, now lost; `entrypoint: bake` keeps what it sets")
