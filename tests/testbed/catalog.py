"""The bundled variants, each built once, with stand-ins for what only a vendor's site has."""

import functools
from pathlib import Path

import pytest

from imgbuild.system import local
from testbed.machine import imgbuild_json, new_directory, run
from testbed.runtimes import mounted

COMPILERS = ("usr/bin/*gcc*", "usr/bin/cc", "usr/bin/*g++*", "usr/bin/gfortran*", "usr/bin/clang*", "opt/*/bin/*-gcc")
LEFTOVERS = ("var/lib/apt/lists/*", "var/cache/apt/archives/*.deb", "src")
TWO_RANKS = ["rank 0 of 2", "rank 1 of 2"]


def ranks(output):
    return sorted(line for line in output.splitlines() if line.startswith("rank "))


def complaints(source):
    """The ids of doctor's errors and warnings."""
    return {
        found["id"] for found in imgbuild_json("doctor", source, status=None)["findings"] if found["severity"] != "note"
    }


def leftovers(sqsh):
    with mounted(sqsh) as root:
        return [str(path.relative_to(root)) for pattern in COMPILERS + LEFTOVERS for path in root.glob(pattern)]


@pytest.fixture(scope="module")
def pruned_afterwards():
    """For a file of large builds, whose unpacked layers and cache in Docker would fill the disk.

    imgbuild's own cache stays, since it holds the base images that other files share.
    """
    yield
    local.prune(0)
    run("docker", "builder", "prune", "--all", "--force", status=None)  # No test may have needed the daemon.


@pytest.fixture(scope="session")
def bundled(debian, stand_ins):
    """Gives `bundled(variant, option...)`: what `build --json` says of it."""

    @functools.cache
    def build(variant, *options):
        from_source = "mpich-pmix" in variant or "mpich-hpcx" in variant or variant in ("pv-egl", "pv-osmesa")
        needed = {
            "mpich-pmix": from_source,
            "osu": from_source or "--set=osu=true" in options,
            "imb": from_source,
            "paraview": variant in ("pv-egl", "pv-osmesa"),
            "hpcx": "hpcx" in variant,
        }
        blocks = [block for block, is_needed in needed.items() if is_needed]
        words = ["--variant", variant, "--base", debian, "--engine", "docker", *stand_ins(*blocks), *options]
        if needed["hpcx"]:
            words.append("--set=hpcx.accept_licence=true")
        directory = new_directory("variant")
        [built] = imgbuild_json("build", *words, "--format", "sqsh,sif", "--output", directory, timeout=3600)
        print(variant, *options, f"is {Path(built['sqsh']).stat().st_size / 1e6:.0f} MB as a .sqsh")
        return built

    return build
