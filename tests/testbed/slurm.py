"""A real Slurm in a network namespace of its own, with two nodes on this machine, and pyxis if that is installed."""

import collections
import contextlib
import os
import re
import secrets
import socket
import stat
import subprocess
from pathlib import Path

import pytest

from testbed.login_node import mount
from testbed.machine import CHECKOUT, ROOT, TOOLS, USER, WITH_FUSE, new_directory, run, user_variables, write
from testbed.services import daemon, wait_until

PLUGINS = [
    Path(directory, "slurm/spank_pyxis.so")
    for directory in ("/usr/local/lib", "/usr/lib64", "/usr/lib/x86_64-linux-gnu")
]
PLUGIN = next((path for path in PLUGINS if path.exists()), None)
needs_pyxis = pytest.mark.skipif(PLUGIN is None, reason="pyxis is not installed")
Job = collections.namedtuple("Job", "number state status output")
NODES = ("one", "two")
QUOTA = 4 << 20  # The size of `cluster.quota`, a directory that all nodes have.
RUNTIMES = [pytest.param("sif", id="apptainer"), pytest.param("sqsh", id="pyxis", marks=needs_pyxis)]
ENROOT_DATA = "XDG_DATA_HOME=/tmp/imgbuild-test-enroot"
CONFIG = """
ClusterName=test
FirstJobId={first_job}
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={directory}/munge/socket,cred_expire=20
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/node/spool
SlurmctldPidFile={directory}/controller.pid
SlurmdPidFile={directory}/%n.pid
TmpFS={directory}/node/tmp
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
NodeName=one NodeAddr=127.0.0.1 Port=7001 CPUs=2 {gres}
NodeName=two NodeAddr=127.0.0.1 Port=7002 CPUs=2 {gres}
PartitionName=p Nodes=ALL Default=YES OverSubscribe=YES:8
"""
WITH_GPUS = "SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\nGresTypes=gpu\n"
PMI_HOOK = Path("/usr/local/share/enroot/hooks.d/50-slurm-pmi.sh")


@pytest.fixture(scope="session")
def cluster(machine):
    """Gives `cluster(user)`: the words that run a command on the cluster's login node."""
    with slurm() as inside:
        yield inside


@pytest.fixture(scope="session")
def centre(machine):
    """Like `cluster`, set up as a GPU centre's. Each node has /tmp in RAM, and a stand-in GPU that reads as empty."""
    with slurm(gpus=True, tmp_in_ram=True, importer=importer(), slurmd_env={"PMIX_MCA_psec": "none"}) as inside:
        yield inside


def importer():
    """The shipped imgbuild-pyxis, beside an imgbuild that every user can run."""
    directory = new_directory("importer")
    start = f'#!/bin/sh\nPYTHONPATH={ROOT}/copy/builder exec {TOOLS}/bin/python -m imgbuild "$@"\n'
    write(directory / "imgbuild", start, 0o755)
    return write(directory / "imgbuild-pyxis", (CHECKOUT / "scripts/imgbuild-pyxis.sh").read_bytes(), 0o755)


def with_pmi_hook():
    """The variable that turns enroot's PMI hook on for one job, as MPI sites do for all."""
    hook = next(path for path in (PMI_HOOK, Path("/usr", *PMI_HOOK.parts[3:])) if path.exists())
    directory = new_directory("enroot")
    write(directory / "hooks.d" / hook.name, hook.read_bytes(), 0o755)
    return f"ENROOT_CONFIG_PATH={directory}"


def srun(cluster, sif, *command, mpi="pmix", options=("--ntasks=2",), **more):
    words = ["srun", f"--mpi={mpi}", *options, "apptainer", "--silent", "exec", "--userns", sif, *command]
    return run(*cluster(), *words, **{"timeout": 120, **more})


def wait_for_queue(cluster):
    wait_until(lambda: not run(*cluster(), "squeue", "--noheader").stdout, "the jobs", 200)


def requeue(cluster, number):
    """Requeue a job, and spare it the pause that Slurm would give it."""
    run(*cluster(), "scontrol", "requeue", number)
    wait_until(lambda: "PENDING" in run(*cluster(), "squeue", f"--jobs={number}", "--format=%T").stdout, "the queue")
    # The nodes refuse credentials from the second in which they revoked the job's last ones.
    run(*cluster(), "scontrol", "update", f"JobId={number}", "StartTime=now+2")


def left_on_nodes(cluster, number=""):
    """The directories of a job, or of any, that the nodes still have."""
    return [path for disk in cluster.disks for path in disk.glob(f"job-{number}*")]


def submit(cluster, script, *options, user=False, env=(), wait=True):
    """Submit a job script from the current directory. Without `wait`, gives its number and a test for its end."""
    words = [*cluster(user), *([] if user else ["APPTAINER_USERNS=1"]), "APPTAINER_SILENT=1", *env]
    output = new_directory("job") / "output"
    job = run(*words, "sbatch", "--parsable", f"--output={output}", *options, typed=script).stdout.strip()

    def ended():
        # sbatch --wait would look only now and then.
        facts = dict(re.findall(r"(\w+)=(\S*)", run(*cluster(), "scontrol", "show", "job", job).stdout))
        over = facts["JobState"] not in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")
        return over and Job(job, facts["JobState"], int(facts["ExitCode"].split(":")[0]), output.read_text())

    return wait_until(ended, "the job", 200) if wait else (job, ended)


@contextlib.contextmanager
def own_network():
    """Gives the words that enter a new network namespace, which has only loopback."""
    up = new_directory("network") / "up"
    script = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && touch $0 && exec sleep infinity"
    with daemon("unshare", "--net", "sh", "-c", script, up, ready=up.exists) as holder:
        yield ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]


@contextlib.contextmanager
def slurm(*, gpus=False, tmp_in_ram=False, importer=None, slurmd_env=None):
    directory = new_directory("slurm")
    directory.chmod(0o755)
    # A killed job leaves a container behind, which would fail another cluster's job of the same number.
    first_job = secrets.randbelow(60_000) * 1000 + 1
    host, gres = socket.gethostname().split(".")[0], "Gres=gpu:1" if gpus else ""
    text = CONFIG.format(host=host, directory=directory, first_job=first_job, gres=gres)
    config = write(directory / "slurm.conf", text + (WITH_GPUS if gpus else ""))
    # Slurm 24 would otherwise want the machine's control groups.
    if int(re.search(r"\d+", run("slurmd", "-V").stdout)[0]) >= 24:
        write(directory / "cgroup.conf", "CgroupPlugin=disabled\n")
    if gpus:
        os.mknod(directory / "gpu0", stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)  # noqa: PTH116
        write(directory / "gres.conf", f"Name=gpu File={directory}/gpu0 Flags=nvidia_gpu_env\n")
    options = f"runtime_path={directory}/pyxis" + (f" importer={importer}" if importer else "")
    write(directory / "plugstack.conf", f"required {PLUGIN} {options}\n" if PLUGIN else "")
    key = write(directory / "munge/key", os.urandom(128), 0o600)
    munged = [f"--{name}={directory}/munge/{name}" for name in ("socket", "pid-file", "seed-file", "log-file")]
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(own_network())
        # The nodes would not see a filesystem that is mounted later.
        quota = stack.enter_context(mount("mount", "-t", "tmpfs", "-o", f"size={QUOTA}", "tmpfs"))

        def inside(user=False):
            words = list(network)
            if user:
                words += ["setpriv", "--reuid", USER, "--regid", USER, "--clear-groups"]
            own = ["-i", *(f"{name}={value}" for name, value in user_variables().items())] if user else []
            # enroot unpacks into XDG_DATA_HOME, which sites put on each node's own disk.
            return [*words, "env", *own, *([ENROOT_DATA] if user else []), f"SLURM_CONF={config}"]

        inside.quota = quota
        inside.node_pids = [directory / f"{name}.pid" for name in NODES]
        inside.disks = [directory / name / "disk" for name in NODES]  # What each node has as /tmp.
        ready = (directory / "munge/socket").exists
        stack.enter_context(daemon("munged", "--foreground", "--force", f"--key-file={key}", *munged, ready=ready))
        # Each node has a host name, by which PMIx tells them apart, and a /tmp and a spool directory of its own.
        hosts = write(directory / "hosts", f"127.0.0.1 localhost {' '.join(NODES)} {socket.gethostname()}\n")
        tmp = "mount -t tmpfs tmpfs /tmp" if tmp_in_ram else 'mount --bind "$1/disk" /tmp'
        start = (
            f'mount --bind "$0" /etc/hosts && {tmp} && mount --bind "$1" node && hostname "$1" && exec slurmd -N "$@"'
        )
        node = [*WITH_FUSE, "unshare", "--uts", "sh", "-c", start, hosts]
        (directory / "node").mkdir()
        for name in NODES:
            # As on many clusters, TmpFS is a directory that containers do not have.
            for place in ("tmp", "disk"):
                (directory / name / place).mkdir(parents=True)
                (directory / name / place).chmod(0o1777)
        for program in (["slurmctld"], *([*node, name] for name in NODES)):
            # Like a service, with none of the tests' own variables.
            bare = {"PATH": user_variables()["PATH"], **(slurmd_env or {})}
            stack.enter_context(
                daemon(*inside(), *program, "-D", ready=lambda: True, env=bare, cwd=directory, stdin=subprocess.DEVNULL)
            )
        wait_until(lambda: "2 idle\n" in run(*inside(), "sinfo", "--format=%D %t", status=None).stdout, "the nodes")
        yield inside
