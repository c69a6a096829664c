"""Rebuilds an image's config from `inspect`, since Docker and podman do not return the original."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from imgbuild.oci.image import Config, config_from_document, timestamp

BUILD_ONLY_KEYS = ("Hostname", "Image")


def described_config(found: Mapping[str, Any], history: Sequence[Mapping[str, Any]]) -> Config:
    """`found` is what `inspect` prints."""
    settings = found.get("Config") or {}
    settings = {**settings, "Healthcheck": settings.get("Healthcheck") or found.get("Healthcheck")}
    document = {
        "architecture": found.get("Architecture"),
        "variant": found.get("Variant"),
        "os": "linux",
        "author": found.get("Author"),
        "created": found.get("Created"),
        "config": {key: value for key, value in sorted(settings.items()) if value and key not in BUILD_ONLY_KEYS},
        "rootfs": {"type": "layers", "diff_ids": found["RootFS"].get("Layers") or []},
        "history": history,
    }
    config = config_from_document({key: value for key, value in document.items() if value})
    return replace(config, digest="sha256:" + found["Id"].removeprefix("sha256:"))


def docker_history(steps: Sequence[Mapping[str, Any]], layers: int) -> list[dict[str, Any]]:
    """Docker lists the last step first, and gives the size 0 both to an empty layer and to a step without one."""

    def likelihood(number: int) -> tuple[bool, bool, bool]:
        text = steps[number]["CreatedBy"]
        writes = re.match(r"(.*#\(nop\) +)?(COPY|ADD) |RUN |(/bin/sh -c |\|\d+ )(?!#\(nop\))", text)
        return steps[number]["Size"] > 0, bool(writes), "WORKDIR" in text and text != "WORKDIR /"

    with_layer = set(sorted(range(len(steps)), key=likelihood, reverse=True)[:layers])
    return [
        {"created": timestamp(max(step["Created"], 0)), "created_by": step["CreatedBy"]}
        | ({} if number in with_layer else {"empty_layer": True})
        for number, step in reversed(list(enumerate(steps)))
    ]
