"""Recovers an image's config from a .sqsh or SIF, whichever tool wrote it."""

import contextlib
import json
import re
import shlex
from dataclasses import replace

from imgbuild.convert.metadata import APPTAINER_ENV, CONVERTED
from imgbuild.convert.readback import Squashfs
from imgbuild.convert.stacked import Stacked
from imgbuild.environment import APPTAINER_KEEPS
from imgbuild.errors import Error
from imgbuild.oci.files import Files
from imgbuild.oci.image import DEFAULT_PATH, RuntimeConfig, parse_config
from imgbuild.oci.platform import Platform
from imgbuild.shell.expansion import UNKNOWN
from imgbuild.shell.script import Shell

ELF_MACHINES = {3: "386", 21: "ppc64le", 22: "s390x", 40: "arm", 62: "amd64", 183: "arm64", 243: "riscv64"}
RUNSCRIPT = "/.singularity.d/runscript"


def runtime_of(files: Squashfs | Stacked, *, with_definition: bool = True) -> tuple[RuntimeConfig, str, str]:
    """Return the config, the path that sets its variables, and the path that sets its entrypoint.

    `with_definition` adds what a definition file's %environment sets, as far as it can be read.
    """
    labels, rc = labels_of(files), files.text("/etc/rc")
    if is_for_enroot(files):
        if rc.startswith(CONVERTED):
            env = _exports(files, [APPTAINER_ENV], {})
            # Apptainer's script lacks the variables that Apptainer keeps for itself.
            env |= {name: value for name, value in _enroot_variables(files).items() if name in APPTAINER_KEEPS}
        else:
            env = _enroot_variables(files)
            labels = labels or dict(re.findall(r"(?m)^# (?!enroot-provenance:)(\S+) (.*)", rc))
        return replace(_start_in(rc), env=env, labels=labels), "/etc/environment", "/etc/rc"
    base = RuntimeConfig()
    with contextlib.suppress(Error, ValueError):
        settings = json.loads(files.sif_object("oci-config.json") or b"")
        base = parse_config(json.dumps({"config": settings, "rootfs": {}}).encode()).runtime
    # 90-* and 91-* come from a definition file. 10-* and 11-* are the base's, needed if the SIF has no config.
    numbers = [*(() if base.env else ("10", "11")), *(("90", "91") if with_definition else ())]
    scripts = [path for number in numbers for path in files.glob(f"/.singularity.d/env/{number}-*.sh")]
    env = _exports(files, [path for path in scripts if not path.endswith("-imgbuild.sh")], dict(base.env))
    runscript = files.text(RUNSCRIPT)
    if "OCI_ENTRYPOINT=" in runscript:
        stated = dict(re.findall(r"(?m)^OCI_(ENTRYPOINT|CMD)='(.*)'$", runscript))
        entrypoint, cmd = (_words(stated.get(name, "")) for name in ("ENTRYPOINT", "CMD"))
        base = replace(base, entrypoint=base.entrypoint or entrypoint, cmd=base.cmd or cmd)
    elif not _is_ours(files):
        base = replace(base, entrypoint=_entrypoint_in(runscript))
    return replace(base, env=env, labels=labels), "/.singularity.d/env", RUNSCRIPT


def is_for_enroot(files: Squashfs | Stacked) -> bool:
    return not files.is_sif and re.search(r'(?m)^ *exec .*"\$@"$', files.text("/etc/rc")) is not None


def _is_ours(files: Squashfs | Stacked) -> bool:
    """Whether we wrote the file itself, and not only the one that Apptainer has built it from."""
    return (files.sif_object("") or b"").startswith(CONVERTED.encode())


def has_own_runscript(files: Squashfs) -> bool:
    """Whether it starts with a script that no entrypoint and command stand for."""
    script = files.text(RUNSCRIPT)
    if is_for_enroot(files) or _is_ours(files) or "OCI_ENTRYPOINT=" in script:
        return False
    return bool(script) and "There is no runscript defined" not in script


def _enroot_variables(files: Files) -> dict[str, str]:
    return dict(re.findall(r"(?m)^([^=#\s]+)=(.*)", files.text("/etc/environment")))


def _start_in(rc: str) -> RuntimeConfig:
    """Read the entrypoint, the command and the workdir from our /etc/rc, or from enroot's."""
    entrypoint = _entrypoint_in(rc)
    if ours := re.search(r'(?ms)^\[ "\$#" -gt 0 \] \|\| set -- ?(.*?)\nexec ', rc):
        cmd = _words(ours[1])
    else:
        cmd = _words(found[1])[len(entrypoint) :] if (found := re.search(r"(?ms)^else\n *exec (.*)\nfi", rc)) else ()
    workdir = _words(found[1]) if (found := re.search(r"(?m)^cd (.*) && unset OLDPWD", rc)) else ()
    return RuntimeConfig(entrypoint=entrypoint, cmd=cmd, workdir="".join(workdir) if workdir != ("/",) else "")


def labels_of(files: Files) -> dict[str, str]:
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        return {name: str(text) for name, text in json.loads(files.read("/.singularity.d/labels.json")).items()}
    return {}


def platform_of(files: Files) -> Platform | None:
    """Read the architecture from the ELF header of /bin/sh."""
    head = files.read("/bin/sh", 20)
    name = ELF_MACHINES.get(int.from_bytes(head[18:20], "little" if head[5:6] == b"\1" else "big"))
    return Platform(name) if head.startswith(b"\x7fELF") and name else None


def _exports(files: Files, scripts: list[str], env: dict[str, str]) -> dict[str, str]:
    shell = Shell.of(files, env, PATH=DEFAULT_PATH)
    for path in scripts:
        shell.source(path)
    return env | {event.name: event.value.replace(UNKNOWN, "") for event in shell.events if event.kind == "export"}


def _entrypoint_in(script: str) -> tuple[str, ...]:
    found = re.findall(r'(?ms)^ *exec (.*?)"\$@"$', script)
    return _words(found[-1]) if found else ()


def _words(text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError:
        return tuple(text.split())
