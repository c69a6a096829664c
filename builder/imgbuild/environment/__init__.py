"""Baking: capturing what a shell's start-up files set, and writing the files that replay it on every runtime.

The work is done by the shell scripts in `scripts/`, inside the image and as its last build step, so that
generated files need no imgbuild. `bake.sh` is the place to start reading.
"""

import re
from pathlib import Path

SCRIPTS = Path(__file__).with_name("scripts")
# The ones that go into every image.
BAKING_SCRIPTS = tuple(path for path in sorted(SCRIPTS.glob("*.sh")) if path.name != "survey.sh")
HOME = "/.imgbuild"  # Where the scripts live in an image.
ALIAS_DIRECTORY = "/opt/imgbuild/bin"
ENTRYPOINT_COMMAND = f"{ALIAS_DIRECTORY}/entrypoint"  # Starts the entrypoint that was removed.
ENTRYPOINT_LABEL = "imgbuild.adapted-entrypoint"  # The one that `adapt` removed, as JSON.
MOVED = "/opt/imgbuild/moved"  # Has copies of what a job would not see, each under its old path.
HOME_SETTINGS = f"{HOME}/home"  # What each job's home starts with.
HOME_LABEL = "imgbuild.home"  # A digest of that.
GLVND_DIRECTORY = f"{HOME}/glvnd"
# Apptainer chooses HOME itself, and the other two cannot be assigned in its shell.
APPTAINER_KEEPS = ("HOME", "UID", "GID")
# Names the variables whose directories the image moves to a private place for each user.
PER_USER = "IMGBUILD_PER_USER"
# Unset: the image's ENV did not arrive. "declared": it did. "baked": it holds the baked values too.
MARKER = "IMGBUILD_ENV"


def without_comments(script: Path) -> bytes:
    """Return one of our scripts as `build` puts it into images, so that editing a comment changes no image."""
    return re.sub(rb"(?m)^[ \t]*(#(?!!).*)?\n", b"", script.read_bytes())
