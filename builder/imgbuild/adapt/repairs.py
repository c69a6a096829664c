"""The plan of an adaptation: which blocks, variables and start-up files this image needs."""

from dataclasses import replace
from pathlib import Path

from imgbuild import plan as p
from imgbuild.doctor import gpu
from imgbuild.doctor.homes import lost_packages
from imgbuild.doctor.image import ExaminedImage
from imgbuild.doctor.startup import SYSTEM_FILES, Startup, aliases, bake_options, settings
from imgbuild.environment import PER_USER
from imgbuild.errors import Place
from imgbuild.recipe.resolve import Overrides, Recipe

RECIPE = Path(__file__).with_name("repairs.yaml")


def declared_variables(plan: p.Plan) -> dict[str, str]:
    return {v.name: v.value for step in plan.steps if isinstance(step, p.Env) for v in step.variables}


def repair_plan(image: ExaminedImage, startup: Startup, *, entrypoint: p.Entrypoint, bake: p.Bake) -> p.Plan:
    warned = {found.id for found in (*gpu.gpu_vars(image), *gpu.driver_files(image)) if found.severity == "warning"}
    wanted = {"defaults": PER_USER not in image.env, "egl_vendor": "egl-vendor" in warned, "gpu": "gpu-vars" in warned}
    wanted["vulkan_icd"] = "vulkan-icd" in warned
    plan = Recipe(RECIPE).plan("latest", Overrides({name: str(value) for name, value in wanted.items()}, fabrics=False))
    declared = declared_variables(plan)
    earlier = bake_options(image)
    # Keep the values that the image's authors, or an earlier recipe, have set.
    own = {name: image.env[name] for name in (gpu.VISIBLE, "TERM", *earlier["_declared"]) if name in image.env}
    if gpu.CAPABILITIES in declared and (had := image.env.get(gpu.CAPABILITIES)):
        both = dict.fromkeys(f"{had},{declared[gpu.CAPABILITIES]}".split(","))
        own[gpu.CAPABILITIES] = "all" if "all" in both else ",".join(both)
    if packages := lost_packages(image):
        own["PYTHONUSERBASE"] = packages[0].rpartition("/lib/")[0]
    variables = p.Env(p.Origin(Place(str(RECIPE))), tuple(p.Variable(*pair) for pair in own.items()))
    bake = replace(bake, files=_startup_files(image, startup) or earlier["_files"])
    return replace(plan, steps=(*plan.steps, variables), entrypoint=entrypoint, bake=bake, says_entrypoint=True)


def _startup_files(image: ExaminedImage, startup: Startup) -> tuple[str, ...]:
    """Return () for the default files, unless root's matter too: pyxis runs every user as root. "?" means optional."""
    events = [*(event for _, event in settings(image, startup.events)), *(e for e, _ in aliases(image, startup))]
    if image.home == "/root" or not any(event.root.startswith("/root/") for event in events):
        return ()
    return tuple(f"?{path}" for path in (*SYSTEM_FILES, "/root/.bashrc", *image.startup_files(image.home)))
