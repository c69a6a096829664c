"""What an image records about its build: labels, and an outline of the recipe."""

import itertools
import json
from dataclasses import replace
from typing import Any

from imgbuild.oci.reference import parse_reference
from imgbuild.pipeline.checkouts import with_current_commits
from imgbuild.pipeline.options import BuildOptions
from imgbuild.pipeline.private import without_own_files
from imgbuild.plan import Copy, Labels, Plan, Step
from imgbuild.plan.describe import describe, fingerprint
from imgbuild.recipe.lock import project_directory
from imgbuild.render.lower import lower
from imgbuild.render.stage import BuildInputs
from imgbuild.system import git

OCI = "org.opencontainers.image."
INPUTS = "imgbuild.inputs"
BASE_CONTENTS = "imgbuild.base.contents"
# Stands for the contents of a bootstrapped base, which differ every time that it is made.
BOOTSTRAPPED = "bootstrapped"
# On an image whose base was bootstrapped during an outage; it names the base that was meant.
SUBSTITUTE = "imgbuild.base.substitutes"
# The digests that a lock file or the recipe has pinned the bases to.
BASE_PINS = "imgbuild.base.pins"
# Names the first step that has set an owner on a machine which cannot keep any.
LOST_OWNERS = "imgbuild.lost-owners"
# On an image that is not what its revision would give.
UNCOMMITTED = "imgbuild.uncommitted"
RECORD_FORMAT = 2
# What the record says of each kind of step. The rest may hold a value of --set or --build-arg that the image lacks.
RECORDED = {"fetch": ("sha256", "to"), "git": ("commit", "to"), "copy": ("contents", "to"), "file": ("path",)}
RECORDED_OF_A_STAGE = ("sha256", "commit", "contents")


def record(plan: Plan) -> bytes:
    """Return the outline of the resolved recipe, as /.imgbuild/recipe.json holds it."""
    described = describe(with_current_commits(plan, strict=False), portable=True)

    def outline(step: dict[str, Any], *, in_stage: bool) -> dict[str, Any]:
        kind, value = next(iter(step.items()))
        if kind == "packages" and not in_stage:
            return step
        keys = (key for key in RECORDED.get(kind, ()) if key in RECORDED_OF_A_STAGE or not in_stage)
        return {kind: {key: value[key] for key in keys if key in value}}

    stages = [[outline(step, in_stage=True) for step in stage["steps"]] for stage in described["stages"]]
    document = {
        "format": RECORD_FORMAT,
        **{key: described[key] for key in ("name", "variant", "base", "platform")},
        "blocks": list(plan.blocks),
        "stages": [{"name": stage.name, "steps": steps} for stage, steps in zip(plan.stages, stages, strict=True)],
        "steps": [outline(step, in_stage=False) for step in described["steps"]],
    }
    return json.dumps(document, indent=1).encode() + b"\n"


def inputs(plan: Plan, options: BuildOptions) -> str:
    """Return a digest of the plan, the files that it copies, and the imgbuild scripts that it uses."""
    plan = without_own_files(with_current_commits(plan, strict=False), options.summary)
    sources = lower(plan.with_steps(lambda _, steps: map(_emptied, steps)), BuildInputs(private=True)).sources()
    ours = [source for source in sources if source.name.startswith("imgbuild/")]
    scripts = {name: repr(file.content) for source in ours for name, file in source.under(source.name).items()}
    return fingerprint([describe(plan, portable=True), scripts, plan.keeps_entrypoints_variables])


def _emptied(step: Step) -> Step:
    """A large directory takes long to lower, and needs none of our scripts that an empty one does not."""
    return replace(step, members=()) if isinstance(step, Copy) and step.members else step


def standard_labels(plan: Plan, tag: str, more: dict[str, str]) -> dict[str, str]:
    """Return imgbuild's labels, except those that the recipe sets. An empty value hides the base's label."""
    base = parse_reference(plan.pinned(plan.base))
    labels = {
        f"{OCI}title": plan.name,
        f"{OCI}version": tag,
        f"{OCI}base.name": base.repository + (f":{base.tag or 'latest'}" if base.tag or not base.digest else ""),
        f"{OCI}base.digest": base.digest,
        f"{OCI}source": git.web_address(plan.recipe.parent),
        f"{OCI}revision": git.revision(plan.recipe.parent),
        UNCOMMITTED: "true" * _has_uncommitted_changes(plan),
        BASE_CONTENTS: "",
        BASE_PINS: " ".join(filter(None, (plan.pinned(name).partition("@")[2] for name in plan.bases))),
        SUBSTITUTE: "",
        **more,
    }
    own = from_recipe(plan)
    return {name: text for name, text in labels.items() if name not in own}


def _has_uncommitted_changes(plan: Plan) -> bool:
    """A file that git does not track counts only if the build reads it."""
    top = project_directory(plan.recipe).resolve()
    changes = git.changes(top) if git.revision(top) else []
    untracked = tuple(f"{(top / line[3:]).resolve()}/" for line in changes if line.startswith("??"))
    copies = (step for step in plan.every_step if isinstance(step, Copy))
    read = itertools.chain(
        [plan.recipe.resolve()], (f"{step.source}/{name}" for step in copies for name in step.members or [""])
    )
    return len(untracked) < len(changes) or bool(untracked and any(f"{path}/".startswith(untracked) for path in read))


def from_recipe(plan: Plan) -> set[str]:
    return {name for step in plan.steps if isinstance(step, Labels) for name, _ in step.labels}
