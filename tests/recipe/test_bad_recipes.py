"""A bad recipe gets one clear error, with its place, and exit status 2."""

import pytest

from imgbuild import Error, Recipe
from testbed.machine import imgbuild, write

pytestmark = pytest.mark.usefixtures("work")
HEAD = "name: demo\nbase: localhost/base\n"
SUM = "0" * 64
BOMB = "vars:\n  a0: &a0 [x]\n" + "".join(f"  a{n}: &a{n} [{f'*a{n - 1}, ' * 10}]\n" for n in range(1, 10))
MILLION = "matrix:\n" + "".join(f"  {axis}: {{{', '.join(f'{axis}{n}' for n in range(10))}}}\n" for axis in "abcdef")
USES_V0 = "steps: [run: '${{ vars.v0 }}']\nvars:\n"
DOUBLING = USES_V0 + "".join(f"  v{n}: [{f'{chr(34)}${{{{ vars.v{n + 1} }}}}{chr(34)}, ' * 9}]\n" for n in range(30))
DOUBLING += "  v30: x"
CHAIN = USES_V0 + "".join(f"  v{n}: ${{{{ vars.v{n + 1} }}}}\n" for n in range(900))


def failure(text):
    with pytest.raises(Error) as caught:
        recipe = Recipe(write("imgbuild.yaml", (HEAD + text).encode()))
        for variant in recipe.variants:
            recipe.plan(variant)
    assert caught.value.status == 2
    return str(caught.value)


def test_an_error_shows_the_line_and_what_was_meant():
    write("imgbuild.yaml", HEAD + "steps:\n  - pakages: [git]\n")
    assert imgbuild("build", status=2).stderr.splitlines() == [
        'imgbuild.yaml:4:5: unknown step "pakages"',
        "  4 |   - pakages: [git]",
        "    |     ^^^^^^^",
        'Did you mean "packages"?',
    ]


def test_all_faults_of_shape_are_reported_together():
    message = failure("stesp: []\nchecks:\n  - {run: [a]}\nvariants:\n  a: {name: b}\n")
    assert [line.split(":")[1] for line in message.splitlines() if line.startswith("imgbuild.yaml")] == ["3", "5", "7"]


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("cmd: [a]\ncmd: [b]", 4, "twice, on lines 3 and 4"),
        ("```\ncmd: [a]", 3, "``` lines"),
        ("cmd:\u00a0[a]\nsteps: []", 4, "Line 3 has a NO-BREAK SPACE"),
        ("vars:\n\u00a0\u00a0a: 1", 4, "NO-BREAK SPACE"),
        ("steps:\n\t- run: x", 4, "tab"),
        ("steps:\n  - run: \u201cecho\u201d", 4, "curly quotes"),
        ("steps:\n  - use: x\n    with: {v: ${{ vars.v }}}", 5, "quote a value"),
        ("steps:\n  - run: ! grep a b", 4, 'starts with "!"'),
        ("steps:\n  - run: !grep a b", 4, 'starts with "!"'),
        ("steps:\n  - run: a\n    workdir: /b", 4, "one thing"),
        ("steps:\n  - when: true", 4, "does nothing"),
        ("steps:\n  - run: echo a: b", 4, 'holds ": "'),
        ("steps: [fetch: {url: 'http://localhost/a', to: /a}]", 3, 'needs "sha256"'),
        ("steps: [fetch: {url: 'http://localhost/a', sha256: abc, to: /a}]", 3, "64 hexadecimal"),
        (f"steps: [fetch: {{url: 'file:///etc/passwd', sha256: {SUM}, to: /a}}]", 3, "http or https"),
        ("steps: [file: {path: /x, content: a, mode: 999}]", 3, "octal"),
        ("steps: [env: {A-B: 1}]", 3, "not a name for a variable"),
        ("steps: [env: {PATH: '/x:$PATH'}]", 3, "prepend"),
        ('steps: [env: {A: "a\\nb"}]', 3, "line break"),
        ("steps: [env: {UCX_TLS: rc,sm,self}]", 3, "holds a comma"),
        ("steps: [{use: mpich, compilers: true}]", 3, "under `with`"),
        ("steps: [copy: a.txt /opt]", 3, "from, to, mode"),
        ("vars: {n: 10}\nsteps: [{run: x, when: vars.n > '9'}]", 4, "`| int`"),
        ("vars: {a-b: 1}\nsteps: [run: '${{ vars.a-b }}']", 4, 'vars["a-b"]'),
        ("steps: [user: 'a b']", 3, "not a user"),
        ("steps: [packages: [--force]]", 3, "not a package"),
        ("steps: [copy: {from: ../../.ssh, to: /x}]", 3, "outside the build context"),
        ("steps: [copy: {from: imgbuild.yml, to: /x}]", 3, 'Did you mean "imgbuild.yaml"'),
        ("steps: [use: mpic]", 3, 'Did you mean "mpich"'),
        ("steps: [{use: mpich, with: {compiler: yes}}]", 3, 'Did you mean "compilers"'),
        ("steps: [{use: mpich, with: {compilers: maybe}}]", 3, "neither true nor false"),
        ("vars: {version: 1}\nsteps: [run: '${{ vars.verison }}']", 4, 'Did you mean "version"'),
        ("steps: [run: '${{ nothing }}']", 3, '"nothing" is not defined'),
        ("steps: [run: '${{ name']", 3, "never closed"),
        ("steps: [run: '${{ name.__class__ }}']", 3, "unsafe"),
        ("steps: [run: '${{ name * 10000000000 }}']", 3, "takes numbers"),
        ("vars: {v: 4.10}\nsteps: [{run: x, when: vars.v == 4.1}]", 4, "quote the number"),
        ("vars: {a: '${{ vars.b }}', b: '${{ vars.a }}'}\ncmd: '${{ vars.a }}'", 3, "a -> b -> a"),
        ("variants:\n  a: {extends: b}\n  b: {extends: a}", 5, "a -> b -> a"),
        ("variants:\n  a b: {}", 4, "cannot be a tag"),
        ("matrix:\n  a: {x: {base: p}}\n  b: {y: {base: q}}", 5, 'two matrix axes set "base"'),
        ("matrix: {mpi: [mpich, openmpi]}", 3, "such as {one: {}, other: {}}"),
        ("matrix: {a: {one: {}}}\nexclude: [on]", 4, 'Did you mean "one"'),
        ("entrypoint: stirp", 3, "strip, keep, bake"),
        ("cmd: a && b", 3, "shell operators"),
        (BOMB, None, "limit of 100,000"),
        (DOUBLING, None, "limit of 1,048,576"),
        (CHAIN, None, "limit of 40"),
        ("#" * 1_100_000, None, "limit of 1 MiB"),
        (
            "stages: {a: {steps: [copy: {stage: a, from: /x, to: /x}]}}\nsteps: [copy: {stage: a, from: /, to: /}]",
            3,
            "a -> a",
        ),
        ("steps: [copy: {stage: nowhere, from: /x, to: /x}]", 3, 'no stage "nowhere"'),
        ("steps: [{workdir: /a, shell: sh}]", 3, 'belongs to a "run"'),
        (MILLION, None, "limit of 1,000"),
        ("vars: " + "[" * 5000, None, "limit of 50"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_error_names_cause_and_place(text, line, words):
    message = failure(text)
    assert words in message
    assert message.startswith(f"imgbuild.yaml:{line}:" if line else "imgbuild.yaml")


def test_faults_of_shape_and_of_value_are_reported_together():
    steps = [
        "pakages: [git]",
        "use: mpihc",
        "run: ${{ vars.nothing }}",
        "run: \u201cx\u201d",
        "env: {A-B: 1}",
        "run: fine",
    ]
    text = "steps:\n" + "".join(f"  - {step}\n" for step in steps) + "entrypoint: stirp\ncmd: [a]\ncmd: [b]\nbsae: x"
    lines = [int(line.split(":")[1]) for line in failure(text).splitlines() if line.startswith("imgbuild.yaml")]
    assert lines == [4, 5, 6, 7, 8, 10, 12, 13]
    assert "not defined" not in failure("varz: {a: 1}\nsteps: [run: '${{ vars.a }}']")


@pytest.mark.parametrize(
    "expression",
    [
        "''.__class__.__mro__",
        "vars | attr('_compute')",
        "'{0.__class__}'.format(name)",
        "name.format",
        "lipsum.__globals__",
        "self",
        "env.HOME",
        "open('/etc/passwd')",
        "'x' | center(9999999999)",
        "name.ljust(9999999999)",
        "'%9999999999s' % 1",
        "'{:9999999999}'.format(1)",
        "[1] | batch(9999999999, 0) | list",
        "(name | center(9999)).replace(' ', name | center(9999)).replace(' ', name | center(9999))",
    ],
)
def test_an_expression_reaches_nothing_and_makes_nothing_vast(expression):
    assert failure(f'steps:\n  - run: "${{{{ {expression} }}}}"').startswith("imgbuild.yaml:4:")


def test_a_switch_takes_only_true_or_false():
    write("imgbuild.yaml", HEAD + "vars: {gpu: true}\nsteps: [{run: x, when: vars.gpu}]")
    assert "neither true nor false" in imgbuild("show", "--set", "gpu=flase", status=2).stderr


def test_a_block_that_uses_itself_shows_the_circle():
    write("blocks/a.yaml", "steps: [use: b]")
    write("blocks/b.yaml", "steps: [use: a]")
    assert failure("steps: [use: a]").startswith("blocks/b.yaml:1:14: blocks use each other in a circle: a -> b -> a")


def test_a_link_does_not_lead_out_of_the_context(work):
    (work / "link").symlink_to("/etc")
    assert "outside the build context" in failure("steps: [copy: {from: link/passwd, to: /x}]")
