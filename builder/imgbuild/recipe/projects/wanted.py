"""`wanted`, in the python and conda blocks: their parameters and files, as requests for their installers."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from imgbuild import shell
from imgbuild.errors import Place, bad_input, check_choice, shown
from imgbuild.plan.describe import fingerprint
from imgbuild.recipe.document import Text
from imgbuild.recipe.files import SourceDirectory
from imgbuild.recipe.projects.conda import Environment, package_name, read_environment
from imgbuild.recipe.projects.pyproject import Project, read_project
from imgbuild.recipe.projects.requirements import Requirements, in_stage
from imgbuild.system import git

VERSION_FROM_GIT = re.compile(r"setuptools[-_]scm|hatch-vcs")


@dataclass(frozen=True)
class Given:
    """One use of a block."""

    params: Mapping[str, Any]
    written: Mapping[str, Sequence[Text]]  # The words under `with`, which have places.
    at: Place
    directory: SourceDirectory

    def words(self, name: str) -> list[Text]:
        places = {str(word): word.at for word in self.written.get(name, ())}
        words = value if isinstance(value := self.params[name], list) else [value]
        return [Text(word, places.get(str(word), self.at)) for word in words if word != ""]


@dataclass
class Wanted:
    values: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    digest: str = ""  # Of what the files ask for, if any were read.


def read_wanted(kind: str, given: Given) -> Wanted:
    check_choice("kind of project", kind, ("python", "conda"))
    wanted, pip = Wanted(), Requirements(given.directory)
    pip.read(given.words("packages" if kind == "python" else "pip"), given.directory.path)
    environment = Environment()
    for name in given.words("file") if kind == "conda" else ():
        path = given.directory.path / pip.relative(given.directory.path / name, name.at)
        environment = read_environment(path)
        pip.read(environment.pip, path.parent)
        wanted.warnings += environment.warnings
    for name in given.words("requirements"):
        pip.read_file(given.directory.path / name, name.at)
    projects = _projects(given, pip)
    wanted.values = _for_pip(given, pip, projects)
    if kind == "conda":
        wanted.values |= _for_conda(given, environment, wanted, with_pip=bool(wanted.values["pip"]))
    if projects or given.words("requirements") or environment.specs or environment.pip:
        declared = [project.declaration for project in projects]
        files = [
            pip.lines,
            pip.constraints,
            pip.options,
            environment.specs,
            environment.channels,
            environment.variables,
        ]
        wanted.digest = fingerprint(json.dumps([*files, declared], default=str))
    return wanted


def _projects(given: Given, pip: Requirements) -> list[Project]:
    extras, top = given.words("extras"), given.directory.path
    for name in given.words("project"):
        path = top / name.removesuffix("pyproject.toml").removesuffix("setup.py")
        pip.projects.setdefault(pip.relative(path, name.at), []).extend(extras)
    if extras and not given.words("project"):
        raise bad_input('"extras" are those of a "project", and there is none', extras[0].at)
    projects = [read_project(top / path, own_extras, path.at) for path, own_extras in pip.projects.items()]
    for project, name in zip(projects, pip.projects, strict=True):
        pip.local += (pip.relative(other, name.at) for other in project.local)
    return projects


def _for_pip(given: Given, pip: Requirements, projects: Sequence[Project]) -> dict[str, Any]:
    def relative(project: Project) -> str:
        return os.path.relpath(project.directory, given.directory.path)

    indexes = [f"--index-url={url}" for url in given.words("index")]
    indexes = indexes or [option for option in pip.options if option.startswith("--index-url=")][-1:]
    options = [*(option for option in pip.options if not option.startswith("--index-url=")), *indexes]
    request = {
        "prefix": given.params["prefix"],
        "requirements": pip.lines,
        "constraints": pip.constraints,
        "options": options,
        "without": given.words("without"),
        "projects": [_described(project, in_stage(relative(project))) for project in projects],
    }
    texts = [*pip.lines, *(text for project in projects for text in (project.manifest, project.lock))]
    locks = [os.path.normpath(f"{relative(project)}/uv.lock") for project in projects if project.lock]
    return {
        "pip": json.dumps(request, indent=1) if pip.lines or projects else "",
        # These are not copied, because uv does not read UTF-16.
        "manifests": json.dumps(
            {in_stage(f"{relative(p)}/pyproject.toml"): p.manifest for p in projects if p.manifest}
        ),
        "local": list(dict.fromkeys(map(str, [*pip.local, *locks]))),
        "code": [relative(project) for project in projects if project.is_package],
        "unread": [relative(project) for project in projects if not project.is_static],
        "needs_git": any(re.search(r"git\+\w+://|\bgit *=", text) for text in texts),
        "version": next(filter(None, map(_version_from_git, projects)), ""),
    }


def _described(project: Project, path: str) -> dict[str, Any]:
    return {
        "path": path,
        "name": project.name,
        "extras": project.extras,
        "python": str(project.python),
        "static": project.is_static,
        "package": project.is_package,
        "indexes": project.indexes,
        "build_requires": project.build_requires,
        "declaration": fingerprint(json.dumps(project.declaration, default=str)),
    }


def _version_from_git(project: Project) -> str:
    """The build has no .git to take a version from."""
    setup = project.directory / "setup.py"
    texts = [*project.build_requires, setup.read_text(errors="replace") if setup.is_file() else ""]
    if not any(map(VERSION_FROM_GIT.search, texts)):
        return ""
    described = re.search(r"(\d+(?:\.\d+)*(?:(?:a|b|rc)\d+)?)-(\d+)-(g\w+)$", git.description(project.directory))
    if not described:
        return "0.0.0"
    return described[1] if described[2] == "0" else f"{described[1]}.post{described[2]}+{described[3]}"


def _for_conda(given: Given, environment: Environment, wanted: Wanted, *, with_pip: bool) -> dict[str, Any]:
    only_file = environment.specs and "packages" not in given.written and given.params["packages"] == ["python", "pip"]
    specs = [*environment.specs, *([] if only_file else given.words("packages"))]
    names = {package_name(spec) for spec in environment.specs} | {re.split(r"[^\w.-]", spec)[0] for spec in specs}
    channels = given.words("channels")
    if "channels" not in given.written and channels == ["conda-forge"]:
        channels = [name for name in environment.channels if name not in ("defaults", "nodefaults")] or channels
        if defaults := next((name for name in environment.channels if name == "defaults"), None):
            wanted.warnings.append(
                f"{defaults.at}: Anaconda's defaults has terms of its own, so conda-forge stands in for it. "
                "To choose the channels, set the conda block's `channels`, which takes URLs too"
            )
            channels += [] if "conda-forge" in channels else [Text("conda-forge", defaults.at)]
    for channel in channels:
        if channel.startswith((".", "~")):
            raise bad_input(
                f"the channel {shown(Path(channel))} is a directory, which the build cannot see", channel.at
            )
    request = {
        "prefix": given.params["prefix"],
        "specs": [*specs, *(name for name in ("python", "pip") if with_pip and name not in names)],
        "channels": channels,
        "cuda": given.params["cuda"],
    }
    exports = "".join(f"{shell.export(name, value)}\n" for name, value in environment.variables.items())
    return {"conda": json.dumps(request, indent=1), "exports": exports}
