"""An imported file gives the image that Docker or Apptainer makes of it, whether or not `init` could see its base."""

import os
from pathlib import Path

import pytest

from testbed.bases import derive, docker_build, publish
from testbed.machine import imgbuild, imgbuild_json, new_directory, run, write
from testbed.runtimes import apptainer, docker_config, docker_files, listing, mounted, parse_env

pytestmark = pytest.mark.usefixtures("work")
OURS = (".imgbuild", ".singularity.d", "etc/profile", "etc/imgbuild", "root/.", "run")
OUR_VARIABLES = ("IMGBUILD_", "PYTHONNOUSERSITE")
MOUNT_POINTS = (
    "tools",
    "other",
    "t",
    "var/cache",
    "var/cache/x",
    "a.c",
)  # Older releases of Docker leave these behind.
VENDOR = """
RUN mkdir -m 777 /vendor /out && echo kept >/vendor/hidden
ENV VENDOR=/vendor LIBRARY_PATH=/vendor/lib ZERO=0 SHADOWED=base
WORKDIR /vendor
SHELL ["/bin/sh", "-e", "-c"]
USER nobody
"""
DOCKERFILES = {
    "arguments into variables": """
        FROM @BASE@
        ARG SOLVER_VERSION=3.1
        ENV SOLVER_VERSION=${SOLVER_VERSION}
        ENV THREADS=${THREADS:-4} COUNT=${ZERO:-1} FLAG=${VENDOR:+-I$VENDOR} NONE=${UNSET:+x}
        ARG A=1 # some words
        ARG SHADOWED=argument
        ARG EMPTY
        ARG VENDOR
        ENV SEEN=$SHADOWED-$VENDOR-${EMPTY:-none}
        RUN echo "$A ${some-unset} ${EMPTY-unset} $SHADOWED $VENDOR" >seen
        """,
    "the base's settings": """
        FROM @BASE@
        ENV PATH=$VENDOR/bin:$PATH LIBRARY_PATH=$LIBRARY_PATH:/more LD_LIBRARY_PATH=/opt/lib:$LD_LIBRARY_PATH
        WORKDIR below
        COPY src/a.c $VENDOR/copied/
        COPY src .
        RUN (id -u; pwd; echo $-) >/out/facts
        CMD echo "$PATH"
        """,
    "stages with names like ours": """
        FROM @BASE@ AS stage1
        RUN echo tool >/out/tool
        FROM @BASE@ AS image
        RUN echo other >/out/tool
        FROM @BASE@
        COPY --from=stage1 /out/tool /tool
        COPY --from=image /out/tool /other
        """,
    "continued lines": r"""
        FROM @BASE@
        RUN echo one >/out/lines && \
            echo 'two \
            words' >>/out/lines && \
            # a comment
            echo "three \
        words" spl\
        it >>/out/lines; \
            echo four >>/out/lines # the rest \
            && echo never >>/out/lines
        """.replace("    echo 'two", "\techo 'two"),
    "mounts": """
        FROM @BASE@ AS tools
        RUN mkdir /out/bin && echo tool >/out/bin/tool
        FROM @BASE@
        USER root
        RUN --mount=type=bind,from=tools,source=/out/bin,target=/tools cp /tools/tool /from-stage
        RUN --mount=type=cache,id=@UNIQUE@,target=/var/cache/x echo cached >/var/cache/x/file
        RUN --mount=type=cache,id=@UNIQUE@,target=/other --mount=type=tmpfs,target=/t cp /other/file /from-cache
        RUN --mount=source=src,target=. --mount=type=bind,src=src/a.c,dst=/a.c ls . >/from-context; cat /a.c >/one-file
        """,
    "an argument in FROM": """
        ARG BASE=@BASE@
        ARG NOTE="a b"
        FROM ${BASE} AS first
        ENV FIRST=$VENDOR/1
        FROM first
        ARG NOTE
        ARG PLACE=$FIRST/place
        USER root
        WORKDIR $PLACE
        RUN ["/bin/sh", "-c", "echo $NOTE $PLACE >note"]
        ENTRYPOINT ["/bin/echo", "$NOTE"]
        """,
    "owners and modes": """
        from @BASE@
        user root
        env OLD style  value
        copy --chown=nobody:nogroup src /srv/owned
        copy --chmod=700 src/*.c /srv/modes/
        volume /data
        run echo "a\\\\tb $OLD" >/srv/text; false || true
        user nobody
        """,
}
DEFINITIONS = {
    "values of every start": """
        %environment
            export RESULTS=$(pwd)
            export WORKERS=${SLURM_CPUS_PER_TASK:-1}
            export FIXED=/opt/fixed OUTPUT=$RESULTS/out
            export PATH=$FIXED/bin:$PATH
        """,
    "conditions and the base's variables": """
        %environment
            TOP=/opt/top
            LATER=$TOP/later
            export LATER DATA=$VENDOR/data
            if [ -n "$SLURM_CPUS_PER_TASK" ]; then export IN_JOB=$TOP; fi
            export SCRATCH=$HOME/scratch
        %post
            echo "$VENDOR" $(id -u) $(pwd) >/out/post
        """,
    "files and a sourced script": """
        %arguments
            LEVEL=3
        %files
            src /opt/source
            src/a.c /out
        %post
            echo 'export TOOL=/opt/tool-{{ LEVEL }}' >/out/setup.sh
        %environment
            . /out/setup.sh
            export AFTER=yes LEVEL={{ LEVEL }}
        """,
}


@pytest.fixture(scope="module")
def vendor(busybox, registry):
    """Its name in the engines, and one that only the registry knows."""
    remote = publish(name := derive("meaning", f"FROM {busybox}{VENDOR}"), registry)
    return name, remote


@pytest.fixture(autouse=True)
def sources(work):
    for name in ("src/a.c", "src/b.c", "src/deep/c.h"):
        write(name, f"{name}\n")


def imported(name, text, base, *options):
    """Import a file, and build it. Where the base is in no engine, the built-in one starts with an empty cache."""
    env = {"IMGBUILD_CACHE": new_directory("cache"), "DOCKER_HOST": "unix:///none"} if base.startswith("127.") else {}
    write(name, text.replace("@BASE@", base).replace("@UNIQUE@", os.urandom(4).hex()))
    Path("imgbuild.yaml").unlink(missing_ok=True)
    imgbuild("init", "--from", name, env=env)
    assert ("base.user" in Path("imgbuild.yaml").read_text()) == (bool(env) and name == "Dockerfile")
    [built] = imgbuild_json("build", "--engine", "builtin" if env else "docker", *options, env=env)
    if env and not options:
        env.pop("DOCKER_HOST")
        return imgbuild_json(
            "convert", f"builtin:{built['image']}", "--tag", "localhost/meaning:1", "--engine", "docker", env=env
        )
    return built


def facts(image):
    config = docker_config(image)
    files = {path: found for path, found in docker_files(image).items() if not path.startswith(OURS)}
    files = {path: found for path, found in files.items() if path not in MOUNT_POINTS}
    env = {text for text in config["Env"] if not text.startswith(OUR_VARIABLES)}
    user = config["User"].replace("root", "0")
    return files, env, config["Entrypoint"], config["Cmd"], user, config["WorkingDir"]


@pytest.mark.parametrize("text", DOCKERFILES.values(), ids=list(DOCKERFILES))
def test_a_dockerfile(vendor, text):
    write("Dockerfile", text.replace("@BASE@", vendor[0]).replace("@UNIQUE@", os.urandom(4).hex()))
    direct, *direct_config = facts(docker_build(".", "localhost/meaning:direct"))
    for base in vendor:
        files, *config = facts(imported("Dockerfile", text, base)["image"])
        assert {
            path: (files.get(path), direct.get(path)) for path in files | direct if files.get(path) != direct.get(path)
        } == {}
        assert config == direct_config, base


def started(sif):
    with mounted(sif) as root:
        files = {top: listing(root / top) for top in ("opt", "out", "vendor")}
    shown = apptainer("exec", sif, "env", "-0", options=["--pwd", "/out", "--no-mount", "cwd"])
    in_job = run("apptainer", "--silent", "exec", "--userns", sif, "env", "-0", env={"SLURM_CPUS_PER_TASK": "6"})
    ours = ("APPTAINER", "SINGULARITY", "PROMPT_COMMAND", "PS1", "USER_PATH", *OUR_VARIABLES)
    return files, *(
        {k: v for k, v in parse_env(done.stdout).items() if not k.startswith(ours)} for done in (shown, in_job)
    )


@pytest.mark.parametrize("text", DEFINITIONS.values(), ids=list(DEFINITIONS))
def test_a_definition(vendor, text):
    text = f"\n        Bootstrap: docker\n        From: @BASE@{text}"
    write("app.def", text.replace("@BASE@", vendor[1]))
    run("apptainer", "build", "--fakeroot", "--no-https", "direct.sif", "app.def", user=True)
    direct = started("direct.sif")
    for base in vendor:
        assert started(imported("app.def", text, base, "--format", "sif")["sif"]) == direct, base


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["buildah", "apptainer"])
def test_mounts_mean_the_same_on_other_engines(vendor, engine):
    text = DOCKERFILES["mounts"].replace("@BASE@", vendor[1]).replace("@UNIQUE@", os.urandom(4).hex())
    building = ["build", "--file", "Dockerfile", "--engine", engine, "--format", "sif"]
    text, files = text.replace("AS tools", "AS tools\n        USER root"), "/from-* /one-file /vendor/*"
    if engine == "buildah":
        write("Dockerfile", text)
        if (done := imgbuild(*building, status=None)).returncode:
            assert "buildah has deleted /vendor" in done.stderr
            text = text.replace("target=. ", "target=/new ").replace("ls . ", "ls /new ")
    for word in ("tool", "changed") if engine == "buildah" else ("tool",):
        write("Dockerfile", text.replace("echo tool", f"echo {word}"))
        [built] = imgbuild_json(*building, user=engine == "apptainer")
        shown = apptainer("exec", built["sif"], "sh", "-c", f"cat {files}; ls -d /tools /other /t; :")
        assert shown.stdout.split() == ["cached", "a.c", "b.c", "deep", word, "src/a.c", "kept"]


def test_a_long_run_keeps_its_lines():
    write("Dockerfile", "FROM debian:trixie\nRUN true" + "".join(f" \\\n    && echo {'x' * 40}{n}" for n in range(30)))
    imgbuild("init", "--from", "Dockerfile")
    imgbuild("generate")
    texts = (Path(name).read_text() for name in ("imgbuild.yaml", "images/latest/Dockerfile"))
    assert max(len(line) for text in texts for line in text.splitlines()) < 120


def test_an_argument_that_from_needs_must_be_set():
    write("Dockerfile", "ARG BASE\nFROM $BASE\nARG A=1 # some words\n")
    assert "--set BASE=VALUE" in imgbuild("init", "--from", "Dockerfile").stderr
    assert "the var BASE must be set" in imgbuild("generate", status=2).stderr
    imgbuild("generate", "--set", "BASE=localhost/absent")
    assert "words" not in Path("imgbuild.yaml").read_text()
    assert "Dockerfile:2:1: BASE has no value" in imgbuild("build", "--file", "Dockerfile", status=2).stderr
