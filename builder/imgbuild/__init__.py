"""One recipe, one image that runs the same under Docker, enroot and Apptainer.

The names in `__all__` are the Python interface; everything else is private. They are imported on first
use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from imgbuild.convert.outputs import Converted as Converted
    from imgbuild.convert.outputs import Outputs as Outputs
    from imgbuild.convert.outputs import convert_image as convert_image
    from imgbuild.errors import Error as Error
    from imgbuild.pipeline.build import build as build
    from imgbuild.pipeline.options import BuildOptions as BuildOptions
    from imgbuild.pipeline.result import Built as Built
    from imgbuild.plan import Plan as Plan
    from imgbuild.progress import Progress as Progress
    from imgbuild.recipe.lock import apply_lock as apply_lock
    from imgbuild.recipe.resolve import Overrides as Overrides
    from imgbuild.recipe.resolve import Recipe as Recipe
    from imgbuild.render.output import generate as generate
    from imgbuild.sources import open_source as open_source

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

if not TYPE_CHECKING:  # Hidden from mypy, which would accept any name in a module with __getattr__.
    __all__ = sorted(name for names in _MODULES.values() for name in names)

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
