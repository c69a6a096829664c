"""What a build says about the base's entrypoint, once it has been removed."""

import posixpath

from imgbuild.engines.protocol import Engine
from imgbuild.environment import ENTRYPOINT_COMMAND
from imgbuild.environment.report import Report, parse_report, survey_command
from imgbuild.oci.image import RuntimeConfig
from imgbuild.plan import Plan
from imgbuild.progress import Progress
from imgbuild.shell import join


def note_entrypoint(
    engine: Engine, image: str, plan: Plan, *, base: RuntimeConfig, report: Report, progress: Progress
) -> None:
    progress.note(f"Removed the base's entrypoint: {join(base.entrypoint)}")
    if plan.entrypoint in ("strip", "bake"):
        progress.note(f"The command `{posixpath.basename(ENTRYPOINT_COMMAND)}` still starts it.")
    if plan.entrypoint != "bake":
        found = parse_report(engine.run(image, survey_command(base, files=False)).stdout)
        if lost := [name for name, value in found.baked.items() if not _is_kept(name, value, report)]:
            progress.warn(f"it set {', '.join(lost)}, now lost; `entrypoint: bake` keeps what it sets")
    elif base.cmd and not plan.cmd and "wrapper" not in report.entrypoint:
        progress.warn(f"the base's command ({join(base.cmd)}) was only its arguments; set `cmd` in the recipe")


def _is_kept(name: str, value: str, report: Report) -> bool:
    kept = report.image.get(name)
    return kept == value or (name.endswith("PATH") and set(value.split(":")) <= set((kept or "").split(":")))
