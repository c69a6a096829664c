"""What a command gets under every runtime: its directories, its variables and the GPU."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from imgbuild import shell
from imgbuild.cluster.request import UNMOUNTABLE, Bind
from imgbuild.cluster.slurm import GLVND, SEED, shipped
from imgbuild.system import local

HOME = "/home/imgbuild"
PASSED_ON = ("TERM", "COLORTERM", "USER", "LOGNAME")
NVIDIA, AMD = Path("/dev/nvidiactl"), Path("/dev/kfd")
# enroot's /etc/rc reads /etc/rc.local before it starts the entrypoint.
SKIP_ENTRYPOINT = 'exec "$@"\n'


def gpu() -> str | None:
    """Return "nvidia" or "amd" if this user has such a GPU here."""
    return next((name for name, path in (("nvidia", NVIDIA), ("amd", AMD)) if os.access(path, os.R_OK)), None)


@dataclass(frozen=True)
class Session:
    command: Sequence[str]  # With none, a shell.
    binds: Sequence[Bind]
    env: Sequence[tuple[str, str | None]]
    scratch: Path  # It lasts as long as this process, whatever program that becomes.
    source: str = ""  # Each has writable directories of its own.
    seeding: bool = False  # The writable directories are under SEED, so that the image's own can be copied there.
    unseeded: dict[Path, Sequence[str]] = field(default_factory=dict)  # Filled by `mounts`: stamp to directories.

    @property
    def home(self) -> Path:
        """Not the user's own, whose packages and start-up files would reach the command. It outlasts the command."""
        (path := local.root() / "home").mkdir(exist_ok=True)
        return path

    @property
    def workdir(self) -> str:
        here = str(Path.cwd())
        # Mounted in its own place, one of the system's directories would hide the image's.
        is_system = here == "/" or Path(here).parts[1] in ("bin", "etc", "lib", "lib64", "sbin")
        is_system |= here in ("/usr", "/opt", "/var", "/usr/local", "/usr/bin", "/usr/lib", "/home")
        return "/workdir" if is_system or UNMOUNTABLE.search(here) else here

    def mounts(self, image_id: str, writable: Sequence[str], *more: Bind) -> list[Bind]:
        """Return what to mount, parents first. Each source is a link with a plain name, as the runtimes need."""
        binds = [Bind(Path.cwd(), self.workdir), Bind(self.home, HOME), *more]
        binds.append(Bind(self._start_script(), "/.imgbuild-start", read_only=True))
        kept = self.home / ".writable" / hashlib.sha256(os.fsencode(self.source)).hexdigest()[:16]
        stamp = kept / f".seeded-{hashlib.sha256(os.fsencode(image_id)).hexdigest()[:16]}"
        if writable and not stamp.exists():
            self.unseeded[stamp] = writable
        for directory in writable:
            (source := Path(f"{kept}{directory}")).mkdir(parents=True, exist_ok=True)
            binds.append(Bind(source, SEED + directory if self.seeding else directory))
        by_target = {os.path.normpath(bind.target): bind for bind in (*binds, *self.binds)}
        return [self._linked(by_target[target]) for target in sorted(by_target)]

    def start(self, command: Iterable[str] | None = None) -> list[str]:
        return ["/bin/sh", "/.imgbuild-start", *(self.command if command is None else command)]

    def file(self, name: str, text: str) -> Path:
        (path := self.scratch / name).write_bytes(os.fsencode(text))
        return path

    def _start_script(self) -> Path:
        """A file carries the values, since a runtime's options would alter them, and `ps` would show them."""
        asked = [*((name, None) for name in PASSED_ON), ("HOME", HOME), *self.env]
        values = {name: os.environ.get(name) if value is None else value for name, value in asked}
        lines = [f"if [ -d {GLVND} ]; then", shipped("glvnd"), "fi"]
        lines += (shell.export(name, value) for name, value in values.items() if value is not None)
        lines.append(f"cd {shell.quote(self.workdir)} || exit")
        lines += ['[ "$#" -gt 0 ] || set -- "$(command -v bash || echo /bin/sh)"', 'exec "$@"']
        return self.file("start", "\n".join([*lines, ""]))

    def _linked(self, bind: Bind) -> Bind:
        link = self.scratch / f"link-{os.urandom(4).hex()}"
        link.symlink_to(bind.source)
        return Bind(link, bind.target, bind.read_only)
