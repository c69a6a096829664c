"""The plan of an adaptation: which blocks, variables and start-up files this image needs."""

from dataclasses import replace
from pathlib import Path

from imgbuild import plan as p
from imgbuild.doctor import gpu
from imgbuild.doctor.entrypoint import read_entrypoint
from imgbuild.doctor.homes import lost_packages
from imgbuild.doctor.image import ExaminedImage
from imgbuild.doctor.startup import SYSTEM_FILES, Startup, aliases, bake_options, settings
from imgbuild.environment import PER_USER
from imgbuild.errors import Place
from imgbuild.recipe.resolve import Overrides, Recipe

RECIPE = Path(__file__).with_name("repairs.yaml")


def entrypoint_mode(image: ExaminedImage) -> p.Entrypoint:
    """What a wrapper sets is worth keeping; anything else is not run."""
    return "bake" if any(image.runtime.entrypoint) and read_entrypoint(image).is_wrapper else "strip"


def repair_plan(image: ExaminedImage, startup: Startup, entrypoint: p.Entrypoint, exclude: list[str]) -> p.Plan:
    warned = {found.id for found in (*gpu.gpu_vars(image), *gpu.egl_vendor(image)) if found.severity == "warning"}
    wanted = {
        "defaults": PER_USER not in image.env,
        "egl_vendor": "egl-vendor" in warned,
        "gpu": "gpu-vars" in warned,
    }
    plan = Recipe(RECIPE).plan("latest", Overrides({name: str(value) for name, value in wanted.items()}))
    declared = {v.name: v.value for step in plan.steps if isinstance(step, p.Env) for v in step.variables}
    earlier = bake_options(image)
    # What the image's makers chose stays, and so does what an earlier recipe set.
    own = {name: image.env[name] for name in (gpu.VISIBLE, "TERM", *earlier["_declared"]) if name in image.env}
    if gpu.CAPABILITIES in declared and (had := image.env.get(gpu.CAPABILITIES)):
        both = dict.fromkeys(f"{had},{declared[gpu.CAPABILITIES]}".split(","))
        own[gpu.CAPABILITIES] = "all" if "all" in both else ",".join(both)
    if packages := lost_packages(image):
        own["PYTHONUSERBASE"] = packages[0].rpartition("/lib/")[0]
    variables = p.Env(p.Origin(Place(str(RECIPE))), tuple(p.Variable(*pair) for pair in own.items()))
    bake = p.Bake(True, _startup_files(image, startup) or earlier["_files"], tuple(exclude))
    return replace(plan, steps=(*plan.steps, variables), entrypoint=entrypoint, bake=bake)


def _startup_files(image: ExaminedImage, startup: Startup) -> tuple[str, ...]:
    """The usual ones, unless root's matter too: pyxis makes every user root. "?" marks a file as optional."""
    events = [*(event for _, event in settings(image, startup.events)), *(e for e, _ in aliases(image, startup))]
    if image.home == "/root" or not any(event.root.startswith("/root/") for event in events):
        return ()
    return tuple(f"?{path}" for path in (*SYSTEM_FILES, "/root/.bashrc", *image.startup_files(image.home)))
