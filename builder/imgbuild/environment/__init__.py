"""Capturing what a shell's start-up sets, and the files that replay it on every runtime.

The work is done by the shell scripts in `scripts/`, inside the image and as its last build step, so that
generated files need no imgbuild. `bake.sh` is the place to start reading.
"""

from pathlib import Path

SCRIPTS = Path(__file__).with_name("scripts")
HOME = "/.imgbuild"
"""Where the scripts live in an image."""
ALIAS_FOLDER = "/opt/imgbuild/bin"
APPTAINER_KEEPS = ("HOME", "UID", "GID")
"""HOME is its to choose, and the other two cannot be assigned in its shell."""
PER_USER = "IMGBUILD_PER_USER"
"""Names the variables whose folders the image moves to a place of each user's own."""
MARKER = "IMGBUILD_ENV"
"""Unset: the image's ENV did not arrive. "declared": it did. "baked": it holds the baked values too."""
