"""MPI on sites that are set up otherwise: with enroot's PMI hook, and with a slurmd that offers no authentication."""

import json

import pytest

from testbed.bases import derive
from testbed.catalog import TWO_RANKS, ranks
from testbed.machine import imgbuild, imgbuild_command, run, write
from testbed.slurm import PLUGIN, needs_pyxis, submit, with_pmi_hook

pytestmark = pytest.mark.usefixtures("work")
SITES = [("cluster", True), ("centre", False), ("centre", True)]


@needs_pyxis
@pytest.mark.parametrize(("site", "has_hook"), SITES)
@pytest.mark.parametrize("variant", ["mpich", "openmpi"])
def test_a_job_forms_one_world_under_pyxis_without_a_banner(request, bundled, variant, site, has_hook):
    script = imgbuild("job", bundled(variant)["sqsh"], "--ntasks=2", "--time=2", "--", "mpi-selftest").stdout
    done = submit(request.getfixturevalue(site), script, user=True, env=[with_pmi_hook()] if has_hook else [])
    assert (done.status, ranks(done.output)) == (0, TWO_RANKS) and "gds" not in done.output, done.output


@needs_pyxis
@pytest.mark.parametrize(("variant", "mpi"), [("mpich", "pmi2"), ("mpich", "pmix"), ("openmpi", "pmix")])
def test_a_launcher_forms_one_world_under_the_users_own_srun_with_the_hook(cluster, bundled, variant, mpi):
    options = [f"--mpi={mpi}", "--no-container-remap-root", f"--container-image={bundled(variant)['sqsh']}"]
    words = [*cluster(True), with_pmi_hook(), "SLURM_PMIX_TMPDIR=/tmp", "srun", "--ntasks=2", "--time=2", *options]
    done = run(*words, f"/opt/launchers/{variant}.sh", "mpi-selftest", timeout=100)
    assert ranks(done.stdout) == TWO_RANKS and "gds" not in done.stderr


def test_open_mpi_starts_where_slurmd_offers_no_authentication(centre, bundled):
    sif = bundled("openmpi")["sif"]
    done = submit(centre, imgbuild("job", sif, "--ntasks=2", "--", "mpi-selftest").stdout)
    assert ranks(done.output) == TWO_RANKS and "gds" not in done.output, done.output
    own = ["SLURM_PMIX_TMPDIR=/tmp", "srun", "--mpi=pmix", "--ntasks=2", "apptainer", "exec", "--userns", sif]
    assert ranks(run(*centre(), *own, "mpi-selftest", timeout=100).stdout) == TWO_RANKS


@pytest.mark.parametrize(("variant", "mpi"), [("mpich", "pmi2"), ("openmpi", "pmix")])
def test_run_as_a_task_of_srun_is_one_of_its_ranks(cluster, bundled, variant, mpi):
    command = [*imgbuild_command(True), "run", bundled(variant)["sif"], "--", "mpi-selftest"]
    done = run(*cluster(True), "srun", "--ntasks=2", f"--mpi={mpi}", *command, timeout=200)
    assert ranks(done.stdout) == TWO_RANKS, done.stderr


def worlds(cluster, source, *env):
    words = [*cluster(), "APPTAINER_USERNS=1", *env, *imgbuild_command(), "verify", source, "--json"]
    [verdict] = json.loads(run(*words, status=None).stdout)
    return verdict["ok"], {route["route"]: route for route in verdict["routes"] if "MPI" in route["route"]}


def test_verify_starts_two_tasks_and_fails_unless_they_form_one_world(cluster, bundled):
    built = bundled("mpich")
    ok, routes = worlds(cluster, built["sqsh" if PLUGIN else "sif"], *([with_pmi_hook()] if PLUGIN else []))
    assert ok and routes[f"two MPI tasks, {'pyxis' if PLUGIN else 'apptainer'}"]["status"] == "passed", routes

    wrong = derive("mislabelled", f"FROM {built['image']}\nLABEL imgbuild.srun-mpi=pmix")
    imgbuild("convert", f"docker-daemon:{wrong}", "--sif", "wrong.sif")
    ok, routes = worlds(cluster, "wrong.sif")
    assert not ok and "do not form one MPI world" in routes["two MPI tasks, apptainer"]["findings"][0]["message"]


@pytest.mark.heavy
@pytest.mark.parametrize("packages", ["python3 libopenmpi40", "python3 libmpich12", "gcc libc6-dev mpich libmpich-dev"])
def test_verify_calls_the_mpi_of_somebody_elses_image(cluster, debian, packages):
    write("imgbuild.yaml", f"name: other\nbase: {debian}\nsteps: [packages: {packages}, env: {{UCX_TLS: tcp}}]")
    imgbuild("build", "--engine=docker", "--format=sif", timeout=1800)
    route = worlds(cluster, "out/other-latest.sif")[1]["two MPI tasks, apptainer"]
    assert route["status"] == "passed", route
