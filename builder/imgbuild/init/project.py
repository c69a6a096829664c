"""A project's own files, such as pyproject.toml or CMakeLists.txt, as a short recipe."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from imgbuild.errors import Place, bad_input, shown
from imgbuild.init.draft import Draft, Harmless, Translation
from imgbuild.init.libraries import MPI, needed_by
from imgbuild.recipe.document import read_text
from imgbuild.recipe.files import SourceDirectory, is_product
from imgbuild.recipe.projects.conda import for_linux, is_list, package_name, read_environment
from imgbuild.recipe.projects.locks import MAX_LOCK_BYTES, PYLOCK
from imgbuild.recipe.projects.pyproject import Asked, Project, is_project, read_project
from imgbuild.recipe.projects.requirements import OTHER_SYSTEMS, Requirements
from imgbuild.recipe.projects.versions import best_in, common_range

BASE, BASES_PYTHON = "debian:trixie-slim", "3.13.5"
# What a directory is searched for, in this order.
FILES = (
    *("Dockerfile", "Containerfile", "Singularity", "*.def", "environment.yml", "environment.yaml", "pixi.toml"),
    *("pyproject.toml", "setup.py", "pylock.toml", "requirements.txt", "CMakeLists.txt", "configure", "configure.ac"),
)
KINDS = {
    r"pyproject\.toml|setup\.py|(uv|poetry|pixi)\.lock|pixi\.toml|pylock(\.[^.]+)?\.toml": "project",
    r"CMakeLists\.txt": "cmake",
    r"configure(\.ac)?": "autotools",
    r"(?i)(?!.*(docker|container)file).*\.ya?ml": "conda",
    r"(?i)(?!.*(docker|container)file)(.*requirements.*|.*\.(txt|in|lock))": "requirements",
}
COMPILES = re.compile(r"(?i)cython|scikit.build|meson|pybind11|nanobind|\bExtension\(|ext.modules")
RENDERS = {"mujoco", "dm-control", "pyopengl", "pyrender", "vtk", "pyvista", "robosuite"}


def found_in(directory: Path) -> list[Path]:
    """Return the files that `init --from` could start from, the best first."""

    def fits(path: Path) -> bool:
        if path.suffix == ".def":  # Also the ending of other kinds of file.
            return "bootstrap:" in read_text(path, 1 << 30, any_bytes=True).lower()
        tables = r"\[(project|build-system|dependency-groups|tool\.(poetry|pixi|uv\.workspace))"
        return path.name != "pyproject.toml" or bool(re.search(tables, read_text(path, any_bytes=True)))

    return [path for name in FILES for path in sorted(directory.glob(name)) if path.is_file() and fits(path)]


def source_file(source: Path) -> Path:
    if not source.is_dir():
        return source
    if not (found := found_in(source)):
        names = ", ".join(name for name in FILES if name != "environment.yaml")
        raise bad_input(f"{shown(source)} has nothing to start from", advice=f"imgbuild looks for {names}.")
    return found[0]


def kind_of(source: Path) -> str | None:
    """Return None for a Dockerfile or a definition file."""
    return next((kind for pattern, kind in KINDS.items() if re.fullmatch(pattern, source.name)), None)


def from_project(source: Path, recipe_directory: Path, *, whole_directory: bool) -> Draft:
    """With `whole_directory`, the files beside `source` count too."""
    kind = kind_of(source)
    # A file that cannot be read gets the same error, whatever its kind.
    read_text(source, MAX_LOCK_BYTES, any_bytes=kind in ("cmake", "autotools"))
    draft, source = Draft(Place(shown(source)), base=BASE), source.absolute()
    kind = "conda" if kind == "requirements" and is_list(source) else kind
    reader = _Reader(source, SourceDirectory(recipe_directory.resolve(), Path("/"), ""), draft)
    steps = reader.compiled(kind) if kind in ("cmake", "autotools") else reader.python(kind, whole_directory)
    draft.add(draft.steps, draft.at, [{"use": "cluster-defaults"}, *steps])
    return draft


class _Reader:
    def __init__(self, source: Path, recipe: SourceDirectory, draft: Draft) -> None:
        self._source, self._directory, self._recipe, self._draft = source, source.parent, recipe, draft

    def _relative(self, path: Path) -> str:
        return os.path.relpath(path.parent.resolve() / path.name, self._recipe.path)

    def compiled(self, block: str) -> Translation:
        names = ("CMakeLists.txt", "*/CMakeLists.txt", "cmake/*.cmake") if block == "cmake" else ("configure.ac",)
        packages, unknown = needed_by(
            "\n".join(read_text(path, any_bytes=True) for name in names for path in self._directory.glob(name))
        )
        yield from [{"use": "mpich"}] if MPI in packages else []
        yield from (
            Harmless(f"it looks for {name}: add Debian's package for that to `build_packages`") for name in unknown
        )
        yield _use(block, {"source": self._relative(self._directory), "build_packages": tuple(packages)})

    def python(self, kind: str | None, whole_directory: bool) -> Translation:
        source, at, given = self._source, self._draft.at, dict[str, Any]()
        pip, project, names = Requirements(self._recipe), None, set[str]()
        if kind == "conda":
            environment = read_environment(source)
            given["file"], names = self._relative(source), set(map(package_name, environment.specs))
            if environment.foreign:
                specs, dropped = for_linux(environment)
                theirs = "|".join(OTHER_SYSTEMS.values())
                dropped += (line for line in environment.pip if re.match(rf"(?i)({theirs})\b(?!.*;)", line))
                environment.pip = [line for line in environment.pip if line not in dropped]
                channels = [name for name in environment.channels if name not in ("defaults", "nodefaults")]
                given = {"packages": list(specs), "pip": list(map(str, environment.pip))}
                given["channels"] = tuple(map(str, dict.fromkeys([*channels, "conda-forge"])))
                lacks = f", and without {', '.join(dropped)}" if dropped else ""
                yield Harmless(
                    f"it was exported on Windows or macOS, so its packages are listed without their builds{lacks}"
                )
                yield from [{"env": dict(environment.variables)}] if environment.variables else []
            pip.read(environment.pip, self._directory)
            yield from (Harmless(text.partition(": ")[2]) for text in environment.warnings)
        elif kind == "requirements":
            pip.read_file(source, at)
            given["requirements"] = (self._relative(source),)
        has_python = kind != "conda" or bool({"python", "pip"} & names or pip.lines)
        if kind == "project" or (whole_directory and has_python and not pip.projects and is_project(self._directory)):
            is_lock = source.suffix == ".lock" or PYLOCK.fullmatch(source.name)
            named = source.name if is_lock and source.name != "pixi.lock" else ""
            alone, listed = kind == "project", self._directory / "requirements.txt"
            asked = Asked(lock=named, may_use_pixi=alone and not named, is_only_source=alone)
            project = read_project(self._directory, asked, at)
            given |= {"project": self._relative(self._directory), "lock": named}
            if whole_directory and alone and not (project.requirements or project.lock) and listed.is_file():
                pip.read_file(listed, at)
                given["requirements"] = (self._relative(listed),)
        projects = (
            [project] if project else [read_project(self._recipe.path / path, Asked(), at) for path in pip.projects]
        )
        wanted = pip.names | {found.name.lower() for one in projects for found in one.requirements}
        is_pixi = project and project.lock and project.lock.kind == "pixi"
        block = "conda" if kind == "conda" or is_pixi else "python"
        given = ({"version": self._python_version(projects)} if block == "python" else {}) | given
        if any(map(_compiles, projects)):
            given["build_packages"] = ("g++", "python3-dev") if block == "python" and not given["version"] else ("g++",)
        yield from [{"use": "mpich"}] if "mpi4py" in wanted - names else []
        yield _use(block, given)
        if renders := sorted((wanted | names) & RENDERS):
            self._draft.hints.append(f"For {renders[0]} to render, add `- use: osmesa`, or `- use: glvnd` for a GPU.")
        if not any(one.is_package for one in projects) or any(self._scripts()):
            yield from self._code()

    def _python_version(self, projects: list[Project]) -> str:
        """Return "" if the base's own Python will do."""
        pinned = self._directory / ".python-version"
        if pinned.is_file() and (match := re.search(r"(?m)^(?:\D*)(3\.\d+)", read_text(pinned))):
            return "" if BASES_PYTHON.startswith(f"{match[1]}.") else match[1]
        if all(BASES_PYTHON in project.python for project in projects):
            return ""
        if best := best_in(allowed := common_range(project.python for project in projects)):
            return best[0]
        raise bad_input(f"no release of Python is {allowed}", self._draft.at)

    def _scripts(self) -> Iterator[Path]:
        paths = (path for pattern in ("*.py", "scripts/*") for path in self._directory.glob(pattern))
        return (path for path in paths if path.name not in ("setup.py", "conftest.py", "noxfile.py"))

    def _code(self) -> Translation:
        products = (path for path in sorted(self._directory.iterdir()) if is_product(path, path.is_dir()))
        exclude = tuple(dict.fromkeys(["__pycache__", *(f"/{path.name}" for path in products)]))
        copy = {"from": self._relative(self._directory), "to": "/app", "gitignore": True, "late": True}
        yield from ({"copy": copy | {"exclude": exclude}}, {"workdir": "/app"})


def _use(block: str, given: dict[str, Any]) -> dict[str, Any]:
    return {"use": block, "with": {name: value for name, value in given.items() if value}}


def _compiles(project: Project) -> bool:
    texts = [read_text(path, any_bytes=True) for path in project.directory.glob("setup.py")]
    texts += (name for text in project.manifests.values() for name in re.findall("ext-modules", text))
    return any(map(COMPILES.search, [*project.build_requires, *texts]))
