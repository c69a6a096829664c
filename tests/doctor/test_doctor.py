"""Each of doctor's rules, on an image that breaks it and on the nearest one that does not."""

import json
from pathlib import Path

import pytest

from imgbuild.doctor.examine import examine
from imgbuild.doctor.image import open_examined
from imgbuild.progress import SILENT
from imgbuild.registry.credentials import Access
from testbed.bases import derive, publish
from testbed.layouts import entry, layout
from testbed.machine import imgbuild, imgbuild_json, run
from testbed.runtimes import needs_enroot
from testbed.traps import RED_HAT, SIMULATOR, trapped

pytestmark = pytest.mark.usefixtures("work")
PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SYSTEM = {"bin/sh": "", "bin/ls": "", "etc/profile": "PATH=/usr/bin:/bin\nexport PATH", "opt/app/bin/run": ""}
CUDA, EGL = {"usr/local/lib/libcudart.so.12": "x"}, {"usr/lib/libEGL.so.1": "x", "usr/lib/libGL.so.1": "x"}
VENDOR = {"usr/share/glvnd/egl_vendor.d/10_nvidia.json": '{"ICD": {"library_path": "libEGL_nvidia.so.0"}}'}
VULKAN = {"usr/lib/libvulkan.so.1": "x"}
GPU = ["NVIDIA_VISIBLE_DEVICES=all", "CUDA_CACHE_PATH=/scratch/cuda"]
CONDA_INIT = """__conda_setup="$('/opt/conda/bin/conda' 'shell.bash' 'hook' 2> /dev/null)"
if [ $? -eq 0 ]; then eval "$__conda_setup"; fi"""
TERMINAL_ONLY = """[ -z "$PS1" ] && return
HISTSIZE=1000; export PS1='\\u' LS_COLORS=x; force_color_prompt=yes
[ -x /usr/bin/lesspipe ] && eval "$(lesspipe)"
eval "$(dircolors -b)"
alias ls='ls --color=auto' ll='ls -l' ..='cd ..' gone=/no/such/program
# export COMMENTED=1
if [ -f ~/.bash_aliases ]; then . ~/.bash_aliases; export NEVER=1; fi
[ -d /no/such/directory ] && export NEVER=1
unused() { export NEVER=1; }
cat <<END
export NEVER=1
END
PATH=$HOME/.local/bin:$HOME/bin:$PATH"""


def diagnose(source):
    with open_examined(str(source), None, Access(), SILENT) as examined:
        return examine(examined)


def image(files=(), env=(), entrypoint=None, more=(), config=None, **options):
    members = [entry(name, text.encode(), mode=0o755) for name, text in {**SYSTEM, **dict(files)}.items()]
    return layout(
        "image", [[*members, *more]], {"Env": [PATH, *env], "Entrypoint": entrypoint, **(config or {})}, **options
    )


def script(text):
    return {"files": {"start.sh": f"#!/bin/bash\n{text}", "setup.sh": "export ROS=1"}, "entrypoint": ["/start.sh"]}


def bashrc(text, **more):
    return {"files": {"root/.bashrc": text, "opt/env.sh": "\nexport DEEP=1"}, **more}


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        ({}, ""),
        ({"entrypoint": [""]}, ""),
        ({"entrypoint": ["/usr/bin/tini", "-g", "--"]}, ""),
        (script('echo hello\nexec "$@"'), ""),
        (script('if [ $# -eq 0 ]; then exec bash; else exec gosu app "${@}"; fi'), ""),
        (script('source /setup.sh\nexec "$@"') | {"env": ["ROS=1"]}, ""),
        (script('source /setup.sh\nexec "$@"'), "warning entrypoint"),
        ({"entrypoint": ["tini", "--", "env", "A=1"]}, "warning entrypoint"),
        ({"entrypoint": ["conda", "run", "-n", "lab"]}, "warning entrypoint"),
        (
            {"entrypoint": ["/bin/bash", "-c", '. /opt/venv/$V/activate; export A=1; exec "$@"', "--"]},
            "warning entrypoint",
        ),
        ({"entrypoint": ["python", "app.py"]}, "warning entrypoint"),
        ({"entrypoint": ["/bin/sh", "-c", "/opt/app/bin/run"]}, "error entrypoint"),
        (script('# exec "$@"\nexec /opt/app/bin/run "$@"'), "warning entrypoint"),
        (script('if [ $# -gt 0 ]; then words=("$@"); else words=(bash); fi\nexec "${words[@]}"'), ""),
        (script('words=(gosu app)\nwords+=("$@")\nexec "${words[@]}"'), ""),
        (script('wc -l "$1"'), "warning entrypoint"),
        ({"entrypoint": ["/bin/bash", "-l", "-c"]}, ""),
        ({"entrypoint": ["python", "app.py"], "config": {"ExposedPorts": {"80/tcp": {}}}}, "error entrypoint"),
        (script('Xvfb :1 &\nexec "$@"'), "error entrypoint"),
        (script('service ssh start\nexec "$@"'), "error entrypoint"),
        (bashrc(TERMINAL_ONLY), ""),
        (bashrc("export A=1", env=["A=1"]), ""),
        (bashrc("export A=2", env=["A=1"]), "warning bashrc-env"),
        (bashrc("A=1\nexport A"), "warning bashrc-env"),
        (bashrc("PATH=/opt/app/bin:$PATH"), "warning bashrc-env"),
        (bashrc("for f in /opt/*.sh; do . $f; done"), "warning bashrc-env"),
        (bashrc("load() { declare -x A=1; }\nload"), "warning bashrc-env"),
        (bashrc("A=/opt B=env.sh\n. $A/./$B"), "warning bashrc-env"),
        (bashrc("module load gcc"), "warning bashrc-env"),
        (bashrc(CONDA_INIT), "warning bashrc-env"),
        (bashrc(". ~/.bashrc\nf() { f; }\nf\n" + "{ " * 2000 + ": ;" + "}; " * 2000), ""),
        ({"files": {"etc/profile.d/lang.sh": "export LANG=C.UTF-8"}}, ""),
        ({"files": {"etc/profile.d/less.sh": "export PAGER=less EDITOR=vi"}}, ""),
        ({"files": {"etc/profile.d/app.sh": "export APP=1"}}, "warning bashrc-env"),
        (bashrc("alias go='$APP/bin/run -x'", env=["APP=/opt/app"]), "warning bashrc-alias"),
        ({"env": ["PATH=/opt/app/bin:/bin"]}, "warning path-reset"),
        ({"env": ["PATH=/opt/app/bin:/bin"], "files": {"etc/profile": "PATH=/sbin:$PATH"}}, ""),
        ({"env": ["FLAGS=-O2 -g", "REQUIRE=cuda>=12 brand=tesla,driver<471", 'SAY=it\'s "so" now']}, ""),
        ({"env": ["RPATH=$ORIGIN/lib"]}, "warning env-value"),
        ({"env": ['WRAPPED="a"']}, "warning env-value"),
        ({"env": ["discovery.type=x"]}, "warning env-value"),
        ({"files": {"root/.local/lib/python3.12/site-packages/a.py": ""}}, "warning home-files, note home-files"),
        (
            {"files": {"root/tool/run": ""}, "env": ["T=/root/tool"], "more": [entry("root/", mode=0o700)]},
            "warning home-files",
        ),
        ({"files": {"root/.cache/pip/x": "x"}, "more": [entry("root/", mode=0o700)]}, ""),
        ({"files": CUDA}, "warning cuda-cache, warning gpu-vars"),
        ({"files": CUDA, "env": [*GPU, "NVIDIA_DRIVER_CAPABILITIES=compute,utility"]}, ""),
        ({"files": EGL | VENDOR, "env": [*GPU, "NVIDIA_DRIVER_CAPABILITIES=compute"]}, "warning gpu-vars"),
        ({"files": EGL, "env": [*GPU, "NVIDIA_DRIVER_CAPABILITIES=all"]}, "warning egl-vendor"),
        ({"files": EGL}, "note gpu-vars, note egl-vendor"),
        ({"files": {"stubs/libcuda.so.1": ""}, "env": ["LD_LIBRARY_PATH=/stubs"]}, "error gpu-vars"),
        ({"files": EGL, "env": ["LIBGL_ALWAYS_SOFTWARE=1"]}, "warning gl-shadow"),
        ({"files": EGL, "env": ["LIBGL_ALWAYS_SOFTWARE=1", "LD_LIBRARY_PATH=/usr/lib"]}, ""),
        (bashrc("export __GLX_VENDOR_LIBRARY_NAME=nvidia"), "warning bashrc-env"),
        ({"files": {"etc/profile.d/java.sh": "export _JAVA_OPTIONS=-Xmx1g"}}, "warning bashrc-env"),
        ({"files": {"usr/bin/python3": ""}}, "warning home-packages"),
        ({"files": {"usr/bin/python3": ""}, "env": ["PYTHONNOUSERSITE=1"]}, ""),
        ({"files": {"usr/bin/Rscript": ""}}, "warning home-packages"),
        ({"env": ["APP=/opt/app/bin"], "more": [entry("opt/app/", mode=0o750)]}, "warning closed-files"),
        ({"env": ["APP=/app"], "more": [entry("app/run", mode=0o700)]}, "warning closed-files"),
        ({"env": ["APP=/app", "API_KEY_FILE=/app/k"], "more": [entry("app/k=x", mode=0o600)]}, ""),
        ({"env": ["CONFIG=/etc"], "more": [entry("etc/shadow", mode=0o600), entry("usr/bin/su", mode=0o4750)]}, ""),
        ({"config": {"Volumes": {"/data": {}}}, "more": [entry("data/", mode=0o777)]}, "warning volume"),
        ({"config": {"Volumes": {"/tmp": {}}}}, ""),
        ({"files": {"usr/bin/mpiexec.hydra": ""}}, "warning mpiexec"),
        ({"files": {"usr/bin/mpiexec.hydra": ""}, "env": ["HYDRA_LAUNCHER=fork"]}, ""),
        ({"files": VULKAN, "env": GPU}, "warning gpu-vars, warning vulkan-icd"),
        ({"files": VULKAN}, "note gpu-vars, note vulkan-icd"),
        ({"files": {"usr/lib64/libGLdispatch.so.0": "x"}}, "warning host-glvnd"),
        ({"compression": "+zstd"}, "warning format"),
        ({"architecture": "arm64"}, "warning format"),
        ({"architecture": "386"}, "error format"),
    ],
)
def test_a_rule_reports_only_when_it_should(made, expected):
    assert ", ".join(f"{finding.severity} {finding.id}" for finding in diagnose(image(**made))) == expected


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"lib/libmpi.so.40": "", "lib/openmpi/mca_pml_ucx.so": ""}, ["Open MPI", "--mpi=pmix", "has UCX"]),
        ({"lib/libmpi.so.40": ""}, ["--mpi=pmix", "no UCX"]),
        ({"lib/libmpich.so.12": "libucp.so.0"}, ["MPICH", "--mpi=pmi2", "has UCX"]),
        ({"lib/libmpi.so.12": "libpmix.so.2 libfabric.so.1"}, ["MPICH", "--mpi=pmix", "libfabric"]),
    ],
)
def test_the_mpi_says_how_to_start_it(files, words):
    [finding] = diagnose(image(files))
    assert finding.id == "mpi-launch" and all(word in finding.message for word in words)


def test_a_finding_has_its_evidence_and_only_an_error_fails(work):
    source = image(bashrc(f"touch {work}/ran\n. /opt/env.sh")["files"] | {"root/.profile": ". ~/.bashrc"})
    [finding] = imgbuild_json("doctor", source)["findings"]
    assert (
        finding["evidence"] == ["/opt/env.sh:2"]
        and "reads /root/.bashrc, so a job runs without DEEP" in finding["message"]
        and "adapt" in finding["fix"]
    )
    assert "pyxis" in finding["runtimes"] and not Path("ran").exists()
    text = imgbuild("doctor", image(entrypoint=["sh", "-c", "\x1b[2Jsimulator"]), status=1).stdout
    assert "error: entrypoint" in text and "\x1b" not in text


def test_plain_bases_are_quiet(debian, busybox):
    red_hat = {path: text for path, text in RED_HAT.items() if path != "root/.bashrc"}
    for source in (f"docker-daemon:{debian}", f"docker-daemon:{busybox}", image(red_hat)):
        assert diagnose(source) == []


def test_a_change_after_baking_is_found(baked_debian):
    assert {f.severity for kind in ("sqsh", "sif") for f in diagnose(baked_debian[kind])} <= {"note"}
    later = "RUN sleep 1 && echo 'export LATER=1' >>/root/.bashrc"
    changed = derive("changed", f"FROM {baked_debian['image']}\n{later}")
    [finding] = [found for found in diagnose(f"docker-daemon:{changed}") if found.severity != "note"]
    assert finding.message.endswith("without LATER.")


@pytest.fixture(scope="module")
def vendor(busybox, registry):
    return publish(trapped("examined", busybox, f"ENV PATH=/opt/env/bin:$PATH\n{SIMULATOR}"), registry)


def ids(source):
    return {finding.id for finding in diagnose(source)}


def test_converted_files_show_what_their_image_does(vendor):
    expected = ids(f"docker://{vendor}")
    assert expected == {"entrypoint", "bashrc-env", "bashrc-alias", "path-reset", "home-packages"}
    imgbuild("convert", f"docker://{vendor}", "--sqsh", "a.sqsh", "--sif", "a.sif")
    run("apptainer", "build", "--no-https", "stock.sif", f"docker://{vendor}")
    assert ids("a.sqsh") == ids("a.sif") == ids("stock.sif") == expected
    run("unsquashfs", "-d", "root", "a.sqsh")
    for compression in ("lzo", "xz", "lz4", "zstd"):
        run("mksquashfs", "root", "b.sqsh", "-noappend", "-comp", compression)
        assert ids("b.sqsh") == expected | ({"format"} if compression in ("lz4", "zstd") else set())
    Path("a.sqsh").write_bytes(Path("a.sqsh").read_bytes()[:5000])
    assert "truncated or damaged" in imgbuild("doctor", "a.sqsh", status=1).stderr


@needs_enroot
def test_enroots_own_file_shows_the_same(vendor):
    source = f"docker://{vendor.replace('/', '#', 1)}"
    run("enroot", "import", "--output", "a.sqsh", source, env={"ENROOT_ALLOW_HTTP": "y"})
    found = json.loads(imgbuild("doctor", "a.sqsh", "--json", status=1).stdout)["findings"]
    assert {finding["id"] for finding in found} == ids(source)
