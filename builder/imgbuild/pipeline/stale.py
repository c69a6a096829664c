"""The one place that decides whether an image is what a build would make now."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto

from imgbuild.oci.image import Config
from imgbuild.pipeline import labels
from imgbuild.pipeline.options import BuildOptions
from imgbuild.plan import Plan


class BaseNow(Enum):
    """What can be said of a base that has no config to compare."""

    BOOTSTRAPPED = auto()  # A build would make it, and it comes out different every time.
    ABSENT = auto()  # A build would have to pull it.
    UNKNOWN = auto()  # Nobody can be asked, or the caller does not care.


def why_stale(
    recorded: Mapping[str, str],
    plan: Plan,
    options: BuildOptions,
    base_now: Callable[[str], Config | BaseNow],
    layers: Sequence[str] = (),
) -> str | None:
    """Return the reason, or None if the image is up to date.

    `recorded` has the image's labels, and `layers` its diff IDs. `base_now` says what a build would start from.
    """
    if recorded.get(labels.INPUTS) != labels.inputs(plan, options):
        return "its recipe, blocks, files or settings have changed"
    if (meant := recorded.get(labels.SUBSTITUTE)) and not options.bootstrap:
        return f"it was built on a bootstrapped base, because {meant} could not be pulled"
    used = dict(zip(plan.bases, recorded.get(labels.BASE_CONTENTS, "").split(), strict=False))
    pins = recorded.get(labels.BASE_PINS, "").split()
    for name in plan.bases:
        match base_now(name):
            case BaseNow.UNKNOWN:
                is_same = True
            case BaseNow.BOOTSTRAPPED:
                is_same = used.get(name) == labels.BOOTSTRAPPED
            case BaseNow.ABSENT:  # Only a digest says what a pull would give.
                is_same = plan.pinned(name).partition("@")[2] in pins
            case Config() as base if used:
                is_same = used.get(name) == base.contents
            case Config() as base:  # An image that was built from a bake file lacks that label.
                is_same = name != plan.base or tuple(layers[: len(base.diff_ids)]) == tuple(base.diff_ids)
        if not is_same:
            return "its base has changed"
    return None
