"""The options of commands that build, and the IMAGE of those that build only if they must."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

import typer

from imgbuild.cli import options
from imgbuild.cli.options import option
from imgbuild.cli.variants import Variant, platforms, with_lock
from imgbuild.errors import bad_input

if TYPE_CHECKING:
    from imgbuild.pipeline.options import BuildOptions
    from imgbuild.plan import Plan
    from imgbuild.progress import Progress
    from imgbuild.sources import Conversion, Source


@dataclass(frozen=True)
class Building:
    """The options that go into BuildOptions as they are."""

    engine: options.Engine = "auto"
    bootstrap: Annotated[bool, option("bootstrap", "Make the base with mmdebstrap; no registry is used.")] = False
    pull: Annotated[bool, option("pull", "Pull or bootstrap the base again.")] = False
    locked: options.Locked = False
    snapshot: options.Snapshot = None
    network: options.Network = None
    secrets: options.Secrets = None
    ssh: options.Agents = None
    allow_files: options.AllowFiles = None
    no_cache: Annotated[bool, option("no-cache", "Run every step and check again.")] = False
    no_checks: Annotated[bool, option("no-checks", "Skip the recipe's checks.")] = False
    sandbox: options.Sandbox = "auto"
    insecure: options.Insecure = False


@dataclass(frozen=True)
class Subject:
    """An image by name, or else a variant."""

    name: str | None
    chosen: Variant
    naming: options.Naming
    caching: options.Caching
    building: Building
    compression: str
    groups: Sequence[str] = ()
    _plans: "dict[str, Plan]" = field(default_factory=dict, init=False)  # By platform.

    def plan(self, platform: str | None) -> "Plan":
        if (key := ",".join(platforms(platform))) not in self._plans:
            self._plans[key] = self._only_plan(platform)
        return self._plans[key]

    def _only_plan(self, platform: str | None) -> "Plan":
        plans = self.chosen.plans(platform, groups=self.groups)
        if len(plans) > 1:
            raise bad_input(f"choose one variant and platform, not {len(plans)}: {', '.join(p.variant for p in plans)}")
        return plans[0]

    def source(self, platform: str | None, progress: "Progress") -> "Source":
        """A variant is built if it is out of date."""
        from imgbuild.sources import Source, source_named

        if self.name is not None:
            return Source(source_named(self.name, self.building.engine))

        from imgbuild.pipeline.current import current_source

        return current_source(self._locked(platform), self.build_options(), progress)

    def is_built(self, platform: str | None) -> bool:
        """Whether the variant is up to date."""
        from imgbuild.pipeline.current import is_built

        return is_built(self._locked(platform), self.build_options())

    def _locked(self, platform: str | None) -> "Plan":
        [plan] = with_lock([self.plan(platform)], self.building.locked, bootstrap=self.building.bootstrap)
        return plan

    def build_options(self) -> "BuildOptions":
        groups = self.naming, self.caching, self.building
        return options.build_options(*groups, compression=self.compression, named_base=self.chosen.base)

    def conversion(self, platform: str | None) -> "Conversion":
        from imgbuild.registry.credentials import Access
        from imgbuild.sources import Conversion

        return Conversion(self.compression, platform, Access(insecure=self.building.insecure))


def refuse_both(context: typer.Context, name: str | None) -> None:
    """Options for a variant mean nothing beside an IMAGE. Those from the environment are simply not used."""
    for parameter, flag in (("variant", "--variant"), ("settings", "--set"), ("base", "--base"), ("groups", "--group")):
        origin = context.get_parameter_source(parameter)
        if name is not None and origin and origin.name == "COMMANDLINE":
            advice = "The command goes after --."
            raise bad_input(f'"{name}" is taken for an image, which does not go with {flag}', advice=advice)
