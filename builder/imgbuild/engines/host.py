"""The host's proxy, certificates and package mirrors, passed in at build time and never stored in the image."""

import configparser
import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import yaml

from imgbuild import shell
from imgbuild.errors import bad_input
from imgbuild.system import process
from imgbuild.system.hosts import certificate_bundle, is_loopback

PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
INDEXES = (
    *("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "UV_DEFAULT_INDEX", "UV_INDEX_URL"),
    *("CONDA_CHANNEL_ALIAS", "NPM_CONFIG_REGISTRY", "GOPROXY"),
)
# For each of apt's archive labels: the variable that overrides the mirror, and a pattern for the official URLs.
ARCHIVES = {
    "Debian": ("IMGBUILD_DEBIAN_MIRROR", r"https?://[a-z.]+\.debian\.org/debian/?( |$)"),
    "Debian-Security": ("IMGBUILD_DEBIAN_SECURITY_MIRROR", r"https?://[a-z.]+\.debian\.org/debian-security/?( |$)"),
    "Ubuntu": ("IMGBUILD_UBUNTU_MIRROR", r"https?://[a-z.]+\.ubuntu\.com/ubuntu/?( |$)"),
}
APT_LISTS = Path("/var/lib/apt/lists")
MAX_BUNDLE_BYTES = 450_000  # BuildKit takes a secret of up to 500 KB.


@dataclass(frozen=True)
class HostSettings:
    variables: dict[str, str]
    certificates: str
    apt_proxies: dict[str, str]  # apt's own settings, by their full names.
    mirrors: dict[str, str]

    @property
    def on_loopback(self) -> bool:
        """Whether a step could reach these only from the host's own network."""
        values = [value for name, value in self.variables.items() if name.lower() != "no_proxy"]
        urls = " ".join([*values, *self.apt_proxies.values(), *self.mirrors.values()]).split()
        with contextlib.suppress(ValueError):
            return any(is_loopback(urlsplit(url if "//" in url else f"//{url}").hostname or "") for url in urls)
        return False

    @property
    def mirror_edits(self) -> str:
        """A sed script for apt's sources. It keeps each original as a comment, for step.sh to put back."""
        edits = []
        for label, mirror in self.mirrors.items():
            pattern, replacement = ARCHIVES[label][1], re.sub(r"[\\&%]", r"\\\g<0>", mirror)
            edits.append(rf"\%^[^#]*{pattern}%{{h;s/^/#imgbuild /;p;g;s%{pattern}%{replacement}\1%;b" "\n}")
        return "\n".join(edits)

    def script(self) -> str:
        """Return the shell code that goes before step.sh. It overrides no variable that the recipe sets."""
        apt_conf = " ".join(f'{name} "{value}";' for name, value in self.apt_proxies.items())
        lines = [
            *(shell.export_default(name, value) for name, value in self.variables.items()),
            f"_certificates={shell.quote(self.certificates)}",
            f"_apt_conf={shell.quote(apt_conf)}",
            f"_apt_mirrors={shell.quote(self.mirror_edits)}",
        ]
        return "\n".join(lines) + "\n"


def host_settings() -> HostSettings:
    variables = {**_pip_settings(), **_conda_settings()}
    variables |= {name: value for name in INDEXES if (value := os.environ.get(name))}
    for name in PROXIES:
        # Programs disagree about the case of these names.
        if value := os.environ.get(name) or os.environ.get(name.upper()):
            variables |= {name: value, name.upper(): value}
    # The host's directories mean nothing inside a build.
    for name in [name for name in variables if "INDEX" in name]:
        variables[name] = " ".join(url for url in variables[name].split() if url.startswith("http"))
    variables = {name: value for name, value in variables.items() if value}
    return HostSettings(variables, certificates=_certificates(), apt_proxies=_apt_proxies(), mirrors=_mirrors())


def _certificates() -> str:
    if not (bundle := certificate_bundle()):
        return ""
    found = re.findall(r"(?s)-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", _text_of(Path(bundle)))
    text = "\n".join(dict.fromkeys(found))
    if len(text) > MAX_BUNDLE_BYTES:
        summary = f"the certificates in {bundle} are over the limit of {MAX_BUNDLE_BYTES:,} bytes"
        raise bad_input(summary, advice="Set SSL_CERT_FILE to a smaller bundle.")
    return text


def _text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _pip_settings() -> dict[str, str]:
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    files = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", Path.home() / ".pip/pip.conf", config / "pip/pip.conf"]
    parser = configparser.RawConfigParser(strict=False)
    for path in [*files, os.environ.get("PIP_CONFIG_FILE", os.devnull)]:
        with contextlib.suppress(configparser.Error):
            parser.read_string(_text_of(Path(str(path))))
    return {
        "PIP_" + key.upper().replace("-", "_"): " ".join(parser.get(section, key).split())
        for section in ("global", "install")
        for key in ("index-url", "extra-index-url", "trusted-host")
        if parser.has_option(section, key)
    }


def _conda_settings() -> dict[str, str]:
    with contextlib.suppress(yaml.YAMLError, TypeError, KeyError):
        settings = yaml.safe_load(_text_of(Path(os.environ.get("CONDARC") or Path.home() / ".condarc")))
        return {"CONDA_CHANNEL_ALIAS": str(settings["channel_alias"])}
    return {}


def _apt_proxies() -> dict[str, str]:
    dump = process.run(["apt-config", "dump"]).text if shutil.which("apt-config") else ""
    return dict(re.findall(r'(?m)^(Acquire::https?::Proxy(?:::\S+)?) "([^"]+)";$', dump))


def _apt_archives() -> Iterator[tuple[str, str]]:
    """Yield the label and the URL of each of the host's apt sources."""
    if not shutil.which("apt-get"):
        return
    # This contacts nothing. `apt-get indextargets` has the labels too, but reads every package list first.
    listed = process.run(["apt-get", "update", "--print-uris"]).text
    for url, prefix in re.findall(r"(?m)^'(https?://\S+/)dists/\S+/InRelease' (\S+)InRelease ", listed):
        release = _text_of(APT_LISTS / f"{prefix}InRelease") or _text_of(APT_LISTS / f"{prefix}Release")
        if label := re.search(r"(?m)^Label: (.+)$", release):
            yield label[1], url


def _mirrors() -> dict[str, str]:
    mirrors: dict[str, str] = {}
    for label, url in _apt_archives():
        if label in ARCHIVES:
            mirrors.setdefault(label, url)
    for label, (variable, _) in ARCHIVES.items():
        mirrors[label] = os.environ.get(variable, mirrors.get(label, ""))
        if mirrors[label] and not re.fullmatch(r"https?://\S+", mirrors[label]):
            raise bad_input(f"{variable} is not an http or https URL")
    # Where the host uses the archive itself, the image's own sources will do.
    return {label: url for label, url in mirrors.items() if url and not re.match(ARCHIVES[label][1], url)}
