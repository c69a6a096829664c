"""`imgbuild generate`: the directory that it keeps up to date, with whole contexts or a shared one."""

import re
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


def copied_by(variant):
    """What a variant's Dockerfile in the shared context would put at /conf."""
    source = re.search(r"(?m)^COPY (\S+) /conf/", Path(f"images/{variant}/Dockerfile").read_text())[1]
    assert f"    {source.rstrip('/')} /" in Path(f"images/{variant}/Singularity.def").read_text()
    return {path: content for path, (_, content) in listing(f"images/{source}").items()}


def test_the_committed_images_are_few_and_short():
    files = [path for path in (CHECKOUT / "images").rglob("*") if path.is_file()]
    assert len(files) <= 110 and sum(path.read_bytes().count(b"\n") for path in files) <= 12_000


def test_a_shared_context_holds_each_file_once_and_check_knows_either_kind(generated):
    whole = listing("images")
    imgbuild("generate", "--shared", "--check", status=1)
    imgbuild("generate", "--shared")
    assert sorted(listing("images/a")) == ["Dockerfile", "Singularity.def"]
    assert copied_by("a") == copied_by("b") == {"one": b"1"}
    imgbuild("generate", "--check")
    write("conf/one", "2")
    said = imgbuild("generate", "--check", status=1).stderr
    assert said.count("images/files/conf/one: changed") == 1 and "generate --shared" in said
    write("conf/one", "1")
    imgbuild("generate")
    assert listing("images") == whole


def test_variants_that_differ_under_one_name_each_get_their_own():
    step = "file: {path: /conf/name, content: '${{ variant }}'}"
    write("imgbuild.yaml", f"name: demo\nbase: b\nsteps: [{step}]\nvariants: {{a: {{}}, b: {{}}}}")
    imgbuild("generate", "--shared")
    for variant in "ab":
        source = re.search(r"(\S+) /conf/name", Path(f"images/{variant}/Dockerfile").read_text())[1]
        assert Path("images", source).read_text() == variant


def test_generating_one_variant_leaves_the_others_context_as_it_was(generated):
    imgbuild("generate", "--shared")
    write("conf/one", "2")
    imgbuild("generate", "--shared", "--variant", "a")
    assert (copied_by("a"), copied_by("b")) == ({"one": b"2"}, {"one": b"1"})
    imgbuild("generate", "--check", "--variant", "a")
    imgbuild("generate", "--shared")
    assert copied_by("b") == {"one": b"2"} and not Path("images/a/files").exists()


def test_a_shared_context_overwrites_nothing_of_a_persons(generated):
    write("images/files/conf/one", "mine")
    before = listing("images")
    assert "images/files was not generated" in imgbuild("generate", "--shared", status=2).stderr
    assert "cannot be a shared context" in imgbuild("generate", "--shared", "--output", ".", status=2).stderr
    assert listing("images") == before
