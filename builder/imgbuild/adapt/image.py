"""From an `Image` to a new one that works on a cluster."""

import fnmatch
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from imgbuild import environment, shell
from imgbuild import plan as p
from imgbuild.adapt.capture import bake_script, capture
from imgbuild.adapt.repairs import declared_variables, repair_plan
from imgbuild.adapt.shell import add_shell
from imgbuild.adapt.verbs import add_verbs
from imgbuild.convert.merged import MergedFiles
from imgbuild.doctor.entrypoint import Entrypoint, read_entrypoint
from imgbuild.doctor.finding import listed
from imgbuild.doctor.hazards import HAZARDS
from imgbuild.doctor.hazards.hazard import Repairs
from imgbuild.doctor.image import of_image
from imgbuild.doctor.mpi import verbs
from imgbuild.doctor.startup import read_startup
from imgbuild.environment.report import Report, announce, parse_report
from imgbuild.environment.writable import with_volumes, writable_in
from imgbuild.errors import check_choice
from imgbuild.oci.image import Image
from imgbuild.oci.patch import new_layer, with_layer
from imgbuild.progress import SILENT, Progress
from imgbuild.render.lower import DEFAULT_COMMAND, lower
from imgbuild.render.stage import BuildInputs
from imgbuild.runtimes import sandbox

MODES: dict[str, p.Entrypoint | None] = {"auto": None, "strip": "strip", "keep": "keep", "bake": "bake"}
ADAPTED_LABEL = "imgbuild.adapted-from"


@dataclass(frozen=True)
class AdaptOptions:
    entrypoint: str = "auto"
    bake: bool = True
    exclude: Sequence[str] = ()
    sandbox: str = "auto"
    compression: str = "gzip"  # The output files' compression, so that reading the image shares their layer cache.

    def check(self) -> None:
        check_choice("entrypoint", self.entrypoint, MODES)
        sandbox.installed(self.sandbox)


@dataclass(frozen=True)
class Changes:
    entrypoint: list[str]  # The one that was removed.
    entrypoint_command: str | None  # The command that still starts it.
    writable: list[str]
    variables: list[str]
    commands: list[str]
    opened: list[str]  # The directories in which files were made world-readable.
    files: list[str]
    layer_size: int


def adapt_image(
    image: Image, files: MergedFiles, options: AdaptOptions, progress: Progress = SILENT
) -> tuple[Image, Changes]:
    """Add the repair layer. The result reads from `image` and its `files`, so use it only while those are open."""
    options.check()
    examined, before = of_image(image, files), image.config.runtime
    added = [] if files.is_file("/bin/sh") else add_shell(files, image.config.platform, image.config.created)
    if added:
        progress.note("The image has no shell, so it gets this machine's BusyBox")
    if any(verbs(examined)):
        added += add_verbs(files, options.sandbox, image.config.created, progress)
        examined = of_image(image, files)
    startup = read_startup(examined)
    entrypoint = read_entrypoint(examined)
    mode = MODES[options.entrypoint] or ("bake" if any(before.entrypoint) else "strip")
    removed = before.entrypoint if mode != "keep" and any(before.entrypoint) else ()
    if mode == "strip" and entrypoint.settings:
        lost = listed(name for name, _ in entrypoint.settings)
        progress.warn(f"the entrypoint set {lost}, now lost; --entrypoint bake keeps what it sets")
    bake = p.Bake(enabled=options.bake, exclude=tuple(options.exclude))
    plan = repair_plan(examined, startup, entrypoint=mode, bake=bake)
    program, env = lower(plan, BuildInputs(base=before)), examined.env | declared_variables(plan)
    if removed and environment.ALIAS_DIRECTORY not in env["PATH"].split(":"):
        env["PATH"] = f"{environment.ALIAS_DIRECTORY}:{env['PATH']}"

    script = bake_script(examined, program, env=env, entrypoint=removed if mode == "bake" else ())
    sandboxes = sandbox.installed(options.sandbox)
    written = capture(examined, files, program, script=script, sandboxes=sandboxes, progress=progress)
    report = parse_report(written[files.realpath(f"{environment.HOME}/report")].content or b"")
    announce(Report(complaints=report.complaints, skipped=report.skipped, entrypoint=report.entrypoint), progress)
    env |= report.baked | report.defaults
    env[environment.MARKER] = "baked" if report.baked else env.get(environment.MARKER, "declared")
    if mode == "bake" and (lost := listed(_not_seen(entrypoint, report, env, options.exclude))):
        progress.warn(f"the entrypoint may also set {lost}, but did not while it was watched")
    labels = {**with_volumes(before.labels, before.volumes), ADAPTED_LABEL: image.config.digest}
    labels |= {environment.ENTRYPOINT_LABEL: json.dumps(removed)} if removed else {}
    runtime = replace(before, env=env, labels=labels)
    if mode != "keep":
        # Unless it is a wrapper, the image's CMD was only the entrypoint's arguments.
        is_program = before.cmd and (examined.program(before.cmd[0], env["PATH"]) or before.cmd[0] in report.commands)
        is_command = not removed or ("wrapper" in report.entrypoint and is_program)
        runtime = replace(runtime, entrypoint=(), cmd=program.runtime.cmd if is_command else DEFAULT_COMMAND)

    # Date the layer no earlier than the start-up files, or doctor would think that they changed after baking.
    read = (node.entry.mtime for event in startup.events if (node := files.find(event.file)))
    after = replace(examined, runtime=replace(runtime, entrypoint=before.entrypoint))
    repairs = Repairs(after, startup, max([image.config.created, *read]), changed=set(added))
    for path, file in sorted(written.items()):
        repairs.put(path, file.entry(files.at(path), repairs.time), None if file.link else file.content)
    for hazard in HAZARDS:
        hazard.repair(repairs)
    for note in repairs.notes:
        progress.note(note)
    runtime = replace(repairs.image.runtime, entrypoint=runtime.entrypoint and repairs.image.runtime.entrypoint)
    layer = new_layer(files, repairs.changed)
    changes = Changes(
        entrypoint=list(filter(None, removed)),
        entrypoint_command=environment.ENTRYPOINT_COMMAND if removed else None,
        writable=[
            path
            for path in writable_in(runtime.labels)
            if path in examined.volumes or path not in writable_in(before.labels)
        ],
        variables=[name for name, value in runtime.env.items() if examined.env.get(name) != value]
        + list(report.per_user),
        commands=list(report.commands),
        opened=repairs.opened,
        files=sorted(path for path in repairs.changed if (node := files.at(path)) and node.children is None),
        layer_size=layer.size or 0,
    )
    settings = runtime.document()
    if mode != "keep":
        # A health check belongs to the service that the entrypoint started.
        settings |= {"Entrypoint": None, "Healthcheck": {"Test": ["NONE"]}}
    return with_layer(image, layer, f"imgbuild adapt --entrypoint {mode}", settings), changes


def _not_seen(entrypoint: Entrypoint, report: Report, env: Mapping[str, str], exclude: Sequence[str]) -> list[str]:
    """The variables that the entrypoint's text sets, and that baking has neither kept nor mentioned."""
    seen = {*env, *report.per_user, *report.skipped}
    names = [name for name, _ in entrypoint.settings if shell.NAME.fullmatch(name) and name not in seen]
    return [name for name in names if not any(fnmatch.fnmatchcase(name, pattern) for pattern in exclude)]
