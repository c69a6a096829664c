"""A real one-node Slurm with pyxis, in a network namespace of its own."""

import contextlib
import os
import socket
import subprocess
import time
from pathlib import Path

import pytest

from testbed.machine import USER, new_folder, run, user_variables, write
from testbed.services import daemon, wait_until

PLUGINS = [
    Path(folder, "slurm/spank_pyxis.so") for folder in ("/usr/local/lib", "/usr/lib64", "/usr/lib/x86_64-linux-gnu")
]
PLUGIN = next((path for path in PLUGINS if path.exists()), None)
CONFIG = """
ClusterName=test
FirstJobId={first_job}
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge/socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=p Nodes=ALL Default=YES
"""


@pytest.fixture(scope="session")
def cluster(machine):
    """Gives `cluster(user)`: the words that run a command on the cluster's login node. None without pyxis."""
    if PLUGIN is None:
        yield None
        return
    folder = new_folder("slurm")
    folder.chmod(0o755)
    # A killed job leaves a container behind, which would fail a later cluster's job of the same number.
    first_job = int(time.time()) % 60_000 * 1000 + 1
    config = write(
        folder / "slurm.conf",
        CONFIG.format(host=socket.gethostname().split(".")[0], folder=folder, first_job=first_job),
    )
    write(folder / "plugstack.conf", f"required {PLUGIN} runtime_path={folder}/pyxis\n")
    key = write(folder / "munge/key", os.urandom(128), 0o600)
    munged = [f"--{name}={folder}/munge/{name}" for name in ("socket", "pid-file", "seed-file", "log-file")]
    with contextlib.ExitStack() as stack:
        network = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && touch $0 && exec sleep infinity"
        holder = stack.enter_context(
            daemon("unshare", "--net", "sh", "-c", network, folder / "up", ready=(folder / "up").exists)
        )

        def inside(user=False):
            words = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
            if user:
                words += ["setpriv", "--reuid", USER, "--regid", USER, "--clear-groups"]
            own = ["-i", *(f"{name}={value}" for name, value in user_variables().items())] if user else []
            return [*words, "env", *own, f"SLURM_CONF={config}"]

        ready = (folder / "munge/socket").exists
        stack.enter_context(daemon("munged", "--foreground", "--force", f"--key-file={key}", *munged, ready=ready))
        for program in ("slurmctld", "slurmd"):
            # Like a service, with none of the tests' own variables.
            bare = {"PATH": user_variables()["PATH"]}
            stack.enter_context(
                daemon(*inside(), program, "-D", ready=lambda: True, env=bare, stdin=subprocess.DEVNULL)
            )
        wait_until(lambda: "idle" in run(*inside(), "sinfo", status=None).stdout, "the node")
        yield inside
