"""One written step, expanded and checked, as a step of a plan."""

import os
import posixpath
import re
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

from imgbuild import plan, shell
from imgbuild.errors import bad_input
from imgbuild.recipe import models, values
from imgbuild.recipe.document import Text
from imgbuild.recipe.expressions import Scope
from imgbuild.recipe.files import SourceDirectory

MANAGERS = ("any", "apt", "dnf", "apk", "zypper")
MAX_SCRIPT = 32_000
"""Dockerfile parsers stop at 64 KiB a line, and Apptainer's at 64 KiB a section."""


def resolve_step(
    step: models.Step, origin: plan.Origin, scope: Scope, directory: SourceDirectory, workdir: str
) -> plan.Step | None:
    """Resolve any step but `use`. One that turns out to have nothing to do gives None."""
    if step.packages is not None:
        return _packages(step.packages, origin, scope)
    if step.fetch is not None:
        return _fetch(step.fetch, origin, scope, workdir)
    if step.workdir is not None:
        return plan.Workdir(origin, values.image_path(scope.text(step.workdir), step.workdir.at, workdir))
    if step.copy_ is not None:
        return _copy(step.copy_, origin, scope, directory, workdir)
    if step.file is not None:
        return _file(step.file, origin, scope, workdir)
    if step.run is not None:
        if (text := script(scope, step.run)) and step.shell is not None:
            text = f"exec {shell.join([*values.command(scope, step.shell), text])}"
        return plan.Run(origin, text) if text else None
    if step.user is not None:
        return plan.User(origin, _user(step.user, scope))
    if step.env:
        changes = (change for name, value in step.env.items() for change in _variable(name, value, scope))
        return plan.Env(origin, variables) if (variables := tuple(changes)) else None
    if step.alias:
        return plan.Alias(origin, tuple(_alias(name, text, scope) for name, text in step.alias.items()))
    if step.labels:
        return plan.Labels(origin, tuple(_label(name, text, scope) for name, text in step.labels.items()))
    return None


def script(scope: Scope, node: Text) -> str:
    text = scope.text(node).lstrip("\n").rstrip("\n")
    if len(text.encode()) > MAX_SCRIPT:
        advice = "Put it in a file beside the recipe, copy that, and run it."
        raise bad_input(f"this script is over the limit of {MAX_SCRIPT:,} bytes", node.at, advice)
    if "\r" in text:
        raise bad_input("a script cannot hold a carriage return", node.at, "Let printf '\\r' write it.")
    return text if text.strip() else ""


def _packages(model: models.PackagesByManager, origin: plan.Origin, scope: Scope) -> plan.Packages | None:
    by_manager = []
    for manager in MANAGERS:
        if (node := getattr(model, manager)) is not None:
            names = tuple(name for word in values.words(scope, node) for name in word.split())
            if option := next((name for name in names if name.startswith("-")), None):
                raise bad_input(f'"{option}" is not a package', node.at, "Options need a `run` step.")
            by_manager.append((manager, names))
    return plan.Packages(origin, tuple(by_manager)) if any(names for _, names in by_manager) else None


def _fetch(model: models.Fetch, origin: plan.Origin, scope: Scope, workdir: str) -> plan.Fetch:
    url, sha256 = scope.text(model.url), scope.text(model.sha256).lower().removeprefix("sha256:")
    if not re.fullmatch(r"https?://[^\s/\[\]]+(/\S*)?|https?://\[[0-9a-f:]+\]\S*", url):
        raise bad_input(f'"{url}" is not an http or https URL', model.url.at, "`copy` takes local files.")
    if not re.fullmatch(r"[0-9a-f]{64}", sha256):
        advice = "`sha256sum FILE` prints it."
        raise bad_input("a sha256 has 64 hexadecimal digits, and this is not one", model.sha256.at, advice)
    unpack = model.unpack is not None and values.boolean(scope.text(model.unpack), model.unpack.at)
    strip = 0
    if model.strip is not None:
        strip = values.integer(scope.text(model.strip), model.strip.at)
        if strip < 0 or (strip and not unpack):
            raise bad_input('"strip" counts directories, and needs `unpack: true`', model.strip.at)
    if unpack and model.mode is not None:
        raise bad_input('"mode" is for a single file, not for an unpacked archive', model.mode.at)
    to = scope.text(model.to)
    if not unpack and to and values.names_a_directory(to):
        to = posixpath.join(to, posixpath.basename(unquote(urlsplit(url).path)) or "download")
    mode = values.file_mode(scope, model.mode)
    to = values.image_path(to, model.to.at, workdir)
    return plan.Fetch(origin, url, sha256, to, unpack, strip, 0o644 if mode is None else mode)


def _copy(model: models.Copy, origin: plan.Origin, scope: Scope, directory: SourceDirectory, workdir: str) -> plan.Copy:
    written, to = scope.text(model.source), scope.text(model.to)
    if not written:
        raise bad_input("this path is empty", model.source.at, 'The whole directory is ".".')
    source, members = directory.select(written, model.source.at)
    if members is None and to and values.names_a_directory(to):
        to = posixpath.join(to, posixpath.basename(written))
    to = values.image_path(to, model.to.at, workdir)
    name = re.sub(r"^(\.\.(/|$))+", "", os.path.relpath(source, directory.path))
    mode, owner = values.file_mode(scope, model.mode), _owner(model, scope)
    return plan.Copy(origin, source=source, name=name, to=to, members=members, mode=mode, owner=owner)


def resolve_copy_from_stage(
    model: models.Copy, stage: str, origin: plan.Origin, scope: Scope, workdir: str
) -> plan.CopyFromStage:
    """A `copy` from a stage, whose name in the plan is `stage`."""
    source, written = values.image_path(scope.text(model.source), model.source.at, "/"), scope.text(model.to)
    if not re.fullmatch(r"[\w/.+@,=:*?-]+", source):
        raise bad_input(f'"{source}" cannot be taken from a stage', model.source.at, "It may have no spaces or quotes.")
    to = values.image_path(written, model.to.at, workdir).rstrip("/") + "/" * values.names_a_directory(written)
    return plan.CopyFromStage(
        origin, stage, source, to or "/", values.file_mode(scope, model.mode), _owner(model, scope)
    )


def _owner(model: models.Copy, scope: Scope) -> str | None:
    return None if model.owner is None else _user(model.owner, scope)


def _user(node: Text, scope: Scope) -> str:
    name = scope.text(node)
    if not re.fullmatch(r"\w[\w.-]*(:\w[\w.-]*)?", name, re.ASCII):
        raise bad_input(f'"{name}" is not a user', node.at, "Write NAME, UID or UID:GID.")
    return name


def _file(model: models.File, origin: plan.Origin, scope: Scope, workdir: str) -> plan.File:
    written = scope.text(model.path)
    path = values.image_path(written, model.path.at, workdir)
    if values.names_a_directory(written):
        raise bad_input(f'"{written}" is a directory, and "file" needs the name of a file', model.path.at)
    mode = values.file_mode(scope, model.mode)
    return plan.File(origin, path, scope.text(model.content), 0o644 if mode is None else mode)


def _variable(key: Text, model: models.Variable, scope: Scope) -> Iterator[plan.Variable]:
    name = scope.text(key)
    if not shell.NAME.fullmatch(name):
        advice = 'A name has letters, digits and "_", and does not start with a digit.'
        raise bad_input(f'"{name}" is not a name for a variable', key.at, advice)
    if (model.value is None) == (model.prepend is None and model.append is None):
        raise bad_input(f'"{name}" takes either a value, or "prepend" and "append"', key.at)
    if model.value is not None:
        value = values.one_line(scope.text(model.value), model.value.at, f"the variable {name}")
        if name.endswith("PATH") and re.search(rf"\$({name}\b|\{{{name}\}})", value):
            advice = f"To add a directory, write {name}: {{prepend: /some/directory}}, or append."
            raise bad_input(f"values are literal, so ${name} would not be expanded", model.value.at, advice)
        yield plan.Variable(name, value, comment=key.at.comment)
    for node in (model.prepend, model.append):
        if node is not None:
            # An empty element would put the current directory on the path.
            directories = ":".join(values.flatten(scope.value(node), node.at)).split(":")
            if value := values.one_line(":".join(filter(None, directories)), node.at, f"the variable {name}"):
                comment = key.at.comment if node is (model.prepend or model.append) else ""
                yield plan.Variable(name, value, "prepend" if node is model.prepend else "append", comment)


def _alias(key: Text, node: Text, scope: Scope) -> tuple[str, str]:
    name, text = scope.text(key), script(scope, node).strip()
    if not re.fullmatch(r"\w[\w.+@-]*", name, re.ASCII):
        raise bad_input(f'"{name}" is not a name for a command', key.at)
    if not text:
        raise bad_input(f'the alias "{name}" runs nothing', key.at)
    return name, text


def _label(key: Text, node: Text, scope: Scope) -> tuple[str, str]:
    name = scope.text(key)
    if not re.fullmatch(r"\w[\w./:@+-]*", name, re.ASCII):
        raise bad_input(f'"{name}" is not a name for a label', key.at, "One looks like org.example.owner.")
    # A definition file keeps a label on one line.
    return name, values.one_line(re.sub(r"\s*\n\s*", " ", scope.text(node).strip()), node.at, "a label")
