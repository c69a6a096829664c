"""The rules format and shell: what common clusters cannot start at all."""

from collections.abc import Iterator

from imgbuild.doctor.finding import ADAPT, EVERY_RUNTIME, Finding, Severity
from imgbuild.doctor.image import ExaminedImage
from imgbuild.oci.platform import native

CANNOT_MOUNT = {
    "zstd": "EL7 and EL8 kernels, SingularityCE, and Apptainer before 1.4",
    "lz4": "EL7 and EL8 kernels",
    "lzma": "Linux kernels",
}


def packaging(image: ExaminedImage) -> Iterator[Finding]:
    if not image.files.is_file("/bin/sh"):
        fix = f"{ADAPT} adds BusyBox, if this machine has a static one, as from Debian's busybox-static."
        yield Finding(
            "shell", "error", "The image has no /bin/sh, which every job needs.", fix=fix, evidence=("/bin/sh",)
        )
    if systems := CANNOT_MOUNT.get(image.compression):
        message = f"The squashfs is compressed with {image.compression}, which {systems} cannot mount."
        fix = "Convert the image again, with gzip."
        yield Finding("format", "warning", message, fix=fix, evidence=("the superblock",))
    layers = image.oci.layers if image.oci else ()
    if zstd := [f"the layer {layer.digest}" for layer in layers if layer.media_type.endswith("zstd")]:
        message = "Layers are compressed with zstd, which older releases of Docker, enroot and Singularity cannot pull."
        fix = "Write the cluster's file with `imgbuild convert`, or push the image with gzip."
        yield Finding("format", "warning", message, fix=fix, evidence=tuple(zstd), runtimes=EVERY_RUNTIME)
    if (platform := image.platform) and platform.architecture != "amd64":
        here, common = platform.architecture == native().architecture, platform.architecture in ("arm64", "ppc64le")
        severity: Severity = "note" if here else "warning" if common else "error"
        message = f"The image is for {platform}, and most clusters are linux/amd64."
        fix = "Build or pull it with --platform linux/amd64, unless your nodes have that processor."
        source = "config.architecture" if image.oci else "/bin/sh"
        yield Finding("format", severity, message, fix=fix, evidence=(source,), runtimes=EVERY_RUNTIME)
