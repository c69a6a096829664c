"""A personal HTCondor pool of the ordinary user's, in a network namespace of its own."""

import contextlib
import subprocess

import pytest

from testbed.machine import TOOLS, USER, WITH_FUSE, imgbuild, new_directory, run, user_variables, write
from testbed.services import daemon, wait_until
from testbed.slurm import own_network

RELEASE = TOOLS / "htcondor"
# An ordinary user's sshd gives no terminal unless they belong to the group tty from the start, as on most machines.
TERMINALS = "mount -t devpts -o newinstance,gid=5,mode=620,ptmxmode=666 devpts /dev/pts"
WITH_TERMINALS = ("sh", "-c", f'{TERMINALS} && mount --bind /dev/pts/ptmx /dev/ptmx && exec "$@"', "sh")
# A job looks for its event log to tell whether it shares the submitter's filesystem. With this, it does not.
NOT_SHARED = "--log=/dev/null"
CONFIG = """
RELEASE_DIR = {release}
LOCAL_DIR = {directory}
LIBEXEC = $(RELEASE_DIR)/libexec/condor
LIB = $(RELEASE_DIR)/lib/condor
LOG = $(LOCAL_DIR)/log
LOCK = $(LOG)
RUN = $(LOG)
SPOOL = $(LOCAL_DIR)/spool
EXECUTE = $(LOCAL_DIR)/execute
REQUIRE_LOCAL_CONFIG_FILE = False
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
CONDOR_HOST = 127.0.0.1
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = False
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = *
ALLOW_WRITE = {user}@*
ALLOW_DAEMON = {user}@* condor@*
ALLOW_NEGOTIATOR = $(ALLOW_DAEMON)
ALLOW_ADMINISTRATOR = $(ALLOW_DAEMON)
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_MIN_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
SCHEDD_MIN_INTERVAL = 1
SCHEDD_INTERVAL = 2
UPDATE_INTERVAL = 2
CLAIM_WORKLIFE = 0
RUNBENCHMARKS = False
SINGULARITY = {tools}/bin/apptainer
SSH_TO_JOB_SSHD = {tools}/openssh-server/usr/sbin/sshd
"""


@pytest.fixture(scope="session")
def pool(machine):
    """Gives the words that run a command as the pool's owner."""
    directory = new_directory("pool")
    config = write(directory / "config", CONFIG.format(release=RELEASE, directory=directory, user=USER, tools=TOOLS))
    for name in ("log", "spool", "execute"):
        (directory / name).mkdir()
    run("chown", "-R", f"{USER}:", directory)
    variables = user_variables() | {"CONDOR_CONFIG": config}
    # The rest of that directory is another release's, and does not run here.
    (directory / "bin").mkdir()
    for program in RELEASE.glob("*bin/condor_*"):
        (directory / "bin" / program.name).symlink_to(program)
    variables["PATH"] += f":{directory}/bin"
    with contextlib.ExitStack() as stack:
        words = [*stack.enter_context(own_network()), "setpriv", "--reuid", USER, "--regid", USER, "--clear-groups"]
        words += ["env", "-i", *(f"{name}={value}" for name, value in variables.items())]
        stack.enter_context(
            daemon(
                *WITH_FUSE, *WITH_TERMINALS, *words, "condor_master", "-f", ready=lambda: True, stdin=subprocess.DEVNULL
            )
        )
        wait_until(
            lambda: "true" in run(*words, "condor_status", "-af", "HasSingularity", status=None).stdout, "a slot", 120
        )
        yield words


def queue(pool, *argv):
    text = imgbuild("job", "--scheduler=htcondor", *argv).stdout
    return run(*pool, "condor_submit", "-terse", write("job.sub", text.encode())).stdout.partition(".")[0]


def finish(pool, number):
    def has_ended():
        states = run(*pool, "condor_q", number, "-af", "JobStatus", "HoldReason").stdout
        assert not states.startswith("5"), states
        return not states

    wait_until(has_ended, "the job", 120)
