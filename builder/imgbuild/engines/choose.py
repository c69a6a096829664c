"""Picking an engine that works on this machine."""

from collections.abc import Iterator, Sequence

from imgbuild.engines.apptainer import Apptainer
from imgbuild.engines.buildah import Buildah
from imgbuild.engines.protocol import Engine, Store
from imgbuild.errors import Error, check_choice
from imgbuild.runtimes import Unavailable

STORES = ("docker", "podman", "buildah")
ENGINES = (*STORES, "apptainer")  # In the order that `auto` tries them.


def candidates(name: str, among: Sequence[str] = ENGINES) -> Sequence[str]:
    check_choice("engine", name, ["auto", *among])
    return among if name == "auto" else [name]


def working(names: Sequence[str], network: str | None = None, *, building: bool = True) -> Iterator[Engine]:
    """Yield each engine that works, starting them lazily. If none does, raise an Error with the reasons."""
    reasons = []
    for name in names:
        try:
            yield _start(name, network, building=building)
        except Unavailable as reason:
            reasons.append(f"{name}: {reason}")
    if len(reasons) == len(names) == 1:
        raise Error(f"cannot use {reasons[0]}")
    if len(reasons) == len(names):
        details = "\n".join(f"  {reason}" for reason in reasons)
        raise Error("no engine works on this machine", details=details, advice="buildah needs no daemon and no root.")


def stores(names: Sequence[str]) -> Iterator[Store]:
    """Like `working`, for engines that only load and export images."""
    return (engine for engine in working(names, building=False) if isinstance(engine, Store))


def _start(name: str, network: str | None, *, building: bool) -> Engine:
    if name == "docker":
        from imgbuild.engines.docker import Docker

        return Docker(network, building=building)
    return Apptainer() if name == "apptainer" else Buildah(name, network)
