"""The rules for GPUs and OpenGL: cuda-cache, gpu-vars, egl-vendor and gl-shadow."""

import posixpath
import re
from collections.abc import Iterator

from imgbuild.doctor.finding import ADAPT, EVERY_RUNTIME, Finding, Severity
from imgbuild.doctor.image import ExaminedImage

CUDA_LIBRARY = re.compile(r"lib(cudart|cublas|cudnn|nvrtc|nccl|torch_cuda)(-\w+)?")
VISIBLE, CAPABILITIES = "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES"
VENDOR_DIRECTORIES = ("/usr/share/glvnd/egl_vendor.d", "/etc/glvnd/egl_vendor.d")
SIMULATOR = "/isaac-sim"
HOOKED = ("docker", "enroot", "pyxis")


def cuda_sign(image: ExaminedImage) -> str | None:
    """Evidence that the image holds CUDA software."""
    paths = [paths[0] for name, paths in sorted(image.libraries.items()) if CUDA_LIBRARY.fullmatch(name)]
    paths += [path for path in (SIMULATOR, "/usr/local/cuda") if image.files.names(path)]
    return next(iter(paths), image.variable("CUDA_VERSION") if "CUDA_VERSION" in image.env else None)


def _renders_in_software(image: ExaminedImage) -> bool:
    forced = image.env.get("LIBGL_ALWAYS_SOFTWARE", "0").lower() not in ("0", "false", "")
    return forced or image.env.get("GALLIUM_DRIVER") in ("llvmpipe", "softpipe", "swr")


def egl_sign(image: ExaminedImage) -> str | None:
    """Evidence that the image renders through EGL, and not on purpose in software."""
    paths = [*image.libraries.get("libEGL", ()), *[SIMULATOR] * bool(image.files.names(SIMULATOR))]
    return paths[0] if paths and not _renders_in_software(image) else None


def _has_vendor_file(image: ExaminedImage) -> bool:
    paths = [path for directory in VENDOR_DIRECTORIES for path in image.files.glob(f"{directory}/*.json")]
    return any(b"libEGL_nvidia" in image.files.read(path) for path in paths)


def _wants_nvidia(image: ExaminedImage) -> bool:
    """EGL alone does not say so: it comes with many desktop libraries."""
    return bool(cuda_sign(image)) or VISIBLE in image.env or _has_vendor_file(image)


def _gpu_severity(image: ExaminedImage) -> Severity | None:
    """None where a recipe has had the choice, and has not asked for a GPU."""
    return "warning" if _wants_nvidia(image) else "note" if image.baked_at is None else None


def cuda_cache(image: ExaminedImage) -> Iterator[Finding]:
    sign = cuda_sign(image) or (image.variable(VISIBLE) if image.runtime.gpu else None)
    path = image.env.get("CUDA_CACHE_PATH", "")
    if not sign or image.env.get("CUDA_CACHE_DISABLE") == "1":
        return
    fix = f"{ADAPT} gives each user a cache on the node."
    if not path or re.match(r"~|\$\{?HOME|/(root|home)\b", path):
        message = "CUDA's JIT cache would land in the home directory, where a lock on NFS can hang a job for ever."
        yield Finding(
            "cuda-cache",
            "warning",
            message,
            fix,
            (sign, f"{image.variable('CUDA_CACHE_PATH')} is {path or 'not set'}"),
        )
    elif path.startswith(("/tmp/", "/var/tmp/", "/dev/shm/")):
        message = f"All users of a node share {path}, and only the first can write CUDA's JIT cache there."
        yield Finding("cuda-cache", "note", message, fix, (image.variable("CUDA_CACHE_PATH"),))


def gpu_vars(image: ExaminedImage) -> Iterator[Finding]:
    cuda, egl = cuda_sign(image), egl_sign(image)
    severity = _gpu_severity(image)
    abilities = set(image.env.get(CAPABILITIES, "").split(","))
    missing = [f"{VISIBLE}, so the job sees no GPU"] * (VISIBLE not in image.env)
    if "all" not in abilities:
        missing += [f'"compute" in {CAPABILITIES}, which CUDA needs'] * bool(cuda and "compute" not in abilities)
        missing += [f'"graphics" in {CAPABILITIES}, which EGL needs'] * bool(egl and "graphics" not in abilities)
    if missing and severity and (sign := cuda or egl) and (egl or not _renders_in_software(image)):
        message = f"NVIDIA's hook reads ENV before any shell runs, and that lacks {'; and '.join(missing)}."
        fix = f"{ADAPT} sets them." if severity == "warning" else "For a GPU, add `use: glvnd` to a recipe."
        yield Finding("gpu-vars", severity, message, fix, (sign, image.env_source), HOOKED)
    for directory in image.env.get("LD_LIBRARY_PATH", "").split(":"):
        if "stubs" in directory and image.files.is_file(f"{directory}/libcuda.so.1"):
            message = f"The stub of libcuda in {directory} hides the host's driver, so CUDA finds no GPU."
            evidence = (image.variable("LD_LIBRARY_PATH"),)
            yield Finding("gpu-vars", "error", message, "Take that directory off the path.", evidence, EVERY_RUNTIME)


def egl_vendor(image: ExaminedImage) -> Iterator[Finding]:
    if (sign := egl_sign(image)) and not _has_vendor_file(image) and (severity := _gpu_severity(image)):
        yield Finding(
            "egl-vendor",
            severity,
            "No vendor file names NVIDIA's EGL driver, so on a GPU node EGL may render in software, in silence.",
            f"{ADAPT} adds it." if severity == "warning" else "For a GPU, add `use: glvnd` to a recipe.",
            (sign, f"{VENDOR_DIRECTORIES[0]}/10_nvidia.json is missing"),
            EVERY_RUNTIME,
        )


def gl_shadow(image: ExaminedImage) -> Iterator[Finding]:
    libraries = [*image.libraries.get("libGL", ()), *image.libraries.get("libEGL", ())]
    osmesa = image.libraries.get("libOSMesa", [])
    first = {image.files.real(directory) for directory in image.env.get("LD_LIBRARY_PATH", "").split(":") if directory}
    if not libraries or any(posixpath.dirname(path) in first for path in libraries):
        return
    if _renders_in_software(image) or (osmesa and not _wants_nvidia(image)):
        yield Finding(
            "gl-shadow",
            "warning",
            "The image renders with Mesa, but `--nv` puts the host's GL libraries before its own, which breaks pyglet.",
            "Add `use: osmesa` to a recipe, or put a directory with links to Mesa's libraries first on LD_LIBRARY_PATH.",
            (*osmesa[:1], libraries[0], image.variable("LD_LIBRARY_PATH")),
            ("apptainer",),
        )
