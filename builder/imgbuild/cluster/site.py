"""What a cluster has, as its login node tells."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from imgbuild import runtimes, schedulers
from imgbuild.cluster.remote import Remote, connected
from imgbuild.errors import Error, check_choice
from imgbuild.launch.given import Paths, absolute
from imgbuild.oci.platform import Platform, parse_platform
from imgbuild.schedulers import slurm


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
def visited(host: str | None, directory: str | None, variables: Iterable[str]) -> Iterator[Site]:
    """Connect, and look around without changing anything."""
    scripts = [*slurm.LOGIN_SCRIPTS, *(runtimes.on_nodes(name).SCRIPT for name in runtimes.ON_NODES)]
    with connected(host, scripts) as remote:
        asked = directory or "", " ".join(runtimes.ON_NODES), " ".join(variables)
        home, found, machine, cluster, limit, present, unset = remote.call("survey", *asked, doing="submit", login=True)
        platform = parse_platform(machine)
        yield Site(remote, Path(home), absolute(found), platform, cluster, int(limit), present.split(), unset.split())
