"""A login node, reached over one connection of the user's own ssh. Without a host, it is this machine."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from imgbuild import shell
from imgbuild.cluster.slurm import shipped
from imgbuild.errors import Error, bad_input
from imgbuild.system import process

SSH_FAILED = 255
ANSWER = b"\0imgbuild-says\0"  # Before each value, to tell it from what the user's start-up files print.
MASTER_OPTIONS = ("ControlPersist=12h", "ConnectTimeout=30", "ServerAliveInterval=15", "ServerAliveCountMax=8")
# Slurm and $SCRATCH are often set up by a login shell. Its start-up files get neither our input nor our output, and
# the directories that they drop from PATH come back.
RESTORE = (
    'exec >&4 2>&5; IFS=:; for p in $1; do [[ :$PATH: == *:"$p":* ]] || lost+=$p:; done; unset IFS; '
    'PATH=${lost-}$PATH; set +eu; cd; eval "$(cat <&3)"'
)
IN_LOGIN_SHELL = ["sh", "-c", 'exec bash -lc "$0" bash "$PATH" 3<&0 4>&1 5>&2 </dev/null >/dev/null 2>&1', RESTORE]
IN_PLAIN_SHELL = ["bash", "-c", 'eval "$(cat)"']


@dataclass(frozen=True)
class Remote:
    host: str | None
    ssh: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.host or "this machine"

    def place(self, path: str | Path) -> str:
        """Spell a path as scp and rsync do."""
        if not self.host:
            return str(path)
        user, at, host = self.host.rpartition("@")
        return f"{user}{at}[{host}]:{path}" if ":" in host else f"{self.host}:{path}"

    def call(self, *words: str, doing: str, login: bool = False) -> list[str]:
        """Call a function of login.sh, and return its answers. `doing` completes "cannot ..." if it fails."""
        result = process.run(self._command(login=login), stdin=_script("login", words))
        if result.status:
            raise Error(f"cannot {doing} on {self.name}", details=process.Result(1, result.stderr).tail)
        return list(map(os.fsdecode, result.stdout.split(ANSWER)[1:]))

    def follow(self, job: str, cluster: str, *, to_stderr: bool) -> int:
        """Show a job's log, and return its exit status."""
        stdout = sys.stderr.buffer if to_stderr else None
        with tempfile.TemporaryFile() as script:
            os.pwrite(script.fileno(), _script("follow", ["follow", job, cluster]), 0)
            status = process.on_terminal(self._command(login=True), stdin=script, stdout=stdout)
        if status == SSH_FAILED and self.host and not _is_connected(self.ssh, self.host):
            raise Error(f"the connection to {self.host} is lost", advice=f"Job {job} goes on there.")
        return status

    def rsync(self, *arguments: str) -> list[str]:
        if not self.host:
            return ["rsync", *arguments]
        # rsync splits this itself: within quotes, a doubled quote stands for one.
        ssh = " ".join("'" + word.replace("'", "''") + "'" for word in self.ssh)
        return ["rsync", f"--rsh={ssh}", *arguments]

    def _command(self, *, login: bool) -> list[str]:
        if not self.host:
            return IN_PLAIN_SHELL
        return [*self.ssh, "--", self.host, shell.join(IN_LOGIN_SHELL if login else IN_PLAIN_SHELL)]


def _script(name: str, call: Sequence[str]) -> bytes:
    """Arguments travel on the standard input, where no other shell reads them and `ps` does not show them."""
    return os.fsencode(f"{shipped(name)}\n{shell.join(call)}\n")


@contextlib.contextmanager
def connected(host: str | None) -> Iterator[Remote]:
    """Open a connection for all that follows to share, unless the user has one open. ssh may ask questions."""
    process.require("rsync", "submit", "Install it with the system's package manager.")
    if host is None:
        yield Remote(None)
        return
    if not re.fullmatch(r"([^\s/:-][^\s/:]*@)?([\w.][\w.%+-]*|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*)", host):
        advice = "A port, a key or a jump host belongs in ~/.ssh/config, under a name that you then give here."
        raise bad_input(f'--host takes [USER@]HOST, not "{host}"', advice=advice)
    process.require("ssh", "--host", "Install OpenSSH's client.")
    ssh = ["ssh", "-T", "-oClearAllForwardings=yes", "-oRemoteCommand=none"]
    if _is_connected(ssh, host):
        yield Remote(host, ssh)
        return
    # A socket's path is limited to about 100 bytes, which TMPDIR may exceed.
    with tempfile.TemporaryDirectory(prefix="imgbuild-", dir="/tmp") as directory, tempfile.TemporaryFile() as said:
        ssh.append(f"-oControlPath={directory}/ssh")
        master = [*ssh, "-oControlMaster=yes", *(f"-o{option}" for option in MASTER_OPTIONS), "-fN", "--", host]
        try:
            # A second factor's instructions come on stderr.
            if process.on_terminal(master, stdout=said, stderr=None if sys.stderr.isatty() else said):
                said.seek(0)
                raise Error(f"cannot connect to {host}", details=process.Result(1, said.read()).tail)
            # Without the master, ssh would connect anew, and ask for the second factor again.
            yield Remote(host, [*ssh, "-oControlMaster=no", "-oBatchMode=yes"])
        finally:
            process.run([*ssh, "-Oexit", "--", host])


def _is_connected(ssh: Sequence[str], host: str) -> bool:
    return not process.run([*ssh, "-Ocheck", "--", host]).status
