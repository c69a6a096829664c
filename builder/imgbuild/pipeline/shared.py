"""Steps that variants share. They are built first, or parallel builds would each miss the cache and repeat them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from imgbuild import plan as p
from imgbuild.plan.describe import describe_steps, fingerprint


def shared_parts(plans: Sequence[p.Plan]) -> list[list[tuple[str, p.Plan]]]:
    """For each plan, return the partial plans to build first. Equal work has an equal key."""
    chains = [list(_chains(plan)) for plan in plans]
    users: dict[str, set[int]] = defaultdict(set)
    for number, plan_chains in enumerate(chains):
        for key, _ in (link for chain in plan_chains for link in chain):
            users[key].add(number)
    parts = []
    for plan, plan_chains in zip(plans, chains, strict=True):
        # A part ends at a step after which the plans that share it diverge.
        ends = {
            key: steps
            for chain in plan_chains
            for (key, steps), following in zip(chain, [*(users[key] for key, _ in chain[1:]), set()], strict=False)
            if len(users[key]) > 1 and users[key] != following
        }
        bare = replace(plan, bake=p.Bake(enabled=False), entrypoint="keep", captured=None)
        parts.append([(key, replace(bare, steps=steps)) for key, steps in ends.items()])
    return parts


def _chains(plan: p.Plan) -> Iterator[list[tuple[str, tuple[p.Step, ...]]]]:
    """Yield chains of (key, steps), where each link extends the one before it.

    The chains are: the bare base; each step that copies from a stage, alone; and every prefix of the image's steps.
    """
    stages: dict[str, str] = {}

    def keys(base: str, steps: Sequence[p.Step]) -> list[str]:
        found = [fingerprint([plan.pinned(base), str(plan.platform)])]
        for step, described in zip(steps, describe_steps(steps, portable=True), strict=True):
            found.append(fingerprint([found[-1], described, [stages[name] for name in p.stages_read_by(step)]]))
        return found

    yield [(keys(plan.base, ())[0], ())]
    for stage in plan.stages:
        stages[stage.name] = keys(stage.base or plan.base, stage.steps)[-1]
    # A stage that continues others cannot be built without them.
    independent = {stage.name for stage in plan.stages if not stage.parent}
    for step in plan.every_step:
        if isinstance(step, p.Outputs | p.CopyFromStage) and step.stage in independent:
            alone = replace(step, owner=None) if isinstance(step, p.CopyFromStage) else step
            yield [(stages[step.stage], (alone,))]
    yield [(key, plan.steps[:count]) for count, key in enumerate(keys(plan.base, plan.steps)) if count]
