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
from imgbuild.errors import Error, bad_input
from imgbuild.launch.script import bundle
from imgbuild.system import process

SSH_FAILED = 255
ANSWER = b"\0imgbuild-says\0"  # Before each value, to tell it from what the user's start-up files print.
MASTER_OPTIONS = ("ControlPersist=12h", "ConnectTimeout=30", "ServerAliveInterval=15", "ServerAliveCountMax=8")
SCRIPTS = Path(__file__).with_name("scripts")
READ_SCRIPT = ["-c", 'eval "$(cat)"']


@dataclass(frozen=True)
class Remote:
    host: str | None
    scripts: Sequence[Path]  # They have the scheduler's and the runtimes' functions.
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
        result = process.run(self._command(login=login), stdin=self._script(words, login=login))
        _, *answers = result.stdout.split(ANSWER)
        # The last answer only says that the function has run, and that no start-up file has taken the shell over.
        if result.status or not answers:
            details = process.Result(1, result.stderr).tail or "  The shell there has ended without a word."
            raise Error(f"cannot {doing} on {self.name}", details=details)
        return list(map(os.fsdecode, answers[:-1]))

    def follow(self, job: str, *arguments: str, to_stderr: bool) -> int:
        """Show a job's log, and return its exit status."""
        stdout = sys.stderr.buffer if to_stderr else None
        with tempfile.TemporaryFile() as script:
            os.pwrite(script.fileno(), self._script(["follow", job, *arguments], login=True), 0)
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
            return ["bash", *READ_SCRIPT]
        return [
            *self.ssh,
            "--",
            self.host,
            shell.join(["bash", *(["--noprofile", "-l"] if login else []), *READ_SCRIPT]),
        ]

    def _script(self, call: Sequence[str], *, login: bool) -> bytes:
        """Arguments travel on the standard input, where no other shell reads them and `ps` does not show them."""
        first = [SCRIPTS / "profile.sh"] if login and self.host else []
        return os.fsencode(f"{bundle(*first, *self.scripts, SCRIPTS / 'login.sh')}{shell.join(call)} && answer done\n")


@contextlib.contextmanager
def connected(host: str | None, scripts: Sequence[Path]) -> Iterator[Remote]:
    """Open a connection for all that follows to share, unless the user has one open. ssh may ask questions."""
    process.require("rsync", "submit", "Install it with the system's package manager.")
    if host is None:
        yield Remote(None, scripts)
        return
    if not re.fullmatch(r"([^\s/:-][^\s/:]*@)?([\w.][\w.%+-]*|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*)", host):
        advice = "A port, a key or a jump host belongs in ~/.ssh/config, under a name that you then give here."
        raise bad_input(f'--host takes [USER@]HOST, not "{host}"', advice=advice)
    process.require("ssh", "--host", "Install OpenSSH's client.")
    ssh = ["ssh", "-T", "-oClearAllForwardings=yes", "-oRemoteCommand=none"]
    if _is_connected(ssh, host):
        yield Remote(host, scripts, ssh)
        return
    # A socket's path is limited to about 100 bytes, which TMPDIR may exceed.
    directory = tempfile.mkdtemp(prefix="imgbuild-", dir="/tmp")
    ssh.append(f"-oControlPath={directory}/ssh")
    master = [*ssh, "-oControlMaster=yes", *(f"-o{option}" for option in MASTER_OPTIONS), "-fN", "--", host]
    hang_up = ["sh", str(SCRIPTS / "hang-up.sh"), directory, *ssh, "-Oexit", "--", host]
    with process.at_the_end(hang_up), tempfile.TemporaryFile() as said:
        # A second factor's instructions come on stderr.
        if process.on_terminal(master, stdout=said, stderr=None if sys.stderr.isatty() else said):
            said.seek(0)
            raise Error(f"cannot connect to {host}", details=process.Result(1, said.read()).tail)
        # Without the master, ssh would connect anew, and ask for the second factor again.
        yield Remote(host, scripts, [*ssh, "-oControlMaster=no", "-oBatchMode=yes"])


def _is_connected(ssh: Sequence[str], host: str) -> bool:
    return not process.run([*ssh, "-Ocheck", "--", host]).status
