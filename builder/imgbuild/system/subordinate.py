"""Subordinate user ids, with which a user namespace can have more than one user."""

import contextlib
import os
import pwd
import re
import shutil
from pathlib import Path

from imgbuild.system import process


def has_subordinate_ids() -> bool:
    if os.geteuid() == 0:
        return True
    if not shutil.which("newuidmap"):
        return False
    with contextlib.suppress(OSError, KeyError):
        user = pwd.getpwuid(os.geteuid()).pw_name
        if shutil.which("getsubids"):  # It also knows the ranges that a directory service holds.
            return process.run(["getsubids", user]).status == 0
        return re.search(rf"(?m)^({re.escape(user)}|{os.geteuid()}):", Path("/etc/subuid").read_text()) is not None
    return False
