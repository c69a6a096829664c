"""Getting a plan's bases: from the engine, from a registry, or by bootstrapping them."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from imgbuild.engines.auth import registry_auth
from imgbuild.engines.bootstrap import RELEASES, Distribution, bootstrap, distribution_of, require_mmdebstrap
from imgbuild.engines.host import HostSettings
from imgbuild.engines.protocol import Engine, Store
from imgbuild.errors import Error, bad_input
from imgbuild.oci.image import Config
from imgbuild.oci.manifest import platform_digest
from imgbuild.oci.platform import Platform, native
from imgbuild.oci.reference import Reference, parse_reference
from imgbuild.pipeline.once import Once
from imgbuild.pipeline.options import BuildOptions
from imgbuild.plan import Plan
from imgbuild.progress import Progress
from imgbuild.registry.repository import Repository
from imgbuild.system import cache

UNREACHABLE = re.compile(
    r"dial tcp|no such host|connection (refused|reset)|timeout|timed out|deadline exceeded|unreachable"
    r"|no route to host|name resolution|server misbehaving|proxyconnect|: EOF|\b50[234] ",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Base:
    name: str
    config: Config | None = None
    digest: str = ""
    """In its registry."""
    archive: Path | None = None
    bootstrapped: bool = False
    substitute: bool = False
    """It was bootstrapped only because its registry could not be reached."""

    @property
    def contents(self) -> str:
        return self.config.contents if self.config else ""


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
        self._provided: Once[Base] = Once()

    def check_tools(self, plan: Plan) -> None:
        if self._options.bootstrap and self._must_make(check_bootstrappable(plan)):
            require_mmdebstrap()

    def provide(self, plan: Plan) -> dict[str, Base]:
        """By the names that the plan has for them."""
        return {
            name: self._provided.get((plan.pinned(name), plan.platform), self._provide, plan, name)
            for name in plan.bases
        }

    def _provide(self, plan: Plan, name: str) -> Base:
        distribution = distribution_of(parse_reference(name), plan.platform)
        if self._options.bootstrap and distribution:
            return self._bootstrapped(distribution, substitute=False)
        reference = self._exact(parse_reference(plan.pinned(name)), plan.platform)
        given = str(reference) if reference.digest else name
        distribution = None if reference.local else distribution
        if isinstance(self._engine, Store):
            failure = self._pull(given, reference, plan.platform)
        else:
            failure = self._ping(reference) if distribution else None
        if not failure:
            return self._present(given, reference, dict(plan.pins).get(name))
        if not distribution or not UNREACHABLE.search(failure):
            raise Error(f"cannot pull the base {given}", details=f"  {failure}")
        if self._options.push or self._options.locked:
            advice = "An outage must not change what is published."
            advice += " Pass --bootstrap to make the base here on purpose." * (not self._options.locked)
            raise Error(f"cannot pull the base {given}", details=f"  {failure}", advice=advice)
        self._progress.warn(f"cannot reach {reference.host}, so the base {name} is bootstrapped instead")
        return self._bootstrapped(distribution, substitute=True)

    def _exact(self, reference: Reference, platform: Platform) -> Reference:
        """An engine keeps one image under a name, so where platforms could meet, each is named by its own digest."""
        if not reference.local and (self._options.several_platforms or (reference.digest and platform != native())):
            document = Repository(reference, self._options.access, self._progress).document()
            reference = replace(reference, digest=platform_digest(document, platform) or reference.digest)
        return replace(reference, tag="") if reference.digest else reference

    def _present(self, name: str, reference: Reference, pin: str | None) -> Base:
        config = self._config(name)
        if config and reference.local and self._options.locked and pin != config.contents:
            raise Error(f"imgbuild.lock is stale: {name} is another image now", advice="Run `imgbuild lock`.")
        pulled = self._engine.pulled_as(reference) if isinstance(self._engine, Store) and not reference.digest else ""
        return Base(name, config, reference.digest or pulled)

    def _config(self, name: str) -> Config | None:
        return self._engine.config(name) if isinstance(self._engine, Store) else None

    def _pull(self, name: str, reference: Reference, platform: Platform) -> str | None:
        """Says what went wrong, if anything did."""
        assert isinstance(self._engine, Store)
        present = self._engine.config(name)
        if present and platform.accepts(present.platform) and (reference.local or not self._options.pull):
            return None
        if reference.local:
            return f"{self._engine.name} has no {platform} image of that name, and localhost is no registry"
        with (
            registry_auth([reference], self._options.access) as auth,
            self._progress.task(f"Pulling {reference}") as task,
        ):
            pulled = self._engine.pull(reference, platform, auth, task)
        if not pulled.status and (config := self._engine.config(name)) and not platform.accepts(config.platform):
            return f"it has no {platform} version; it is for {config.platform}"
        return pulled.complaint if pulled.status else None

    def _ping(self, reference: Reference) -> str | None:
        try:
            Repository(reference, self._options.access).ping()
        except Error as error:
            return f"unreachable: {error.summary}"
        return None

    def _must_make(self, distribution: Distribution) -> bool:
        return self._options.pull or not (distribution.archive.exists() or self._config(str(distribution.reference)))

    def _bootstrapped(self, distribution: Distribution, substitute: bool) -> Base:
        name = str(distribution.reference)
        if fresh := self._must_make(distribution):
            with self._progress.task(f"Bootstrapping {distribution.name} {distribution.release}") as task:
                bootstrap(distribution, self._host, task)
        cache.mark_used(distribution.archive)
        if not isinstance(self._engine, Store):
            return Base(name, archive=distribution.archive, bootstrapped=True, substitute=substitute)
        if fresh or not self._config(name):
            with self._progress.task(f"Loading {name}"):
                self._engine.load(distribution.archive)
        return Base(name, self._config(name), bootstrapped=True, substitute=substitute)
