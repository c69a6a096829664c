"""Generated files as people read them, and plain shell that means what the recipe's script does."""

import json
import re
from pathlib import Path

import pytest

from imgbuild import Recipe, generate
from testbed.machine import new_directory, run, write
from testbed.runtimes import listing

pytestmark = pytest.mark.usefixtures("work")
BLOCK = """
build:
  - packages: [gcc, libc6-dev]
  - copy: {from: tool/main.c, to: /src/}
  - workdir: /opt/tool
  # The tool is small, so one call compiles it.
  - run: |
      gcc -O2 -o tool /src/main.c
      ln -s tool alias
outputs: [/opt/tool]
steps:
  - env:
      # It would wait for a terminal.
      TOOL_BATCH: "1"
"""
PLAIN = [
    "mkdir a\ncd a\ntouch b",
    "touch a\nfalse\ntouch b",
    "export A='x  y'\nprintenv A >a",
    'echo one | tr o 0 >a && cp a "b c"',
    "printf '%s\\n' one \\\n  two >a\n# a note\n\ncat a >>b 2>&1",
    'touch "$(basename /x/y)" ${UNSET:-z}',
]
# Each would do something else in dash, or with && between its lines, or in the eyes of a builder.
NOT_PLAIN = [
    "false && touch a\ntouch b",
    "touch {a,b}",
    "echo 'a\\nb' >a",
    "echo -e a >a",
    "false\ntouch a || touch b",
    "touch a; touch b",
    "touch a # note\ntouch b",
    "[[ -d . ]]\ntouch a",
    "source /dev/null\ntouch a",
    "ls &>a",
    "touch a$UID",
    "for name in a b\ndo touch $name\ndone",
    "cat >a <<END\ntext\nEND",
    "touch 'a\nb'",
    "touch $'a\\tb'",
    "echo '{{ a }}' >a",
]


def generated(steps):
    recipe = write("imgbuild.yaml", f"name: demo\nbase: debian:trixie-slim\nverbs: false\nsteps: {steps}")
    generate(Recipe(recipe).plan("latest"), Path("out"))
    return Path("out/Dockerfile").read_text(), Path("out/Singularity.def").read_text()


def outcome(*command):
    directory = new_directory("outcome")
    return run(*command, cwd=directory, status=None).returncode, listing(directory)


def test_a_block_reads_as_plain_shell_with_its_comments_and_its_files_names():
    write("blocks/tool.yaml", BLOCK)
    write("blocks/tool/main.c", "int main() {}")
    dockerfile, definition = generated("[use: tool]")
    assert "COPY --chmod=644 blocks/tool/main.c /src/main.c\nWORKDIR /opt/tool\n" in dockerfile
    assert "compiles it.\nRUN gcc -O2 -o tool /src/main.c \\\n && ln -s tool alias\n" in dockerfile
    assert "# It would wait for a terminal.\nENV TOOL_BATCH=1\n" in dockerfile
    for text in (dockerfile, definition):
        assert "# blocks/tool.yaml\n" in text and "# The tool is small" in text and "apt-get install -y" in text
        assert not re.search(r"step\.sh|secret|RUN \[|imgbuild step", text)
    assert Path("out/blocks/tool/main.c").read_text() == "int main() {}"


@pytest.mark.parametrize("script", PLAIN + NOT_PLAIN)
def test_a_run_step_does_in_any_shell_what_bash_does_with_its_script(script):
    dockerfile, definition = generated(json.dumps([{"run": script}]))
    assert Path("out/inline").exists() == (script in NOT_PLAIN)
    context = f"{Path('out/inline').absolute()}/"
    # Docker joins continued lines, and gives the rest to sh. Apptainer gives %post to `sh -e`.
    line = re.search(r"(?m)^RUN (.*)", dockerfile.replace("\\\n", ""))[1]
    post = re.search(r"(?s)# imgbuild\.yaml\n(.*?)\n\n +# Give every way", definition)[1]
    expected = outcome("bash", "-e", "-c", script)
    for shell in ("dash", "bash"):
        assert outcome(shell, "-c", line.replace("/.imgbuild/build/", context)) == expected
        assert outcome(shell, "-ec", "place() { :; }\n" + post.replace("/.imgbuild/build/", context)) == expected
