"""Random contexts and Dockerfiles give the built-in engine Docker's image, or both refuse them."""

import bz2
import gzip
import lzma
import os
import posixpath
import random
import stat
from pathlib import Path

import pytest
import zstandard

from imgbuild import open_source
from imgbuild.oci.layer import read_layer
from imgbuild.oci.merge import Tree
from imgbuild.oci.platform import native
from testbed.layouts import entry, tar
from testbed.machine import TOOLS, imgbuild, imgbuild_json, in_process, new_directory, run, write
from testbed.runtimes import listing, mounted
from testbed.services import docker_daemon

pytestmark = pytest.mark.usefixtures("work")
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
        self.random, self.paths = random.Random(seed), []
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
                write(path, str(path), self.pick([0o644, 0o664, 0o600, 0o755, 0o775, 0o444, 0o4755]))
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
            if not (inner := posixpath.join(path, os.fsdecode(name))).startswith(OURS):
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


def differences(seed):
    shown = Case(seed).write(BASE)
    theirs = run("docker", "build", "--quiet", ".", env={"DOCKER_BUILDKIT": "1"}, status=None)
    ours = in_process("build", "--file=Dockerfile", "--engine=builtin", "--image=localhost/like", status=None)
    if theirs.returncode or ours.returncode:
        # Docker refuses a pattern that matches nothing in a directory, unless another line takes a file from there.
        is_empty = "failed to solve: lstat" in theirs.stderr and "matches nothing" in ours.stderr
        is_like_a_url = "can't be a git ref" in theirs.stderr  # It takes a path that ends in .git for a repository.
        is_same = theirs.returncode and (ours.returncode or is_empty or is_like_a_url)
        return None if is_same else f"{shown}Docker: {theirs.stderr[-300:]}\nimgbuild: {ours.stderr[-500:]}"
    right, found = facts(f"docker-daemon:{theirs.stdout.strip()}"), facts("builtin:localhost/like:latest")
    run("docker", "rmi", theirs.stdout.strip(), status=None)
    wrong = [
        f"{key}: {found.get(key)}, not {right.get(key)}" for key in right | found if right.get(key) != found.get(key)
    ]
    return shown + "\n".join(wrong) if wrong else None


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.heavy) for n in range(25, 2000, 25))])
def test_the_same_image_or_a_refusal_by_both(newer_docker, first, work, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", newer_docker["DOCKER_HOST"])
    wrong = []
    for seed in range(first, first + 25):
        (context := work / f"context-{seed}").mkdir()
        monkeypatch.chdir(context)
        if found := differences(seed):
            wrong.append(f"seed {seed}:\n{found}")
    assert not wrong, "\n\n".join(wrong)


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
        ("FROM scratch AS f\nRUN true\nFROM @\nCOPY --from=f / /", "a stage from scratch has no shell"),
    ],
)
def test_what_docker_rejects_stops_at_its_line(busybox, text, words):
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
