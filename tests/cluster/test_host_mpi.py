"""--host-mpi, with real MPIs outside the image. What a program has mapped is the judge."""

import functools
import json
from pathlib import Path

import pytest

from testbed.catalog import TWO_RANKS, ranks
from testbed.machine import WITH_FUSE, imgbuild, imgbuild_command, imgbuild_json, new_directory, run, write
from testbed.site_mpi import MAPS_IN_C, OVER_LOOPBACK, compiled, has_only_mpi_of, mapped
from testbed.slurm import RUNTIMES, submit
from testbed.ssh import HOST, LoginNode

pytestmark = pytest.mark.usefixtures("work")
MPICH = "mpich 5.0"
TWO_NODES = ("--nodes=2", "--ntasks=2", "--time=3")
MAPS_IN_FORTRAN = """
program maps
  use mpi
  integer :: rank, size, error
  character(1000) :: line
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, size, error)
  call MPI_Allreduce(MPI_IN_PLACE, size, 1, MPI_INTEGER, MPI_MAX, MPI_COMM_WORLD, error)
  print '(a, i0, a, i0)', 'rank ', rank, ' of ', size
  open(10, file='/proc/self/maps', action='read')
  do
    read(10, '(a)', end=9) line
    if (index(line, 'r-xp') > 0 .and. index(line, '/') > 0) print '(2a)', 'mapped ', trim(line(index(line, '/'):))
    flush(6)
  end do
9 call MPI_Finalize(error)
end program
"""
MAPS_IN_PYTHON = """
import os
from mpi4py import MPI
os.write(1, b"rank %d of %d\\n" % (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce(1)))
for line in open("/proc/self/maps"):
    if "r-xp" in line and "/" in line: os.write(1, ("mapped " + line[line.index("/"):]).encode())
"""


@pytest.fixture
def maps(site_mpi):
    """Compiles a program as if in the image. Its DT_RPATH, like that of conda's mpi4py, beats LD_LIBRARY_PATH."""

    def make(more=""):
        options = [f"-DMORE={more}", f"-I{site_mpi(MPICH)}/include", f"-L{site_mpi(MPICH)}/lib", "-lmpi"]
        return compiled("maps", MAPS_IN_C, *options, "-Wl,--disable-new-dtags,-rpath,/opt/mpi/mpich/lib")

    return make


def job(cluster, image, *argv):
    return submit(cluster, imgbuild("job", image, *argv).stdout, user=True)


def here(image, *argv, **options):
    return run(*WITH_FUSE, *imgbuild_command(), "run", image, *argv, **options)


@pytest.mark.parametrize("kind", RUNTIMES)
def test_the_loaded_mpi_and_a_provider_that_only_the_host_has_reach_two_nodes(cluster, bundled, site_mpi, maps, kind):
    prefix, driver, providers = site_mpi(MPICH), new_directory("driver") / "lib", new_directory("providers")
    compiled(driver / "libstandin.so.1", "int standin;", "-shared", "-fPIC", "-Wl,-soname,libstandin.so.1")
    source = "#include <stdio.h>\nextern int standin;\n"
    source += 'void *fi_prov_ini(void) { dprintf(1, "provider %d\\n", standin); return 0; }'
    compiled(providers / "libstandin-fi.so", source, "-shared", "-fPIC", driver / "libstandin.so.1")
    module = (
        f"export PATH={prefix}/bin:$PATH LD_LIBRARY_PATH={driver} FI_PROVIDER_PATH={providers} MPIR_CVAR_CH4_NETMOD=ofi"
    )
    command = ["sh", "-c", f"! grep ' {prefix.parent} ' /proc/self/mountinfo && exec {maps()}"]
    done = job(cluster, bundled("mpich")[kind], *TWO_NODES, f"--setup={module}", "--host-mpi=auto", "--", *command)
    assert (done.status, ranks(done.output)) == (0, TWO_RANKS), done.output
    assert has_only_mpi_of(done.output, prefix) and done.output.count("provider 0\n") == 2, done.output


def test_ranks_in_separate_user_namespaces_exchange_large_messages(cluster, bundled, site_mpi):
    options = ["--nodes=1", "--ntasks=2", f"--host-mpi={site_mpi(MPICH)}"]
    done = job(cluster, bundled("mpich")["sif"], *options, "--", "mpi-selftest", "--pingpong")
    assert done.status == 0 and "MB/s MPICH Version:      5.0" in done.output, done.output


def test_mpich_5_starts_through_the_adapter_and_not_without_it(cluster, bundled, site_mpi, maps):
    argv = [bundled("mpich")["sif"], *TWO_NODES, f"--host-mpi={site_mpi(MPICH)}", "--mpi=pmix", "--"]
    done = job(cluster, *argv, "/opt/launchers/mpich.sh", maps())
    assert ranks(done.output) == TWO_RANKS and has_only_mpi_of(done.output, site_mpi(MPICH)), done.output
    done = job(cluster, *argv, "./maps")
    assert done.status == 1 and "starts with --mpi pmi2" in done.output and not ranks(done.output)


@pytest.mark.parametrize("runtime", ["apptainer", "docker", "namespace"])
def test_run_uses_it_and_a_script_cannot_bring_the_images_back(bundled, site_mpi, maps, runtime):
    built, prefix = bundled("mpich"), site_mpi(MPICH)
    image = f"docker-daemon:{built['image']}" if runtime == "docker" else built["sif"]
    script = f"LD_LIBRARY_PATH=/opt/mpi/mpich/lib:$LD_LIBRARY_PATH mpiexec -n 2 {maps()}"
    output = here(image, f"--runtime={runtime}", f"--host-mpi={prefix}", "--", "sh", "-c", script).stdout
    assert ranks(output) == TWO_RANKS and has_only_mpi_of(output, prefix), output


def test_without_the_option_the_program_maps_the_images(bundled, maps):
    assert has_only_mpi_of(here(bundled("mpich")["sif"], "--", maps()).stdout, "/opt/mpi/mpich")


def test_the_users_library_path_keeps_the_directory_of_the_gpus_driver(bundled, site_mpi):
    for more in ([], [f"--host-mpi={site_mpi(MPICH)}"]):
        options = ["--runtime=apptainer", "--env=LD_LIBRARY_PATH=/mine", *more]
        path = here(bundled("mpich")["sif"], *options, "--", "printenv", "LD_LIBRARY_PATH").stdout
        assert path.endswith("/mine:/.singularity.d/libs\n")


def test_what_cannot_work_is_refused_by_name_before_the_command(bundled, site_mpi, maps):
    def refusal(prefix, *command, variant="mpich"):
        done = here(bundled(variant)["sif"], f"--host-mpi={prefix}", "--", *(command or ["echo", "ran"]), status=1)
        assert not done.stdout
        return done.stderr

    assert "has neither lib/libmpi.so.12 nor" in refusal("/nowhere")
    assert "are built for Open MPI, and" in refusal(site_mpi(MPICH), variant="openmpi")
    Path("dangling/lib").mkdir(parents=True)
    Path("dangling/lib/libmpi.so.12").symlink_to("libmpi.so.12.9")
    assert "is a link to libmpi.so.12.9, which does not exist" in refusal("dangling")
    gone = compiled("libgone.so", "", "-shared", "-Wl,-soname,libgone.so")
    compiled("broken/lib/libmpi.so.12", "", "-shared", "-Wl,--no-as-needed", gone)
    assert "libgone.so => not found. Load its module" in refusal("broken")
    # A stand-in for an MPI that is older than the program, and has no Fortran.
    compiled("old/lib/libmpi.so.12", "int MPI_Init(void) { return 0; }", "-shared", "-Wl,-soname,libmpi.so.12")
    assert "maps calls MPI_" in refusal("old", maps())
    fortran = compiled("fortran", "int main(void) {}", "-Wl,--no-as-needed", f"{site_mpi(MPICH)}/lib/libmpifort.so.12")
    assert "needs libmpifort.so.12, which MPICH in" in refusal("old", "sh", "-c", f"echo ran; {fortran}")
    static = compiled("static", "int MPIR_Err_create_code; int main(void) {}", "-rdynamic")
    assert "linked with its MPI statically" in refusal(site_mpi(MPICH), static)


def test_verify_compares_the_mpis_of_a_site_and_ends_with_its_entry(cluster, bundled, site_mpi):
    setup = f"export PATH={site_mpi(MPICH)}/bin:$PATH"
    site = {"host": HOST, "runtime": "apptainer", "setup": [setup], "host-mpi": "auto", "time": "90"}
    write("imgbuild.yaml", f"name: a\nbase: localhost/none\nsites: {json.dumps({'here': site})}")
    report = imgbuild_json("verify", bundled("mpich")["sif"], "--site=here", env=LoginNode(cluster).env)
    own, of_site = (trial["timing"] for trial in report["trials"])
    assert (own["mpi"], of_site["mpi"][:9], report["outside"]["mpi"][:9]) == ("MPICH 4.3.2", "MPICH 5.0", "MPICH 5.0")
    assert (
        of_site["latency_us"] > 0 and of_site["bandwidth_mb_s"] > 0 and "TCP for MPI" in report["trials"][0]["network"]
    )
    assert report["ok"] and report["entry"] == site


@pytest.fixture(scope="module")
def programs(debian):
    """Gives an image with the three programs, for the block of that name and for conda's mpi4py with its own MPI."""

    @functools.cache
    def build(block, base=debian):
        directory = new_directory("programs")
        for name, text in (("maps.c", MAPS_IN_C), ("maps.f90", MAPS_IN_FORTRAN), ("maps.py", MAPS_IN_PYTHON)):
            write(directory / name, text)
        recipe = f"""
            name: programs
            base: {base}
            steps:
              - use: cluster-defaults
              - {{use: {block}, with: {{compilers: true}}}}
              - packages: [gfortran]
              - {{use: conda, with: {{packages: [python=3.12, mpi4py, {block}], activate: false}}}}
              - copy: {{from: ., to: /src, exclude: [out]}}
              - run: cd /src && mpicc -DMORE= -o maps-c maps.c && mpifort -o maps-fortran maps.f90
        """
        words = ["--recipe", write(directory / "imgbuild.yaml", recipe), "--engine=docker", "--format=sqsh,sif"]
        more = [] if base == debian else ["--bootstrap"]
        return imgbuild_json("build", *words, *more, f"--output={directory}/out", timeout=1800)[0]

    return build


@pytest.mark.heavy
@pytest.mark.parametrize("kind", RUNTIMES)
@pytest.mark.parametrize(("block", "name"), [("mpich", MPICH), ("mpich", "intel"), ("openmpi", "openmpi 5.0")])
def test_c_fortran_and_mpi4py_map_only_the_sites_mpi(cluster, programs, site_mpi, block, name, kind):
    argv = [programs(block)[kind], *TWO_NODES, OVER_LOOPBACK, f"--host-mpi={site_mpi(name)}", "--"]
    for command in (["/src/maps-c"], ["/opt/conda/bin/python", "/src/maps.py"], ["/src/maps-fortran"]):
        done = job(cluster, *argv, *command)
        assert (done.status, ranks(done.output)) == (0, TWO_RANKS), done.output
        assert has_only_mpi_of(done.output, site_mpi(name)), done.output
    [fortran] = mapped(done.output, "libgfortran")
    assert fortran.startswith("/usr/lib/")


@pytest.mark.heavy
def test_on_bullseye_mpich_works_and_a_library_that_needs_a_newer_glibc_is_named(cluster, programs, site_mpi):
    image = programs("mpich", "debian:bullseye-slim")["sif"]
    done = job(cluster, image, *TWO_NODES, "--mpi=pmix", "--", "/opt/launchers/mpich.sh", "/src/maps-fortran")
    assert ranks(done.output) == TWO_RANKS and has_only_mpi_of(done.output, "/opt/mpi/mpich"), done.output
    assert has_only_mpi_of(here(image, f"--host-mpi={site_mpi(MPICH)}", "--", "/src/maps-c").stdout, site_mpi(MPICH))
    newer = "#include <dlfcn.h>\nvoid *use(void) { return dlopen(0, 0); }"  # glibc 2.34 has moved this function.
    compiled("new/lib/libmpi.so.12", newer, "-shared", "-fPIC")
    said = here(image, "--host-mpi=new", "--", "true", status=1).stderr
    assert "the host's libmpi.so.12 needs glibc 2.34, which is newer than the image's" in said
