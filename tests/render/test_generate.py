"""`imgbuild generate`: the directory that it keeps up to date, with whole contexts or a shared one."""

from pathlib import Path

import pytest

from testbed.machine import CHECKOUT, imgbuild, write
from testbed.runtimes import listing

pytestmark = pytest.mark.usefixtures("work")
RECIPE = "name: demo\nbase: localhost/base\nsteps: [copy: {from: conf, to: /conf}]\nvariants: {a: {}, b: {}}\n"


def test_a_recipe_gives_the_same_files_however_and_wherever_it_was_saved(work):
    clean = "name: demo\nbase: b\nsteps:\n  - copy: {from: caf\u00e9 1.txt, to: /x}\n"
    clean += "  - run: |\n      echo \u00e9\n      echo b\n"
    other = (
        '---\n"name": \'demo\'\nx-b: &b "b"\nbase: *b\nsteps:\n- copy:\n    from: "caf\u00e9 1.txt"\n    to: \'/x\'\n'
    )
    other += '- run: "echo \u00e9\\necho b"  \n'
    saved = {"clean": clean.encode(), "Mes Donn\u00e9es (2)": other.replace("\n", "\r\n").encode("utf-8-sig")}
    for directory, data in (saved | {"wide": clean.replace("\n", "\r\n").encode("utf-16")}).items():
        write(f"{directory}/caf\u00e9 1.txt", "x")
        imgbuild("generate", cwd=write(f"{directory}/imgbuild.yaml", data).parent)
        assert listing(f"{directory}/images") == listing("clean/images") != {}


def test_the_committed_images_match_the_recipes():
    imgbuild("generate", "--check", cwd=CHECKOUT)


@pytest.fixture
def generated():
    write("imgbuild.yaml", RECIPE)
    write("conf/one", "1")
    imgbuild("generate")
    imgbuild("generate", "--check")


@pytest.mark.parametrize(
    ("change", "report"),
    [
        (lambda: write("conf/one", "2"), "images/a/files/conf/one: changed"),
        (lambda: Path("conf/one").chmod(0o755), "images/a/files/conf/one: changed"),
        (lambda: Path("conf/one").rename("conf/two"), "images/a/files/conf/one: left over"),
        (lambda: Path("images/b/Dockerfile").unlink(), "images/b/Dockerfile: missing"),
    ],
)
def test_check_finds_drift_and_generate_mends_it(generated, change, report):
    change()
    before = listing("images")
    assert report in imgbuild("generate", "--check", status=1).stderr
    assert listing("images") == before
    imgbuild("generate")
    imgbuild("generate", "--check")


def test_check_finds_the_directory_of_a_removed_variant(generated):
    write("imgbuild.yaml", RECIPE.replace(", b: {}", ""))
    assert "images/b" in imgbuild("generate", "--check", status=1).stderr


def test_generate_keeps_what_a_person_wrote(generated):
    write("images/a/README", "mine")
    write("images/b/Dockerfile", "FROM mine")
    assert "would be overwritten" in imgbuild("generate", status=2).stderr
    imgbuild("generate", "--variant", "a")
    assert (Path("images/a/README").read_text(), Path("images/b/Dockerfile").read_text()) == ("mine", "FROM mine")


def test_the_context_can_be_widened(work):
    write("common/file", "x")
    write("app/imgbuild.yaml", "name: a\nbase: b\nsteps: [copy: {from: ../common, to: /s}]")
    imgbuild("generate", "--recipe", "app", status=2)
    imgbuild("generate", "--recipe", "app", "--context", work)
    assert Path("images/latest/files/common/file").read_text() == "x"
