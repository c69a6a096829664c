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
from imgbuild.contents import accounts
from imgbuild.convert import recorded
from imgbuild.convert.merged import open_files
from imgbuild.convert.readback import open_converted
from imgbuild.environment.writable import writable_in
from imgbuild.errors import Error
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

    @cached_property
    def account(self) -> accounts.Account:
        """The image's user. If no runtime could find that, root."""
        try:
            return accounts.account(self.files, self.runtime.user)
        except Error:
            return accounts.account(self.files, "0")

    @cached_property
    def home(self) -> str:
        return posixpath.normpath(self.env.get("HOME") or self.account.home)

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
