"""spython as an outside judge of our definition files and our SIFs."""

import os
import re
from pathlib import Path

import pytest
from spython.main import Client
from spython.main.parse.parsers import SingularityParser

from testbed.machine import CHECKOUT, TOOLS, imgbuild, write

pytestmark = pytest.mark.usefixtures("work")


def test_it_parses_every_bundled_definition():
    for recipe in CHECKOUT.glob("recipes/*.yaml"):
        imgbuild("generate", "--recipe", recipe)
    definitions = list(Path("images").glob("*/*.def"))
    assert len(definitions) == len(list(CHECKOUT.glob("images/*/Dockerfile")))
    for path in definitions:
        stages = list(SingularityParser(str(path)).recipe.values())
        assert len(stages) == len(re.findall("(?m)^Bootstrap: ", path.read_text())), path
        assert stages[-1].fromHeader and stages[-1].install and stages[-1].cmd, path


def test_its_client_runs_and_inspects_our_sif(small, monkeypatch):
    write("singularity", f'#!/bin/sh\nexec {TOOLS}/bin/apptainer --silent "$@"\n', 0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    options, sif = ["--userns", "--cleanenv"], str(small["sif"])
    assert Client.execute(sif, ["sh", "-c", "echo $B"], options=options) == "image\n"
    assert Client.run(sif, ["echo", "as given"], options=options) == "as given"
    assert Client.inspect(sif)["attributes"]["labels"]["imgbuild.writable"] == "/kit/cache"
