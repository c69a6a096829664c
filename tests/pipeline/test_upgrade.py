"""An upgrade of imgbuild rebuilds only what it changes, and leaves lock files valid. An edited copy stands in."""

import json
import re
import shutil
from pathlib import Path

import pytest

from testbed.machine import CHECKOUT, imgbuild, imgbuild_json, run, write
from testbed.published import matrix, unique

pytestmark = pytest.mark.usefixtures("work")
STEPS = "[use: cluster-defaults, run: 'echo export A=1 >/root/.profile', alias: {go: ls}]"


@pytest.fixture
def upgrade(work):
    """Gives `upgrade(glob, edit)`: the variables that select an imgbuild whose files have those edits."""
    for name in ("builder", "recipes"):
        shutil.copytree(CHECKOUT / name, work / "newer" / name)

    def edited(pattern, edit):
        paths = list((work / "newer").glob(pattern))
        assert paths
        for path in paths:
            path.write_text(edit(path.read_text()))
        return {"PYTHONPATH": work / "newer/builder"}

    return edited


def with_comments(text):
    return re.sub(r"(?m)^ *# (?!shellcheck).*", r"\g<0> Reworded.", text) + "\n# One more.\n"


def layers(built):
    return json.loads(run("docker", "inspect", built["image"]).stdout)[0]["RootFS"]["Layers"]


def test_edited_comments_rebuild_and_publish_nothing(remote_busybox, registry, upgrade):
    write("imgbuild.yaml", f"name: app\nbase: {remote_busybox}\nsteps: {STEPS}")
    naming = ["--image", f"{registry}/upgraded-{unique()}"]
    build = ["build", *naming, "--engine", "docker"]
    before = layers(*imgbuild_json(*build, "--push"))
    upgrade("recipes/blocks/*.yaml", lambda text: f"# A new first line.\n{text}")
    newer = upgrade("builder/imgbuild/**/*.sh", with_comments)
    assert matrix("--changed", *naming, env=newer) == []
    assert layers(*imgbuild_json(*build, env=newer)) == before

    # New code in the helper that starts each step, or in one that this recipe does not use, changes no layer.
    upgrade("builder/imgbuild/render/helpers/step.sh", lambda text: text.replace("\n", "\n: new\n", 1))
    upgrade("builder/imgbuild/render/helpers/fetch.sh", lambda text: f"{text}: new\n")
    assert matrix("--changed", *naming, env=newer) == []
    assert layers(*imgbuild_json(*build, env=newer)) == before

    # New code for baking changes the image, but none of the recipe's own steps runs again.
    upgrade("builder/imgbuild/environment/scripts/bake.sh", lambda text: f"{text}: new\n")
    assert matrix("--changed", *naming, env=newer) == ["latest"]
    after = layers(*imgbuild_json(*build, env=newer))
    assert after[:-3] == before[:-3] and after[-3] != before[-3]


def test_a_lock_tells_an_upgrade_from_the_users_change(remote_busybox, upgrade):
    recipe = write("imgbuild.yaml", f"name: app\nbase: {remote_busybox}\nsteps: {STEPS}")
    imgbuild("lock", "--engine", "docker")
    assert json.loads(Path("imgbuild.lock").read_text())["version"] == 4
    build = ["build", "--locked", "--engine", "docker"]
    more = "\nsteps:\n  - file: {path: /etc/profile.d/new.sh, content: export NEW=1}\n"
    newer = upgrade("recipes/blocks/cluster-defaults.yaml", lambda text: text.replace("\nsteps:\n", more))
    said = imgbuild(*build, env=newer).stderr
    assert "An upgrade of imgbuild has changed latest" in said and "now differ in NEW" in said

    write(recipe, recipe.read_text().replace("go: ls", "go: cat"))
    for env in (newer, {}):
        assert "latest has changed since" in imgbuild(*build, env=env, status=1).stderr
