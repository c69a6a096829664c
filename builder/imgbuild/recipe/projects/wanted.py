"""`wanted`, in the python and conda blocks: their parameters and files, as requests for their installers."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from imgbuild import shell
from imgbuild.errors import Place, bad_input, check_choice, shown
from imgbuild.plan.describe import fingerprint
from imgbuild.recipe.document import Text, encoding_of, read_text
from imgbuild.recipe.files import SourceDirectory
from imgbuild.recipe.projects.conda import Environment, package_name, read_environment
from imgbuild.recipe.projects.locks import PYLOCK
from imgbuild.recipe.projects.pixi import read_workspace
from imgbuild.recipe.projects.pyproject import Asked, Project, build_requirements, read_project
from imgbuild.recipe.projects.requirements import Requirements, in_stage
from imgbuild.recipe.projects.toml import Toml
from imgbuild.recipe.projects.versions import best_in, common_range
from imgbuild.system import git

PROJECT_FILES = ("pyproject.toml", "setup.py", "pixi.toml", "pixi.lock", "uv.lock", "poetry.lock")
VERSION_FROM_GIT = re.compile(r"setuptools[-_]scm|hatch-vcs")


@dataclass(frozen=True)
class Given:
    """One use of a block."""

    params: Mapping[str, Any]
    written: Mapping[str, Sequence[Text]]  # The words under `with`, which have places.
    at: Place
    directory: SourceDirectory
    architecture: str
    more_groups: Sequence[str] = ()  # From `run --group`.

    def relative(self, path: Path) -> str:
        return os.path.relpath(path, self.directory.path)

    def in_stage(self, path: Path) -> str:
        return in_stage(self.relative(path))

    @property
    def names_packages(self) -> bool:
        """Whether the conda block's `packages` are other than its default."""
        return "packages" in self.written or self.params["packages"] != ["python", "pip"]

    def words(self, name: str) -> list[Text]:
        places = {str(word): word.at for word in self.written.get(name, ())}
        words = value if isinstance(value := self.params.get(name, ""), list) else [value]
        return [Text(word, places.get(str(word), self.at)) for word in words if word != ""]


@dataclass
class Wanted:
    values: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    digest: str = ""  # Of what the files ask for, if any were read.
    takes_groups: bool = False


def read_wanted(kind: str, given: Given) -> Wanted:
    check_choice("kind of project", kind, ("python", "conda"))
    wanted, pip = Wanted(), Requirements(given.directory)
    pip.read(given.words("packages" if kind == "python" else "pip"), given.directory.path)
    environment, named = Environment(), given.words("project")
    for name in given.words("file") if kind == "conda" else ():
        path = given.directory.path / pip.relative(given.directory.path / name, name.at)
        if path.name in PROJECT_FILES:
            named = [name]
            continue
        environment = read_environment(path)
        if environment.foreign:
            advice = f"`imgbuild init --from {shown(path)}` writes a recipe without that system's builds and packages."
            raise bad_input("this environment was exported on Windows or macOS", environment.foreign, advice)
        pip.read(environment.pip, path.parent)
        wanted.warnings += environment.warnings
    for name in given.words("requirements"):
        if PYLOCK.fullmatch(Path(name).name):
            named.append(name)
        else:
            pip.read_file(given.directory.path / name, name.at)
    has_file = bool(environment.specs or environment.pip or environment.explicit)
    may_use_pixi = kind == "conda" and not has_file and not given.names_packages
    projects = _projects(given, pip, named, may_use_pixi=may_use_pixi, has_file=has_file)
    wanted.warnings += pip.warnings
    wanted.values, wanted.takes_groups = _for_pip(given, pip, projects), bool(projects)
    if pixi := next((one for one in projects if one.lock and one.lock.kind == "pixi"), None):
        wanted.values |= _for_pixi(given, pixi, wanted, has_more=bool(pip.lines))
    elif kind == "conda":
        wanted.values |= _for_conda(given, environment, wanted, projects)
    else:
        wanted.values |= _for_python(given, projects)
    if projects or given.words("requirements") or has_file:
        declared = [project.declaration for project in projects]
        files = [
            pip.lines,
            pip.constraints,
            pip.options,
            environment.specs + environment.explicit,
            environment.channels,
            environment.variables,
        ]
        wanted.digest = fingerprint(json.dumps([*files, declared], default=str))
    return wanted


def _projects(
    given: Given, pip: Requirements, named: Sequence[Text], *, may_use_pixi: bool, has_file: bool
) -> list[Project]:
    """Read the `named` projects, then those that requirements name. `groups` apply to the first."""
    top, asked, chosen = given.directory.path, dict[Text, Asked](), "".join(given.words("lock"))
    is_only_source, only_locks = not (given.words("requirements") or has_file), set[Text]()
    for name in named:
        is_pylock = PYLOCK.fullmatch(last := Path(name).name)
        path = pip.relative((top / name).parent if is_pylock or last in PROJECT_FILES else top / name, name.at)
        # A pylock.toml among the requirements does not ask for the project beside it.
        only_locks |= {path} if is_pylock and path not in asked and path not in pip.projects else set()
        asked[path] = Asked(given.words("extras"), (), last if is_pylock else chosen, may_use_pixi, is_only_source)
    for path, extras in pip.projects.items():
        earlier = asked.get(path) or Asked(lock=chosen)
        asked[path] = replace(earlier, extras=[*extras, *earlier.extras])
    for key in ("extras", "groups", "lock"):
        if (words := given.words(key)) and not (named if key == "extras" else asked):
            raise bad_input(f'"{key}" is for a "project", and there is none', words[0].at)
    for path in list(asked)[:1]:
        asked[path] = replace(asked[path], groups=given.words("groups"), more_groups=given.more_groups)
    projects = []
    for path, one in asked.items():
        project = read_project(top / path, one, path.at)
        projects.append(replace(project, is_package=False) if path in only_locks else project)
        lock = project.lock
        pip.local += (
            pip.relative(other, path.at) for other in (*project.local, *([lock.file] if lock and lock.text else ()))
        )
        for other in (*project.manifests, *(lock.members if lock else ())):
            pip.relative(other, path.at)  # It must be in the context too.
    return projects


def _for_pip(given: Given, pip: Requirements, projects: Sequence[Project]) -> dict[str, Any]:
    indexes = [f"--index-url={url}" for url in given.words("index")]
    indexes = indexes or [option for option in pip.options if option.startswith("--index-url=")][-1:]
    options = [*(option for option in pip.options if not option.startswith("--index-url=")), *indexes]
    described = [_described(project, given.in_stage(project.directory)) for project in projects]
    if groups := given.words("groups"):
        described[0]["groups"] = groups
    # imgbuild.lock has a digest of the request, so a new key here would outdate it. Put those in the manifests.
    request = {
        "prefix": given.params["prefix"],
        "requirements": pip.lines,
        "constraints": pip.constraints,
        "options": options,
        "without": given.words("without"),
        "projects": described,
    }
    code, manifests = _code(given, pip, projects), _manifests(given, projects, has_own_index=bool(indexes))
    texts = [*pip.lines, *manifests["files"].values(), *(project.lock.text for project in projects if project.lock)]
    return {
        "pip": json.dumps(request, indent=1) if pip.lines or projects else "",
        "manifests": json.dumps(manifests | {"code": [entry for _, entry in code]}, default=str),
        "local": list(dict.fromkeys(map(str, pip.local))),
        "code": list(dict.fromkeys(given.relative(directory) for directory, _ in code)),
        "unread": [given.relative(one.directory) for one in projects if not one.is_static and not one.lock],
        "prepares": bool(code or manifests["no_isolation"]),
        "more_groups": list(given.more_groups),
        "needs_git": any(re.search(r'git\+\w+://|\bgit *=|type = "git"', text) for text in texts),
        "version": next(filter(None, (_version_from_git(path, entry["build_requires"]) for path, entry in code)), ""),
        "is_pixi": False,
    }


def _code(given: Given, pip: Requirements, projects: Sequence[Project]) -> list[tuple[Path, dict[str, Any]]]:
    """Return the directories that are installed after all dependencies: a lock's members only if it asks."""
    found = {path: (editable, False) for one in projects if one.lock for path, editable in one.lock.members.items()}
    found |= {
        one.directory: (given.relative(one.directory) in pip.editable, True) for one in projects if one.is_package
    }
    return [
        (
            path,
            {
                "path": given.in_stage(path),
                "editable": editable,
                "always": always,
                "build_requires": build_requirements(Toml(path / "pyproject.toml")),
            },
        )
        for path, (editable, always) in found.items()
    ]


def _manifests(given: Given, projects: Sequence[Project], *, has_own_index: bool) -> dict[str, Any]:
    """Describe the projects' manifests and locks. Manifests are passed as text, because uv does not read UTF-16."""
    texts, locks = {path: text for project in projects for path, text in project.manifests.items()}, {}
    for project in projects:
        if lock := project.lock:
            texts |= {
                toml.path: toml.text for toml in (Toml(path / "pyproject.toml") for path in lock.members) if toml.text
            }
            urls = {str(index["url"]).rstrip("/"): index for index in project.indexes}
            locks[given.in_stage(project.directory)] = {
                "kind": lock.kind,
                "file": given.in_stage(lock.file),
                "exists": bool(lock.text),
                "encoding": encoding_of(lock.file.read_bytes()) if lock.text else "",
                "extras": lock.extras,
                "indexes": {url: index.get("name", "") for url, index in urls.items()},
                "flat": [url for url, index in urls.items() if index.get("format") == "flat"],
                "has_own_index": has_own_index,
            }
    settings = projects[0].settings if projects else {}
    held = settings.get("no-build-isolation-package")
    return {
        # The block has its own release of uv.
        "files": {
            given.in_stage(path): re.sub(r"(?m)^ *required-version *=.*", "", text) for path, text in texts.items()
        },
        "locks": locks,
        "own_files": [*map(given.in_stage, texts), *(lock["file"] for lock in locks.values())],
        "settings": [[project.settings, project.indexes] for project in projects],
        "main": given.in_stage(projects[0].directory) if projects else "",
        "no_isolation": [*given.words("no_isolation"), *(held if isinstance(held, list) else ())],
        "index_strategy": settings.get("index-strategy", "first-index" if settings.get("index") else ""),
    }


def _described(project: Project, path: str) -> dict[str, Any]:
    return {
        "path": path,
        "name": project.name,
        "extras": project.extras,
        "python": str(project.python),
        "static": project.is_static,
        "package": project.is_package,
        "indexes": [str(index["url"]) for index in project.indexes],
        "build_requires": project.build_requires,
        "declaration": fingerprint(json.dumps(project.declaration, default=str)),
    }


def _version_from_git(directory: Path, build_requires: Sequence[str]) -> str:
    """The build has no .git to take a version from."""
    setup = directory / "setup.py"
    texts = [*build_requires, read_text(setup, any_bytes=True) if setup.is_file() else ""]
    if not any(map(VERSION_FROM_GIT.search, texts)):
        return ""
    described = re.search(r"(\d+(?:\.\d+)*(?:(?:a|b|rc)\d+)?)-(\d+)-(g\w+)$", git.description(directory))
    if not described:
        return "0.0.0"
    return described[1] if described[2] == "0" else f"{described[1]}.post{described[2]}+{described[3]}"


def _for_python(given: Given, projects: Sequence[Project]) -> dict[str, Any]:
    ranges, at = [project.python for project in projects], given.at
    for version in given.words("version"):
        if not re.fullmatch(r"3\.\d+(\.\d+)?", version):
            raise bad_input(f'"{version}" is not a version of Python, such as 3.11', version.at)
        ranges, at = [*ranges, SpecifierSet(f"=={version}.*")], version.at
    if (best := best_in(allowed := common_range(ranges))) is None:
        raise bad_input(f"no release of Python is {allowed}", at, "That comes from the project, `version` and uv.")
    request = {
        "prefix": f"{given.params['prefix']}/python",
        "specs": [best[1]],
        "channels": ["conda-forge"],
        "cuda": "",
    }
    return {"python": str(allowed), "minor": best[0], "conda": json.dumps(request | {"optional": True}, indent=1)}


def _for_pixi(given: Given, project: Project, wanted: Wanted, *, has_more: bool) -> dict[str, Any]:
    """To pixi, what others call a group is an environment."""
    for group in given.words("groups"):
        raise bad_input("pixi has environments in place of groups", group.at, "Choose one with `environment`.")
    environment = ["default", *given.words("environment"), *given.more_groups][-1]
    workspace = read_workspace(project.directory, environment, given.architecture, getattr(environment, "at", given.at))
    wanted.warnings += workspace.warnings
    files = {"manifest": given.in_stage(workspace.manifest), "lock": given.in_stage(project.directory / "pixi.lock")}
    request = {
        "prefix": given.params["prefix"],
        "specs": [],
        "channels": workspace.channels,
        "cuda": given.params["cuda"],
        "pixi": files | {"environment": environment, "digest": fingerprint(project.manifests[workspace.manifest])},
    }
    values = {"conda": json.dumps(request, indent=1), "exports": workspace.exports, "is_pixi": True, "more_groups": []}
    return values | ({} if workspace.has_pypi or has_more else {"pip": "", "code": []})


def _for_conda(given: Given, environment: Environment, wanted: Wanted, projects: Sequence[Project]) -> dict[str, Any]:
    if environment.explicit and given.names_packages:
        raise bad_input('an explicit list is complete, so "packages" cannot add to it', given.at)
    has_file, with_pip = environment.specs or environment.explicit, bool(wanted.values["pip"])
    specs = [*environment.specs, *(given.words("packages") if given.names_packages or not has_file else ())]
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
    request |= {"explicit": environment.explicit} if environment.explicit else {}
    allowed = common_range(project.python for project in projects)
    if "python" in request["specs"] and "3.99" not in allowed and (best := best_in(allowed)):
        request["specs"] = [best[1] if spec == "python" else spec for spec in request["specs"]]
    exports = "".join(f"{shell.export(name, value)}\n" for name, value in environment.variables.items())
    return {"conda": json.dumps(request, indent=1), "exports": exports}
