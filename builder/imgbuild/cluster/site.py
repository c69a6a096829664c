"""What a cluster has, as its login node tells."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from imgbuild import runtimes, schedulers
from imgbuild.cluster.remote import NotOpen, Remote, connected
from imgbuild.errors import Error, check_choice
from imgbuild.launch.given import Paths, absolute
from imgbuild.oci.platform import Platform, parse_platform
from imgbuild.schedulers import slurm
from imgbuild.system import process, threads


@dataclass(frozen=True)
class Site:
    remote: Remote
    home: Path
    directory: Path  # Where images, data and projects are kept.
    platform: Platform
    cluster: str
    max_array: int  # How many tasks an array may have.
    runtimes: list[str]  # The preferred one comes first.
    unset: list[str]  # Of the variables that were asked about, those that it lacks.

    @property
    def paths(self) -> Paths:
        """Relative paths start where jobs are submitted from."""
        return Paths(self.directory if self.remote.host else Path.cwd(), self.home)

    def runtime(self, asked: str | None, kind: str | None) -> str:
        """Choose the runtime. `kind` is that of the image's file, if it has one already."""
        if asked is not None:
            check_choice("runtime", asked, runtimes.ON_NODES)
            return asked  # It may be on the compute nodes alone.
        if usable := [name for name in self.runtimes if schedulers.runs(name, kind)]:
            return usable[0]
        if self.runtimes:
            advice = (
                "Give it the .sqsh or the variant. If the compute nodes have another runtime, name it with --runtime."
            )
            raise Error(f"{self.remote.name} has only {self.runtimes[0]}, which cannot run this file", advice=advice)
        advice = "If the compute nodes have one, name it with --runtime, and load its module with --setup."
        raise Error(f"{self.remote.name} has neither {' nor '.join(runtimes.ON_NODES)}", advice=advice)


@contextlib.contextmanager
def visit(host: str | None, directory: str | None, variables: Iterable[str]) -> Iterator[Callable[[], Site]]:
    """Yield a function that connects, and looks around without changing anything.

    Over a connection that is open already, the look begins at once, and the function waits for it.
    """
    scripts = [*slurm.LOGIN_SCRIPTS, *(runtimes.on_nodes(name).SCRIPT for name in runtimes.ON_NODES)]
    asked = directory or "", " ".join(runtimes.ON_NODES), " ".join(variables)

    def look(*, may_ask: bool) -> Site:
        remote = stack.enter_context(connected(host, scripts, may_ask=may_ask))
        home, found, machine, cluster, limit, present, unset = remote.call("survey", *asked, doing="submit")
        platform = parse_platform(machine)
        return Site(remote, Path(home), absolute(found), platform, cluster, int(limit), present.split(), unset.split())

    def site() -> Site:
        threads.first_done([early])
        return look(may_ask=True) if isinstance(early.exception(), NotOpen) else early.result()

    with contextlib.ExitStack() as stack, process.stopped_on_error(threads.pool(1)) as pool:
        early = pool.submit(look, may_ask=False)
        yield site
