"""The rules for GPUs and graphics: cuda-cache, gpu-vars, egl-vendor, vulkan-icd, host-glvnd and gl-shadow."""

import posixpath
import re
from collections.abc import Iterator

from imgbuild.doctor.finding import ADAPT, EVERY_RUNTIME, Finding, Severity
from imgbuild.doctor.image import ExaminedImage
from imgbuild.environment import GLVND_DIRECTORY

CUDA_LIBRARY = re.compile(r"lib(cudart|cublas|cudnn|nvrtc|nccl|torch_cuda)(-\w+)?")
VISIBLE, CAPABILITIES = "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES"
VENDOR_DIRECTORIES = ("/usr/share/glvnd/egl_vendor.d", "/etc/glvnd/egl_vendor.d")
ICD_DIRECTORIES = ("/usr/share/vulkan/icd.d", "/etc/vulkan/icd.d", "/usr/local/share/vulkan/icd.d")
SYSTEM_LIBRARY = re.compile(r"/usr/(local/lib|lib64|lib|lib/[^/]+-linux-gnu[^/]*)/libGLdispatch\.so\.0")
ISAAC_SIM = "/isaac-sim"
WITH_NVIDIA_HOOK = ("docker", "enroot", "pyxis")
USE_GLVND = "For a GPU, add `use: glvnd` to a recipe."


def _cuda_evidence(image: ExaminedImage) -> str | None:
    """A path or variable that shows CUDA software in the image."""
    paths = [paths[0] for name, paths in sorted(image.libraries.items()) if CUDA_LIBRARY.fullmatch(name)]
    paths += [path for path in (ISAAC_SIM, "/usr/local/cuda") if image.files.names(path)]
    return next(iter(paths), image.variable("CUDA_VERSION") if "CUDA_VERSION" in image.env else None)


def _renders_in_software(image: ExaminedImage) -> bool:
    forced = image.env.get("LIBGL_ALWAYS_SOFTWARE", "0").lower() not in ("0", "false", "")
    return forced or image.env.get("GALLIUM_DRIVER") in ("llvmpipe", "softpipe", "swr")


def _egl_evidence(image: ExaminedImage) -> str | None:
    """A path that shows EGL in the image, unless it chooses software rendering."""
    paths = image.libraries.get("libEGL") or ([ISAAC_SIM] if image.files.names(ISAAC_SIM) else [])
    return paths[0] if paths and not _renders_in_software(image) else None


def _has_vendor_file(image: ExaminedImage) -> bool:
    paths = [path for directory in VENDOR_DIRECTORIES for path in image.files.glob(f"{directory}/*.json")]
    return any(b"libEGL_nvidia" in image.files.read(path) for path in paths)


def _vulkan_evidence(image: ExaminedImage) -> str | None:
    paths = image.libraries.get("libvulkan")
    return paths[0] if paths and not _renders_in_software(image) else None


def _has_icd_file(image: ExaminedImage) -> bool:
    paths = [path for directory in ICD_DIRECTORIES for path in image.files.glob(f"{directory}/*.json")]
    paths += [path for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES") for path in image.env.get(name, "").split(":")]
    return any(b"_nvidia.so" in image.files.read(path) for path in paths)


def _wants_nvidia(image: ExaminedImage) -> bool:
    """libEGL alone is no evidence, since many desktop libraries depend on it."""
    return bool(_cuda_evidence(image)) or VISIBLE in image.env or _has_vendor_file(image) or _has_icd_file(image)


def _gpu_severity(image: ExaminedImage) -> Severity | None:
    """None for an image that imgbuild built from a recipe that asks for no GPU."""
    if _wants_nvidia(image):
        return "warning"
    return "note" if image.baked_at is None else None


def cuda_cache(image: ExaminedImage) -> Iterator[Finding]:
    sign = _cuda_evidence(image) or (image.variable(VISIBLE) if image.runtime.gpu else None)
    if not sign or image.env.get("CUDA_CACHE_DISABLE") == "1":
        return
    path, variable = image.env.get("CUDA_CACHE_PATH", ""), image.variable("CUDA_CACHE_PATH")
    fix = f"{ADAPT} gives each user a cache on the node."
    if not path or re.match(r"~|\$\{?HOME|/(root|home)\b", path):
        message = "CUDA's JIT cache would land in the home directory, where a lock on NFS can hang a job for ever."
        yield Finding("cuda-cache", "warning", message, fix=fix, evidence=(sign, f"{variable} is {path or 'not set'}"))
    elif path.startswith(("/tmp/", "/var/tmp/", "/dev/shm/")):
        message = f"All users of a node share {path}, and only the first can write CUDA's JIT cache there."
        yield Finding("cuda-cache", "note", message, fix=fix, evidence=(variable,))


def gpu_vars(image: ExaminedImage) -> Iterator[Finding]:
    cuda, egl, severity = _cuda_evidence(image), _egl_evidence(image), _gpu_severity(image)
    graphics = egl or _vulkan_evidence(image)
    missing = [] if VISIBLE in image.env else [f"{VISIBLE}, so the job sees no GPU"]
    for sign, capability, api in (cuda, "compute", "CUDA"), (graphics, "graphics", "EGL" if egl else "Vulkan"):
        if sign and {"all", capability}.isdisjoint(image.env.get(CAPABILITIES, "").split(",")):
            missing.append(f'"{capability}" in {CAPABILITIES}, which {api} needs')
    if missing and severity and (sign := cuda or graphics) and not _renders_in_software(image):
        message = f"NVIDIA's hook reads ENV before any shell runs, and that lacks {'; and '.join(missing)}."
        fix, evidence = f"{ADAPT} sets them." if severity == "warning" else USE_GLVND, (sign, image.env_source)
        yield Finding("gpu-vars", severity, message, fix=fix, evidence=evidence, runtimes=WITH_NVIDIA_HOOK)
    for directory in image.env.get("LD_LIBRARY_PATH", "").split(":"):
        if "stubs" in directory and image.files.is_file(f"{directory}/libcuda.so.1"):
            message = f"The stub of libcuda in {directory} hides the host's driver, so CUDA finds no GPU."
            fix, variable = "Take that directory off the path.", image.variable("LD_LIBRARY_PATH")
            yield Finding("gpu-vars", "error", message, fix=fix, evidence=(variable,), runtimes=EVERY_RUNTIME)


def driver_files(image: ExaminedImage) -> Iterator[Finding]:
    if not (severity := _gpu_severity(image)):
        return
    if (sign := _egl_evidence(image)) and not _has_vendor_file(image):
        message = "No vendor file names NVIDIA's EGL driver, so on a GPU node EGL may render in software, in silence."
        fix = f"{ADAPT} adds it." if severity == "warning" else USE_GLVND
        evidence = (sign, f"{VENDOR_DIRECTORIES[0]}/10_nvidia.json is missing")
        yield Finding("egl-vendor", severity, message, fix=fix, evidence=evidence, runtimes=EVERY_RUNTIME)
    if (sign := _vulkan_evidence(image)) and not _has_icd_file(image):
        message = "No ICD file names NVIDIA's Vulkan driver, so on a GPU node Vulkan may find no GPU."
        fix = f"{ADAPT} adds it." if severity == "warning" else "For a GPU, add `use: vulkan-icd` to a recipe."
        evidence = (sign, f"{ICD_DIRECTORIES[0]}/nvidia_icd.json is missing")
        yield Finding("vulkan-icd", severity, message, fix=fix, evidence=evidence, runtimes=EVERY_RUNTIME)


def host_glvnd(image: ExaminedImage) -> Iterator[Finding]:
    own = [path for path in image.libraries.get("libGLdispatch", ()) if SYSTEM_LIBRARY.fullmatch(path)]
    searched_first = filter(None, image.env.get("LD_LIBRARY_PATH", "").split(":"))
    comes_first = any(image.files.is_file(f"{directory}/libGLdispatch.so.0") for directory in searched_first)
    if own and not comes_first and not image.files.names(GLVND_DIRECTORY) and not any(gl_shadow(image)):
        message = "`--nv` puts the host's glvnd before the image's. If it needs a newer glibc, no GL program loads."
        fix = f"{ADAPT} puts the image's first, so that only NVIDIA's own libraries come from the host."
        yield Finding("host-glvnd", "warning", message, fix=fix, evidence=(own[0],), runtimes=("apptainer",))


def gl_shadow(image: ExaminedImage) -> Iterator[Finding]:
    libraries = [*image.libraries.get("libGL", ()), *image.libraries.get("libEGL", ())]
    osmesa = image.libraries.get("libOSMesa", [])
    searched_first = {image.files.realpath(path) for path in image.env.get("LD_LIBRARY_PATH", "").split(":") if path}
    uses_mesa = _renders_in_software(image) or (osmesa and not _wants_nvidia(image))
    if not libraries or not uses_mesa or any(posixpath.dirname(path) in searched_first for path in libraries):
        return
    text = "The image renders with Mesa, but `--nv` puts the host's GL libraries before its own, which breaks pyglet."
    fix = "Add `use: osmesa` to a recipe, or put a directory with links to Mesa's libraries first on LD_LIBRARY_PATH."
    evidence = (*osmesa[:1], libraries[0], image.variable("LD_LIBRARY_PATH"))
    yield Finding("gl-shadow", "warning", text, fix=fix, evidence=evidence, runtimes=("apptainer",))
