"""`imgbuild adapt`, on stand-ins for the images that people bring."""

import json
import socket
from pathlib import Path

import pytest

from testbed.bases import derive, publish
from testbed.catalog import complaints
from testbed.machine import ROOT, imgbuild, imgbuild_json, run, write
from testbed.runtimes import apptainer, docker_config, docker_run, needs_enroot

pytestmark = pytest.mark.usefixtures("work")
PYTHON = '#!/bin/sh\necho "$0" "$@"\n'
ISAAC_LAB = """
ENV ISAACLAB_PATH=/workspace/isaaclab NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=all
COPY tree/ /
RUN chmod 700 /root && echo 'export ISAACLAB_PATH=/workspace/isaaclab TZ=UTC' >>/root/.bashrc \\
 && echo 'alias isaaclab=$ISAACLAB_PATH/isaaclab.sh' >>/root/.bashrc \\
 && for name in python python3; do echo "alias $name=/isaac-sim/python.sh"; done >>/root/.bashrc \\
 && for name in pip pip3 tensorboard; do echo "alias $name='/isaac-sim/python.sh -m $name'"; done >>/root/.bashrc
WORKDIR /workspace/isaaclab
EXPOSE 8211
HEALTHCHECK CMD ["/isaac-sim/ready"]
ENTRYPOINT ["/bin/sh", "-c", "/isaac-sim/runheadless.sh"]
"""
ISAAC_FILES = {
    "isaac-sim/python.sh": PYTHON,
    "isaac-sim/runheadless.sh": "#!/bin/sh\nexec sleep 1000\n",
    "workspace/isaaclab/isaaclab.sh": PYTHON,
}
CONDA_FILES = {
    "root/miniconda3/bin/conda": """#!/bin/sh
        echo 'conda() { export CONDA_PREFIX=/root/miniconda3/envs/$2 CONDA_SHLVL=1; PATH=$CONDA_PREFIX/bin:$PATH; }'
        """.replace("        ", ""),
    "root/miniconda3/envs/lab/bin/python": PYTHON,
    "root/.bashrc": 'eval "$(/root/miniconda3/bin/conda shell.bash hook)"\nconda activate lab\n',
}
ROS_FILES = {
    "ros_entrypoint.sh": '#!/bin/bash\nset -e\nsource "/opt/ros/$ROS_DISTRO/setup.bash" --\nexec "$@"\n',
    "opt/ros/jazzy/setup.bash": 'here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)\n. "$here/local_setup.sh"\n',
    "opt/ros/jazzy/local_setup.sh": "export AMENT_PREFIX_PATH=$here PATH=$here/bin:$PATH\n",
    "opt/ros/jazzy/bin/ros2": PYTHON,
}
STAND_INS = {
    "isaac-lab": (ISAAC_LAB, ISAAC_FILES, "pip", "entrypoint bashrc-env bashrc-alias cuda-cache egl-vendor"),
    "conda": ("COPY tree/ /\nRUN chmod 700 /root", CONDA_FILES, "python", "bashrc-env home-files"),
    "ros": (
        'ENV ROS_DISTRO=jazzy\nCOPY tree/ /\nENTRYPOINT ["/ros_entrypoint.sh"]\nCMD ["bash"]',
        *(ROS_FILES, "ros2", "entrypoint"),
    ),
}


def vendor(name, base, dockerfile="COPY tree/ /", files=None):
    return derive(name, f"FROM {base}\n{dockerfile}", {f"tree/{path}": text for path, text in files.items()})


def layers(image):
    return json.loads(run("docker", "inspect", image).stdout)[0]["RootFS"]["Layers"]


@pytest.mark.parametrize("name", STAND_INS)
def test_doctor_names_the_traps_and_adapt_removes_them(debian, name):
    dockerfile, files, command, traps = STAND_INS[name]
    original, adapted = vendor(name, debian, dockerfile, files), f"localhost/adapted/{name}:1"
    before = docker_config(original)
    assert complaints(f"docker-daemon:{original}") == set(traps.split())
    said = imgbuild("adapt", f"docker-daemon:{original}", "--tag", adapted).stdout
    assert "CUDA_CACHE_PATH" in said and "Not repaired" not in said and complaints(f"docker-daemon:{adapted}") == set()
    assert imgbuild_json("verify", f"docker-daemon:{adapted}")[0]["ok"]
    assert docker_run(adapted, command, "a b", options=["--user", "1457"]).stdout.endswith(" a b\n")
    assert layers(adapted)[:-1] == layers(original) and docker_config(original) == before
    after = docker_config(adapted)
    assert all(after.get(key) == before.get(key) for key in ("WorkingDir", "User", "ExposedPorts"))
    assert not after["Entrypoint"] and after["Healthcheck"]["Test"] == ["NONE"]
    again = imgbuild_json("adapt", f"docker-daemon:{adapted}", "--tag", f"{adapted}-again")
    assert again["changes"]["variables"] == [] and docker_config(f"{adapted}-again")["Env"] == after["Env"]


@pytest.fixture(scope="module")
def nosy(debian, registry):
    """Its .bashrc looks for the user's variables, files and network."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        profile = f"""
            export SEEN_VARIABLE=${{PRIVATE_WORD-none}}
            export SEEN_FILE=$(cat {write(ROOT / "home/private", "private")} 2>/dev/null || echo none)
            export SEEN_NETWORK=$( (: </dev/tcp/127.0.0.1/{server.getsockname()[1]}) 2>&- && echo yes || echo none)
            alias solve=/opt/solve
            touch /side-effect 2>/dev/null
            """
        files = {"home/app/.bashrc": profile, "opt/solve": PYTHON, "root/.bashrc": "export ROOTS=1"}
        dockerfile = "RUN useradd --uid 1234 app\nCOPY tree/ /\nRUN chown -R app /home/app\nUSER app"
        yield publish(vendor("nosy", debian, dockerfile, files), registry)


@pytest.mark.parametrize("sandbox", ["namespace", "buildah", "apptainer", pytest.param("enroot", marks=needs_enroot)])
def test_a_user_with_no_daemon_adapts_from_a_registry_to_a_sif(nosy, sandbox):
    env = {"PRIVATE_WORD": "private", "APPTAINER_BIND": ROOT / "home", "APPTAINERENV_PRIVATE_WORD": "private"}
    imgbuild("adapt", f"docker://{nosy}", "--sif", "a.sif", "--sandbox", sandbox, user=True, env=env)
    script = "solve; echo $SEEN_VARIABLE $SEEN_FILE $SEEN_NETWORK $ROOTS; ls /side-effect 2>/dev/null; ls -d /dataset"
    assert apptainer("exec", "a.sif", "sh", "-c", script).stdout == "/opt/solve\nnone none none 1\n/dataset\n"
    assert complaints("a.sif") == set()


@pytest.mark.parametrize("engine", ["docker", "buildah"])
def test_owners_and_modes_survive_in_an_engine(nosy, engine):
    local = nosy.replace(nosy.partition("/")[0], "localhost")
    source = f"docker-daemon:{local}" if engine == "docker" else f"containers-storage:{local}"
    imgbuild("adapt", source, "--tag", name := f"localhost/adapted/{engine}:1")
    if engine == "buildah":
        run("buildah", "push", name, f"docker-archive:image.tar:{name}")
        run("docker", "load", "--input", "image.tar")
    look = ["stat", "-c", "%n %u %a", "/home/app", "/home/app/.bashrc", "/root", "/var", "/tmp", "/etc/profile"]
    assert docker_run(name, *look).stdout == docker_run(local, *look).stdout and docker_config(name)["User"] == "app"


def test_a_large_file_is_unpacked_only_if_the_start_up_reads_it(busybox):
    dockerfile = "COPY tree/ /\nRUN for f in a b; do yes $f | head -c 40000000 >/$f; done"
    image = vendor("large", busybox, dockerfile, {"root/.profile": "export LETTER=$(head -c 1 /a)"})
    said = imgbuild("adapt", f"docker-daemon:{image}", "--tag", "localhost/adapted/large:1").stderr
    assert "needs /a, which" in said and "LETTER=a" in docker_config("localhost/adapted/large:1")["Env"]


def test_a_link_that_a_script_plants_does_not_bring_a_file_of_the_host(busybox, work):
    write("mine", "private")
    image = vendor("planted", busybox, files={"root/.profile": f"ln -sf {work}/mine /etc/bashrc"})
    written = imgbuild_json("adapt", f"docker-daemon:{image}", "--sqsh", "a.sqsh")["changes"]["files"]
    assert "/.imgbuild/values.sh" in written and not [
        path for path in written if "mine" in path or path == "/etc/bashrc"
    ]


def test_the_entrypoint_can_be_kept_or_stripped(busybox):
    files = {"start.sh": '#!/bin/sh\nexport WRAPPED=1\nexec "$@"\n'}
    source = "docker-daemon:" + vendor("wrapped", busybox, 'COPY tree/ /\nENTRYPOINT ["/start.sh"]\nCMD ["env"]', files)
    for mode, entrypoint, baked in (("keep", ["/start.sh"], False), ("strip", None, False), ("bake", None, True)):
        done = imgbuild("adapt", source, "--entrypoint", mode, "--tag", "localhost/adapted/wrapped:1")
        config = docker_config("localhost/adapted/wrapped:1")
        assert (config["Entrypoint"], "WRAPPED=1" in config["Env"]) == (entrypoint, baked)
        assert ("WRAPPED, now lost" in done.stderr, "Not repaired" in done.stdout) == (mode == "strip", mode == "keep")


def test_a_start_up_file_that_exits_is_named_and_can_be_left_out(busybox):
    source = "docker-daemon:" + vendor("exits", busybox, files={"root/.profile": "exit 3"})
    said = imgbuild("adapt", source, "--sif", "a.sif", status=1).stderr
    assert "/root/.profile" in said and "--no-bake" in said and not Path("a.sif").exists()
    imgbuild("adapt", source, "--sif", "a.sif", "--no-bake")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "say what to write"),
        (["--push", "--sif", "a.sif"], "needs --tag"),
        (["--tag", "localhost/a:1", "--push"], "not in a registry"),
        (["--tag", "localhost/app"], "is the source"),
        (["--sif", "a.sif", "--entrypoint", "stirp"], 'Did you mean "strip"'),
        (["--sif", "a.sif", "--sandbox", "none"], "unknown sandbox"),
    ],
)
def test_bad_usage_is_refused(options, words):
    assert words in imgbuild("adapt", "docker-daemon:localhost/app:latest", *options, status=2).stderr
    assert not Path("a.sif").exists()
