"""The files through which enroot and Apptainer learn an image's config."""

import json
import stat
from pathlib import Path

from imgbuild import shell
from imgbuild.convert.blocks import Content
from imgbuild.environment import APPTAINER_KEEPS
from imgbuild.environment.writable import with_volumes, writable_in
from imgbuild.oci.image import DEFAULT_PATH, Config, RuntimeConfig
from imgbuild.oci.merge import Tree
from imgbuild.oci.tar import Entry
from imgbuild.progress import Progress

SOURCE_LABEL = "imgbuild.source.digest"
CONVERTED = "# Converted by imgbuild from the image"
APPTAINER_ENV = "/.singularity.d/env/10-docker2singularity.sh"
# As `enroot import` writes it: the directory stays writable when the root is not.
ENROOT_VOLUME = "${{ENROOT_ROOTFS}}{0} {0} none x-create=dir,bind,rw,nosuid,nodev"
# Where the runtimes mount things. Without an overlay they cannot create these themselves.
MOUNT_DIRECTORIES = {
    **dict.fromkeys(["dev", "etc", "home", "proc", "root", "sys", "var"], 0o755),
    **dict.fromkeys(["tmp", "var/tmp"], 0o1777),
    **dict.fromkeys([".singularity.d", ".singularity.d/env", ".singularity.d/libs"], 0o755),
}
MOUNT_FILES = ("etc/hosts", "etc/resolv.conf", "etc/hostname", ".singularity.d/env/90-environment.sh")


def add_metadata(tree: Tree[Content], config: Config, time: int) -> None:
    """Add the runtimes' scripts and mount points to the tree, as a top layer."""
    runtime = config.runtime
    writable = writable_in(runtime.labels, runtime.volumes)
    directories = dict.fromkeys((path.strip("/") or "tmp" for path in (runtime.workdir, *writable)), 0o755)
    files = {
        **{path: "" for path in MOUNT_FILES if not tree.find(path.encode())},
        "etc/environment": _enroot_environment(runtime),
        "etc/fstab": _script(*(ENROOT_VOLUME.format(path) for path in writable)),
        "etc/rc": _enroot_rc(config),
        "etc/rc.local": "# /etc/rc reads this file. pyxis mounts its own over it, to skip the entrypoint.\n",
        APPTAINER_ENV: apptainer_environment(runtime),
        ".singularity.d/env/99-base.sh": (Path(__file__).parent / "scripts/99-base.sh").read_text(),
        ".singularity.d/labels.json": json.dumps(labels(config), indent=2, sort_keys=True) + "\n",
        ".singularity.d/runscript": runscript(runtime),
    }
    layer: list[tuple[Entry, Content | None]] = [
        (Entry(path.encode(), stat.S_IFDIR, mode, mtime=time), None)
        for path, mode in (directories | MOUNT_DIRECTORIES).items()
        if not tree.find(path.encode())
    ]
    for path, text in files.items():
        data, mode = text.encode(), 0o755 if text.startswith("#!") else 0o644
        layer.append((Entry(path.encode(), stat.S_IFREG, mode, mtime=time, size=len(data)), data))
    tree.apply([entry for entry, _ in layer], [content for _, content in layer])
    # Every runtime mounts over /dev, and `enroot create` fails for a user who cannot make device nodes.
    if (dev := tree.find(b"dev")) and dev.children:
        devices = (stat.S_IFCHR, stat.S_IFBLK)
        dev.children = {name: node for name, node in dev.children.items() if node.entry.kind not in devices}


def labels(config: Config) -> dict[str, str]:
    return {**with_volumes(config.runtime.labels, config.runtime.volumes), SOURCE_LABEL: config.digest}


def warn_of_unsupported_variables(runtime: RuntimeConfig, progress: Progress) -> None:
    """Warn of variables that enroot or Apptainer will not set."""
    if names := [name for name in runtime.env if not shell.NAME.fullmatch(name)]:
        progress.warn(f"enroot and Apptainer cannot set variables with these names: {', '.join(names)}")
    if names := [name for name in runtime.env if name in APPTAINER_KEEPS]:
        progress.warn(f"Apptainer does not take these variables from an image: {', '.join(names)}")


def _variables(runtime: RuntimeConfig) -> dict[str, str]:
    named = {name: value for name, value in runtime.env.items() if shell.NAME.fullmatch(name)}
    return dict(sorted({"PATH": DEFAULT_PATH, **named}.items()))


def runscript(runtime: RuntimeConfig) -> str:
    return _script("#!/bin/sh", *shell.runscript(_entrypoint(runtime), runtime.cmd, runtime.workdir))


def apptainer_environment(runtime: RuntimeConfig) -> str:
    exports = [shell.export(*pair) for pair in _variables(runtime).items() if pair[0] not in APPTAINER_KEEPS]
    # imgbuild_exact tells 91-imgbuild.sh that these values need no repair.
    return _script("#!/bin/sh", *exports, "imgbuild_exact=yes")


def _entrypoint(runtime: RuntimeConfig) -> tuple[str, ...]:
    return () if runtime.entrypoint == ("",) else runtime.entrypoint


def _needs_rc(name: str, value: str) -> bool:
    return "\n" in value or name.startswith("ENROOT_")


def _enroot_environment(runtime: RuntimeConfig) -> str:
    lines = []
    for name, value in _variables(runtime).items():
        if not _needs_rc(name, value):
            # enroot expands ${NAME} from the host, and then twice strips wrapping quotes or backslashes.
            text = value.replace("${", "$${IMGBUILD_NEVER_SET}{")
            lines.append(f'{name}=""{text}""' if text.startswith(('"', "'", "\\")) else f"{name}={text}")
    return _script(*lines)


def _enroot_rc(config: Config) -> str:
    runtime = config.runtime
    entrypoint, workdir = _entrypoint(runtime), shell.quote(runtime.workdir or "/")
    default = runtime.cmd or (() if entrypoint else ("/bin/sh",))
    return _script(
        f"{CONVERTED} {config.digest}",
        *(shell.export_default(*pair) for pair in _variables(runtime).items() if _needs_rc(*pair)),
        f"cd {workdir} && unset OLDPWD || exit",
        "[ ! -s /etc/rc.local ] || . /etc/rc.local",
        f'[ "$#" -gt 0 ] || set -- {shell.join(default)}',
        " ".join(["exec", *map(shell.quote, entrypoint), '"$@"']),
    )


def _script(*lines: str) -> str:
    return "".join(f"{line}\n" for line in lines)
