"""Images in a registry, for the tests of locks and matrices."""

import json
import os

import pytest

from testbed.bases import derive, publish
from testbed.machine import imgbuild, run

OCI = "org.opencontainers.image."
WITH_REMOTE_CACHE = ["docker", pytest.param("buildah", marks=pytest.mark.heavy)]
each_engine = pytest.mark.parametrize("engine", [*WITH_REMOTE_CACHE, "builtin"])


def matrix(*options, **more):
    [line] = imgbuild("matrix", *options, **more).stdout.splitlines()
    return [entry["variant"] for entry in json.loads(line)["include"]]


def unique():
    return os.urandom(4).hex()


def remote(image, *options):
    return json.loads(run("skopeo", "inspect", "--tls-verify=false", *options, f"docker://{image}").stdout)


def move(tag, busybox, registry, text):
    """Point a tag in the registry at a new image."""
    made = publish(derive(f"moving-{unique()}", f"FROM {busybox}\nRUN {text}"), registry)
    run("skopeo", "copy", "--src-tls-verify=false", "--dest-tls-verify=false", f"docker://{made}", f"docker://{tag}")
