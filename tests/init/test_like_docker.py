"""Random contexts and Dockerfiles give the built-in engine Docker's image, or both refuse them."""

import bz2
import gzip
import lzma
import os
import posixpath
import random
import re
import stat
import subprocess
import textwrap
from pathlib import Path

import pytest
import zstandard

from imgbuild import open_source
from imgbuild.oci.layer import read_layer
from imgbuild.oci.merge import Tree
from imgbuild.oci.platform import native
from testbed.bases import derive
from testbed.layouts import entry, tar
from testbed.machine import TOOLS, imgbuild, imgbuild_json, in_process, new_directory, run, spawn, write
from testbed.runtimes import listing, mounted
from testbed.services import docker_daemon

pytestmark = pytest.mark.usefixtures("work")
SEEDS = int(os.environ.get("SEEDS", 100))  # SEEDS=2000 takes 45 minutes on two cores.
FILES = ["a", "b.txt", "B.TXT", ".env.d", "lib.so", "lib.so.1", "x.keep", "my file", "é.py"]
DIRECTORIES = ["src", "data", "SRC", ".git", "d.txt"]
PATTERNS = [*FILES, *DIRECTORIES, "*", "**", "*.txt", "lib*", "[^a]*", "?", "[a-c]*", "**.so", ".*"]
TARGETS = ["/o", "/o/", "/o/p/", ".", "./", "sub", "sub/", "/tmp", "/var/tmp/", "/o/a", "/"]
OWNERS = ["nobody", "nobody:root", "7", "7:8", "65534"]
PIECES = [
    "$A",
    "${A}",
    "$U",
    "${U:-x y}",
    "${A:+s}",
    "${U-d}",
    "${A%%.*}",
    "${A%.*}",
    "${A#*.}",
    "${A##*.}",
    "${A/./_}",
]
PIECES += ["${A//./_}", "${A:?}", "'$A'", '"$A b"', r"\$A", r"\\", r"\n", r'"\n"', "$$", "$1", "$", "a", "/", "$(a)"]
MISTAKES = ["${U:?missing}", "'", '"', "${A"]
COMPRESSORS = [bytes, gzip.compress, bz2.compress, lzma.compress, zstandard.compress]
OURS = ("/.imgbuild", "/.singularity.d", "/etc/profile", "/etc/imgbuild", "/root/.", "/run")
MOUNT_POINTS = ("/dev", "/proc", "/sys")  # Docker leaves them behind in a base that has none.
OLD = 1_600_000_000
BASE = "localhost/stand-in/like-docker:1"


@pytest.fixture(scope="module")
def newer_docker(machine, busybox_root):
    """Docker 26, whose BuildKit has heredocs. It and the built-in engine both have the base."""
    with docker_daemon(new_directory("d"), "{}", TOOLS / "trixie/programs") as variables:
        run("tar", "-C", busybox_root, "-cf", root := new_directory("root") / "root.tar", ".")
        run("docker", "import", "--change=ENV PATH=/usr/bin:/bin", root, BASE, env=variables)
        imgbuild("convert", f"docker-daemon:{BASE}", "--tag", BASE, "--engine=builtin", env=variables)
        yield variables


class Case:
    def __init__(self, seed):
        self.seed, self.random, self.paths = seed, random.Random(seed), []
        self.pick = self.random.choice

    def chance(self, share):
        return self.random.random() < share

    def fill(self, directory, depth=0):
        for name in self.random.sample(FILES, self.random.randint(0 if depth else 2, 4)):
            path, files = (
                directory / name,
                [other for other in self.paths if other.is_file() and not other.is_symlink()],
            )
            if files and self.chance(0.1):
                path.hardlink_to(self.pick(files))
            elif self.paths and self.chance(0.15):
                other = self.pick(self.paths)
                path.symlink_to(self.pick([os.path.relpath(other, directory), f"/{other}", "absent"]))
            else:
                write(path, f"{path} {self.seed}", self.pick([0o644, 0o664, 0o600, 0o755, 0o775, 0o444, 0o4755]))
                os.utime(path, (0, OLD + self.random.randrange(1000)))
            self.paths.append(path)
        for name in self.random.sample(DIRECTORIES, self.random.randint(1 - min(depth, 1), 2 - depth)):
            (path := directory / name).mkdir()
            path.chmod(self.pick([0o755, 0o775, 0o700, 0o2775]))
            self.paths.append(path)
            self.fill(path, depth + 1)

    def archive(self):
        file = {"mode": 0o640, "uid": 4, "gid": 5, "mtime": OLD}
        members = [entry("t/", mode=0o750, uid=3), entry("t/f=x", **file), entry("t/h => t/f", **file), "t/l -> f"]
        members += [entry("implied/deep/g=y", **file)]
        write("pack.bin", self.pick(COMPRESSORS)(tar(members)))

    def pattern(self):
        """Often one that is made of a path which exists."""
        parts = self.pick(self.paths).parts if self.chance(0.7) else [self.pick(PATTERNS)]
        return "/".join(self.pick(PATTERNS[-9:]) if self.chance(0.25) else part for part in parts)

    def ignore_line(self):
        return (
            self.pick(["", "", "!"]) + self.pick(["", "", "", "/", "**/"]) + self.pattern() + self.pick(["", "", "/"])
        )

    def text(self):
        return "".join(self.pick(MISTAKES if self.chance(0.02) else PIECES) for _ in range(self.random.randint(1, 3)))

    def line(self):
        flags = f"--chown={self.pick(OWNERS)} " * self.chance(0.25) + "--chmod=751 " * self.chance(0.15)
        kind, to = self.pick(["COPY"] * 5 + ["ADD", "ADD", "USER", "WORKDIR", "ENV", "heredoc"]), self.pick(TARGETS)
        source = self.pick([".", *[self.pattern()] * 4, *["pack.bin"] * 5 * (kind == "ADD")])
        kind = "COPY" if kind == "ADD" and source.endswith(".git") else kind  # Docker would try to clone it.
        return {
            "USER": f"USER {self.pick(OWNERS)}",
            "WORKDIR": f"WORKDIR {self.pick(['/w/x', 'y', '/o', '..'])}",
            "ENV": f"ENV {self.pick('BC')}={self.text()}",
            "heredoc": f"COPY {flags}<<doc {to}\n{self.text()}\ndoc",
        }.get(kind) or f'{kind} {flags}["{source}", "{to}"]'

    def write(self, base):
        self.fill(Path())
        self.archive()
        lines = [self.line() for _ in range(self.random.randint(1, 4))]
        if self.chance(0.15):
            lines.append("COPY --from=bare / /from/")
            base = f"scratch AS bare\nCOPY . {self.pick(TARGETS)}\nFROM {base}"
        write("Dockerfile", text := "\n".join([f"FROM {base}", "ENV A=1.2.3", *lines, ""]))
        rules = "\n".join(self.ignore_line() for _ in range(self.random.randint(0, 3)))
        write(".dockerignore", rules)
        listing = run("find", ".", "-printf", r"%M %p %l\n").stdout
        return f"{text}.dockerignore:\n{rules}\n{listing}"


def facts(source):
    def visit(found, content):
        entries.append(found)
        contents.append(content and content.read(found.size))

    def walk(node, path):
        for name, child in node.children.items():
            if not (inner := posixpath.join(path, os.fsdecode(name))).startswith(OURS) and inner not in MOUNT_POINTS:
                yield inner, child
                yield from walk(child, inner) if child.children else ()

    tree, files, first_names = Tree(print), {}, {}
    with open_source(source) as image:
        for layer in image.layers:
            entries, contents = [], []
            read_layer(layer, visit, lambda size: None)
            tree.apply(entries, contents)
    for path, node in sorted(walk(tree.root, "/"), key=lambda pair: pair[0]):
        found = node.entry
        time = found.mtime if found.kind == stat.S_IFREG and found.mtime < OLD + 1000 else None
        mode, first = stat.filemode(found.kind | found.mode), first_names.setdefault(node, path)
        files[path] = mode, found.uid, found.gid, hash(node.content or b""), found.target, time, first
    runtime = image.config.runtime
    env = {name: value for name, value in runtime.env.items() if len(name) == 1}
    return files | env | {"user": runtime.user or "0", "workdir": posixpath.normpath(runtime.workdir or "/")}


def has_dangling_link(said):
    missing = re.search(r'"/(.*)": not found', said)
    links = (path for path in Path().rglob("*") if path.is_symlink() and path.parent != Path())
    return missing and any(link.readlink().name in missing[1].split("/") for link in links)


def differences(shown, *options):
    theirs = run(
        "docker", "build", "--quiet", "--network=host", *options, ".", env={"DOCKER_BUILDKIT": "1"}, status=None
    )
    ours = in_process("build", "--file=Dockerfile", "--engine=builtin", "--image=localhost/like", *options, status=None)
    if theirs.returncode or ours.returncode:
        # Docker refuses a pattern that matches nothing in a directory, unless another line takes a file from there.
        is_empty = "failed to solve: lstat" in theirs.stderr and "matches nothing" in ours.stderr
        is_like_a_url = "can't be a git ref" in theirs.stderr  # It takes a path that ends in .git for a repository.
        # Below what a wildcard matches, it follows links to compute its cache key, and fails on one that leads nowhere.
        is_dangling = "failed to calculate checksum" in theirs.stderr and has_dangling_link(theirs.stderr)
        is_same = bool(theirs.returncode and (ours.returncode or is_empty or is_like_a_url or is_dangling))
        is_same |= "write * in place of **" in ours.stderr  # Docker copies nothing, or refuses.
        return None if is_same else f"{shown}Docker: {theirs.stderr[-300:]}\nimgbuild: {ours.stderr[-500:]}"
    right, found = facts(f"docker-daemon:{theirs.stdout.strip()}"), facts("builtin:localhost/like:latest")
    run("docker", "rmi", theirs.stdout.strip(), status=None)
    wrong = [
        f"{key}: {found.get(key)}, not {right.get(key)}" for key in right | found if right.get(key) != found.get(key)
    ]
    return shown + "\n".join(wrong) if wrong else None


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.heavy) for n in range(25, SEEDS, 25))])
def test_the_same_image_or_a_refusal_by_both(newer_docker, first, work, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", newer_docker["DOCKER_HOST"])
    wrong = []
    for seed in range(first, first + 25):
        (context := work / f"context-{seed}").mkdir()
        monkeypatch.chdir(context)
        if found := differences(Case(seed).write(BASE)):
            wrong.append(f"seed {seed}:\n{found}")
    assert not wrong, "\n\n".join(wrong)


WRITTEN_BY_PEOPLE = {
    "BASH_ENV": "RUN echo 'export READ=yes' >/e\nCOPY bash /bin/\nENV BASH_ENV=/e\nRUN echo $READ >/seen",
    "saved variables": 'RUN export -p >/saved.sh && env | sort >/etc/a\nARG X=1\nRUN ["sh", "-c", "env | sort >/b"]',
    "no network": "RUN --network=none grep -c : /proc/net/dev >/interfaces",
    "secrets": """
        RUN --mount=type=secret,id=key,target=/root/.netrc stat -c '%a %u %s' /root/.netrc >/at-target
        RUN --mount=type=secret,id=other,target=/o ls /o >/not-given 2>&1 || true
        USER nobody
        RUN --mount=type=secret,id=key cat /run/secrets/key 2>/tmp/refused || true
        RUN --mount=type=secret,id=key,uid=65534,mode=0440 stat -c '%a %u' /run/secrets/key >/tmp/own
    """,
    "a required secret": "RUN --mount=type=secret,id=other,required true",
    "an agent": "RUN --mount=type=ssh test -S $SSH_AUTH_SOCK && echo $SSH_AUTH_SOCK >/agent",
    "caches of two users": """
        RUN --mount=type=cache,target=/c touch /c/by-root
        RUN --mount=type=cache,target=/c,uid=7 ls /c >/listed && stat -c '%a %u' /c >>/listed
        USER nobody
        RUN --mount=type=cache,target=/c touch /c/other 2>/tmp/refused || ls /c >>/tmp/refused
    """,
    "a stage's triggers": "ONBUILD COPY src /on/\nONBUILD ENV T=1\nFROM first\nRUN echo $T >/t",
    "an owner that is empty": "COPY --chown=$NOBODY:$NOBODY src /o/",
    "another user's files": "RUN mkdir -p /d/e\nUSER nobody\nRUN (rmdir /d/e; mv /d /tmp; ! ls /root) 2>/tmp/said",
}


@pytest.fixture
def people(newer_docker, monkeypatch, work):
    """Returns the options of a build with a secret and an agent."""
    monkeypatch.setenv("DOCKER_HOST", newer_docker["DOCKER_HOST"])
    for name in ("src/a.txt", "src/b.md", "src/in/c.txt", "src/in/d.py"):
        write(name, name, 0o640)
    write("bash", '#!/bin/sh\n. "$BASH_ENV"; exec /bin/sh "$@"', 0o755)
    with spawn("ssh-agent", "-D", "-a", work / "agent", stdout=subprocess.PIPE) as agent:
        agent.stdout.readline()
        write(".dockerignore", "agent\nkey")
        yield f"--secret=id=key,src={write('key', 'a long secret')}", f"--ssh=default={work}/agent"
        agent.terminate()


@pytest.mark.parametrize("name", WRITTEN_BY_PEOPLE)
def test_what_people_write_gives_dockers_image(people, name):
    write("Dockerfile", f"FROM {BASE} AS first\n{textwrap.dedent(WRITTEN_BY_PEOPLE[name])}")
    assert not (found := differences("", *people)), found


@pytest.mark.parametrize("engine", ["docker", "builtin"])
def test_a_bases_triggers_run_once_and_other_newer_options_work(people, engine):
    base = derive("triggers", f"FROM {BASE}\nONBUILD COPY src/a.txt /on/\nONBUILD RUN echo ran >>/on/a.txt")
    imgbuild("convert", f"docker-daemon:{base}", "--tag", base, "--engine=builtin")
    text = """
        COPY --chmod=+x --chown=7 src/a.txt /x/renamed
        COPY --chmod=u=rwX,go=rX src /x/tree
        COPY --exclude=*.md --exclude=in/*.py src /e/
        COPY --parents src/./**/*.txt src/b.md /p/
        RUN --network=none --mount=type=ssh --mount=type=secret,id=key,target=/k test -S $SSH_AUTH_SOCK -a -s /k
        RUN cd / && find e p -type f | sort >/listed && stat -c '%n %a %u' x/renamed x/tree/in x/tree/b.md >>/listed
    """
    write("Dockerfile", f"FROM {base}\n{textwrap.dedent(text)}")
    [built] = imgbuild_json("build", "--file=Dockerfile", f"--engine={engine}", "--format=sqsh", *people)
    assert run("unsquashfs", "-cat", built["sqsh"], "on/a.txt", "listed").stdout.splitlines() == [
        *("src/a.txtran", "e/a.txt", "e/in/c.txt", "p/a.txt", "p/in/c.txt", "p/src/b.md"),
        *("x/renamed 751 7", "x/tree/in 755 0", "x/tree/b.md 644 0"),
    ]


def test_only_the_builtin_engine_leaves_files_out_of_a_stages_copy(people):
    write(
        "Dockerfile",
        f"FROM {BASE} AS a\nCOPY src /s\nFROM {BASE}\nCOPY --from=a --parents --exclude=**/a.txt /s/**/*.txt /p/",
    )
    [built] = imgbuild_json("build", "--file=Dockerfile", "--engine=builtin", "--format=sqsh")
    assert run("unsquashfs", "-lc", "-d", "", built["sqsh"], "p").stdout == "/p/s/in/c.txt\n"
    assert (
        "Dockerfile:4:1: only --engine builtin"
        in imgbuild("build", "--file=Dockerfile", "--engine=docker", status=2).stderr
    )


def test_a_recipe_is_valid_whatever_variables_its_base_has(busybox):
    write(
        "Dockerfile", "FROM localhost/not-here:1\nWORKDIR $HOME\nCOPY --chown=$USER:$USER Dockerfile $DIR\nUSER $USER"
    )
    assert "warning" not in imgbuild("init", "--from", "Dockerfile").stderr
    assert imgbuild("run", "--engine=builtin", f"--base={busybox}", "--", "ls", "/Dockerfile").stdout == "/Dockerfile\n"


@pytest.mark.parametrize("engine", ["docker", pytest.param("buildah", marks=pytest.mark.heavy), "builtin", "apptainer"])
def test_a_definitions_directory_goes_into_one_that_exists(remote_busybox, engine):
    write("src/a", "")
    header = f"Bootstrap: docker\nFrom: {remote_busybox}\n"
    text = header + "Stage: one\n%files\n src /made\n%post\n echo {{ TOKEN }} >/dev/null\n"
    text += header + "%files\n src /usr\n src /new\n%files from one\n /made /etc\n /made/a /b\n"
    options = [f"--file={write('app.def', text)}", f"--engine={engine}", "--format=sif", "--build-arg=TOKEN=hush-hush"]
    [built] = imgbuild_json("build", *options, user=engine == "apptainer")
    with mounted(built["sif"]) as root:
        assert [name for name in ("usr/src/a", "new/a", "etc/made/a", "b") if not (root / name).is_file()] == []
        run("grep", "-rD", "skip", "hush-hush", root, built["sif"], status=1)


@pytest.mark.parametrize("engine", ["docker", "buildah", "builtin", "apptainer"])
def test_a_clone_under_umask_002_is_copied_as_it_is_by_every_engine(remote_busybox, busybox, engine):
    for name, mode in (("a b", 0o664), ("src/tool", 0o775), ("src/pkg/.git/HEAD", 0o664), ("src/own/key", 0o640)):
        write(name, name, mode)
    Path("src/own").chmod(0o775)
    Path("src/link").symlink_to("tool")
    write("t.pack", lzma.compress(tar(["t/", entry("t/f=x", mode=0o640)])))
    lines = ["COPY src /app/src", 'COPY ["a b", "/app/"]', "ADD t.pack /app/", "FROM unused AS later"]
    base = remote_busybox if engine == "apptainer" else busybox
    write("Dockerfile", "\n".join([f"FROM {base} AS wanted", *lines]))
    if engine == "apptainer":
        run("chmod", "o+r", "src/own/key")
    building = ["--file=Dockerfile", "--target=wanted", f"--engine={engine}", "--format=sif"]
    [built] = imgbuild_json("build", *building, user=engine == "apptainer")
    with mounted(built["sif"]) as root:
        assert listing(root / "app/src") == listing("src")
        assert [listing(root / "app")[name] for name in ("a b", "t/f")] == [
            ("-rw-rw-r--", b"a b"),
            ("-rw-r-----", b"x"),
        ]


def test_a_clones_token_stops_the_build(busybox):
    run("git", "init", "-q")
    run("git", "config", "http.extraheader", "AUTHORIZATION: basic eC1hY2Nlc3MtdG9rZW46aHVzaA==")
    write("Dockerfile", f"FROM {busybox}\nCOPY . /app")
    assert "is not in git: .git/config" in imgbuild("build", "--file=Dockerfile", "--engine=builtin", status=2).stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('ENV T="${TOKEN:?missing}"', "Dockerfile:2:1: TOKEN has no value: missing"),
        ("COPY private /app/", "because .dockerignore lists it"),
        ("COPY [a /app/", "Dockerfile:2:1:"),
        (f"ADD --checksum=sha256:{'0' * 64} --chown=7 http://127.0.0.1:9/a /a", "--chown is left out"),
        ("FROM scratch AS f\nRUN true\nFROM @\nCOPY --from=f / /", "a stage from scratch has no shell"),
    ],
)
def test_what_docker_rejects_or_we_cannot_match_stops_at_its_line(busybox, text, words):
    write(".dockerignore", write("private", "").name)
    write("Dockerfile", f"FROM @\n{text}".replace("@", busybox))
    assert words in imgbuild("build", "--file=Dockerfile", "--engine=builtin", status=2).stderr


def test_a_stage_is_chosen_by_architecture_and_a_profile_sees_arguments(busybox):
    stages = "".join(f"FROM {busybox} AS base{name}\nENV CHOSEN=x{name}\n" for name in ("", "amd64", "arm64"))
    text = """
        FROM base${TARGETARCH}
        RUN echo 'echo $X $CHOSEN >/seen' >/etc/profile.d/see.sh
        SHELL ["/bin/sh", "-lc"]
        ARG X=1
        RUN rm /etc/profile.d/see.sh
    """
    write("Dockerfile", stages + text)
    [built] = imgbuild_json("build", "--file=Dockerfile", "--engine=builtin", "--format=sqsh")
    assert run("unsquashfs", "-cat", built["sqsh"], "seen").stdout == f"1 x{native().architecture}\n"
