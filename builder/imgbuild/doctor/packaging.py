"""The rule format: compression and platforms that common clusters cannot run."""

from collections.abc import Iterator

from imgbuild.doctor.finding import EVERY_RUNTIME, Finding
from imgbuild.doctor.image import ExaminedImage
from imgbuild.oci.platform import native

UNREAD = {
    "zstd": "EL7 and EL8 kernels, SingularityCE, and Apptainer before 1.4",
    "lz4": "EL7 and EL8 kernels",
    "lzma": "Linux kernels",
}


def packaging(image: ExaminedImage) -> Iterator[Finding]:
    if readers := UNREAD.get(image.compression):
        message = f"The squashfs is compressed with {image.compression}, which {readers} cannot mount."
        yield Finding("format", "warning", message, "Convert the image again, with gzip.", ("the superblock",))
    layers = image.oci.layers if image.oci else ()
    if zstd := [f"the layer {layer.digest}" for layer in layers if layer.media_type.endswith("zstd")]:
        message = "Layers are compressed with zstd, which older releases of Docker, enroot and Singularity cannot pull."
        fix = "Write the cluster's file with `imgbuild convert`, or push the image with gzip."
        yield Finding("format", "warning", message, fix, tuple(zstd), EVERY_RUNTIME)
    if (platform := image.platform) and platform.architecture != "amd64":
        here, common = platform.architecture == native().architecture, platform.architecture in ("arm64", "ppc64le")
        yield Finding(
            "format",
            "note" if here else "warning" if common else "error",
            f"The image is for {platform}, and most clusters are linux/amd64.",
            "Build or pull it with --platform linux/amd64, unless your nodes have that processor.",
            ("config.architecture" if image.oci else "/bin/sh",),
            EVERY_RUNTIME,
        )
