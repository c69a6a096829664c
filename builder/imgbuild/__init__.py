"""One recipe, one image that runs the same under Docker, enroot and Apptainer.

The names in `__all__` are the Python interface; everything else is private. They are imported on first
use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from imgbuild.convert.outputs import Converted, Outputs, convert_image
    from imgbuild.errors import Error
    from imgbuild.pipeline.build import build
    from imgbuild.pipeline.options import BuildOptions
    from imgbuild.pipeline.result import Built
    from imgbuild.plan import Plan
    from imgbuild.progress import Progress
    from imgbuild.recipe.lock import apply_lock
    from imgbuild.recipe.resolve import Overrides, Recipe
    from imgbuild.render.output import generate
    from imgbuild.sources import open_source

__all__ = [
    "BuildOptions",
    "Built",
    "Converted",
    "Error",
    "Outputs",
    "Overrides",
    "Plan",
    "Progress",
    "Recipe",
    "apply_lock",
    "build",
    "convert_image",
    "generate",
    "open_source",
]

_MODULES = {
    "pipeline.build": ["build"],
    "pipeline.options": ["BuildOptions"],
    "pipeline.result": ["Built"],
    "convert.outputs": ["Converted", "Outputs", "convert_image"],
    "errors": ["Error"],
    "plan": ["Plan"],
    "progress": ["Progress"],
    "recipe.lock": ["apply_lock"],
    "recipe.resolve": ["Overrides", "Recipe"],
    "render.output": ["generate"],
    "sources": ["open_source"],
}

if not TYPE_CHECKING:  # To mypy, a module with __getattr__ has every name.

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
