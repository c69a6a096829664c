"""Options that several commands share, alone or in groups. Each can also be set as IMGBUILD_<OPTION>."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from imgbuild.convert.outputs import Outputs
    from imgbuild.pipeline.options import BuildOptions


def option(name: str, help: str, metavar: str | None = None, complete: Callable[..., list[str]] | None = None) -> Any:
    """Declare `--name`, with its environment variable."""
    flag, variable = f"--{name}", "IMGBUILD_" + name.upper().replace("-", "_")
    return typer.Option(flag, help=help, metavar=metavar, envvar=variable, show_envvar=False, autocompletion=complete)


SourceOrVariant = Annotated[
    str | None, typer.Argument(help="As for convert. Default: a built variant.", metavar="SOURCE")
]
RecipeFile = Annotated[
    Path | None, option("recipe", "Default: ./imgbuild.yaml, ./recipes/*.yaml or the bundled recipes.", "FILE")
]
Platform = Annotated[str | None, option("platform", "Such as linux/arm64. Default: this machine's.", "PLATFORM")]
Platforms = Annotated[str | None, option("platform", "One platform, or several with commas.", "linux/ARCH,...")]
Engine = Annotated[str, option("engine", "auto, docker, podman, buildah, builtin or apptainer.", "NAME")]
StoreEngine = Annotated[str, option("engine", "auto, docker, podman, buildah or builtin.", "NAME")]
Compression = Annotated[str, option("compression", "gzip runs everywhere; zstd is faster.", "gzip|zstd")]
KeepOwners = Annotated[bool, option("keep-owners", "Keep the owners of files. Default: all belong to root.")]
Network = Annotated[str | None, option("network", "The network of steps, such as host or none.", "NAME")]
Agents = Annotated[list[str] | None, option("ssh", "Your ssh agent, for steps that mount it.", "NAME[=SOCKET]")]
Secrets = Annotated[list[str] | None, option("secret", "Shown to run steps as /run/secrets/NAME.", "id=NAME,src=FILE")]
# Not read from the environment, where its value would be split into words.
AllowFiles = Annotated[
    list[Path] | None,
    typer.Option("--allow-file", help="Copy this, though it looks like a credential.", metavar="PATH"),
]
Locked = Annotated[bool, option("locked", "Fail unless imgbuild.lock exists and is up to date.")]
Snapshot = Annotated[str | None, option("snapshot", "Take Debian's packages from this dated archive.", "URL")]
Insecure = Annotated[bool, option("insecure", "Skip TLS verification of registries, and allow plain HTTP.")]
Formats = Annotated[list[str] | None, option("format", "Also write these; a push publishes them.", "sqsh,sif")]
Tag = Annotated[str | None, option("tag", "Put the image into an engine under this name.", "REF")]
Sandbox = Annotated[str, option("sandbox", "auto, namespace, enroot, buildah or apptainer.", "NAME")]
# IMGBUILD_ENV is the marker inside every image, so these two are not read from the environment.
Binds = Annotated[list[str] | None, typer.Option(help="Mount this too.", metavar="SOURCE[:TARGET][:ro]")]
Env = Annotated[list[str] | None, typer.Option(help="Set a variable, or pass it on.", metavar="NAME[=TEXT]")]
Json = Annotated[bool, option("json", "Print the result as JSON.")]


@dataclass(frozen=True)
class Naming:
    """The name of a variant's image."""

    image: Annotated[str | None, option("image", "The repository. Default: localhost/<name>.", "REPOSITORY")] = None
    tag_suffix: Annotated[str, option("tag-suffix", "Added to the variant's name to make the tag.", "TEXT")] = ""


@dataclass(frozen=True)
class Caching:
    """Build caches in a registry."""

    cache_from: Annotated[list[str] | None, option("cache-from", "Use a registry's build cache.", "REPOSITORY")] = None
    cache_to: Annotated[str | None, option("cache-to", "Write the build cache to a registry.", "REPOSITORY")] = None


@dataclass(frozen=True)
class Publishing:
    """What `build` and `push` write beside the image."""

    formats: Formats = None
    output: Annotated[Path, option("output", "Where those files go.", "DIR")] = Path("out")
    compression: Compression = "gzip"
    keep_owners: KeepOwners = False
    sbom: Annotated[bool, option("sbom", "Write a software bill of materials, with syft.")] = False
    sbom_format: Annotated[str, option("sbom-format", "The SBOM's format.", "cyclonedx|spdx")] = "cyclonedx"
    summary: Annotated[Path | None, option("summary", "Append a Markdown table of the results.", "FILE")] = None

    def values(self) -> dict[str, Any]:
        """Return the options as BuildOptions names them."""
        files = {"formats": items(self.formats), "output": self.output, "sbom": self.sbom_format if self.sbom else None}
        return {**files, "compression": self.compression, "keep_owners": self.keep_owners, "summary": self.summary}


@dataclass(frozen=True)
class Files:
    """The files that `convert` and `adapt` write."""

    sqsh: Annotated[Path | None, option("sqsh", "Write a squashfs for enroot and pyxis.", "FILE")] = None
    sif: Annotated[Path | None, option("sif", "Write a SIF for Apptainer.", "FILE")] = None
    compression: Compression = "gzip"
    keep_owners: KeepOwners = False

    def outputs(self) -> "Outputs":
        from imgbuild.convert.outputs import Outputs

        return Outputs(**vars(self))


def build_options(*groups: object, **values: Any) -> "BuildOptions":
    """Fill BuildOptions, by name, from the fields of option groups and from `values`. None keeps the default."""
    from imgbuild.pipeline.options import BuildOptions

    for group in groups:
        values |= vars(group)
    return BuildOptions(**{name: value for name, value in values.items() if value is not None})


def items(given: list[str] | None) -> list[str]:
    """Return the values of an option that may be repeated and takes commas."""
    return [name.strip() for text in given or () for name in text.split(",") if name.strip()]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))
