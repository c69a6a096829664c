"""Times for installed files that follow from their content, so that a file that is installed again is the same file.

A job's image then differs from the last by what has really changed. No time is the same for two versions of a file,
since caches such as Numba's go by it.
"""

import contextlib
import csv
import os
import subprocess
import zlib
from pathlib import Path

FIRST, SPAN = 1_500_000_000, 100_000_000


def time_of(data):
    return FIRST + zlib.crc32(data) % SPAN


def set_time(path, time):
    with contextlib.suppress(OSError):
        if os.lstat(path).st_mtime != time:
            os.utime(path, (time, time), follow_symlinks=False)


def settle(prefix, python):
    """Give the files of each package that uv has just installed one time, and compile them."""
    tops, directories = set(), set()
    with contextlib.suppress(OSError):
        Path(prefix, ".lock").unlink()
    for record in Path(prefix).glob("lib/python3*/site-packages/*.dist-info/RECORD"):
        installer, site = record.with_name("INSTALLER"), record.parents[1]
        if record.stat().st_mtime < FIRST + SPAN or not installer.exists() or installer.read_text().strip() != "uv":
            continue
        rows = [row for row in csv.reader(record.read_text("utf-8").splitlines()) if row]
        time = time_of(ascii([row for row in rows if ".dist-info/" not in row[0] and row[0][:3] != "../"]).encode())
        for name, *_ in rows:
            set_time(site / name, time)
            if name.endswith(".py") and name[:3] != "../":
                tops.add(site / name.partition("/")[0])
                directories.add((site / name).parent)
    if tops:
        # Packages' own tests can be a third of their code, and jobs do not import them.
        subprocess.run([python, "-m", "compileall", "-qq", "-j0", "-x", "/site-packages/.*/tests/", *sorted(tops)])
    for path in (path for directory in directories for path in directory.glob("__pycache__/*")):
        if path.stat().st_mtime > FIRST + SPAN:
            set_time(path, FIRST)


def time_by_content(directory):
    for path in Path(directory).rglob("*"):
        if path.is_file() and not path.is_symlink():
            set_time(path, time_of(path.read_bytes()))
