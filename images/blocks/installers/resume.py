"""When the engine runs `dependencies` on top of its last result: whether that gives what a clean run would."""

import hashlib
import json
import re
import subprocess
import sys
from pathlib import Path

from locks import normal
from tools import NOTE


class Resumed:
    """The note has each installed package with a digest of all that has chosen its files."""

    def __init__(self, may_resume, settings, own_files):
        self._is_on = may_resume and NOTE.exists()
        self._earlier, self._wanted = json.loads(NOTE.read_text() or "{}") if self._is_on else {}, {}
        self._settings = hashlib.sha256(json.dumps(settings).encode())
        for path in sorted(Path("/src/project").rglob("*")) if self._is_on else ():
            if path.is_file() and str(path) not in own_files:
                self._settings.update(ascii(path).encode() + path.read_bytes())

    def hides(self, name):
        """Whether a clean run would not have installed this yet."""
        return name in self._earlier and name not in self._wanted

    def check(self, command, directory):
        """Ask what a `uv pip install` would choose in a clean run."""
        if not self._is_on:
            return
        again = [
            f"--{how}-package={name}" for name in filter(self.hides, self._earlier) for how in ("reinstall", "upgrade")
        ]
        command = list(map(str, command))
        said = subprocess.run([*command, "--dry-run", *again], cwd=directory, capture_output=True, text=True)
        if said.returncode:
            sys.exit(said.stderr)
        files = (Path(command[number]) for number, option in enumerate(command, 1) if option == "-r")
        lines = [line for path in files if path.name != "pyproject.toml" for line in path.read_text().splitlines()]
        indexes = [word for word in command if word.startswith(("--index", "--find-links"))]
        for chosen, name in re.findall(r"(?m)^ \+ (([\w.-]+).*)", said.stderr):
            pattern = re.compile(r"(?i)(^|/)" + "[-_.]".join(normal(name).split("-")) + r"(==|-\d| @).*sha256")
            origin = [chosen, indexes, list(filter(pattern.search, lines)), self._settings.hexdigest()]
            if not name.startswith("imgbuild-project-"):
                self._wanted[normal(name)] = hashlib.sha256(json.dumps(origin).encode()).hexdigest()
        if any(self._wanted.get(name, origin) != origin for name, origin in self._earlier.items()):
            sys.exit("A package has changed, so all are installed afresh.")

    def finish(self, installed):
        if self._earlier and not set(self._earlier) <= set(self._wanted) == installed:
            sys.exit("A package is no longer needed, so all are installed afresh.")
        if self._is_on and set(self._wanted) == installed:
            NOTE.write_text(json.dumps(self._wanted))
