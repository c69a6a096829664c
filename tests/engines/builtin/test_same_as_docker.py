"""The built-in engine, run by a user without subordinate ids, makes the image that Docker makes."""

import contextlib
import hashlib
import os
import shlex

import pytest
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from testbed.layouts import entry, tar
from testbed.login_node import build, differences, into_docker, without_overlays
from testbed.machine import LOGIN_USER, imgbuild, imgbuild_json, new_directory, run, write
from testbed.runtimes import docker_config, docker_files, mounted
from testbed.services import serving

EVERY_STEP = """
name: every
base: BASE
stages:
  made:
    steps:
      - run: |
          mkdir -p /out/deep/er /out/private /pick && cd /out
          echo a >deep/a && ln deep/a deep/b && ln -s a deep/l && echo x >private/x
          chown -hR 1457:50 deep && chmod 700 private && chmod 2775 deep/er
          echo 1 >/pick/one.so; echo 2 >/pick/two.so; echo 3 >/pick/three.txt; ln -s one.so /pick/link
steps:
  - packages: [cron, sudo, openssh-client, libcap2-bin, attr]
  - fetch: {url: "URL/src.tar", sha256: SHA, to: /opt/src, unpack: true, strip: 1}
  - fetch: {url: "URL/src.tar", sha256: SHA, to: /opt/bin/, mode: 750}
  - run: |
      useradd --create-home --uid 1457 --groups staff ada && useradd --uid 70000 far
      echo 'ada ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/ada && echo 'export FROM_BASHRC=yes' >>/home/ada/.bashrc
      mkdir /data /shared && chown ada:staff /data && chgrp staff /shared && chmod 2777 /shared && cd /data
      for name in appended edited moved copied linked replaced again locked; do echo a >$name; done
      ln -s /data/copied absolute && ln -s moved relative && chown -h far:ada * && chmod 000 locked
      mknod null c 1 3 && mkfifo fifo && mkdir -p gone/inner closed && touch gone/inner/old closed/in
      chmod 000 closed && cp /bin/true capable && setcap cap_net_raw+ep capable
      setfattr -n user.note -v kept appended
      cp /bin/id setuid && chown far setuid && chmod 4755 setuid && cp -p setuid written && cp -p setuid cleared
  - workdir: /data
  - run: |
      echo b >>appended && sed -i s/a/b/ edited && mv moved relative capable /shared && cp -a copied kept
      cp copied plain && ln linked second && rm replaced && echo new >replaced && chown root: again
      echo >>written && echo >>cleared && chmod u-s cleared
      chown 5:6 absolute && rm -r gone && mkdir gone && touch gone/new /shared/by-root
      su ada -c 'touch /shared/by-su && mkdir ~/made && ln -s made ~/link && id >~/id'
      tar -cf - kept absolute | tar -xf - -C /opt && stat -c '%n %u %g %a' * >/listing && ./setuid -u >/effective
      wc -c </run/secrets/key >/secret-size && echo "$HOME $(umask)" >/settings
  - copy: {from: conf/, to: "/opt/it's a $dir/"}
  - copy: {from: conf/, to: /home/ada/deep/conf, owner: ada, mode: 750}
  - copy: {from: conf/one.ini, to: /lib, owner: "7"}
  - copy: {stage: made, from: /out, to: /out}
  - copy: {stage: made, from: /out/deep, to: /data, owner: "far:staff"}
  - copy: {stage: made, from: /pick/*.so, to: /picked/}
  - copy: {stage: made, from: /pick/link, to: /picked/followed}
  - file: {path: note, content: "é\\n", mode: 0600}
  - env: {PATH: {prepend: /opt/bin, append: /opt/last}, NEW: {append: /x}, ODD: 'a "b" $c'}
  - use: word
  - alias: {greet: "echo hello"}
  - labels: {org.example.note: "a $b"}
  - user: ada
  - workdir: /srv/ada
  - run: |
      echo "$(id) $HOME $(greet me) $ODD $NEW" >mine && mkdir -p d/e && ln -s d l && touch /shared/by-ada
      sudo touch by-sudo && cp -p /data/kept preserved 2>/dev/null || :
      for refused in 'touch /refused' 'test -w /etc' 'chown root mine' 'chmod 777 /etc' 'tee -a /listing'; do
        $refused </dev/null 2>/dev/null || echo "$refused" >>refusals
      done
entrypoint: [printf, "<%s>"]
cmd: [a b, $c]
checks: [{run: echo $(id -un) $FROM_BASHRC $PWD, expect: ada yes /srv/ada}]
"""
BLOCK = "build:\n  - run: mkdir /opt/word && echo hi >/opt/word/w && touch /litter\noutputs: [/opt/word]"
machines = pytest.mark.parametrize(
    "scratch", ["with overlays", pytest.param("without overlays", marks=pytest.mark.heavy)], indirect=True
)


@pytest.fixture(scope="module")
def scratch(request, machine):
    with without_overlays() if request.param == "without overlays" else contextlib.nullcontext() as directory:
        cache = new_directory("cache") / "own"
        yield {"IMGBUILD_CACHE": cache} | ({"IMGBUILD_SCRATCH": directory} if directory else {})


@pytest.fixture(scope="module")
def project(remote_debian):
    directory = new_directory("every")
    write(directory / "blocks/word.yaml", BLOCK)
    write(directory / "conf/one.ini", "1")
    write(directory / "conf/deep er/run.sh", "#!", 0o755)
    (directory / "conf/empty").mkdir()
    (directory / "conf/dangling").symlink_to("../nowhere")
    archive = tar(["src-1/", entry("src-1/configure=#!", mode=0o755, uid=99), "src-1/l -> configure"])
    options = ["--secret", f"id=key,src={write(directory / 'key', 'word')}"]
    with serving({"/src.tar": archive}) as server:
        text = EVERY_STEP.replace("BASE", remote_debian).replace("URL", f"http://{server.address}")
        write(directory / "imgbuild.yaml", text.replace("SHA", hashlib.sha256(archive).hexdigest()))
        [built] = imgbuild_json("build", "--engine", "docker", *options, cwd=directory)
        yield directory, options, built["image"]


@machines
def test_every_kind_of_step(project, scratch):
    directory, options, by_docker = project
    said = build(*options, "--format", "sqsh", "--keep-owners", cwd=directory, env=scratch).stderr
    assert ("without overlays" in said) == ("IMGBUILD_SCRATCH" in scratch)
    assert said.count("warning") == 1 and "cannot read or run /opt/bin/src.tar\n" in said
    ours = into_docker("localhost/every:latest", scratch["IMGBUILD_CACHE"])
    assert not (found := differences(ours, by_docker)), found

    files = docker_files(ours)
    owners = {path: files[path][2:4] for path in ("etc/shadow", "data/edited", "shared/by-su", "srv/ada/by-sudo")}
    assert list(owners.values()) == [(0, 42), (70000, 1457), (1457, 50), (0, 0)]
    assert files["shared/capable"][5] and files["srv/ada/refusals"][4].count(b"\n") == 5
    with mounted(directory / "out/every-latest.sqsh") as root:
        assert run("getfattr", "--only-values", "-n", "user.note", root / "data/appended").stdout == "kept"
        names = (os.listxattr(path, follow_symlinks=False) for path in root.rglob("*"))
        assert {name for found in names for name in found} == {"user.note", "security.capability"}

    configs = [{key: value for key, value in docker_config(name).items() if value} for name in (ours, by_docker)]
    for config in configs:
        config.pop("Image", None)
        config.pop("ArgsEscaped", None)  # It means something only on Windows.
        del config["Labels"]["org.opencontainers.image.created"]
    assert configs[0] == configs[1]


NAMES = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join)
OPERATIONS = [
    *("mkdir -p {0}", "mkdir -p {0} && echo {n} >{0}/b", "echo {n} >>{0}", "rm -rf {0}", "rm -rf {0} && mkdir {0}"),
    *("mv {0} {1}", "ln {0} {1}", "ln -s /t/{0} {1}", "ln -s {0} {1}", "cp -a {0} {1}", "sed -i s/^/x/ {0}"),
    *("chown {n}:7 {0}", "chown -hR 3:{n} {0}", "chmod 2750 {0}", "chmod 500 {0}"),
]
OPERATION = st.builds(
    lambda text, one, other, number: text.format(one, other, n=number),
    *(st.sampled_from(OPERATIONS), NAMES, NAMES, st.integers(1, 9)),
)
# Many histories share one build, each in a directory of its own.
HISTORIES = st.lists(
    st.lists(st.lists(OPERATION, min_size=4, max_size=4), min_size=4, max_size=4), min_size=12, max_size=12
)


@machines
@pytest.mark.heavy
def test_any_steps_that_make_move_link_and_delete_files(remote_debian, scratch, work):
    @given(HISTORIES)
    @settings(max_examples=3, phases=[Phase.generate])
    def compare(histories):
        start = "mkdir -p a/b c && echo 0 >b && echo 1 >a/a && ln a/a c/a && echo 2 >a/b/c"
        steps = [{"run": "\n".join(f"mkdir -p /t/{n} && cd /t/{n} && {start}" for n in range(len(histories)))}]
        for step in zip(*histories, strict=True):
            scripts = ("; ".join(found).replace("/t/", f"/t/{n}/") for n, found in enumerate(step))
            lines = (f"cd /t/{n} && sh -c {shlex.quote(script)} 2>/dev/null || :" for n, script in enumerate(scripts))
            steps.append({"run": "\n".join(lines)})
        write("imgbuild.yaml", yaml.safe_dump({"name": "any", "base": remote_debian, "steps": steps, "bake": False}))
        [by_docker] = imgbuild_json("build", "--engine", "docker")
        build(env=scratch)
        ours = into_docker("localhost/any:latest", scratch["IMGBUILD_CACHE"])
        assert not (found := differences(ours, by_docker["image"])), found

    compare()


def test_what_a_base_holds_survives_the_steps_that_touch_it(project, registry, work):
    *_, by_docker = project
    run("docker", "tag", by_docker, base := f"{registry}/every:1")
    run("docker", "push", base)
    script = "cd /shared && mv capable relative /data && chmod 640 moved /data/null && ls -ln /data >/listing-owners"
    write("imgbuild.yaml", f"name: on\nbase: {base}\nentrypoint: keep\nsteps: [run: '{script}; rm /listing-*']")
    [built] = imgbuild_json("build", "--engine", "docker")
    build()
    assert not (found := differences(ours := into_docker("localhost/on:latest"), built["image"])), found
    keys = ("User", "WorkingDir", "Entrypoint", "Cmd", "Env")
    assert [docker_config(ours)[key] for key in keys] == [docker_config(built["image"])[key] for key in keys]
    assert imgbuild("doctor", "builtin:localhost/on:latest", user=LOGIN_USER).stdout
