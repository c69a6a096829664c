"""A Dockerfile and a definition file mean the same. Each is built by its own tool, without imgbuild."""

import hashlib
import io
import json
import lzma
import re
import zipfile

import pytest

from testbed.bases import docker_build
from testbed.layouts import entry, tar
from testbed.machine import imgbuild, imgbuild_json, new_directory, run, write
from testbed.runtimes import apptainer, docker_config, docker_run, listing, mounted, parse_env
from testbed.services import serving

TRICKY = "%post\nBootstrap: x\nEOF\n# note\n\n{{ name }} ${HOME} `id` 'é' \\\n"
VALUES = {
    "SPACES": "-O2  -g",
    "QUOTES": 'say "hi", it\'s fine',
    "WRAPPED": '"wrapped"',
    "DOLLAR": "$ORIGIN/lib",
    "BRACES": "x${HOST_ONLY}y{{ z }}",
    "TICK": "`id`",
    "SLASH": "a\\b\\",
    "EMPTY": "",
    "ACCENTS": "é✓",
}
RECIPE = """
name: every
base: BASE
steps:
  - packages: {apt: [hello], dnf: [other]}
  - fetch: {url: "URL/src.tar.xz", sha256: SHA0, to: /opt/src, unpack: true, strip: 1}
  - fetch: {url: "URL/data.zip", sha256: SHA1, to: /opt/src/data, unpack: true}
  - fetch: {url: "URL/tool", sha256: SHA2, to: /opt/bin/, mode: 750}
  - workdir: /opt/it's a $dir
  - copy: {from: conf/, to: conf/}
  - copy: {from: conf/one.ini, to: /etc}
  - file: {path: tricky, content: TRICKY, mode: 0600}
  - env: VALUES
  - env: {PATH: {prepend: /opt/bin, append: /opt/last}, LD_LIBRARY_PATH: {prepend: /opt/lib}}
  - run: cd /opt && export LEAK=1
  - run: |
      pwd >where; echo "$SPACES ${LEAK-no leak}" >seen
      items=(a b); echo ${#items[@]} {{ x }} {%s} >>seen
      cat >here <<'END'
      %post
      Bootstrap: x

      # note
      END
  - run: echo never >never
    when: variant == "other"
  - use: made
    with: {word: hi}
  - alias: {greet: "printf '[%s]' 'to you'"}
  - labels: {org.example.note: "a $b {{ c }} \\"d\\""}
  - run: useradd --create-home --uid 1457 ada && echo 'export FROM_BASHRC=yes' >>/home/ada/.bashrc
  - user: ada
  - workdir: /srv/ada
  - run: echo "$(id -u) $HOME $(greet me)" >mine
entrypoint: [printf, "<%s>"]
cmd: [a b, $c]
"""
BLOCK = """
params: {word: {}}
build:
  - run: mkdir -p /opt/made && echo ${{ params.word }} >/opt/made/word && ln -s word /opt/made/link && touch /litter
outputs: [/opt/made]
"""
# What each builder or runtime keeps for itself, and files that record when they were written.
NOT_COMPARED = (
    *(".singularity.d", "singularity", "environment", ".run", ".exec", ".shell", ".test", ".dockerenv"),
    *("dev", "run", "etc/hosts", "etc/hostname", "etc/resolv.conf", "etc/mtab", "var/log", "var/cache"),
)


def downloads():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("table.csv", "1,2")
    source = tar(["src-1/", "src-1/.hidden=h", entry("src-1/configure=#!", mode=0o755, uid=99), "src-1/l -> configure"])
    return {"/src.tar.xz": lzma.compress(source), "/data.zip": archive.getvalue(), "/tool": b"#!/bin/sh\n"}


@pytest.fixture(scope="module")
def built(remote_debian):
    directory, files = new_directory("formats"), downloads()
    write(directory / "blocks/made.yaml", BLOCK)
    write(directory / "conf/one.ini", "1", 0o600)
    write(directory / "conf/deep er/run.sh", "#!", 0o700)
    (directory / "conf/empty").mkdir()
    (directory / "conf/dangling").symlink_to("../nowhere")
    with serving(files) as server:
        text = RECIPE.replace("BASE", remote_debian).replace("URL", f"http://{server.address}")
        text = text.replace("TRICKY", json.dumps(TRICKY)).replace("VALUES", json.dumps(VALUES))
        for number, data in enumerate(files.values()):
            text = text.replace(f"SHA{number}", hashlib.sha256(data).hexdigest())
        write(directory / "imgbuild.yaml", text)
        imgbuild("generate", cwd=directory)
        context = directory / "images/latest"
        image = docker_build(context, "localhost/every:plain")
        sif = directory / "every.sif"
        run("apptainer", "build", "--fakeroot", "--no-https", sif, "Singularity.def", cwd=context, user=True)
        [ours] = imgbuild_json("build", "--engine", "docker", cwd=directory)
    return image, sif, files_of(image), files_of(ours["image"])


def files_of(image):
    container, directory = run("docker", "create", image).stdout.strip(), new_directory("exported")
    run("docker", "export", "--output", directory / "root.tar", container)
    run("docker", "rm", container)
    (directory / "root").mkdir()
    run("tar", "-C", directory / "root", "-xpf", directory / "root.tar", "--numeric-owner")
    return listing(directory / "root", owners=True)


def comparable(files):
    """Without groups, which Apptainer drops when it unpacks a base."""
    return {
        path: facts[:3]
        for path, facts in files.items()
        if not any(f"{path}/".startswith(f"{n}/") for n in NOT_COMPARED)
    }


def test_both_have_the_same_files(built):
    _, sif, from_dockerfile, _ = built
    with mounted(sif) as root:
        ours, theirs = comparable(from_dockerfile), comparable(listing(root, owners=True))
    assert [path for path in sorted({*ours, *theirs}) if ours.get(path) != theirs.get(path)] == []


def test_imgbuilds_own_build_has_those_files_too(built):
    plain, private = map(comparable, built[2:])
    differing = {path for path in {*plain, *private} if plain.get(path) != private.get(path)}
    # `build` records the recipe, and leaves the comments out of its own scripts.
    assert {path for path in differing if not re.fullmatch(r"\.imgbuild/([\w-]+\.sh|recipe\.json)", path)} == {
        "etc/profile.d/00-imgbuild.sh"
    }


def test_the_files_are_those_that_the_recipe_asks_for(built):
    files = {path: facts[:3] for path, facts in built[2].items()}
    work = "opt/it's a $dir"
    expected = {
        "opt/src/configure": ("-rwxr-xr-x", b"#!", 0),
        "opt/src/.hidden": ("-rw-r--r--", b"h", 0),
        "opt/src/l": ("lrwxrwxrwx", "configure", 0),
        "opt/bin/tool": ("-rwxr-x---", b"#!/bin/sh\n", 0),
        "etc/one.ini": ("-rw-r--r--", b"1", 0),
        f"{work}/conf/deep er/run.sh": ("-rwxr-xr-x", b"#!", 0),
        f"{work}/conf/empty": ("drwxr-xr-x", None, 0),
        f"{work}/conf/dangling": ("lrwxrwxrwx", "../nowhere", 0),
        f"{work}/tricky": ("-rw-------", TRICKY.encode(), 0),
        f"{work}/where": ("-rw-r--r--", f"/{work}\n".encode(), 0),
        f"{work}/seen": ("-rw-r--r--", b"-O2  -g no leak\n2 {{ x }} {%s}\n", 0),
        f"{work}/here": ("-rw-r--r--", b"%post\nBootstrap: x\n\n# note\n", 0),
        "opt/made/word": ("-rw-r--r--", b"hi\n", 0),
        "srv/ada/mine": ("-rw-r--r--", b"1457 /home/ada [to you][me]\n", 1457),
    }
    assert {path: files.get(path) for path in expected} == expected
    assert files["opt/src/data/table.csv"][1] == b"1,2" and "usr/bin/hello" in files
    assert not {"litter", f"{work}/never", "usr/bin/curl", "usr/bin/xz"} & set(files)
    assert not [path for path in files if path.startswith("var/lib/apt/lists/")]


def test_both_have_the_same_environment(built):
    image, sif, *_ = built
    # Plain Docker gives what .bashrc sets to shells only, as the Dockerfile's header says.
    docker = parse_env(docker_run(image, "-lc", "env -0", options=["--entrypoint", "sh"]).stdout)
    found = parse_env(apptainer("exec", sif, "env", "-0").stdout)
    found["LD_LIBRARY_PATH"] = found["LD_LIBRARY_PATH"].removesuffix(":/.singularity.d/libs")
    path = "/opt/imgbuild/bin:/opt/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/last"
    expected = {**VALUES, "PATH": path, "LD_LIBRARY_PATH": "/opt/lib", "FROM_BASHRC": "yes"}
    assert {name: docker.get(name) for name in expected} == {name: found.get(name) for name in expected} == expected
    assert all(docker[name] == found.get(name) for name in docker.keys() - {"HOME", "HOSTNAME", "PWD"})


def test_both_start_the_same_way_and_have_the_same_labels(built):
    image, sif, *_ = built
    assert docker_run(image).stdout == apptainer("run", sif).stdout == "<a b><$c>"
    assert docker_run(image, "$(id)", "").stdout == apptainer("run", sif, "$(id)", "").stdout == "<$(id)><>"
    labels = json.loads(run("apptainer", "inspect", "--json", sif).stdout)["data"]["attributes"]["labels"]
    assert docker_config(image)["Labels"]["org.example.note"] == labels["org.example.note"] == 'a $b {{ c }} "d"'
