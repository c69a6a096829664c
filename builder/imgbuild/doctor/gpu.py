"""The rules for GPUs and OpenGL: cuda-cache, gpu-vars, egl-vendor and gl-shadow."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator

from imgbuild.doctor.finding import ADAPT, EVERY_RUNTIME, Finding, Severity
from imgbuild.doctor.patient import Patient

CUDA_LIBRARY = re.compile(r"lib(cudart|cublas|cudnn|nvrtc|nccl|torch_cuda)(-\w+)?")
VISIBLE, CAPABILITIES = "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES"
VENDOR_FOLDERS = ("/usr/share/glvnd/egl_vendor.d", "/etc/glvnd/egl_vendor.d")
SIMULATOR = "/isaac-sim"
HOOKED = ("docker", "enroot", "pyxis")


def cuda_sign(patient: Patient) -> str | None:
    """Evidence that the image holds CUDA software."""
    paths = [paths[0] for name, paths in sorted(patient.libraries.items()) if CUDA_LIBRARY.fullmatch(name)]
    paths += [path for path in (SIMULATOR, "/usr/local/cuda") if patient.files.names(path)]
    return next(iter(paths), patient.variable("CUDA_VERSION") if "CUDA_VERSION" in patient.env else None)


def _renders_in_software(patient: Patient) -> bool:
    forced = patient.env.get("LIBGL_ALWAYS_SOFTWARE", "0").lower() not in ("0", "false", "")
    return forced or patient.env.get("GALLIUM_DRIVER") in ("llvmpipe", "softpipe", "swr")


def egl_sign(patient: Patient) -> str | None:
    """Evidence that the image renders through EGL, and not on purpose in software."""
    paths = [*patient.libraries.get("libEGL", ()), *[SIMULATOR] * bool(patient.files.names(SIMULATOR))]
    return paths[0] if paths and not _renders_in_software(patient) else None


def _has_vendor_file(patient: Patient) -> bool:
    paths = [path for folder in VENDOR_FOLDERS for path in patient.files.glob(f"{folder}/*.json")]
    return any(b"libEGL_nvidia" in patient.files.read(path) for path in paths)


def _wants_nvidia(patient: Patient) -> bool:
    """EGL alone does not say so: it comes with many desktop libraries."""
    return bool(cuda_sign(patient)) or VISIBLE in patient.env or _has_vendor_file(patient)


def _gpu_severity(patient: Patient) -> Severity | None:
    """None where a recipe has had the choice, and has not asked for a GPU."""
    return "warning" if _wants_nvidia(patient) else "note" if patient.baked_at is None else None


def cuda_cache(patient: Patient) -> Iterator[Finding]:
    sign = cuda_sign(patient) or (patient.variable(VISIBLE) if patient.runtime.gpu else None)
    path = patient.env.get("CUDA_CACHE_PATH", "")
    if not sign or patient.env.get("CUDA_CACHE_DISABLE") == "1":
        return
    fix = f"{ADAPT} gives each user a cache on the node."
    if not path or re.match(r"~|\$\{?HOME|/(root|home)\b", path):
        message = "CUDA's JIT cache would land in the home folder, where a lock on NFS can hang a job for ever."
        yield Finding(
            "cuda-cache",
            "warning",
            message,
            fix,
            (sign, f"{patient.variable('CUDA_CACHE_PATH')} is {path or 'not set'}"),
        )
    elif path.startswith(("/tmp/", "/var/tmp/", "/dev/shm/")):
        message = f"All users of a node share {path}, and only the first can write CUDA's JIT cache there."
        yield Finding("cuda-cache", "note", message, fix, (patient.variable("CUDA_CACHE_PATH"),))


def gpu_vars(patient: Patient) -> Iterator[Finding]:
    cuda, egl = cuda_sign(patient), egl_sign(patient)
    severity = _gpu_severity(patient)
    abilities = set(patient.env.get(CAPABILITIES, "").split(","))
    missing = [f"{VISIBLE}, so the job sees no GPU"] * (VISIBLE not in patient.env)
    if "all" not in abilities:
        missing += [f'"compute" in {CAPABILITIES}, which CUDA needs'] * bool(cuda and "compute" not in abilities)
        missing += [f'"graphics" in {CAPABILITIES}, which EGL needs'] * bool(egl and "graphics" not in abilities)
    if missing and severity and (sign := cuda or egl) and (egl or not _renders_in_software(patient)):
        message = f"NVIDIA's hook reads ENV before any shell runs, and that lacks {'; and '.join(missing)}."
        fix = f"{ADAPT} sets them." if severity == "warning" else "For a GPU, add `use: glvnd` to a recipe."
        yield Finding("gpu-vars", severity, message, fix, (sign, patient.env_source), HOOKED)
    for folder in patient.env.get("LD_LIBRARY_PATH", "").split(":"):
        if "stubs" in folder and patient.files.is_file(f"{folder}/libcuda.so.1"):
            message = f"The stub of libcuda in {folder} hides the host's driver, so CUDA finds no GPU."
            evidence = (patient.variable("LD_LIBRARY_PATH"),)
            yield Finding("gpu-vars", "error", message, "Take that folder off the path.", evidence, EVERY_RUNTIME)


def egl_vendor(patient: Patient) -> Iterator[Finding]:
    if (sign := egl_sign(patient)) and not _has_vendor_file(patient) and (severity := _gpu_severity(patient)):
        yield Finding(
            "egl-vendor",
            severity,
            "No vendor file names NVIDIA's EGL driver, so on a GPU node EGL may render in software, in silence.",
            f"{ADAPT} adds it." if severity == "warning" else "For a GPU, add `use: glvnd` to a recipe.",
            (sign, f"{VENDOR_FOLDERS[0]}/10_nvidia.json is missing"),
            EVERY_RUNTIME,
        )


def gl_shadow(patient: Patient) -> Iterator[Finding]:
    libraries = [*patient.libraries.get("libGL", ()), *patient.libraries.get("libEGL", ())]
    osmesa = patient.libraries.get("libOSMesa", [])
    first = {patient.files.real(folder) for folder in patient.env.get("LD_LIBRARY_PATH", "").split(":") if folder}
    if not libraries or any(posixpath.dirname(path) in first for path in libraries):
        return
    if _renders_in_software(patient) or (osmesa and not _wants_nvidia(patient)):
        yield Finding(
            "gl-shadow",
            "warning",
            "The image renders with Mesa, but `--nv` puts the host's GL libraries before its own, which breaks pyglet.",
            "Add `use: osmesa` to a recipe, or put a folder with links to Mesa's libraries first on LD_LIBRARY_PATH.",
            (*osmesa[:1], libraries[0], patient.variable("LD_LIBRARY_PATH")),
            ("apptainer",),
        )
