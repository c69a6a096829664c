"""The shape of recipes and blocks.

Every leaf is still `Text`, because it may hold an expression. Values are checked once they are expanded.
"""

from __future__ import annotations

from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, PlainValidator, ValidationError, ValidationInfo, model_validator

from imgbuild.errors import Error, Place, Problems, bad_input, suggest
from imgbuild.recipe.document import Items, Node, Table, Text

T = TypeVar("T")
STEP_KINDS = (
    *("packages", "fetch", "git", "workdir", "copy", "sources", "file", "run", "env", "alias", "user", "labels", "use"),
)


def _is_blank(value: object) -> bool:
    return isinstance(value, Text) and value in ("", "~", "null")


def _text(value: Node) -> Text:
    if isinstance(value, Text):
        return value
    raise ValueError("takes text, not " + ("a list" if isinstance(value, Items) else "a mapping"))


def _words(value: Node) -> Node:
    if isinstance(value, Text) or (isinstance(value, Items) and all(isinstance(w, Text) for w in value)):
        return value
    raise ValueError("takes text or a list of words")


def _short_for(key: str, form: Any) -> BeforeValidator:
    """Let a plain value stand for a mapping with that one key."""

    def widen(value: Node) -> Node:
        if isinstance(value, Table):
            return value
        table = Table({Text(key, value.at): value})
        table.at = value.at
        return table

    return BeforeValidator(widen, json_schema_input_type=form)


Plain = str | float | bool | None
"""A scalar in the JSON Schema: unlike imgbuild, editors read `1.5` and `true` as a number and a boolean."""
Scalar = Annotated[Text, PlainValidator(_text, json_schema_input_type=Plain)]
Words = Annotated[Text | Items, PlainValidator(_words, json_schema_input_type=Plain | list[Plain])]
Anything = Annotated[Node, PlainValidator(lambda value: value)]
Many = Annotated[list[T], BeforeValidator(lambda value: [] if _is_blank(value) else value)]
Named = Annotated[dict[Scalar, T], BeforeValidator(lambda value: {} if _is_blank(value) else value)]


class Model(BaseModel):
    model_config = {"frozen": True, "arbitrary_types_allowed": True, "defer_build": True}

    # The space keeps the alias apart from a recipe's keys.
    at: Annotated[Place, PlainValidator(lambda value: value), Field(alias=" at")]

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Node, info: ValidationInfo) -> Any:
        if _is_blank(data):
            return {" at": data.at}
        known = [field.alias or name for name, field in cls.model_fields.items() if name != "at"]
        if not isinstance(data, Table):
            raise ValueError(f"takes a mapping, with keys from: {', '.join(known)}")
        noun = "step" if cls is Step else "key"
        for key in data:
            if key not in known and not (cls in (Recipe, Block) and key.startswith("x-")):
                assert info.context is not None
                advice = "A block's parameters go under `with`." if "use" in data else suggest(key, known)
                info.context.append(bad_input(f'unknown {noun} "{key}"', key.at, advice))
        return {**data, " at": data.at}


class PackagesByManager(Model):
    any: Words | None = None
    apt: Words | None = None
    dnf: Words | None = None
    apk: Words | None = None
    zypper: Words | None = None


class Fetch(Model):
    url: Scalar
    sha256: Scalar
    to: Scalar
    unpack: Scalar | None = None
    strip: Scalar | None = None
    mode: Scalar | None = None


class Copy(Model):
    source: Scalar = Field(alias="from")
    to: Scalar
    mode: Scalar | None = None
    owner: Scalar | None = None
    stage: Scalar | None = None
    exclude: Words | None = None
    gitignore: Scalar | None = None
    late: Scalar | None = None
    preserve: Scalar | None = None
    unpack: Scalar | None = None
    ignore: Words | None = None
    name: Scalar | None = None


class Sources(Model):
    paths: Words
    to: Scalar
    exclude: Words | None = None
    gitignore: Scalar | None = None


class Git(Model):
    url: Scalar
    to: Scalar
    ref: Scalar | None = None
    submodules: Scalar | None = None


class File(Model):
    path: Scalar
    content: Scalar
    name: Scalar | None = None
    mode: Scalar | None = None
    owner: Scalar | None = None
    pins: Scalar | None = None


class Mount(Model):
    to: Scalar
    source: Scalar | None = Field(None, alias="from")
    stage: Scalar | None = None
    cache: Scalar | None = None
    secret: Scalar | None = None
    ssh: Scalar | None = None
    mode: Scalar | None = None
    owner: Scalar | None = None
    writable: Scalar | None = None
    preserve: Scalar | None = None


class Variable(Model):
    value: Scalar | None = None
    prepend: Words | None = None
    append: Words | None = None
    separator: Scalar | None = None


class Step(Model):
    packages: Annotated[PackagesByManager, _short_for("any", PackagesByManager | Plain | list[Plain])] | None = None
    fetch: Fetch | None = None
    git: Git | None = None
    sources: Sources | None = None
    workdir: Scalar | None = None
    copy_: Copy | None = Field(None, alias="copy")
    file: File | None = None
    run: Scalar | None = None
    env: Named[Annotated[Variable, _short_for("value", Variable | Plain)]] | None = None
    alias: Named[Scalar] | None = None
    user: Scalar | None = None
    labels: Named[Scalar] | None = None
    use: Scalar | None = None
    arguments: Named[Anything] = Field({}, alias="with")
    shell: Words | None = None
    mounts: Many[Mount] = []
    network: Scalar | None = None
    resumable: Scalar | None = None
    when: Scalar | None = None

    @model_validator(mode="after")
    def _one_kind(self, info: ValidationInfo) -> Self:
        assert info.context is not None
        report = info.context.append
        kinds = [kind for kind in STEP_KINDS if {kind, f"{kind}_"} & self.model_fields_set]
        if len(kinds) > 1:
            summary = f'a step does one thing, and this one has "{kinds[0]}" and "{kinds[1]}"'
            report(bad_input(summary, self.at, 'Start each step with "- ".'))
        elif not kinds and not info.context:
            report(bad_input("this step does nothing", self.at, suggest("", STEP_KINDS, "Steps")))
        elif kinds and self.arguments and self.use is None:
            report(bad_input('"with" belongs to a "use" step', self.at))
        elif (
            kinds
            and self.run is None
            and (stray := sorted({"shell", "mounts", "network", "resumable"} & self.model_fields_set))
        ):
            report(bad_input(f'"{stray[0]}" belongs to a "run" step', self.at))
        return self


class Check(Model):
    run: Scalar
    expect: Scalar | None = None
    when: Scalar | None = None


class Bake(Model):
    enabled: Scalar | None = None
    files: Words | None = None
    exclude: Words | None = None


Checks = Many[Annotated[Check, _short_for("run", Check | str)]]


class Stage(Model):
    base: Scalar | None = None
    steps: Many[Step] = []


class Section(Model):
    """What the top of a recipe, a matrix value and a variant have in common."""

    base: Scalar | None = None
    vars: Named[Anything] = {}
    params: Named[Named[Anything]] = {}
    stages: Named[Stage] = {}
    steps: Many[Step] = []
    matrix: Named[Named[Section]] = {}
    exclude: Words | None = None
    variants: Named[Variant] = {}
    entrypoint: Words | None = None
    cmd: Words | None = None
    onbuild: Scalar | None = None
    verbs: Scalar | None = None
    bake: Annotated[Bake, _short_for("enabled", Bake | Plain)] | None = None
    checks: Checks = []


class Variant(Section):
    extends: Scalar | None = None


class Site(Model):
    """Defaults for the options of `submit`. `options` has those that go to the scheduler."""

    host: Scalar | None = None
    remote_dir: Scalar | None = Field(None, alias="remote-dir")
    keep: Scalar | None = None
    runtime: Scalar | None = None
    nodes: Scalar | None = None
    ntasks: Scalar | None = None
    cpus_per_task: Scalar | None = Field(None, alias="cpus-per-task")
    mem: Scalar | None = None
    gpus: Scalar | None = None
    time: Scalar | None = None
    partition: Scalar | None = None
    array: Scalar | None = None
    mpi: Scalar | None = None
    host_mpi: Scalar | None = Field(None, alias="host-mpi")
    allow_tcp: Scalar | None = Field(None, alias="allow-tcp")
    home: Scalar | None = None
    stage: Scalar | None = None
    results: Scalar | None = None
    workdir: Scalar | None = None
    keep_caches: Scalar | None = Field(None, alias="keep-caches")
    bind: Words | None = None
    env: Words | None = None
    env_file: Words | None = Field(None, alias="env-file")
    setup: Words | None = None
    options: Words | None = None


class Recipe(Section):
    name: Scalar
    sites: Named[Site] = {}


class Parameter(Model):
    type: Scalar | None = None
    default: Anything | None = None
    choices: Words | None = None
    description: Scalar | None = None


class Block(Model):
    description: Scalar | None = None
    once: Scalar | None = None
    licence: Scalar | None = None
    params: Named[Parameter] = {}
    reads: Scalar | None = None
    build_on: Scalar | None = None
    build: Many[Step] = []
    outputs: Words | None = None
    install: Many[Step] = []
    needs: Scalar | None = None
    steps: Many[Step] = []
    before_builds: Many[Step] = []
    after_builds: Many[Step] = []
    checks: Checks = []


M = TypeVar("M", bound=Model)


def validate(model: type[M], document: Node, earlier: Problems) -> M:
    """Validate a whole file. Raise all of its errors at once, together with the `earlier` ones."""
    problems: list[Error] = []
    try:
        checked = model.model_validate(document, context=problems)
    except ValidationError as error:
        for found in error.errors():
            # A misspelt key is also a missing one; the first report says it better.
            misspelt = f'Did you mean "{found["loc"][-1]}"?' if found["type"] == "missing" else None
            if not any(other.advice == misspelt for other in problems):
                problems.append(_explain(document, found["loc"], kind=found["type"], message=found["msg"]))
    for problem in problems:
        earlier.add(problem)
    earlier.report()
    return checked


def _explain(document: Node, path: tuple[int | str, ...], kind: str, message: str) -> Error:
    node, name = document, "the file"
    for part in path:
        if isinstance(node, Table) and part in node:
            node, name = node[Text(str(part), node.at)], f'"{part}"'
        elif isinstance(node, Items) and isinstance(part, int):
            node, name = node[part], f"each item of {name}"
    if isinstance(node, Items) and "list of words" in message:
        item = next(item for item in node if not isinstance(item, Text))
        what = "a list" if isinstance(item, Items) else "a mapping"
        return bad_input(f"{name} takes text or a list of words, and this is {what}", item.at)
    if kind == "missing":
        return bad_input(f'{name} needs "{path[-1]}"', node.at)
    wanted = {"list_type": "takes a list", "dict_type": "takes a mapping, such as {name: value}"}.get(kind)
    if kind == "dict_type" and isinstance(node, Items) and path[0] in ("matrix", "variants") and len(path) < 3:
        wanted = "takes a mapping, such as {one: {}, other: {}}"
    advice = 'Quote a value that holds ": " or starts with "[" or "{".' if "takes text" in message else ""
    return bad_input(f"{name} {wanted or message.removeprefix('Value error, ')}", node.at, advice)
