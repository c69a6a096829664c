"""A shell and its commands for an image that has none, from the host's static BusyBox."""

import shutil
import stat
from pathlib import Path

from imgbuild.convert.merged import MergedFiles
from imgbuild.errors import Error
from imgbuild.oci.platform import Platform, native
from imgbuild.oci.tar import Entry
from imgbuild.system import process

BUSYBOX = "/opt/imgbuild/busybox"


def add_shell(files: MergedFiles, platform: Platform, time: int) -> list[str]:
    """Add BusyBox, a link for each command that the image lacks, and /etc and /tmp. Return the added paths."""
    program = shutil.which("busybox.static") or shutil.which("busybox")
    content = Path(program).read_bytes() if program else b""
    # A dynamic program names its loader near its start.
    if not program or b"/ld-" in content[:4096] or not native().accepts(platform):
        advice = f"adapt copies a static {platform} busybox from PATH. Debian's and Ubuntu's busybox-static has one."
        raise Error("the image has no /bin/sh, which enroot, Apptainer and baking all need", advice=advice)
    commands = set(process.run([program, "--list"]).checked("busybox does not run").text.split())
    lacking = (
        name for name in sorted(commands) if not any(files.find(f"{place}/{name}") for place in ("/bin", "/usr/bin"))
    )
    links = [
        files.realpath(path)
        for name in lacking
        for path in ([f"/bin/{name}", "/usr/bin/env"] if name == "env" else [f"/bin/{name}"])
    ]
    entries = [Entry(BUSYBOX.encode(), stat.S_IFREG, 0o755, mtime=time, size=len(content))]
    entries += (Entry(path.encode(), stat.S_IFLNK, 0o777, mtime=time, target=BUSYBOX.encode()) for path in links)
    entries += (
        Entry(name, stat.S_IFDIR, mode, mtime=time)
        for name, mode in ((b"/etc", 0o755), (b"/tmp", 0o1777))
        if not files.find(name.decode())
    )
    files.tree.apply(entries, [content, *(None for _ in entries[1:])])
    return [entry.path.decode() for entry in entries]
