"""What follows from removing the base's entrypoint."""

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
    if plan.entrypoint != "bake" and not plan.keeps_entrypoints_variables:
        found = parse_report(engine.run(image, survey_command(base, files=False)).stdout)
        if lost := [name for name, value in found.baked.items() if not _is_kept(name, value, report)]:
            progress.warn(f"it set {', '.join(lost)}, now lost; `entrypoint: bake` keeps what it sets")


def whole_command(plan: Plan, base: RuntimeConfig, report: Report) -> tuple[str, ...]:
    """Return the base's whole command line, if its command has turned out to be only its entrypoint's arguments."""
    has_its_command = plan.entrypoint == "bake" and not plan.cmd and base.cmd and not base.cmd[0].startswith("-")
    is_tool = any(base.entrypoint) and "wrapper" not in report.entrypoint
    return (*base.entrypoint, *base.cmd) if has_its_command and is_tool else ()


def _is_kept(name: str, value: str, report: Report) -> bool:
    kept = report.image.get(name)
    return kept == value or (name.endswith("PATH") and set(value.split(":")) <= set((kept or "").split(":")))
