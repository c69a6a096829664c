"""What an image records about its build: labels, and the resolved recipe."""

import json

from imgbuild.oci.image import digest_of
from imgbuild.oci.reference import parse_reference
from imgbuild.pipeline.checkouts import with_current_commits
from imgbuild.plan import Labels, Plan
from imgbuild.plan.describe import describe, fingerprint
from imgbuild.render.lower import BuildInputs, lower
from imgbuild.system import git

OCI = "org.opencontainers.image."
INPUTS = "imgbuild.inputs"
BASE_CONTENTS = "imgbuild.base.contents"
# Stands for the contents of a bootstrapped base, which differ every time that it is made.
BOOTSTRAPPED = "bootstrapped"
# On an image whose base was bootstrapped during an outage; it names the base that was meant.
SUBSTITUTE = "imgbuild.base.substitutes"
RECORD_FORMAT = 1


def record(plan: Plan) -> bytes:
    """Return the resolved recipe, as /.imgbuild/recipe.json holds it."""
    described = describe(with_current_commits(plan, strict=False), portable=True)
    return json.dumps({"format": RECORD_FORMAT, **described}, indent=1).encode() + b"\n"


def inputs(plan: Plan, recorded: bytes) -> str:
    """Return a digest of the plan, the files that it copies, and the imgbuild scripts that it uses."""
    sources = lower(plan, BuildInputs(private=True)).sources()
    ours = [source for source in sources if source.name.startswith("imgbuild/")]
    scripts = {name: repr(file.content) for source in ours for name, file in source.under(source.name).items()}
    return fingerprint([digest_of(recorded), scripts])


def standard_labels(plan: Plan, tag: str, recorded: bytes, more: dict[str, str]) -> dict[str, str]:
    """Return imgbuild's labels, except those that the recipe sets. An empty value hides the base's label."""
    base = parse_reference(plan.pinned(plan.base))
    labels = {
        f"{OCI}title": plan.name,
        f"{OCI}version": tag,
        f"{OCI}base.name": base.repository + (f":{base.tag or 'latest'}" if base.tag or not base.digest else ""),
        f"{OCI}base.digest": base.digest,
        f"{OCI}source": git.web_address(plan.recipe.parent),
        f"{OCI}revision": git.revision(plan.recipe.parent),
        INPUTS: inputs(plan, recorded),
        BASE_CONTENTS: "",
        **more,
    }
    from_recipe = {name for step in plan.steps if isinstance(step, Labels) for name, _ in step.labels}
    return {name: text for name, text in labels.items() if name not in from_recipe}
