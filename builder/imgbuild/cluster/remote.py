"""A login node, reached over one connection of the user's own ssh. Without a host, it is this machine."""

import contextlib
import gzip
import hashlib
import os
import re
import stat
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from imgbuild import shell
from imgbuild.errors import Error, bad_input
from imgbuild.launch.script import bundle
from imgbuild.system import process

SSH_FAILED = 255
ANSWER = b"\0imgbuild-says\0"  # Before each value, to tell it from what the user's start-up files print.
END = b"\0imgbuild-ends\0"
PREAMBLE = b"exit\n" * 8 + b"\n"  # For a .bashrc that reads a line, or that starts another shell in place of ours.
MASTER_OPTIONS = ("ConnectTimeout=30", "ServerAliveInterval=15", "ServerAliveCountMax=4")
IDLE_SECONDS = 300
SCRIPTS = Path(__file__).with_name("scripts")


class Remote:
    """Calls share one login shell, since start-up files can take seconds. It also keeps the connection from idling."""

    def __init__(self, host: str | None, scripts: Sequence[Path], ssh: Sequence[str] = ()) -> None:
        """The `scripts` have the scheduler's and the runtimes' functions."""
        self.host, self._scripts, self._ssh = host, scripts, ssh
        self._shell: process.Conversation | None = None
        self._stack, self._turn = contextlib.ExitStack(), threading.Lock()

    def close(self) -> None:
        self._shell = None
        self._stack.close()

    @property
    def name(self) -> str:
        return self.host or "this machine"

    def place(self, path: str | Path) -> str:
        """Spell a path as scp and rsync do."""
        if not self.host:
            return str(path)
        user, at, host = self.host.rpartition("@")
        return f"{user}{at}[{host}]:{path}" if ":" in host else f"{self.host}:{path}"

    def call(self, *words: str, doing: str) -> list[str]:
        """Call a function of login.sh, and return its answers. `doing` completes "cannot ..." if it fails."""
        call = _packed(shell.join(words))
        with self._turn:
            script = b""
            if not self._shell or self._shell.child.poll() is not None:
                command, script = self._calling("serve", login=True)
                self._shell = self._stack.enter_context(process.conversation(command))
            # If this is interrupted, the next call must not get its answer.
            asked, self._shell = self._shell, None
            said = asked.ask(b"%b%d\n%b" % (script, len(call), call), END)
            self._shell = asked
        *answers, status, errors = said.split(ANSWER)[1:] if said else (b"", asked.complaints)
        if status != b"0":
            details = process.Result(1, errors).tail or "  The shell there has ended without a word."
            raise Error(f"cannot {doing} on {self.name}", details=details)
        return list(map(os.fsdecode, answers))

    def show(self, *words: str, stdout: IO[bytes] | None = None, login: bool = False) -> int:
        """Call a function whose output is for the user, and return its exit status. Its input ends when we do."""
        command, script = self._calling(shell.join(words), login=login)
        return process.on_terminal(command, typed=script, stdout=stdout)

    def follow(self, job: str, *arguments: str, to_stderr: bool) -> int:
        """Show a job's log, and return its exit status."""
        status = self.show("follow", job, *arguments, stdout=sys.stderr.buffer if to_stderr else None, login=True)
        if status == SSH_FAILED and self.host and not _is_connected(self._ssh, self.host):
            advice = f"Job {job} goes on there. To follow it again: imgbuild jobs logs --follow {job}"
            raise Error(f"the connection to {self.host} is lost", advice=advice)
        return status

    def command(self, *words: str, terminal: bool = False) -> list[str]:
        """Return the command line that runs these words there."""
        options = ["-tt", "-oLogLevel=ERROR"] * terminal
        return [*self._ssh, *options, "--", self.host, shell.join(words)] if self.host else list(words)

    def rsync(self, *arguments: str) -> list[str]:
        if not self.host:
            return ["rsync", *arguments]
        # rsync splits this itself: within quotes, a doubled quote stands for one.
        ssh = " ".join("'" + word.replace("'", "''") + "'" for word in self._ssh)
        return ["rsync", f"--rsh={ssh}", *arguments]

    def _calling(self, call: str, *, login: bool) -> tuple[list[str], bytes]:
        """Return a command line and its input. Arguments travel there, where no other shell or `ps` sees them."""
        first = [SCRIPTS / "profile.sh"] if login and self.host else []
        script = _packed(bundle(*first, *self._scripts, SCRIPTS / "login.sh") + call)
        read = f'while read -r && test "$REPLY"; do :; done; eval "$(head -c {len(script)} | gzip -dc)"'
        return self.command("bash", *(["--noprofile", "-l"] if first else []), "-c", read), PREAMBLE + script


def _packed(script: str) -> bytes:
    return gzip.compress(os.fsencode(f"{script}\n"), 3)


class NotOpen(Exception):
    """There is no connection, and it is not yet the time for ssh's questions."""


def connected(host: str | None, scripts: Sequence[Path], *, may_ask: bool = True) -> contextlib.closing[Remote]:
    """Open a connection that later commands share too, unless the user has one open. ssh may ask questions."""
    process.require("rsync", "a cluster", "Install it with the system's package manager.")
    return contextlib.closing(Remote(host, scripts, () if host is None else _connect(host, may_ask=may_ask)))


def _connect(host: str, *, may_ask: bool) -> list[str]:
    """Return the words that start ssh on that connection."""
    if not re.fullmatch(r"([^\s/:-][^\s/:]*@)?([\w.][\w.%+-]*|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*)", host):
        advice = "A port, a key or a jump host belongs in ~/.ssh/config, under a name that you then give here."
        raise bad_input(f'--host takes [USER@]HOST, not "{host}"', advice=advice)
    process.require("ssh", "--host", "Install OpenSSH's client.")
    ssh = ["ssh", "-T", "-oClearAllForwardings=yes", "-oRemoteCommand=none"]
    if _is_connected(ssh, host):
        return ssh
    ssh.append(f"-oControlPath={_socket(ssh, host)}")
    if not _is_connected(ssh, host):
        if not may_ask:
            raise NotOpen
        options = (*MASTER_OPTIONS, f"ControlPersist={_idle_seconds()}", "ControlMaster=auto")
        with tempfile.TemporaryFile() as said:
            # A second factor's instructions come on stderr.
            master = [*ssh, *(f"-o{option}" for option in options), "-fN", "--", host]
            if process.on_terminal(master, stdout=said, stderr=None if sys.stderr.isatty() else said):
                said.seek(0)
                raise Error(f"cannot connect to {host}", details=process.Result(1, said.read()).tail)
    # Without the master, ssh would connect anew, and ask for the second factor again.
    return [*ssh, "-oControlMaster=no", "-oBatchMode=yes"]


def _idle_seconds() -> int:
    if not (text := os.environ.get("IMGBUILD_SSH_SECONDS") or str(IDLE_SECONDS)).isdecimal():
        raise bad_input(f'IMGBUILD_SSH_SECONDS is "{text}", not a number')
    return max(int(text), 1)


def _socket(ssh: Sequence[str], host: str) -> Path:
    """Its name follows from all of ssh's settings for the host. Its path is limited to about 100 bytes."""
    directory = Path(f"/tmp/imgbuild-ssh-{os.geteuid()}")
    directory.mkdir(0o700, exist_ok=True)
    if (status := directory.lstat()).st_uid != os.geteuid() or status.st_mode != stat.S_IFDIR | 0o700:
        directory = Path(tempfile.mkdtemp(prefix="imgbuild-ssh-", dir="/tmp"))
    return directory / hashlib.sha256(process.run([*ssh, "-G", "--", host]).stdout + host.encode()).hexdigest()[:24]


def _is_connected(ssh: Sequence[str], host: str) -> bool:
    return not process.run([*ssh, "-Ocheck", "--", host]).status
