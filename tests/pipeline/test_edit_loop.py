"""From an edit to the next image: what runs again, and what the progress says of it."""

import re
import threading
from pathlib import Path

import pytest

from testbed.machine import imgbuild, run, write
from testbed.services import free_port, web_server

pytestmark = pytest.mark.usefixtures("work")
each_engine = pytest.mark.parametrize("engine", ["docker", "buildah", "builtin"])
RECIPE = """
name: loop
base: BASE
steps:
  - run: echo ENGINE >/first
  - copy: {from: solver.py, to: /app/}
  - run: cp /app/solver.py /last
checks: [{run: cat /last, expect: edit}]
"""


def steps_in(said):
    return re.findall(r"(?m)^ +(cached|running|because) +(?:imgbuild.yaml:(\d+) .*|(.*))$", said)


@pytest.mark.parametrize("engine", ["builtin", "docker", pytest.param("buildah", marks=pytest.mark.heavy)])
def test_progress_says_what_ran_and_why_and_a_passed_check_is_not_repeated(remote_busybox, engine):
    recipe = write("imgbuild.yaml", RECIPE.replace("BASE", remote_busybox).replace("ENGINE", engine))

    def build(*options):
        said = imgbuild("build", "--engine", engine, *options).stderr
        return [" ".join(filter(None, found)) for found in steps_in(said)], said

    write("solver.py", "edit 1")
    assert "Checking cat /last" in build()[1]
    steps, said = build()
    assert steps == ["cached 4", "cached 5", "cached 6", "cached baking"]
    assert "Passed before on the same image: cat /last" in said and "Checking" not in said

    write("solver.py", "edit 2")
    steps, said = build()
    assert steps == ["cached 4", "running 5", "because solver.py has changed", "running 6", "running baking"]
    assert "Checking cat /last" in said

    write(recipe, recipe.read_text().replace("cp /app/solver.py /last", "echo wrong >/last"))
    steps, said = build("--no-checks")
    assert steps[:4] == ["cached 4", "cached 5", "running 6", "because the step is new, or has changed or moved"]
    assert "Skipped the checks" in said
    for _ in range(2):  # Neither a skipped check nor a failed one counts as passed.
        assert 'did not print "edit"' in imgbuild("build", "--engine", engine, status=1).stderr


def test_checks_run_side_by_side_and_one_that_was_in_anothers_way_runs_again(remote_busybox):
    both_here, port = threading.Barrier(2, timeout=60), free_port()

    def meet(request):
        if len(server.seen) <= 2:
            both_here.wait()
        return 200, {}, b""

    with web_server(meet) as server:
        # Each holds the same port while it waits for the other.
        script = f"httpd -p 127.0.0.1:{port}; ok=$?; wget -Y off -O- http://{server.address}/%s; exit $ok"
        checks = "".join(f"  - set +e; {script % name}\n" for name in "ab")
        write("imgbuild.yaml", f"name: ports\nbase: {remote_busybox}\nchecks:\n{checks}")
        imgbuild("build", "--engine", "builtin")
    assert len(server.seen) == 3 and set(server.seen) == {"/a", "/b"}


def test_a_rebuild_whose_check_fails_keeps_the_old_files_and_tag(busybox):
    check = "{run: sleep 1; cat /word, expect: good}"
    write("imgbuild.yaml", f"name: kept\nbase: {busybox}\nsteps: [copy: {{from: word, to: /}}]\nchecks: [{check}]")
    for word, status, kept in (("good 1", 0, "good 1"), ("bad", 1, "good 1"), ("good 2", 0, "good 2")):
        write("word", word)
        imgbuild("build", "--engine", "builtin", "--format", "sqsh", "--output", "files", status=status)
        imgbuild("convert", "builtin:localhost/kept:latest", "--sqsh", "tagged.sqsh")
        assert [path.name for path in Path("files").iterdir()] == ["kept-latest.sqsh"]
        assert {
            run("unsquashfs", "-cat", name, "word").stdout for name in ("files/kept-latest.sqsh", "tagged.sqsh")
        } == {kept}
