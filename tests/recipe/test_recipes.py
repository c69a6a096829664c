"""What a recipe resolves to."""

import pytest

from imgbuild import Overrides, Recipe
from imgbuild import plan as p
from testbed.machine import imgbuild_json, write

pytestmark = pytest.mark.usefixtures("work")
HEAD = "name: demo\nbase: localhost/base\n"


def load(text):
    path = write("imgbuild.yaml", text)
    path.write_text(HEAD + path.read_text())
    return Recipe(path)


def scripts(plan):
    return [step.script for step in plan.steps if isinstance(step, p.Run)]


def variables(plan):
    return {v.name: v.value for step in plan.steps if isinstance(step, p.Env) for v in step.variables}


def test_scalars_stay_as_typed():
    plan = load("""
        vars: {v: 4.10}
        steps:
          - env: {FLAG: no, MODE: on, AT: 12:30, ID: 007, DAY: 2026-01-02, NOTHING: null, V: "${{ vars.v }}"}
    """).plan("latest")
    typed = {"FLAG": "no", "MODE": "on", "AT": "12:30", "ID": "007", "DAY": "2026-01-02", "NOTHING": "null"}
    assert variables(plan) == {**typed, "V": "4.10"}


@pytest.mark.parametrize("mode", ["755", "0755", "'0o755'"])
def test_modes_are_octal(mode):
    assert load(f"steps: [file: {{path: /x, content: a, mode: {mode}}}]").plan("latest").steps[0].mode == 0o755


@pytest.mark.parametrize("packages", ["git curl", "git, curl", "[git, curl]", "[git curl]", '["${{ vars.p }}"]'])
def test_packages_may_be_words_or_a_list(packages):
    plan = load(f"vars: {{p: [git, curl]}}\nsteps:\n  - packages: {packages}").plan("latest")
    assert plan.steps[0].names == (("any", ("git", "curl")),)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("echo ${#items[@]} {{ x }} {%s} ${A} {# c #}", "echo ${#items[@]} {{ x }} {%s} ${A} {# c #}"),
        ("echo $${{ vars.n }}", "echo ${{ vars.n }}"),
        ("echo ${{ '}}' }} ${{ {'a': {'b': 1}}['a']['b'] }}", "echo }} 1"),
        ("make -j${{ vars.n | int * 2 }} ${{ vars.items }}", "make -j8 a b"),
        ("echo ${{ vars.missing | default('none') }} ${{ vars.url }}", "echo none demo/latest/4"),
        ("echo ${{ vars.literal }}", "echo ${{ no }}"),
    ],
)
def test_only_dollar_double_braces_are_templating(written, expected):
    names = "n: 4, items: [a, b], url: '${{ name }}/${{ variant }}/${{ vars.n }}', literal: '$${{ no }}'"
    assert scripts(load(f"vars: {{{names}}}\nsteps:\n  - run: |\n      {written}").plan("latest")) == [expected]


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ("vars.off", False),
        ("not vars.off", True),
        ("vars.off == false", True),
        ("vars.on and vars.n == 2", True),
        ("${{ vars.n | int > 2 }}", False),
        ("vars.nothing is defined", False),
        ("false", False),
    ],
)
def test_conditions_read_text_as_its_writer_means_it(condition, holds):
    recipe = load(f"vars: {{off: false, on: yes, n: 2}}\nsteps:\n  - run: x\n    when: {condition}")
    assert scripts(recipe.plan("latest")) == (["x"] if holds else [])


MATRIX = """
    vars: {who: top}
    steps:
      - run: top ${{ vars.who }}
      - {run: gpu, when: matrix.gl == "glvnd"}
    checks: [top]
    matrix:
      mpi:
        mpich: {steps: [run: mpich], vars: {who: mpich}}
        openmpi: {steps: [run: openmpi], base: localhost/other}
      gl:
        "":
        glvnd: {steps: [run: glvnd], checks: [glvnd], cmd: [gl]}
    exclude: [openmpi-gl*]
    variants:
      viz: {extends: mpich-glvnd, steps: [run: viz], vars: {who: viz}}
      revived: {extends: openmpi-glvnd}
      alone: {}
      pv:
        extends: viz
        matrix: {how: {egl: {steps: [run: egl]}, mesa: {}}}
"""


def test_variants_come_from_the_matrix_and_by_name():
    expected = ["mpich", "mpich-glvnd", "openmpi", "viz", "revived", "alone", "pv-egl", "pv-mesa"]
    assert load(MATRIX).variants == expected


def test_vars_override_while_steps_and_checks_append():
    recipe = load(MATRIX)
    viz = recipe.plan("viz")
    assert scripts(viz) == ["top viz", "gpu", "mpich", "glvnd", "viz"]
    assert ([check.run for check in viz.checks], viz.cmd) == (["top", "glvnd"], ("gl",))
    assert scripts(recipe.plan("pv-egl")) == [*scripts(viz), "egl"]
    assert scripts(recipe.plan("alone")) == ["top top"]
    assert recipe.plan("revived").base == "localhost/other"


def test_the_command_line_overrides_vars_and_base():
    plan = load(MATRIX).plan("openmpi", Overrides({"who": "${{ me }}"}, "localhost/mine"))
    assert (scripts(plan)[0], plan.base) == ("top ${{ me }}", "localhost/mine")


def test_paths_start_from_the_workdir():
    write("conf/a.ini", "a")
    plan = load(f"""
        steps:
          - workdir: /opt
          - workdir: solver
          - copy: {{from: conf/, to: conf/}}
          - copy: {{from: conf/a.ini, to: .}}
          - file: {{path: ../x, content: ""}}
          - fetch: {{url: "http://localhost/a%20b.bin?x=1", sha256: {"A" * 64}, to: data/}}
    """).plan("latest")
    paths = [getattr(step, "to", None) or step.path for step in plan.steps[2:]]
    assert paths == ["/opt/solver/conf", "/opt/solver/a.ini", "/opt/x", "/opt/solver/data/a b.bin"]


def test_copying_the_whole_directory_leaves_out_results_and_ignored_files():
    for name in ("app.py", "data/big.bin", ".git/HEAD", "out/demo-latest.sif", "notes.log"):
        write(name, "x")
    write(".dockerignore", "# comment\ndata\n*.log\n")
    recipe = load("steps: [copy: {from: ., to: /app}, copy: {from: '*.py', to: /src/}]")
    imgbuild_json("generate")
    everything, matched = recipe.plan("latest").steps
    assert (everything.members, matched.members) == ((".dockerignore", "app.py", "imgbuild.yaml"), ("app.py",))


def test_a_block_has_typed_parameters_and_a_stage_of_its_own():
    write(
        "blocks/tool.yaml",
        """
        params:
          jobs: {type: int, default: 1}
          debug: {type: bool, default: no}
          prefix: {default: "/opt/tool${{ params.jobs }}"}
          extras: {type: list}
        build:
          - run: make -j${{ params.jobs + 1 }} DEBUG=${{ params.debug }}
        outputs: ["${{ params.prefix }}"]
        steps:
          - packages: ${{ params.extras }}
          - run: ldconfig
        checks: ["${{ params.prefix }}/test"]
        """,
    )
    plan = load("""
        steps:
          - {use: tool, with: {jobs: 3, extras: a b}}
          - {use: tool, with: {debug: on, extras: []}}
    """).plan("latest")
    assert [(s.name, scripts(s)) for s in plan.stages] == [
        ("build-tool", ["make -j4 DEBUG=false"]),
        ("build-tool-2", ["make -j2 DEBUG=true"]),
    ]
    assert [type(step) for step in plan.steps] == [p.Packages, p.Outputs, p.Run, p.Outputs, p.Run]
    assert [check.run for check in plan.checks] == ["/opt/tool3/test", "/opt/tool1/test"]


def test_a_block_beside_the_recipe_wins_over_a_bundled_one():
    write("blocks/mpich.yaml", "steps: [run: mine]")
    assert scripts(load("steps: [use: mpich]").plan("latest")) == ["mine"]


def test_anchors_and_merge_keys_work():
    recipe = load("x-common: &common {A: 1, B: 2}\nsteps: [env: {<<: *common, B: 3}]")
    assert variables(recipe.plan("latest")) == {"A": "1", "B": "3"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_means_the_same(encoding):
    text = HEAD + "steps:\n  - run: |\n      echo é\n      true\n"
    path = write("imgbuild.yaml", text.replace("\n", "\r\n").encode(encoding))
    assert scripts(Recipe(path).plan("latest")) == ["echo é\ntrue"]


TUNED = "params: {level: {type: int, default: 1}, words: {type: list, default: []}}\n"
TUNED += "steps: [run: '${{ params.level }} ${{ params.words | join(\"+\") }}']\n"


def test_a_parameter_is_set_from_the_command_line_else_params_else_with():
    write("blocks/tuned.yaml", TUNED)
    write("blocks/outer.yaml", "steps: [{use: tuned, with: {level: 2}}]")
    recipe = load(
        "steps: [use: outer]\nvariants: {a: {}, b: {vars: {n: 3}, params: {tuned: {level: '${{ vars.n }}'}}}}"
    )
    assert [scripts(recipe.plan(variant)) for variant in "ab"] == [["2 "], ["3 "]]
    assert scripts(recipe.plan("b", Overrides({"tuned.level": "4", "tuned.words": "x,y"}))) == ["4 x+y"]


def test_a_block_that_says_once_is_left_out_when_it_would_only_repeat():
    write("blocks/tuned.yaml", f"once: true\n{TUNED}")
    assert scripts(load("steps: [use: tuned, use: tuned, {use: tuned, with: {level: 2}}]").plan("latest")) == [
        "1 ",
        "2 ",
    ]


def test_a_block_of_ones_own_does_not_replace_the_parts_of_a_bundled_one():
    write("blocks/mpi.yaml", "params: {word: {default: a}}\nsteps: [use: mpich, run: 'mine ${{ params.word }}']")
    plan = load("params: {mpi: {word: b}}\nsteps: [use: mpi]").plan("latest")
    assert scripts(plan)[-1] == "mine b"
    assert "/opt/launchers" in [step.to for step in plan.steps if isinstance(step, p.Copy)]
