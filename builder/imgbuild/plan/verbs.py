"""The step that gives an image the verbs libraries, without which NCCL, UCX and libfabric use TCP on InfiniBand."""

from dataclasses import replace

from imgbuild import plan as p
from imgbuild.errors import Place

LABEL = "verbs libraries, if NCCL or an MPI needs them"
PACKAGES = (
    ("apt", ("ibverbs-providers", "librdmacm1")),
    ("dnf", ("libibverbs", "librdmacm")),
    ("zypper", ("libibverbs", "librdmacm1")),
    ("apk", ("rdma-core",)),
)


def with_verbs(plan: p.Plan) -> p.Plan:
    """Turn the plan's `verbs` into a step, after the last one that may install software.

    If that one follows the project's code, the step also goes before the code. There it serves the base and the
    dependencies, and so an edit installs nothing again.
    """
    if not plan.verbs:
        return plan
    late = {stage.name for stage in plan.stages if stage.late}
    after_software, before_code = 0, None
    for number, step in enumerate(plan.steps, 1):
        is_own_copy = isinstance(step, p.Copy) and not step.origin.used_at
        if is_own_copy or (isinstance(step, p.CopyFromStage) and step.stage in late):
            before_code = after_software
        elif isinstance(step, p.Run | p.Packages | p.Outputs | p.Fetch | p.CopyFromStage):
            after_software = number
    steps = list(plan.steps)
    for position in sorted({after_software, after_software if before_code is None else before_code}, reverse=True):
        # The column tells the two apart.
        at = Place(str(plan.recipe), column=1 + (position < after_software), source=LABEL)
        steps.insert(position, p.Packages(p.Origin(at), PACKAGES, for_fabric=True))
    return replace(plan, steps=tuple(steps), verbs=False)
