"""Recovers an image's config from a .sqsh or SIF, whichever tool wrote it."""

import contextlib
import json
import re
import shlex
from dataclasses import replace

from imgbuild.convert.metadata import APPTAINER_ENV, CONVERTED
from imgbuild.convert.readback import Squashfs
from imgbuild.errors import Error
from imgbuild.oci.files import Files
from imgbuild.oci.image import DEFAULT_PATH, RuntimeConfig, parse_config
from imgbuild.oci.platform import Platform
from imgbuild.shell.expansion import UNKNOWN
from imgbuild.shell.script import Shell

ELF_MACHINES = {3: "386", 21: "ppc64le", 22: "s390x", 40: "arm", 62: "amd64", 183: "arm64", 243: "riscv64"}
RUNSCRIPT = "/.singularity.d/runscript"


def runtime_of(files: Squashfs) -> tuple[RuntimeConfig, str, str]:
    """Return the config, the path that sets its variables, and the path that sets its entrypoint."""
    labels = labels_of(files)
    rc = files.text("/etc/rc")
    if not files.is_sif and re.search(r'(?m)^ *exec .*"\$@"$', rc):
        if rc.startswith(CONVERTED):
            env = _exports(files, [APPTAINER_ENV], {})
        else:
            env = dict(re.findall(r"(?m)^([^=#\s]+)=(.*)", files.text("/etc/environment")))
        return RuntimeConfig(env, _entrypoint_in(rc), labels=labels), "/etc/environment", "/etc/rc"
    base = RuntimeConfig()
    with contextlib.suppress(Error, ValueError):
        settings = json.loads(files.sif_object("oci-config.json") or b"")
        base = parse_config(json.dumps({"config": settings, "rootfs": {}}).encode()).runtime
    # 90-* and 91-* come from a definition file. 10-* and 11-* are the base's, needed if the SIF has no config.
    scripts = files.glob(f"/.singularity.d/env/{'9[01]' if base.env else '[19][01]'}-*.sh")
    env = _exports(files, [path for path in scripts if not path.endswith("-imgbuild.sh")], dict(base.env))
    runscript = files.text(RUNSCRIPT)
    if "OCI_ENTRYPOINT=" not in runscript:
        base = replace(base, entrypoint=_entrypoint_in(runscript))
    elif not base.entrypoint and (stated := re.search(r"(?m)^OCI_ENTRYPOINT='(.*)'$", runscript)):
        base = replace(base, entrypoint=_words(stated[1]))
    return replace(base, env=env, labels=labels), "/.singularity.d/env", RUNSCRIPT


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
