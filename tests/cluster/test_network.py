"""Which network a job uses, with stand-ins for a fabric's ports and for NCCL."""

import json
import re

import pytest

from testbed.bases import derive
from testbed.catalog import TWO_RANKS, complaints, ranks
from testbed.machine import LOGIN_USER, imgbuild, imgbuild_json, new_directory, run, write
from testbed.runtimes import docker_run
from testbed.site_mpi import OVER_LOOPBACK, with_port
from testbed.slurm import RUNTIMES, submit

pytestmark = pytest.mark.usefixtures("work")
NCCL = "/usr/local/lib/python3.13/site-packages/nvidia/nccl/lib/libnccl.so.2"
HAS_VERBS = ["sh", "-c", "ls /usr/lib/*/libibverbs/libmlx5-rdmav*.so"]


@pytest.fixture(scope="module")
def with_nccl(debian):
    return derive("nccl", f"FROM {debian}\nCOPY stand-in {NCCL}", {"stand-in": ""})


@pytest.fixture(scope="module")
def without_verbs(with_nccl):
    files = {kind: new_directory("nccl") / f"a.{kind}" for kind in ("sif", "sqsh")}
    imgbuild("convert", f"docker-daemon:{with_nccl}", "--sif", files["sif"], "--sqsh", files["sqsh"])
    return files


def job(cluster, image, *argv, nodes=2):
    done = submit(cluster, imgbuild("job", image, f"--nodes={nodes}", "--ntasks=2", *argv).stdout, user=True)
    return done, re.findall(r"job: the network is (.*)", done.output)


@pytest.mark.parametrize("kind", RUNTIMES)
def test_tcp_beside_infiniband_is_refused_before_the_command(cluster, without_verbs, kind):
    with with_port(cluster, "InfiniBand"):
        done, _ = job(cluster, without_verbs[kind], "--", "echo", "ran")
    assert done.status == 1 and "ran\n" not in done.output
    assert "this node has InfiniBand (mlx5_0)" in done.output and "imgbuild adapt" in done.output


def test_it_is_refused_only_if_every_condition_holds(cluster, without_verbs, small):
    def network(image, *options, **more):
        done, said = job(cluster, image, *options, "--", "true", **more)
        assert done.status == 0, done.output
        return said

    with with_port(cluster, "InfiniBand"):
        assert network(without_verbs["sif"], "--allow-tcp") == ["TCP for NCCL, which has no libraries for InfiniBand"]
        assert network(without_verbs["sif"], "--env=NCCL_IB_DISABLE=1") == [
            "TCP for NCCL, as NCCL_IB_DISABLE=1 chooses"
        ]
        assert network(without_verbs["sif"], nodes=1) == []
        assert network(small["sif"]) == ["TCP, since the image has neither MPI nor NCCL"]
    with with_port(cluster, "InfiniBand", "1: DOWN"):
        assert network(without_verbs["sif"])[0].startswith("TCP for NCCL, since the node has no active")
    with with_port(cluster, "RoCE"):
        assert network(without_verbs["sif"]) == ["TCP for NCCL, which has no libraries for RoCE"]


@pytest.mark.parametrize("variant", ["mpich", "openmpi"])
def test_the_bundled_mpis_serve_infiniband_and_efa(cluster, bundled, variant):
    command = ["sh", "-c", 'echo "netmod [$MPIR_CVAR_CH4_NETMOD]"; exec mpi-selftest']
    for kind, device in (("InfiniBand", "mlx5_0"), ("EFA", "rdmap0s6")):
        with with_port(cluster, kind):
            done, said = job(cluster, bundled(variant)["sif"], OVER_LOOPBACK, "--", *command)
        assert (ranks(done.output), said) == (TWO_RANKS, [f"{kind} ({device}) for MPI"]), done.output
        assert ("netmod [ofi]" in done.output) == ((variant, kind) == ("mpich", "EFA"))


@pytest.mark.parametrize(("value", "network"), [("^ud", "InfiniBand"), ("^ib", "TCP"), ("sm,tcp", "TCP")])
def test_leaving_one_transport_out_is_not_choosing_tcp(cluster, bundled, value, network):
    with with_port(cluster, "InfiniBand"):
        _, [said] = job(cluster, bundled("mpich")["sif"], f"--env=UCX_TLS={value}", "--", "true")
    assert said.startswith(network)


def test_slingshot_needs_the_sites_mpi(cluster, bundled, site_mpi):
    with with_port(cluster, "Slingshot"):
        done, _ = job(cluster, bundled("mpich")["sif"], "--", "mpi-selftest")
        assert done.status == 1 and "--host-mpi auto" in done.output and not ranks(done.output)
        done, said = job(cluster, bundled("mpich")["sif"], f"--host-mpi={site_mpi('mpich 5.0')}", "--", "mpi-selftest")
        assert (ranks(done.output), said) == (TWO_RANKS, ["Slingshot (cxi0) for MPI"]), done.output


def test_a_recipe_gets_verbs_once_and_an_edit_does_not_install_them_again(with_nccl):
    write("imgbuild.yaml", f"name: verbs\nbase: {with_nccl}\nsteps: [copy: {{from: a, to: /}}, run: cp /a /b]")
    write("a", "one")
    [built] = imgbuild_json("build", "--engine=docker")
    assert docker_run(built["image"], *HAS_VERBS).stdout and "verbs" not in complaints(
        f"docker-daemon:{built['image']}"
    )
    write("a", "two")
    installed = docker_run(built["image"], "stat", "--format=%y", "/var/lib/dpkg/status").stdout
    [built] = imgbuild_json("build", "--engine=docker")
    assert (
        docker_run(built["image"], "sh", "-c", "cat /b; stat --format=%y /var/lib/dpkg/status").stdout
        == f"two{installed}"
    )


def test_an_mpi_in_a_build_stage_does_not_stand_for_the_images_verbs():
    steps = "stages: {side: {steps: [use: mpich]}}\nsteps: [copy: {stage: side, from: /opt/mpi, to: /a}]"
    write("imgbuild.yaml", f"name: a\nbase: localhost/none:1\n{steps}")
    assert imgbuild_json("show")[0]["verbs"]


def test_no_verbs_are_added_to_a_dockerfile_on_request_or_over_an_images_own(with_nccl):
    write("Dockerfile", f"FROM {with_nccl}")
    write("declined.yaml", f"name: declined\nbase: {with_nccl}\nverbs: false")
    write("own.yaml", f"name: own\nbase: {with_nccl}\nsteps: [run: touch /usr/local/lib/libibverbs.so.1]")
    for option in ("--file=Dockerfile", "--recipe=declined.yaml", "--recipe=own.yaml"):
        [built] = imgbuild_json("build", option, "--engine=docker")
        docker_run(built["image"], *HAS_VERBS, status=2)


def test_doctor_names_their_absence_and_adapt_adds_them_without_privilege(cluster, without_verbs, with_nccl):
    assert "verbs" in complaints(without_verbs["sif"])
    run("docker", "save", "--output=image.tar", with_nccl)
    run("chmod", "a+r", "image.tar")
    imgbuild("adapt", "image.tar", "--sif=adapted.sif", user=LOGIN_USER)
    assert "verbs" not in complaints("adapted.sif")
    with with_port(cluster, "InfiniBand"):
        done, said = job(
            cluster,
            "adapted.sif",
            "--",
            "sh",
            "-c",
            "dpkg --status ibverbs-providers && /sbin/ldconfig -p | grep libibverbs",
        )
    assert (done.status, said) == (0, ["InfiniBand (mlx5_0) for NCCL"]), done.output


def test_a_lock_pins_them_and_an_older_lock_keeps_its_image(with_nccl):
    write("imgbuild.yaml", f"name: locked\nbase: {with_nccl}")
    [entry] = imgbuild_json("lock", "--engine=docker")
    assert any(pin.startswith("ibverbs-providers=") for step in entry["packages"] for pin in step["pins"])
    [built] = imgbuild_json("build", "--engine=docker", "--locked")
    docker_run(built["image"], *HAS_VERBS)
    older = {entry["platform"]: {"bases": entry["bases"]}}
    write("imgbuild.lock", json.dumps({"version": 3, "variants": {"locked:latest": older}}))
    [built] = imgbuild_json("build", "--engine=docker")
    docker_run(built["image"], *HAS_VERBS, status=2)
