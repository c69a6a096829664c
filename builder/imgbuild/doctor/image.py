"""The image that doctor examines, and the facts about it that several rules share."""

import contextlib
import posixpath
import re
import stat
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from imgbuild import environment
from imgbuild.convert import recorded
from imgbuild.convert.merged import open_files
from imgbuild.convert.readback import open_converted
from imgbuild.environment.writable import writable_in
from imgbuild.oci.archive import converted_kind
from imgbuild.oci.files import Files
from imgbuild.oci.image import DEFAULT_PATH, Image, RuntimeConfig
from imgbuild.oci.platform import Platform
from imgbuild.progress import Progress
from imgbuild.registry.credentials import Access
from imgbuild.sources import open_source

LIBRARY = re.compile(r"lib.*\.so(\.\d+)*")
LOGIN_FILES = (".bash_profile", ".bash_login", ".profile")


@dataclass(frozen=True)
class ExaminedImage:
    files: Files
    runtime: RuntimeConfig
    platform: Platform | None
    oci: Image | None = None
    compression: str = ""  # Empty unless it is a .sqsh or SIF.
    env_source: str = "config.Env"
    entrypoint_source: str = "config.Entrypoint"

    @cached_property
    def env(self) -> dict[str, str]:
        return {"PATH": DEFAULT_PATH, **self.runtime.env}

    def _account(self, file: str, name: str) -> list[str]:
        rows = (line.split(":") for line in self.files.text(file).splitlines())
        return next((row for row in rows if len(row) >= 4 and name in (row[0], row[2])), [])

    @cached_property
    def home(self) -> str:
        account = self._account("/etc/passwd", self.runtime.user.partition(":")[0] or "0")
        return posixpath.normpath(self.env.get("HOME") or "".join(account[5:6]) or "/root")

    @cached_property
    def ids(self) -> tuple[int, int]:
        """The uid and the gid of the image's user, as Docker finds them."""
        user, _, group = self.runtime.user.partition(":")
        uid, gid = self._account("/etc/passwd", user or "0")[2:4] or (user, "0")
        gid = "".join(self._account("/etc/group", group)[2:3]) or group if group else gid
        return int(uid) if uid.isdecimal() else 0, int(gid) if gid.isdecimal() else 0

    @cached_property
    def volumes(self) -> tuple[str, ...]:
        return writable_in({}, self.runtime.volumes)

    @cached_property
    def homes(self) -> list[str]:
        """The user's home, then root's. A .sqsh or SIF names no user, so there all of /home counts too."""
        found = dict.fromkeys([self.home, "/root", *(self.files.glob("/home/*") if self.oci is None else ())])
        return [home for home in found if home != "/" and self.files.find(home)]

    def startup_files(self, home: str) -> list[str]:
        login = [path for name in LOGIN_FILES if self.files.is_file(path := posixpath.join(home, name))]
        return [*login[:1], posixpath.join(home, ".bashrc")]

    @cached_property
    def baked_at(self) -> int | None:
        """When imgbuild baked the image, if it did."""
        return node.entry.mtime if (node := self.files.find(f"{environment.HOME}/values.sh")) else None

    @cached_property
    def libraries(self) -> dict[str, list[str]]:
        """The paths of shared libraries, by their names up to `.so`."""
        found = defaultdict(list)
        for path, node in self.files.walk():
            if ".so" in path and node.entry.kind != stat.S_IFDIR and LIBRARY.fullmatch(name := path.rpartition("/")[2]):
                found[name.partition(".so")[0]].append(path)
        return {name: sorted(paths) for name, paths in found.items()}

    def program(self, word: str, path: str | None = None) -> str:
        """Find a command as `which` would. Return "" if there is none."""
        directories = [self.runtime.workdir or "/"] if "/" in word else (path or self.env["PATH"]).split(":")
        return next(filter(self.files.is_file, (posixpath.join(directory, word) for directory in directories)), "")

    def variable(self, name: str) -> str:
        """Cite a variable as a finding's evidence."""
        return f"{self.env_source}: {name}"


def of_image(image: Image, files: Files) -> ExaminedImage:
    return ExaminedImage(files, image.config.runtime, image.config.platform, oci=image)


@contextlib.contextmanager
def open_examined(source: str, platform: str | None, access: Access, progress: Progress) -> Iterator[ExaminedImage]:
    if Path(source).is_file() and converted_kind(Path(source)):
        with open_converted(Path(source)) as squashfs:
            runtime, env, entrypoint = recorded.runtime_of(squashfs)
            image = ExaminedImage(squashfs, runtime, recorded.platform_of(squashfs), compression=squashfs.compression)
            yield replace(image, env_source=env, entrypoint_source=entrypoint)
    else:
        with open_source(source, platform, progress, access) as oci, open_files(oci, progress) as files:
            yield of_image(oci, files)
