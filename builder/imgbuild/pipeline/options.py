"""What a build is asked to do, and the names that follow from it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from imgbuild.convert.outputs import Outputs
from imgbuild.errors import bad_input, check_choice
from imgbuild.oci.reference import TAG, TAG_RULE, Reference, parse_reference
from imgbuild.plan import Plan
from imgbuild.registry.credentials import Access
from imgbuild.render.stage import HOST_SECRET
from imgbuild.system import places

FORMATS = ("sqsh", "sif")
SBOMS = {"cyclonedx": "cdx.json", "spdx": "spdx.json"}


@dataclass(frozen=True)
class BuildOptions:
    """The options of `imgbuild build`."""

    image: str | None = None
    """The repository. Default: `localhost/<name>`."""
    tag_suffix: str = ""
    engine: str = "auto"
    bootstrap: bool = False
    pull: bool = False
    push: bool = False
    formats: Sequence[str] = ()
    output: Path = Path("out")
    compression: str = "gzip"
    keep_owners: bool = False
    network: str | None = None
    secrets: Sequence[str] = ()
    no_cache: bool = False
    locked: bool = False
    """The plans have a lock file's pins, and the build must agree with them."""
    insecure: bool = False
    jobs: int = 1
    cache_from: Sequence[str] = ()
    cache_to: str | None = None
    sbom: str | None = None
    """cyclonedx or spdx"""
    named_base: str | None = None
    """A base that the user has named outside the recipe, whose registry may therefore get IMGBUILD_PASSWORD."""
    several_platforms: bool = False
    """Set by `for_plans`. Tags and file names then include the architecture."""
    no_checks: bool = False
    sandbox: str = "auto"
    """Where the built-in engine runs steps."""
    summary: Path | None = None
    """The file that the command line appends its table to, which `copy` leaves out."""
    snapshot: str | None = None
    """The URL of a dated copy of Debian's archive, which apt uses in place of today's."""
    allow_files: Sequence[Path] = ()
    """Files and directories that may be copied although they look like credentials."""
    ssh: Sequence[str] = ()
    """The agents for `ssh` mounts, each as NAME or NAME=SOCKET."""

    def for_plans(self, plans: Sequence[Plan]) -> Self:
        return replace(self, several_platforms=len({plan.platform for plan in plans}) > 1)

    @property
    def access(self) -> Access:
        """Registry access. IMGBUILD_PASSWORD is for the first registry that these options name."""
        names = filter(None, [self.image, self.named_base, self.cache_to, *self.cache_from])
        hosts = (reference.host for reference in map(parse_reference, names) if not reference.local)
        return Access(next(hosts, ""), self.insecure)

    def reference(self, plan: Plan) -> Reference:
        repository = parse_reference(f"localhost/{plan.name}" if self.image is None else self.image)
        if repository.tag or repository.digest:
            advice = f"The tag is the variant's name. Write --image {repository.repository}, and use --tag-suffix."
            raise bad_input(f'--image takes a repository without a tag, not "{self.image}"', advice=advice)
        # With more groups, it must not take the place of the image that jobs get.
        tag = "-with-".join([plan.variant, *(re.sub(r"[^\w.-]", "_", name) for name in plan.groups)]) + self.tag_suffix
        if not TAG.fullmatch(tag):
            raise bad_input(f'with --tag-suffix the tag would be "{tag}", which is not valid', advice=TAG_RULE)
        if self.push and repository.local:
            advice = "Name one with --image, such as --image registry.example.org/team/app."
            raise bad_input(f"{repository.repository} is not in a registry, so it cannot be pushed", advice=advice)
        return replace(repository, tag=tag)

    def platform_reference(self, plan: Plan) -> Reference:
        """The name of one platform's image, in the engine."""
        suffix = f"-{plan.platform.architecture}{plan.platform.variant}" if self.several_platforms else ""
        return _tagged(self.reference(plan), suffix)

    def artifact_reference(self, plan: Plan, kind: str) -> Reference:
        return _tagged(self.platform_reference(plan), f"-{kind}")

    def cache_reference(self, repository: str, plan: Plan) -> Reference:
        found = parse_reference(repository)
        if found.tag or found.digest or found.local:
            raise bad_input(f'a cache is a repository in a registry, without a tag, and "{repository}" is not one')
        return replace(found, tag=f"cache-{plan.variant[:100]}-{plan.platform.architecture}")

    def sbom_path(self, plan: Plan) -> Path | None:
        if self.sbom is None:
            return None
        check_choice("SBOM format", self.sbom, SBOMS)
        return self._file(plan, SBOMS[self.sbom])

    def _file(self, plan: Plan, suffix: str) -> Path:
        return self.output / f"{plan.name}-{self.platform_reference(plan).tag}.{suffix}"

    def outputs(self, plan: Plan) -> Outputs:
        for name in self.formats:
            check_choice("format", name, FORMATS)
        sqsh, sif = (self._file(plan, name) if name in self.formats else None for name in FORMATS)
        return Outputs(sqsh, sif, self.compression, self.keep_owners)

    def read_secrets(self) -> dict[str, bytes]:
        return dict(map(_read_secret, self.secrets))

    def agents(self) -> dict[str, Path]:
        """Return the socket of each ssh agent."""
        found = {}
        for name, _, socket in (text.partition("=") for text in self.ssh):
            path = places.expanded(socket or os.environ.get("SSH_AUTH_SOCK", "")).absolute()
            if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII) or not path.is_socket():
                summary = f"--ssh {name}: {socket or 'SSH_AUTH_SOCK'} is no agent's socket"
                raise bad_input(
                    summary, advice="Start ssh-agent, give it your key with ssh-add, and pass --ssh default."
                )
            found[name] = path
        return found

    def secret_files(self) -> list[Path]:
        return [places.expanded(source) for text in self.secrets if (source := _secret_source(text))]


def _tagged(reference: Reference, suffix: str) -> Reference:
    if not TAG.fullmatch(tag := reference.tag + suffix):
        raise bad_input(f'the tag would be "{tag}", which is not valid', advice=TAG_RULE)
    return replace(reference, tag=tag)


def _secret_fields(text: str) -> dict[str, str]:
    return {key: value for key, _, value in (field.partition("=") for field in text.split(","))}


def _secret_source(text: str) -> str | None:
    fields = _secret_fields(text)
    return fields.get("src") or fields.get("source")


def _read_secret(text: str) -> tuple[str, bytes]:
    fields = _secret_fields(text)
    name, source = fields.get("id", ""), _secret_source(text)
    known = set(fields) <= {"id", "src", "source", "env", "type"}
    if not known or not re.fullmatch(r"\w[\w.-]*", name, re.ASCII) or name == HOST_SECRET:
        raise bad_input("--secret takes id=NAME,src=FILE or id=NAME,env=VARIABLE")
    if source:
        try:
            return name, places.expanded(source).read_bytes()
        except OSError as error:
            raise bad_input(f"cannot read the secret {name} from {source}: {error.strerror}") from error
    variable = fields.get("env") or name
    if variable not in os.environ:
        raise bad_input(f"cannot read the secret {name}: the variable {variable} is not set")
    return name, os.fsencode(os.environ[variable])
