"""`imgbuild init` without a file to read."""

from pathlib import Path

import pytest

from testbed.machine import imgbuild, write

pytestmark = pytest.mark.usefixtures("work")


def test_init_points_editors_to_the_schema():
    imgbuild("init")
    named = Path("imgbuild.yaml").read_text().splitlines()[0].partition("yaml-language-server: $schema=")[2]
    assert Path(named).read_text() == imgbuild("schema").stdout


def test_init_overwrites_nothing():
    imgbuild("init")
    assert imgbuild("list").stdout == "latest\n"
    write("imgbuild.yaml", "mine")
    assert "exists already" in imgbuild("init", status=2).stderr
    assert Path("imgbuild.yaml").read_text() == "mine"
