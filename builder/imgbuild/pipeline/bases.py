"""Getting a plan's bases: from the engine, from a registry, or by bootstrapping them."""

import contextlib
import json
import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from imgbuild.engines.bootstrap import RELEASES, Distribution, bootstrap, distribution_of, require_mmdebstrap
from imgbuild.engines.choose import ENGINES, STORES, WITH_REMOTE_CACHE, candidates, stores, working
from imgbuild.engines.host import HostSettings, host_settings
from imgbuild.engines.protocol import Engine, Store
from imgbuild.errors import Error, bad_input
from imgbuild.oci.image import Config, config_from_document
from imgbuild.oci.manifest import platform_digest
from imgbuild.oci.platform import Platform, native
from imgbuild.oci.reference import Reference, parse_reference
from imgbuild.oci.writer import write_archive
from imgbuild.pipeline.options import BuildOptions
from imgbuild.plan import Plan
from imgbuild.progress import SILENT, Progress
from imgbuild.recipe.bases import fact_of, is_file_base
from imgbuild.sources import open_source
from imgbuild.system import cache
from imgbuild.system.once import Once

if TYPE_CHECKING:
    from imgbuild.registry.repository import Repository

UNREACHABLE = re.compile(
    r"dial tcp|no such host|connection (refused|reset)|timeout|timed out|deadline exceeded|unreachable"
    r"|no route to host|name resolution|service not known|server misbehaving|proxyconnect|: EOF|\b50[234] ",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Base:
    name: str
    config: Config | None = None
    digest: str = ""  # The manifest's digest in its registry.
    archive: Path | None = None
    bootstrapped: bool = False
    substitute: bool = False  # It was bootstrapped only because its registry could not be reached.
    to_pull: Config | None = None  # For an engine that keeps no images: what it will find.

    @property
    def contents(self) -> str:
        return config.contents if (config := self.config or self.to_pull) else ""


def engine_for(options: BuildOptions, host: Callable[[], HostSettings]) -> Engine:
    """Start the first engine that can do all that the options ask for."""
    needs_store = options.push or "sqsh" in options.formats or options.network not in (None, "host")
    among = WITH_REMOTE_CACHE if options.cache_from or options.cache_to else STORES if needs_store else ENGINES
    network = options.network or ("host" if options.engine != "builtin" and host().on_loopback else None)
    return next(working(candidates(options.engine, among), network, options.sandbox, compression=options.compression))


def peek_at_base(name: str, platform: Platform, options: BuildOptions, *, anywhere: bool = False) -> Config:
    """Return the config that a build will find in a base, without pulling its layers. `anywhere` asks every engine."""
    if is_file_base(name):
        with open_source(name, access=options.access) as image:
            return image.config
    reference = parse_reference(name)
    if (distribution := distribution_of(reference, platform)) and options.bootstrap:
        return distribution.config()
    engines: Sequence[Engine] = list(stores(STORES)) if anywhere else []
    if not anywhere and (reference.local or not options.pull):
        engines = [engine_for(options, host_settings)]
    for engine in engines:
        if engine.store and (config := engine.store.config(name)) and platform.accepts(config.platform):
            return config
    if reference.local:
        raise Error(f"the engine has no {platform} image {name}, and localhost is no registry")
    try:
        return _repository(reference, options).image(platform).config
    except Error as error:
        if distribution and UNREACHABLE.search(str(error)):
            return distribution.config()
        raise


def config_to_pull(name: str, platform: Platform, options: BuildOptions) -> Config | None:
    """Return what a base is at its origin, or None if that cannot be asked."""
    with contextlib.suppress(Error):
        if (reference := parse_reference(name)).local:
            return peek_at_base(name, platform, options, anywhere=True)
        return _repository(reference, options).image(platform).config
    return None


def _repository(reference: Reference, options: BuildOptions, progress: Progress = SILENT) -> "Repository":
    from imgbuild.registry.repository import Repository  # Its HTTP library is slow to load, and most builds need none.

    return Repository(reference, options.access, progress)


def check_bootstrappable(plan: Plan) -> Distribution:
    if distribution := distribution_of(parse_reference(plan.base), plan.platform):
        return distribution
    known = ", ".join(f"{name}:{version}" for name, versions in RELEASES.items() for version in versions)
    raise bad_input(f"--bootstrap cannot make the base {plan.base}", advice=f"It makes {known}, also by codename.")


@dataclass(frozen=True)
class Bases:
    """Provides bases to one engine, each at most once."""

    engine: Engine
    options: BuildOptions
    host: HostSettings
    progress: Progress
    _provided: Once[Base] = field(default_factory=Once)
    _scratch: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def __post_init__(self) -> None:
        weakref.finalize(self, self._scratch.close)

    def check_tools(self, plan: Plan) -> None:
        if self.options.bootstrap and self._must_bootstrap(check_bootstrappable(plan)):
            require_mmdebstrap()

    def provide(self, plan: Plan) -> dict[str, Base]:
        """Return the plan's bases, keyed by their names in the plan."""
        keys = {name: (dict(plan.base_files).get(name) or plan.pinned(name), plan.platform) for name in plan.bases}
        bases = {name: self._provided.get(key, self._provide, plan, name) for name, key in keys.items()}
        for name, fact, assumed in plan.base_facts:
            if (
                name in bases
                and (config := bases[name].config or bases[name].to_pull)
                and (actual := fact_of(config, fact)) != assumed
            ):
                summary = f'the recipe has taken the {fact} of {name} for "{assumed}", and it is "{actual}"'
                raise Error(
                    summary,
                    advice="Run the command again. If another engine has an older copy of that base, remove it.",
                )
        if plan.skips_triggers:
            return {name: self._provided.get(base.name, self._without_triggers, base) for name, base in bases.items()}
        return bases

    def _without_triggers(self, base: Base) -> Base:
        """A builder would carry out a base's ONBUILD instructions, so it gets a copy that has none."""
        if not (base.config and base.config.triggers and (store := self.engine.store)):
            return base
        name = Reference("localhost", "imgbuild-untriggered", base.config.digest[7:19])
        if not store.config(str(name)):
            document = json.loads(base.config.data)
            del document["config"]["OnBuild"]
            with store.open(base.config, self.progress) as image:
                changed = replace(image, config=config_from_document(document))
                store.add(changed, name, parent=base.config, progress=self.progress)
        return replace(base, name=str(name))

    def _from_file(self, plan: Plan, name: str, source: str) -> Base:
        with open_source(source, str(plan.platform), self.progress, self.options.access) as image:
            if self.options.locked and dict(plan.pins).get(name) != image.config.contents:
                raise Error(f"imgbuild.lock is stale: {source} is another image now", advice="Run `imgbuild lock`.")
            if not self.engine.store:
                archive = self._scratch.enter_context(cache.scratch()) / "base.tar"
                write_archive(image, archive, lambda size: None, [name])
                return Base(name, image.config, archive=archive)
            if (present := self._config(name)) is None or present.contents != image.config.contents:
                self.engine.store.add(image, parse_reference(name), parent=None, progress=self.progress)
        return Base(name, self._config(name))

    def _provide(self, plan: Plan, name: str) -> Base:
        if source := dict(plan.base_files).get(name):
            return self._from_file(plan, name, source)
        distribution = distribution_of(parse_reference(name), plan.platform)
        if self.options.bootstrap and distribution:
            return self._bootstrapped(distribution, substitute=False)
        reference = self._for_platform(parse_reference(plan.pinned(name)), plan.platform)
        given = str(reference) if reference.digest else name
        distribution = None if reference.local else distribution
        if self.engine.store:
            failure = self._pull(self.engine.store, given, reference, plan.platform)
        else:
            failure = self._ping(reference) if distribution else None
        if not failure:
            base = self._pulled(given, reference, dict(plan.pins).get(name))
            return base if base.config else replace(base, to_pull=config_to_pull(given, plan.platform, self.options))
        error = Error(f"cannot pull the base {given}", details=f"  {failure}")
        if not distribution or not UNREACHABLE.search(failure):
            raise error
        if self.options.push or self.options.locked:
            error.advice = "An outage must not change what is published."
            if not self.options.locked:
                error.advice += " Pass --bootstrap to make the base here on purpose."
            raise error
        self.progress.warn(f"cannot reach {reference.host}, so the base {name} is bootstrapped instead")
        return self._bootstrapped(distribution, substitute=True)

    def _for_platform(self, reference: Reference, platform: Platform) -> Reference:
        """Use the platform's own digest where platforms could collide, since an engine keeps one image per name."""
        if not reference.local and (self.options.several_platforms or (reference.digest and platform != native())):
            document = _repository(reference, self.options, self.progress).document()
            reference = replace(reference, digest=platform_digest(document, platform) or reference.digest)
        return replace(reference, tag="") if reference.digest else reference

    def _pulled(self, name: str, reference: Reference, pin: str | None) -> Base:
        config = self._config(name)
        if config and reference.local and self.options.locked and pin != config.contents:
            raise Error(f"imgbuild.lock is stale: {name} is another image now", advice="Run `imgbuild lock`.")
        pulled = self.engine.store.pulled_as(reference) if self.engine.store and not reference.digest else ""
        return Base(name, config, reference.digest or pulled)

    def _config(self, name: str) -> Config | None:
        return self.engine.store.config(name) if self.engine.store else None

    def _pull(self, engine: Store, name: str, reference: Reference, platform: Platform) -> str | None:
        """Pull the base unless the engine has it. Return the reason if that fails."""
        present = engine.config(name)
        if present and platform.accepts(present.platform) and (reference.local or not self.options.pull):
            return None
        if reference.local:
            return f"{engine.name} has no {platform} image of that name, and localhost is no registry"
        with self.progress.task(f"Pulling {reference}") as task:
            pulled = engine.pull(reference, platform, self.options.access, task)
        if not pulled.status and (config := engine.config(name)) and not platform.accepts(config.platform):
            return f"it has no {platform} version; it is for {config.platform}"
        return pulled.last_line if pulled.status else None

    def _ping(self, reference: Reference) -> str | None:
        try:
            _repository(reference, self.options).ping()
        except Error as error:
            return f"unreachable: {error.summary}"
        return None

    def _must_bootstrap(self, distribution: Distribution) -> bool:
        return self.options.pull or not (distribution.archive.exists() or self._config(str(distribution.reference)))

    def _bootstrapped(self, distribution: Distribution, *, substitute: bool) -> Base:
        name = str(distribution.reference)
        if fresh := self._must_bootstrap(distribution):
            with self.progress.task(f"Bootstrapping {distribution.name} {distribution.release}") as task:
                bootstrap(distribution, self.host, task)
        cache.mark_used(distribution.archive)
        if not self.engine.store:
            return Base(name, archive=distribution.archive, bootstrapped=True, substitute=substitute)
        if fresh or not self._config(name):
            with self.progress.task(f"Loading {name}"):
                self.engine.store.load(distribution.archive)
        return Base(name, self._config(name), bootstrapped=True, substitute=substitute)
