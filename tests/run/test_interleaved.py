"""Whatever has happened in two projects of one name, `run` gives what a build with empty caches gives."""

import os
import random
from pathlib import Path

import pytest

from testbed.layouts import layout
from testbed.machine import imgbuild, in_process, new_directory, run, write

RECIPE = """
name: twin
base: BASE
stages:
  made: {steps: [copy: {from: input, to: /}, run: cat /input /base >/made]}
steps:
  - git: {url: ../library, to: /library}
  - copy: {stage: made, from: /made, to: /}
  - copy: {from: src, to: /app}
  - run: echo WORD >/word
  - labels: {imgbuild.writable: /app}
"""
SHOW = ["sh", "-c", "cat /base /made /word /library/file; cd /app && ls -l | cut -c1-10 && grep -r . . | sort"]
GIT = ["git", "-c", "user.name=Test", "-c", "user.email=test@localhost"]


class World:
    def __init__(self, seed, root, base):
        self.random, self._root, self.base, self.history = random.Random(seed), root, base, []
        self.env = self.empty_caches()

    def word(self):
        return self.random.choice(["one", "two", "six"])  # Of one size, and often one that has been there before.

    def empty_caches(self):
        return {"IMGBUILD_CACHE": new_directory("cache"), "IMGBUILD_SCRATCH": new_directory("scratch")}

    def edit(self):
        path = write(
            self.random.choice(["input", "src/a", "src/b"]), f"{self.word()}\n", self.random.choice([0o644, 0o755])
        )
        os.utime(path, (0, 1_700_000_000))

    def delete(self):
        Path("src/b").unlink(missing_ok=True)

    def edit_recipe(self):
        write("imgbuild.yaml", RECIPE.replace("BASE", self.base).replace("WORD", self.word()))

    def commit(self):
        run("git", "add", "--all")
        run(*GIT, "commit", "--allow-empty", "--message=edit")
        run("git", "branch", "--force", self.word())

    def check_out(self):
        branches = run("git", "branch", "--format=%(refname:short)", "--list", "???").stdout.split()
        run("git", "checkout", "--force", "--detach", self.random.choice(branches))

    def commit_to_library(self):
        write("../library/file", f"{self.word()}\n")
        run("git", "-C", "../library", "add", "file")
        run(*GIT, "-C", "../library", "commit", "--allow-empty", "--message=edit")

    def move_tag(self):
        image = layout(
            new_directory("base") / "image", [self._root, [f"base={self.word()}"]], {"Env": ["PATH=/usr/bin:/bin"]}
        )
        run("skopeo", "copy", "--dest-tls-verify=false", f"oci:{image}", f"docker://{self.base}")

    def lock(self):
        in_process("lock", "--bases-only", env=self.random.choice([self.env, self.empty_caches()]))

    def prune(self):
        in_process("cache", "prune", f"--keep={self.random.choice(['0', '1MB', '2MB'])}", env=self.env)

    def build(self):
        in_process("build", "--engine=builtin", env=self.env)

    def run(self):
        """Without a lock, a base that is here already is used until --pull, as the manual says."""
        options = ["--engine=builtin", "--runtime=namespace", *["--pull"] * (not Path("imgbuild.lock").exists()), "--"]
        ours, right = (imgbuild("run", *options, *SHOW, env=env).stdout for env in (self.env, self.empty_caches()))
        assert ours == right, self.history


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.heavy) for seed in range(1, 12))])
def test_any_order_of_edits_checkouts_moved_tags_locks_and_prunes(busybox_root, registry, work, monkeypatch, seed):
    root = run("tar", "-C", busybox_root, "-cf", "-", ".", text=False).stdout
    world = World(seed, root, f"{registry}/interleaved:{seed}")
    run("git", "init", "library")
    world.move_tag()
    for name in "ab":
        write(f"{name}/input", name)
        write(f"{name}/src/a", name)
        monkeypatch.chdir(work / name)
        run("git", "init")
        for act in (world.commit_to_library, world.edit_recipe, *[world.lock] * (name == "a"), world.commit):
            act()
        monkeypatch.chdir(work)
    changes = "edit edit edit delete edit_recipe commit check_out check_out commit_to_library move_tag lock prune build"
    for _ in range(20 if seed else 5):
        for act in [*world.random.choices(changes.split(), k=world.random.randint(1, 4)), "run"]:
            monkeypatch.chdir(work / (project := world.random.choice("ab")))
            world.history.append(f"{project}: {act}")
            getattr(world, act)()
