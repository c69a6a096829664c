"""small_files.py DIR COUNT: writes that many different files, cut from the source of Python's own library."""

import random
import sys
import sysconfig
from pathlib import Path

directory, count = Path(sys.argv[1]), int(sys.argv[2])
text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")))
generator = random.Random(0)
for number in range(count):
    path = directory / f"package{number // 2000}/module{number // 50 % 40}/file{number}.py"
    path.parent.mkdir(parents=True, exist_ok=True)
    start = generator.randrange(len(text))
    path.write_bytes(b"# %d\n" % number + text[start : start + generator.randrange(100, 4000)])
