"""`init --from` and `build --file` give what Docker or Apptainer makes of the same source."""

import json
import tarfile
from pathlib import Path

import pytest

from imgbuild import Recipe
from imgbuild.plan.describe import describe
from testbed.bases import derive, docker_build
from testbed.machine import imgbuild, imgbuild_json, new_directory, run, write
from testbed.runtimes import apptainer, docker_config, listing

pytestmark = pytest.mark.usefixtures("work")
OURS = (".imgbuild", ".singularity.d", "etc/profile", "etc/bash.bashrc", "root/.", "run", "var/lib/apt/lists")
STAGES = r"""
ARG BASE=@BUSYBOX@
ARG VERSION=1.10
FROM ${BASE} AS tools
ARG VERSION
WORKDIR /build
COPY src/*.c ./
RUN mkdir -p out/bin && cat *.c >out/bin/tool && echo "$VERSION" >out/version; false; chmod 750 out/bin/tool

FROM tools AS more
RUN echo extra >/build/extra.txt

FROM @DEBIAN@ AS unused
RUN exit 1

FROM @DEBIAN@
ARG VERSION
ARG NOTE="it's $VERSION, \"quoted\""
COPY --from=tools /build/out /opt/tool
COPY --from=1 /build/*.txt /opt/
COPY --from=@BUSYBOX@ /bin/busybox /usr/local/bin/
ENV PATH=/opt/tool/bin:$PATH TOOL=/opt/tool-${VERSION}
ENV DATA=$TOOL/data FALLBACK=${UNSET:-none}
RUN echo '${{ not ours }}' >/text && echo "$NOTE\tdash" >/note
LABEL version="$VERSION" "with.quotes"='a $b'
ENTRYPOINT ["/opt/tool/bin/tool", "--x"]
CMD ["a b"]
"""
OLD_STYLE = r"""
from @DEBIAN@
MAINTAINER nobody
env GREETING hello  there "you"
env LD_LIBRARY_PATH /opt/lib:$LD_LIBRARY_PATH
run useradd --uid 1500 app && \
    # a comment in the middle
    mkdir /srv/app && \

    chown app /srv/app
workdir /srv
workdir app
add data.tar.gz unpacked/
copy ["with space.txt", "private.key", "./"]
copy --chown=app:app src /srv/app/src
shell ["/bin/bash", "-o", "pipefail", "-c"]
user app
run false | true || echo pipefail >seen; echo {a,b} >>seen
run ["touch", "no $expansion"]
expose 80
cmd echo "$GREETING"
"""
INHERITING = """# escape=`
FROM @VENDOR@
ENV APP=$VENDOR_HOME/app `
    PATH=$PATH:$VENDOR_HOME/bin
COPY --chmod=700 src/a.c .
RUN id -u >owner `
 && pwd >>owner
ENTRYPOINT exec sleep 1
"""


@pytest.fixture
def context(work, debian, busybox):
    for name in ("src/a.c", "src/b.c", "src/deep/c.h", "with space.txt"):
        write(name, f"{name}\n")
    write("private.key", "key", 0o600)
    (work / "src/link").symlink_to("a.c")
    with tarfile.open("data.tar.gz", "w:gz") as archive:
        archive.add("src")

    def dockerfile(text):
        if "@VENDOR@" in text:
            settings = "RUN mkdir -m 777 /vendor\nENV VENDOR_HOME=/vendor\nWORKDIR /vendor\nUSER nobody"
            text = text.replace("@VENDOR@", derive("vendor", f"FROM {busybox}\n{settings}"))
        return write("Dockerfile", text.replace("@DEBIAN@", debian).replace("@BUSYBOX@", busybox))

    return dockerfile


def files_of(image):
    container, directory = run("docker", "create", "--pull=never", image).stdout.strip(), new_directory("files")
    run("sh", "-c", f"docker export {container} | tar -C {directory} --numeric-owner -xp && docker rm {container}")
    return {path: found for path, found in listing(directory, owners=True).items() if not path.startswith(OURS)}


def settings_of(image):
    config = docker_config(image)
    labels = {name: text for name, text in config["Labels"].items() if "." not in name or name == "with.quotes"}
    env = {text for text in config["Env"] if not text.startswith(("IMGBUILD_ENV=", "PYTHONNOUSERSITE="))}
    return env, labels, config["Entrypoint"], config["Cmd"], config["User"] or "0", config["WorkingDir"] or "/"


@pytest.mark.parametrize(
    ("text", "remarks"),
    [(STAGES, {12: "the stage unused is left out"}), (OLD_STYLE, {19: "EXPOSE is left out"}), (INHERITING, {})],
    ids=["stages", "old style", "inheriting"],
)
def test_an_imported_dockerfile_gives_the_same_files_and_config(context, text, remarks):
    context(text + "LABEL last=1\n")
    direct = docker_build(".", "localhost/imported:direct")
    said = imgbuild_json("init", "--from", "Dockerfile")["remarks"]
    assert [remark["line"] for remark in said] == list(remarks)
    assert all(remarks[remark["line"]] in remark["text"] in Path("imgbuild.yaml").read_text() for remark in said)
    [built] = imgbuild_json("build", "--engine", "docker")
    assert settings_of(built["image"]) == settings_of(direct)
    assert files_of(built["image"]) == files_of(direct)


@pytest.mark.parametrize("engine", ["builtin", pytest.param("docker", marks=pytest.mark.heavy)])
@pytest.mark.parametrize("text", [STAGES, OLD_STYLE], ids=["stages", "old style"])
def test_a_dockerfile_builds_as_it_is(context, remote_debian, remote_busybox, text, engine):
    context(text.replace("@DEBIAN@", remote_debian).replace("@BUSYBOX@", remote_busybox) + "LABEL last=1\n")
    arguments = ["--build-arg", "VERSION=2 'b'"]
    direct = docker_build(".", "localhost/imported:direct", *arguments)
    [built] = imgbuild_json("build", "--file", "Dockerfile", *arguments, "--engine", engine)
    if engine == "builtin":
        built = imgbuild_json("convert", f"builtin:{built['image']}", "--tag", "localhost/imported:builtin")
    assert settings_of(built["image"]) == settings_of(direct)
    assert files_of(built["image"]) == files_of(direct) and not Path("imgbuild.yaml").exists()


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("RUN --security=insecure true", 2, "would not build as it is written"),
        ("ADD http://127.0.0.1:1/a.tar /opt/", 2, "would not build as it is written"),
        ("COPY missing /x", 2, "missing"),
        ("RUN echo the reason; false", 1, "the reason"),
    ],
)
def test_a_dockerfile_that_would_differ_or_that_fails_is_named_by_its_line(remote_busybox, line, status, words):
    write("Dockerfile", f"FROM {remote_busybox}\nEXPOSE 80\n\n{line}\n")
    said = imgbuild("build", "--file", "Dockerfile", "--engine", "builtin", "--format", "sif", status=status).stderr
    assert words in said[said.index("\nDockerfile:4:" if status == 1 else "Dockerfile:4:") :]
    assert not Path("out").exists()


@pytest.mark.heavy
def test_stages_and_owners_mean_the_same_in_a_definition_file(remote_debian, remote_busybox):
    steps = [
        {"copy": {"stage": "tools", "from": "/out", "to": "/opt/tool", "owner": "1500:0"}},
        {"copy": {"stage": "tools", "from": "/out/*.txt", "to": "/opt/texts/"}},
        {"copy": {"stage": "bare", "from": "/bin/busybox", "to": "/opt/", "mode": "711"}},
    ]
    stages = {"tools": {"steps": [{"run": "mkdir /out; echo $0 >/out/a.txt", "shell": "/bin/sh -c"}]}}
    stages["bare"] = {"base": remote_busybox}
    write("imgbuild.yaml", json.dumps({"name": "staged", "base": remote_debian, "stages": stages, "steps": steps}))
    [built] = imgbuild_json("build", "--engine", "apptainer", user=True)
    shown = apptainer("exec", built["sif"], "sh", "-c", "cat /opt/tool/a.txt /opt/texts/a.txt; stat -c %a /opt/busybox")
    assert shown.stdout.split() == ["/bin/sh", "/bin/sh", "711"]


def steps_from(name, text):
    write(name, text)
    said = imgbuild_json("init", "--from", name)["remarks"]
    described = describe(Recipe(Path("imgbuild.yaml")).plan("latest"), portable=True)
    return described, {remark["line"]: remark["text"] for remark in said}


def test_what_cannot_be_carried_over_is_named_by_its_line():
    plan, remarks = steps_from(
        "Dockerfile",
        """
        FROM localhost/unknown:1
        ENV PATH=/opt/bin:$PATH A=1 B=$FROM_THE_BASE/x
        ADD http://127.0.0.1:1/a.tar /opt/
        RUN --mount=type=ssh make
        STOPSIGNAL 2
        HEALTHCHECK CMD true
        ONBUILD RUN x
        COPY missing* /x/
        RUN <<EOF
        echo one
        EOF
        COPY <<EOF /etc/motd
        A is $A
        EOF
        """,
    )
    assert (
        list(remarks) == [3, 4, 5, 6, 7, 8]
        and "B: ${{ base.env.FROM_THE_BASE }}/x" in Path("imgbuild.yaml").read_text()
    )
    assert plan["steps"][2] == {"env": {"PATH": {"prepend": "/opt/bin"}, "A": "1", "B": "/x"}}
    assert "echo one" in plan["steps"][-2]["run"] and plan["steps"][-1]["file"]["content"] == "A is 1\n"


def test_an_unused_stage_that_copies_from_an_image_is_left_out():
    text = "FROM localhost/a AS unused\nCOPY --from=localhost/b /x /x\nFROM localhost/c\nRUN true\n"
    plan, _ = steps_from("Dockerfile", text)
    assert plan["base"] == "localhost/c" and not plan.get("stages")
    assert "the stage unused is left out" in Path("imgbuild.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("RUN x", "FROM must come first"),
        ("FROM a\nRNU x", 'Did you mean "RUN"'),
        ("FROM scratch", "needs a shell"),
        ("FROM a\nCOPY --from=7 /x /x", "there is no stage 7"),
    ],
)
def test_a_bad_source_writes_nothing(text, words):
    write("Dockerfile", text)
    assert words in imgbuild("init", "--from", "Dockerfile", status=2).stderr and not Path("imgbuild.yaml").exists()


def test_an_imported_definition_runs_as_apptainers_own_build_does(remote_debian):
    write("conf/a.ini", "a\n")
    definition = f"""
        Bootstrap: docker
        From: {remote_debian}
        Stage: first

        %post
            echo built >/made

        Bootstrap: docker
        From: {remote_debian}

        %arguments
            LEVEL=3
        %environment
            export APP=/opt/app  # where it is
            export PATH="$APP/bin:$PATH"
        %files
            conf /opt
        %files from first
            /made /opt/made
        %post
            cd /opt
            echo {{{{ LEVEL }}}} >level
            echo 'export LATE=yes' >>$APPTAINER_ENVIRONMENT
        %labels
            Owner the lab
        %runscript
            echo "$APP ${{PATH%%:*}} $LATE $1"; cat /opt/level /opt/made /opt/conf/a.ini
        %test
            test -f /opt/level
        %help
            Run it.
        """
    plan, remarks = steps_from("app.def", definition)
    assert list(remarks.values()) == ["%help is left out: recipes have none"] and plan["checks"]
    run("apptainer", "build", "--fakeroot", "--no-https", "direct.sif", "app.def", user=True)
    [built] = imgbuild_json("build", "--engine", "docker", "--format", "sif")
    expected = "/opt/app /opt/app/bin yes x\n3\nbuilt\na\n"
    assert apptainer("run", built["sif"], "x").stdout == apptainer("run", "direct.sif", "x").stdout == expected
    assert docker_config(built["image"])["Labels"]["Owner"] == "the lab"

    options = ["--file", "app.def", "--build-arg", "LEVEL=4", "--engine", "builtin", "--format", "sif"]
    [built] = imgbuild_json("build", *options)
    assert apptainer("run", built["sif"], "x").stdout == expected.replace("3", "4")
