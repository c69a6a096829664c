"""environment.py PREFIX RANGE RELEASE: makes a virtual environment of a Python in that range.

That is the image's own if one fits. Otherwise that py-rattler installs what /src/python.json asks for.
"""

import os
import shutil
import sys
from pathlib import Path

from tools import run, version_if_outside

prefix, wanted, release = sys.argv[1:]
# With `version`, the image gets no python3, and this stage's own must not be taken for the image's.
listed = Path("/src/pythons")
found = listed.read_text().splitlines() if listed.exists() else filter(None, [shutil.which("python3")])
python = next((path for path in found if not version_if_outside(path, wanted)), None)
if python is None:
    if "CS_GNU_LIBC_VERSION" not in os.confstr_names or any(Path("/lib").glob("ld-musl-*")):
        sys.exit(f"The base has no Python {wanted}, and conda-forge's needs glibc.")
    print(f"The base has no Python {wanted}, so it comes from conda-forge.", flush=True)
    run(sys.executable, "-EsB", Path(__file__).with_name("conda.py"), "/src/python.json", release)
    python = f"{prefix}/python/bin/python3"
run(python, "-m", "venv", prefix)
