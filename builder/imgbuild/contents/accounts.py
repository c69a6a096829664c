"""An image's users and groups, read as Docker reads them."""

from typing import NamedTuple

from imgbuild.errors import Error
from imgbuild.oci.files import Files

MAX_DATABASE = 32 << 20


class Account(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str


def account(files: Files, text: str) -> Account:
    """Look up NAME or UID, with or without :GROUP. Raises Error for a name that the image lacks."""
    user, _, group = text.partition(":")
    user = user or "0"
    row = next((row for row in _rows(files, "/etc/passwd", 6) if user in (row[0], row[2])), None)
    if row is None and not user.isdecimal():
        raise Error(f'the image has no user "{user}"; add it in an earlier run step')
    name, uid, gid, home = (row[0], row[2], row[3], row[5]) if row else ("", user, "0", "/")
    groups = _rows(files, "/etc/group", 4)
    if group:
        gid = group if group.isdecimal() else next((row[2] for row in groups if row[0] == group), "")
        if not gid:
            raise Error(f'the image has no group "{group}"; add it in an earlier run step')
    further = {int(row[2]) for row in groups if name and not group and name in row[3].split(",")}
    primary = int(gid) if gid.isdecimal() else 0
    return Account(int(uid), primary, tuple(sorted({primary, *further})), home or "/")


def owner(files: Files, text: str) -> tuple[int, int]:
    """Look up a copy's owner. There, a number alone is the group's too."""
    return account(files, f"{text}:{text}" if text.isdecimal() else text)[:2]


def _rows(files: Files, path: str, fields: int) -> list[list[str]]:
    rows = (line.split(":") for line in files.read(path, MAX_DATABASE).decode(errors="replace").splitlines())
    return [row for row in rows if len(row) >= fields and row[2].isdecimal()]
