"""The host's proxy, certificates and package mirrors, passed in at build time and never stored in the image."""

import base64
import configparser
import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

import yaml

from imgbuild import shell
from imgbuild.errors import bad_input, hide
from imgbuild.render.stage import HELPERS
from imgbuild.system import places, process
from imgbuild.system.hosts import certificate_bundle, is_loopback

PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
INDEXES = (
    *("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "UV_DEFAULT_INDEX", "UV_INDEX_URL"),
    *("CONDA_CHANNEL_ALIAS", "NPM_CONFIG_REGISTRY", "GOPROXY"),
)
# For each of apt's archive labels: the variable that overrides the mirror, and a pattern for the official URLs.
ARCHIVES = {
    "Debian": ("IMGBUILD_DEBIAN_MIRROR", r"https?://[a-z.]+\.debian\.org/debian(/| |$)"),
    "Debian-Security": ("IMGBUILD_DEBIAN_SECURITY_MIRROR", r"https?://[a-z.]+\.debian\.org/debian-security(/| |$)"),
    "Ubuntu": ("IMGBUILD_UBUNTU_MIRROR", r"https?://[a-z.]+\.ubuntu\.com/ubuntu(/| |$)"),
}
MIN_PASSWORD = 8  # A shorter one, or a plain word, is looked for only as a part of its URL.
APT_LISTS = Path("/var/lib/apt/lists")
MAX_BUNDLE_BYTES = 450_000  # BuildKit takes a secret of up to 500 KB.


@dataclass(frozen=True)
class HostSettings:
    variables: dict[str, str]
    certificates: str
    apt_proxies: dict[str, str]  # apt's own settings, by their full names.
    mirrors: dict[str, str]
    is_snapshot: bool = False

    @property
    def _urls(self) -> Iterator[SplitResult]:
        values = [value for name, value in self.variables.items() if name.lower() != "no_proxy"]
        for url in re.split(
            r"[\s,|]+(?=\w+://)|\s+", " ".join([*values, *self.apt_proxies.values(), *self.mirrors.values()])
        ):
            with contextlib.suppress(ValueError):
                yield urlsplit(url if "//" in url else f"//{url}")

    @property
    def on_loopback(self) -> bool:
        """Whether a step could reach these only from the host's own network."""
        return any(is_loopback(url.hostname or "") for url in self._urls)

    @property
    def passwords(self) -> list[tuple[str, str]]:
        """Each form in which a password of these settings may show in a file or a log, and what must follow it."""
        found = []
        for url in self._urls:
            alone = re.findall(r"/t/([\w-]{16,})", url.path)  # conda's tokens
            if secret := url.password or (url.username if len(url.username or "") >= 2 * MIN_PASSWORD else ""):
                found.append((secret, f"@{url.netloc.rpartition('@')[2]}"))
                pair = base64.b64encode(os.fsencode(unquote(f"{url.username}:{url.password or ''}"))).decode()
                alone += (text for text in (secret, unquote(secret), pair) if _is_distinctive(text))
            found += ((text, "") for text in alone)
        return [pair for pair in dict.fromkeys(found) if pair[0].isprintable()]

    @property
    def mirror_edits(self) -> str:
        """A sed script that turns the official archives' URLs into the mirrors'."""
        escaped = {label: re.sub(r"[\\&%]", r"\\\g<0>", url.rstrip("/")) for label, url in self.mirrors.items()}
        return "\n".join(f"s%{ARCHIVES[label][1]}%{url}\\1%\nt" for label, url in escaped.items())

    def script(self, *, has_secrets: bool, is_clean: bool) -> bytes:
        """Return step.sh, after the settings that it needs. They override no variable that the recipe sets."""
        method = f"_mirrors={shell.quote(self.mirror_edits)}\n{(HELPERS / 'apt-mirror.sh').read_text()}"
        # A snapshot's signed lists have long expired.
        apt = self.apt_proxies | ({"Acquire::Check-Valid-Until": "false"} if self.is_snapshot else {})
        settings = {
            "_certificates": self.certificates,
            "_apt_conf": " ".join(f'{name} "{value}";' for name, value in apt.items()),
            "_apt_method": method if self.mirrors else "",
            "_passwords": "\n".join(map("".join, self.passwords)),
            "_is_clean": "yes" if is_clean else "",
            "_has_secrets": "yes" if has_secrets else "",
        }
        lines = ["host_variables() { :", *(shell.join(["default", *pair]) for pair in self.variables.items()), "}"]
        lines += (f"{name}={shell.quote(value)}" for name, value in settings.items())
        return "\n".join([*lines, ""]).encode(errors="surrogateescape") + (HELPERS / "step.sh").read_bytes()


def _is_distinctive(text: str) -> bool:
    is_word = text.isalpha() and len(text) < 2 * MIN_PASSWORD and text[1:].islower()
    return len(text) >= MIN_PASSWORD and not is_word


def host_settings(snapshot: str | None = None) -> HostSettings:
    """`snapshot` is the URL of a dated copy of Debian's archive."""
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
    mirrors = _mirrors() | (_snapshot_mirrors(snapshot) if snapshot else {})
    found = HostSettings(variables, _certificates(), _apt_proxies(), mirrors, is_snapshot=bool(snapshot))
    for password, followed_by in found.passwords:
        hide(password, followed_by)
    return found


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
    config = Path(os.environ.get("XDG_CONFIG_HOME") or places.home() / ".config")
    files = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", places.home() / ".pip/pip.conf", config / "pip/pip.conf"]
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
        settings = yaml.safe_load(_text_of(Path(os.environ.get("CONDARC") or places.home() / ".condarc")))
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


def _snapshot_mirrors(url: str) -> dict[str, str]:
    if not (match := re.fullmatch(r"(https?://\S+)/debian(/\S*)?", url.rstrip("/"))):
        raise bad_input("--snapshot takes a URL such as http://HOST/archive/debian/20260131T000000Z")
    return {"Debian": match[0], "Debian-Security": f"{match[1]}/debian-security{match[2] or ''}"}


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
