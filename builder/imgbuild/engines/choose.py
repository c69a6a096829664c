"""Picking an engine that works on this machine."""

import shutil
from collections.abc import Iterator, Sequence

from imgbuild.engines.builtin.engine import Builtin
from imgbuild.engines.protocol import Engine, Store
from imgbuild.errors import Error, check_choice
from imgbuild.runtimes import Unavailable
from imgbuild.runtimes.sandbox import ASK_THE_ADMINISTRATOR

WITH_REMOTE_CACHE = ("docker", "podman", "buildah")
STORES = (*WITH_REMOTE_CACHE, "builtin")
ENGINES = (*STORES, "apptainer")  # In the order that `auto` tries them.


def candidates(name: str, among: Sequence[str] = ENGINES) -> Sequence[str]:
    check_choice("engine", name, ["auto", *among])
    return among if name == "auto" else [name]


def working(
    names: Sequence[str],
    network: str | None = None,
    sandbox: str = "auto",
    *,
    building: bool = True,
    compression: str = "gzip",
) -> Iterator[Engine]:
    """Yield each engine that works, starting them lazily. If none does, raise an Error with the reasons.

    Of several, only those count that can build any image here. One that is named alone gets its chance.
    """
    reasons = []
    for name in names:
        try:
            if name == "builtin":
                yield Builtin(network, sandbox, building=building, compression=compression)
            else:
                yield _start(name, network, building=building, strict=building and len(names) > 1)
        except Unavailable as reason:
            reasons.append(f"{name}: {reason}")
    advice = ASK_THE_ADMINISTRATOR if any(reason.startswith("builtin: no sandbox") for reason in reasons) else ""
    if len(reasons) == len(names) == 1:
        raise Error(f"cannot use {reasons[0]}", advice=advice)
    if len(reasons) == len(names):
        details = "\n".join(f"  {reason}" for reason in reasons)
        raise Error("no engine works on this machine", details=details, advice=advice)


def stores(names: Sequence[str]) -> Iterator[Store]:
    """Like `working`, for engines that only load and export images."""
    return (engine.store for engine in working(names, building=False) if engine.store)


def _start(name: str, network: str | None, *, building: bool, strict: bool) -> Engine:
    """Each is imported only now, which keeps the built-in engine's start quick."""
    if name == "apptainer":
        from imgbuild.engines.apptainer import Apptainer

        return Apptainer(strict=strict)
    if not shutil.which(name):
        raise Unavailable("it is not installed")
    if name == "docker":
        from imgbuild.engines.docker import Docker

        return Docker(network, building=building)
    from imgbuild.engines.buildah import Buildah

    return Buildah(name, network, strict=strict)
