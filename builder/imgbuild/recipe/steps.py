"""Expands and checks one step of a recipe, giving a step of a plan."""

import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote, urlsplit

from imgbuild import plan, shell
from imgbuild.errors import bad_input
from imgbuild.recipe import models, values
from imgbuild.recipe.document import Text
from imgbuild.recipe.expressions import Scope
from imgbuild.recipe.files import SourceDirectory
from imgbuild.recipe.ignored import parse_ignore

URL = r"https?://[^\s/\[\]]+(/\S*)?|https?://\[[0-9a-f:]+\]\S*"
DEFAULT_MODE = 0o644
MAX_SCRIPT = 32_000  # Dockerfile parsers stop at 64 KiB a line, and Apptainer's at 64 KiB a section.


@dataclass(frozen=True)
class StepResolver:
    origin: plan.Origin
    scope: Scope
    directory: SourceDirectory
    workdir: str

    def resolve(self, step: models.Step) -> plan.Step | None:
        """Resolve any step but `use`, `sources` or a copy from a stage. Return None if it has nothing to do."""
        origin, scope = self.origin, self.scope
        if step.packages is not None:
            return self._packages(step.packages)
        if step.fetch is not None:
            return self._fetch(step.fetch)
        if step.git is not None:
            return self._git(step.git)
        if step.workdir is not None:
            return plan.Workdir(origin, self._path(step.workdir))
        if step.copy_ is not None:
            return self._copy(step.copy_)
        if step.file is not None:
            return self._file(step.file)
        if step.run is not None:
            if (text := script(scope, step.run)) and step.shell is not None:
                text = f"exec {shell.join([*values.command(scope, step.shell), text])}"
            offline = step.network is not None and bool(_matching(scope, step.network, "none", '"none"'))
            run = plan.Run(origin, text, offline=offline, has_own_shell=step.shell is not None)
            return replace(run, resumable=values.flag(scope, step.resumable)) if text else None
        if step.user is not None:
            return plan.User(origin, _user(step.user, scope))
        if step.env:
            changes = tuple(change for name, value in step.env.items() for change in _variable(name, value, scope))
            return plan.Env(origin, changes) if changes else None
        if step.alias:
            return plan.Alias(origin, tuple(_alias(name, text, scope) for name, text in step.alias.items()))
        if step.labels:
            return plan.Labels(origin, tuple(_label(name, text, scope) for name, text in step.labels.items()))
        return None

    def _path(self, node: Text, file_name: str | None = None) -> str:
        """Make a path absolute. If it is written as a directory, append `file_name`."""
        path = self.scope.text(node)
        if file_name is not None and path and values.names_a_directory(path):
            path = posixpath.join(path, file_name)
        return values.image_path(path, node.at, self.workdir)

    def _packages(self, model: models.PackagesByManager) -> plan.Packages | None:
        by_manager = []
        for manager, node in model:
            if manager != "at" and node is not None:
                found = [Text(name, word.at) for word in values.placed_words(self.scope, node) for name in word.split()]
                if option := next((name for name in found if name.startswith("-")), None):
                    raise bad_input(f'"{option}" is not a package', option.at, "Options need a `run` step.")
                by_manager.append((manager, tuple(map(str, found))))
        return plan.Packages(self.origin, tuple(by_manager)) if any(names for _, names in by_manager) else None

    def _fetch(self, model: models.Fetch) -> plan.Fetch:
        url = _matching(self.scope, model.url, URL, "an http or https URL", advice="`copy` takes local files.")
        sha256 = self.scope.text(model.sha256).lower().removeprefix("sha256:")
        if not re.fullmatch(r"[0-9a-f]{64}", sha256):
            advice = "`sha256sum FILE` prints it."
            raise bad_input("a sha256 has 64 hexadecimal digits, and this is not one", model.sha256.at, advice)
        unpack, strip = values.flag(self.scope, model.unpack), 0
        if model.strip is not None:
            strip = values.integer(self.scope.text(model.strip), model.strip.at)
            if strip < 0 or (strip and not unpack):
                raise bad_input('"strip" counts directories, and needs `unpack: true`', model.strip.at)
        if unpack and model.mode is not None:
            raise bad_input('"mode" is for a single file, not for an unpacked archive', model.mode.at)
        mode = DEFAULT_MODE if model.mode is None else values.file_mode(self.scope, model.mode)
        to = self._path(model.to, None if unpack else posixpath.basename(unquote(urlsplit(url).path)) or "download")
        return plan.Fetch(self.origin, url=url, sha256=sha256, to=to, unpack=unpack, strip=strip, mode=mode)

    def _git(self, model: models.Git) -> plan.Git:
        url = _matching(self.scope, model.url, r"[^-\s][^\x00-\x1f]*", "a repository's URL or path")
        ref = "HEAD"
        if model.ref is not None:
            ref = _matching(self.scope, model.ref, r"[^-+\s:~^?*\[][^\s:~^?*\[\\]*", "a branch, a tag or a commit")
        submodules = values.flag(self.scope, model.submodules, default=True)
        commit = ref.lower() if re.fullmatch("(?i)[0-9a-f]{40}", ref) else ""
        return plan.Git(self.origin, url, self.directory.path, ref, self._path(model.to), submodules, commit)

    def _copy(self, model: models.Copy) -> plan.Copy:
        if not (written := self.scope.text(model.source)):
            raise bad_input("this path is empty", model.source.at, 'The whole directory is ".".')
        exclude = values.words(self.scope, model.exclude)
        gitignore = None if model.gitignore is None else values.flag(self.scope, model.gitignore)
        preserve, unpack = values.flag(self.scope, model.preserve), values.flag(self.scope, model.unpack)
        path, ignore = Text(written, model.source.at), self._ignore(model)
        copy = self.selected(path, exclude=exclude, ignore=ignore, gitignore=gitignore, preserve=preserve)
        if copy.members is None and (exclude or ignore):
            key = "exclude" if exclude else "ignore"
            raise bad_input(f'"{key}" is for a directory, and "{written}" is a file', model.source.at)
        if unpack:
            from imgbuild.oci.tarball import is_tarball  # Its decompressors are slow to load.

            if not is_tarball(copy.source):
                raise bad_input(f'"unpack" is for a tar archive, and "{written}" is none', model.source.at)
        is_file = copy.members is None and not unpack
        to = self._path(model.to, posixpath.basename(written) if is_file and not preserve else None)
        if is_file and preserve and to != "/" and values.names_a_directory(self.scope.text(model.to)):
            to += "/"
        return replace(copy, to=to, late=values.flag(self.scope, model.late), unpack=unpack, **self._target(model))

    def _ignore(self, model: models.Copy) -> list[Text]:
        return [] if model.ignore is None else values.placed_words(self.scope, model.ignore)

    def selected(
        self,
        path: Text,
        *,
        exclude: Sequence[str] = (),
        ignore: Sequence[Text] = (),
        gitignore: bool | None = None,
        preserve: bool = False,
    ) -> plan.Copy:
        """Return a copy of these files that has no target yet."""
        source, members = self.directory.select(
            path, path.at, exclude=exclude, ignore=ignore, gitignore=bool(gitignore), preserve=preserve
        )
        named = self.directory.path / path if preserve and members is None else source  # A link lends its name.
        name = re.sub(r"^(\.\.(/|$))+", "", os.path.relpath(named, self.directory.path))
        return plan.Copy(
            self.origin, source=source, name=name, to="", members=members, gitignore=gitignore, preserve=preserve
        )

    def sources(self, model: models.Sources) -> Iterator[plan.Copy]:
        """Copy each path to the same relative place under `to`."""
        exclude, top = values.words(self.scope, model.exclude), self._path(model.to)
        gitignore = values.flag(self.scope, model.gitignore, default=True)
        for path in values.placed_words(self.scope, model.paths):
            copy = self.selected(path, exclude=exclude, gitignore=gitignore)
            yield replace(copy, to=values.image_path(path, path.at, top))

    def mount(self, model: models.Mount, *, stage: str = "", source: str = "") -> plan.Mount:
        """Resolve one of a step's `mounts`. `stage` is a name in the plan."""
        kinds = {"cache": model.cache, "secret": model.secret, "ssh": model.ssh}
        named = {key: _matching(self.scope, node, r"[\w/.+@:-]+", "a name") for key, node in kinds.items() if node}
        if len(named) + bool(stage) > 1:
            raise bad_input('a mount has only one of "from", "cache", "secret" and "ssh"', model.at)
        if not named and (model.mode or model.owner):
            raise bad_input('"mode" and "owner" are for a cache, a secret or an agent', model.at)
        for path in (to := self._path(model.to), source):
            if not re.fullmatch(r"[\w/.+@:-]*", path) or to == "/":
                raise bad_input(f'"{path}" cannot be part of a mount', model.at, "It may have no spaces or quotes.")
        mode, owner = None if model.mode is None else values.file_mode(self.scope, model.mode), None
        if model.owner is not None:
            ids = _matching(self.scope, model.owner, r"(?a)\d{1,9}(:\d{1,9})?", "a UID or UID:GID")
            uid, _, gid = ids.partition(":")
            owner = int(uid), int(gid or uid)
        mount = plan.Mount(to, stage, source, writable=values.flag(self.scope, model.writable), mode=mode, owner=owner)
        return mount._replace(cache=named.get("cache", ""), secret=named.get("secret", ""), ssh=named.get("ssh", ""))

    def copy_from_stage(self, model: models.Copy, stage: str) -> plan.CopyFromStage:
        """Resolve a `copy` from the stage whose name in the plan is `stage`."""
        at = model.source.at
        for key in ("exclude", "gitignore", "late", "preserve", "unpack"):
            if getattr(model, key) is not None:
                raise bad_input(f'"{key}" does not apply to a copy from a stage', model.at)
        source = values.image_path(self.scope.text(model.source), at, "/")
        if not re.fullmatch(r"[\w/.+@,=:*?-]+", source):
            raise bad_input(f'"{source}" cannot be taken from a stage', at, "It may have no spaces or quotes.")
        to = self._path(model.to)
        if to != "/" and values.names_a_directory(self.scope.text(model.to)):
            to += "/"
        parse_ignore(ignore := self._ignore(model))
        step = plan.CopyFromStage(self.origin, stage, source, to, ignore=tuple(map(str, ignore)), **self._target(model))
        if step.chmod and set(source) & set("*?") and not to.endswith("/"):
            raise bad_input('with a symbolic mode and a pattern, "to" must end with "/"', model.to.at)
        return step

    def _target(self, model: models.Copy) -> dict[str, Any]:
        name = "" if model.name is None else _matching(self.scope, model.name, r"[^/\x00-\x1f]+", "a file's name")
        return self._mode_and_owner(model) | {"inner_name": name}

    def _mode_and_owner(self, model: models.Copy | models.File) -> dict[str, Any]:
        fields: dict[str, Any] = {"owner": None if model.owner is None else _user(model.owner, self.scope)}
        if model.mode is None:
            return fields
        if values.SYMBOLIC_MODE.fullmatch(text := self.scope.text(model.mode)):
            return fields | {"chmod": re.sub(r"(^|,)(?=[-+=])", r"\1a", text)}  # As if there were no umask.
        return fields | {"mode": values.file_mode(self.scope, model.mode)}

    def _file(self, model: models.File) -> plan.File:
        name = "" if model.name is None else _matching(self.scope, model.name, r"(?a)\w[\w.-]*", "a plain file name")
        path = self._path(model.path, name or None)
        if values.names_a_directory(written := self.scope.text(model.path)) and not name:
            raise bad_input(f'"{written}" is a directory, and "file" needs the name of a file', model.path.at)
        manager = "" if model.pins is None else _matching(self.scope, model.pins, "pip|conda", "pip or conda")
        content = self.scope.text(model.content)
        if manager and not _is_json_object(content):
            raise bad_input('with "pins", the content must be a JSON object', model.content.at)
        return plan.File(self.origin, path, content=content, manager=manager, name=name, **self._mode_and_owner(model))


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def script(scope: Scope, node: Text) -> str:
    """Expand and check a script. A blank one becomes empty."""
    text = scope.text(node).strip("\n")
    if len(text.encode()) > MAX_SCRIPT:
        advice = "Put it in a file beside the recipe, copy that, and run it."
        raise bad_input(f"this script is over the limit of {MAX_SCRIPT:,} bytes", node.at, advice)
    if "\r" in text:
        raise bad_input("a script cannot hold a carriage return", node.at, "Let printf '\\r' write it.")
    return text if text.strip() else ""


def _matching(scope: Scope, node: Text, pattern: str, what: str, *, advice: str = "") -> str:
    if not re.fullmatch(pattern, text := scope.text(node)):
        raise bad_input(f'"{text}" is not {what}', node.at, advice)
    return text


def _user(node: Text, scope: Scope) -> str:
    return _matching(scope, node, r"(?a)\w[\w.-]*(:\w[\w.-]*)?", "a user", advice="Write NAME, UID or UID:GID.")


def _variable(key: Text, model: models.Variable, scope: Scope) -> Iterator[plan.Variable]:
    advice = 'A name has letters, digits and "_", and does not start with a digit.'
    name = _matching(scope, key, shell.NAME.pattern, "a name for a variable", advice=advice)
    if (model.value is None) == (model.prepend is None and model.append is None):
        raise bad_input(f'"{name}" takes either a value, or "prepend" and "append"', key.at)
    if model.value is not None:
        value = values.one_line(scope.text(model.value), model.value.at, f"the variable {name}")
        if name.endswith("PATH") and re.search(rf"\$({name}\b|\{{{name}\}})", value):
            advice = f"To add a directory, write {name}: {{prepend: /some/directory}}, or append."
            raise bad_input(f"values are literal, so ${name} would not be expanded", model.value.at, advice)
        yield plan.Variable(name, value, comment=key.at.comment)
    separator = ":" if model.separator is None else _matching(scope, model.separator, "[:,]", '":" or ","')
    for node in (model.prepend, model.append):
        if node is not None:
            # An empty element would put the current directory on the path.
            directories = separator.join(values.flatten(scope.value(node), node.at)).split(separator)
            if value := values.one_line(separator.join(filter(None, directories)), node.at, f"the variable {name}"):
                comment = key.at.comment if node is (model.prepend or model.append) else ""
                yield plan.Variable(name, value, "prepend" if node is model.prepend else "append", comment, separator)


def _alias(key: Text, node: Text, scope: Scope) -> tuple[str, str]:
    name = _matching(scope, key, r"(?a)\w[\w.+@-]*", "a name for a command")
    if not (text := script(scope, node).strip()):
        raise bad_input(f'the alias "{name}" runs nothing', key.at)
    return name, text


def _label(key: Text, node: Text, scope: Scope) -> tuple[str, str]:
    name = _matching(scope, key, r"(?a)\w[\w./:@+-]*", "a name for a label", advice="One looks like org.example.owner.")
    # A definition file keeps a label on one line.
    return name, values.one_line(re.sub(r"\s*\n\s*", " ", scope.text(node).strip()), node.at, "a label")
