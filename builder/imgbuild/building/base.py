"""Getting a plan's base: from the engine, from a registry, or by bootstrapping it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from imgbuild import cache
from imgbuild.building.options import BuildOptions
from imgbuild.engines.bootstrap import RELEASES, Distribution, bootstrap, distribution_of, require_mmdebstrap
from imgbuild.engines.host import HostSettings
from imgbuild.engines.protocol import Engine, Store
from imgbuild.errors import Error, bad_input
from imgbuild.oci.image import Runtime
from imgbuild.oci.reference import Reference, parse_reference
from imgbuild.oci.registry import Repository
from imgbuild.plan import Plan
from imgbuild.progress import Progress

UNREACHABLE = re.compile(
    r"dial tcp|no such host|connection (refused|reset)|timeout|timed out|deadline exceeded|unreachable"
    r"|no route to host|name resolution|server misbehaving|proxyconnect|: EOF|\b50[234] ",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Base:
    name: str
    runtime: Runtime | None = None
    archive: Path | None = None
    substitute: bool = False
    """It was bootstrapped only because its registry could not be reached."""


def check_bootstrappable(plan: Plan) -> Distribution:
    if distribution := distribution_of(parse_reference(plan.base), plan.platform):
        return distribution
    known = ", ".join(f"{name}:{version}" for name, versions in RELEASES.items() for version in versions)
    raise bad_input(f"--bootstrap cannot make the base {plan.base}", advice=f"It makes {known}, also by codename.")


class Bases:
    """Provides bases to one engine, each at most once."""

    def __init__(self, engine: Engine, options: BuildOptions, host: HostSettings, progress: Progress) -> None:
        self._engine = engine
        self._options = options
        self._host = host
        self._progress = progress
        self._provided: dict[str, Base] = {}

    def check_tools(self, plan: Plan) -> None:
        if self._options.bootstrap and self._must_make(check_bootstrappable(plan)):
            require_mmdebstrap()

    def provide(self, plan: Plan) -> Base:
        key = f"{plan.base} {plan.platform}"
        if key not in self._provided:
            self._provided[key] = self._provide(plan)
        return self._provided[key]

    def _provide(self, plan: Plan) -> Base:
        if self._options.bootstrap:
            return self._bootstrapped(check_bootstrappable(plan), substitute=False)
        reference = parse_reference(plan.base)
        distribution = None if reference.local else distribution_of(reference, plan.platform)
        failure = self._pull(plan, reference) if isinstance(self._engine, Store) else distribution and _ping(reference)
        if not failure:
            return Base(plan.base, self._runtime(plan.base))
        if not distribution or not UNREACHABLE.search(failure):
            raise Error(f"cannot pull the base {plan.base}", details=f"  {failure}")
        if self._options.push:
            advice = "An outage must not change what is published. Pass --bootstrap to make the base here on purpose."
            raise Error(f"cannot pull the base {plan.base}", details=f"  {failure}", advice=advice)
        self._progress.warn(f"cannot reach {reference.host}, so the base {plan.base} is bootstrapped instead")
        return self._bootstrapped(distribution, substitute=True)

    def _runtime(self, name: str) -> Runtime | None:
        config = self._engine.config(name) if isinstance(self._engine, Store) else None
        return config.runtime if config else None

    def _pull(self, plan: Plan, reference: Reference) -> str | None:
        """Says what went wrong, if anything did."""
        assert isinstance(self._engine, Store)
        present = self._engine.config(plan.base)
        if present and plan.platform.accepts(present.platform) and (reference.local or not self._options.pull):
            return None
        if reference.local:
            return f"{self._engine.name} has no {plan.platform} image of that name, and localhost is no registry"
        with self._progress.task(f"Pulling {reference}") as task:
            pulled = self._engine.pull(reference, plan.platform, task)
        return pulled.complaint if pulled.status else None

    def _must_make(self, distribution: Distribution) -> bool:
        return self._options.pull or not (distribution.archive.exists() or self._runtime(str(distribution.reference)))

    def _bootstrapped(self, distribution: Distribution, substitute: bool) -> Base:
        name = str(distribution.reference)
        if fresh := self._must_make(distribution):
            with self._progress.task(f"Bootstrapping {distribution.name} {distribution.release}") as task:
                bootstrap(distribution, self._host, task)
        cache.mark_used(distribution.archive)
        if not isinstance(self._engine, Store):
            return Base(name, None, distribution.archive, substitute)
        if fresh or not self._runtime(name):
            with self._progress.task(f"Loading {name}"):
                self._engine.load(distribution.archive)
        return Base(name, self._runtime(name), None, substitute)


def _ping(reference: Reference) -> str | None:
    try:
        Repository(reference).ping()
    except Error as error:
        return f"unreachable: {error.summary}"
    return None
