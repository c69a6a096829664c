"""A real sshd on a cluster's login node. The client starts one for each connection, so none listens on any port."""

import os
from pathlib import Path

from testbed.machine import TOOLS, USER, new_directory, run, user_variables, write
from testbed.slurm import ENROOT_DATA

HOST = "login"


class LoginNode:
    """`env` makes `ssh login` work. `sent` counts what has gone up, and `cut_after` breaks the next connection."""

    def __init__(self, cluster, **variables):
        self.directory = directory = new_directory("ssh")
        self.home = new_directory("login-home")
        run("chown", f"{USER}:", self.home)
        Path("/run/sshd").mkdir(exist_ok=True)
        for name in ("host", "key"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / name)
        enter, config = cluster()[:2], cluster()[-1]
        variables = {**user_variables(), "HOME": self.home, "APPTAINER_SILENT": 1} | variables
        settings = " ".join([config, ENROOT_DATA, *(f'"{name}={value}"' for name, value in variables.items())])
        server = f"HostKey {directory}/host\nAuthorizedKeysFile {directory}/key.pub\nStrictModes no\nUsePAM yes\n"
        write(directory / "sshd_config", f"{server}SetEnv {settings}\n")
        sshd = f"{' '.join(enter)} {TOOLS}/openssh-server/usr/sbin/sshd -i -f sshd_config -E log"
        limit = "$(cat limit 2>/dev/null && rm limit || echo 1T)"
        write(
            directory / "proxy",
            f'#!/bin/sh\ncd {directory}\nstdbuf -o0 head -c "{limit}" | tee -a up | {sshd}\n',
            0o755,
        )
        known = f"{HOST} {(directory / 'host.pub').read_text()}"
        client = f"""
            Host {HOST}
              User {USER}
              ProxyCommand {directory}/proxy
              IdentityFile {directory}/key
              UserKnownHostsFile {write(directory / "known", known)}
        """
        write(
            directory / "bin/ssh",
            f'#!/bin/sh\nexec /usr/bin/ssh -F {write(directory / "config", client)} "$@"\n',
            0o755,
        )
        write(directory / "up", "")
        write(directory / "log", "")
        self.env = {"PATH": f"{directory}/bin:{os.environ['PATH']}"}

    @property
    def sent(self):
        return (self.directory / "up").stat().st_size

    @property
    def logins(self):
        return (self.directory / "log").read_text().count("Accepted publickey")

    def cut_after(self, size):
        write(self.directory / "limit", str(size))
        with (self.directory / "config").open("a") as config:  # With another setting, no open login is shared.
            config.write(f"  ConnectionAttempts {self.logins + 1}\n")
