"""Private files that a plan would put into an image: which to leave out, to refuse, and to warn of."""

import contextlib
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from imgbuild import plan as p
from imgbuild import shell
from imgbuild.environment import credentials
from imgbuild.environment.credentials import HEAD, holds_credential, holds_password
from imgbuild.environment.rules import is_secret
from imgbuild.errors import Error, bad_input, hidden, shown
from imgbuild.progress import Progress
from imgbuild.recipe.blocks import bundled_directory
from imgbuild.recipe.ignored import GitIgnore
from imgbuild.system import git
from imgbuild.system.digests import file_digest, of_each

if TYPE_CHECKING:  # `generate` needs none of what that module imports.
    from imgbuild.pipeline.options import BuildOptions

MAX_NAMED = 12
READABLE = "Anyone who gets the image can read"
USE_A_SECRET = "A step can get a secret from `build --secret` instead."


def without_own_files(plan: p.Plan, summary: Path | None = None) -> p.Plan:
    """Leave the summary file, stdout and stderr out of every copy, and a recipe with sites out of directories."""
    written = list(filter(None, [summary, Path("/dev/stdout"), Path("/dev/stderr")]))
    identities = _identities(written)
    plan = plan.with_steps(
        lambda _, steps: (one for one in steps if not (isinstance(one, p.Copy) and _identity(one.source) in identities))
    )
    return _without(plan, written + [plan.recipe] * plan.has_sites, lambda step, name: None)


def without_secrets(plan: p.Plan, options: "BuildOptions", progress: Progress) -> p.Plan:
    """Take the files that --secret reads out of every `copy` step."""

    def found(step: p.Copy, name: str | None) -> None:
        if name is None:
            advice = "`run` steps find it in /run/secrets, and it stays out of the image."
            raise bad_input(f"{shown(step.source)} is a --secret, so it cannot be copied", step.origin.at, advice)
        progress.note(f"{step.origin.at}: {name} is not copied, because --secret reads it")

    return _without(plan, options.secret_files(), found)


def _without(plan: p.Plan, files: Iterable[Path], found: Callable[[p.Copy, str | None], None]) -> p.Plan:
    """Leave these out under any name, and tell `found` of each. It gets None for a step that names the file itself."""
    identities = _identities(files)

    def without(step: p.Step) -> p.Step:
        if not identities or not isinstance(step, p.Copy):
            return step
        if step.members is None:
            if _identity(step.source) in identities:
                found(step, None)
            return step
        top = str(step.source)
        left_out = [name for name in step.members if _identity(f"{top}/{name}") in identities]
        for name in left_out:
            found(step, name)
        return replace(step, members=tuple(name for name in step.members if name not in left_out))

    return plan.with_steps(lambda _, steps: map(without, steps))


def _identities(files: Iterable[Path]) -> set[tuple[int, int]]:
    return {(status.st_dev, status.st_ino) for status in (file.stat() for file in files if file.is_file())}


def _identity(path: Path | str) -> tuple[int, int]:
    status = os.lstat(path)
    return status.st_dev, status.st_ino


def exposures(plan: p.Plan, allowed: Sequence[Path], *, generated: bool = False) -> Iterator[str]:
    """Yield a warning for each step that brings in what looks private. With `generated`, also for its files' text.

    Raises for such a file that only happens to be in a copied directory: one that no step names, that git does not
    track, and that is not at or below an `allowed` path.
    """
    for step in plan.every_step:
        at = step.origin.own_place
        if isinstance(step, p.Copy) and not step.source.is_relative_to(bundled_directory().resolve()):
            yield from (f"{at}: {text}" for text in _copied(step, plan.recipe.resolve().parent, allowed))
        elif isinstance(step, p.File) and step.origin.used_at:
            if generated and holds_password(step.content.encode()):
                yield f"{at}: the generated files hold a password from this step. `imgbuild build` keeps it out."
        elif isinstance(step, p.File) and holds_credential(step.path, step.content.encode()[:HEAD]):
            yield f"{at}: {step.path} looks like a credential. {READABLE} it. {USE_A_SECRET}"
        elif isinstance(step, p.Env):
            if names := [found.name for found in step.variables if found.value and is_secret(found.name, found.value)]:
                yield f"{at}: {_listed(names)} looks like a credential. {READABLE} it. {USE_A_SECRET}"
        elif isinstance(step, p.Fetch) and generated and hidden(step.url) != step.url:
            yield f"{at}: the generated files hold this URL with its password or token. `imgbuild build` keeps it out."


def _copied(step: p.Copy, top: Path, allowed: Sequence[Path]) -> Iterator[str]:
    if step.members is None:
        if _is_credential(step.source, step.to) or _is_credential(step.source, f"/{step.source.name}"):
            yield f"{shown(step.source)} looks like a credential. {READABLE} it. {USE_A_SECRET}"
        return

    def is_credential(name: str) -> bool:
        return _is_credential(step.source / name, posixpath.join(step.to, name))

    # The key has the digest of the rules, since a new release may know more kinds of credential.
    purpose = f"credentials in {step.to}, by {file_digest(Path(credentials.__file__))}"
    verdicts = of_each(purpose, step.source, step.members, is_credential)
    files = (step.source / name for name in step.members if verdicts[name])
    private = [file for file in files if not any(file.is_relative_to(path.resolve()) for path in allowed)]
    if stray := [shown(file) for file in private if not git.tracks(file)]:
        summary = f"this step would copy what looks like a credential, and is not in git: {_listed(stray)}"
        advice = f"{READABLE} it. Leave it out with .dockerignore, `exclude` or `gitignore: true`.\n"
        advice += f"{USE_A_SECRET} If it belongs in the image, pass --allow-file {shell.quote(stray[0])}"
        raise bad_input(summary, step.origin.own_place, advice)
    if private:
        listed = _listed(list(map(shown, private)))
        yield f"this step copies what looks like a credential: {listed}\n{READABLE} it. {USE_A_SECRET}"
    if step.gitignore is None and (ignored := _ignored_by_git(step.source, step.members, top)):
        yield (
            f"this step copies what git ignores: {_listed(ignored)}\n"
            "Leave it out with `gitignore: true`, `exclude` or .dockerignore. `gitignore: false` says it is wanted."
        )


def _is_credential(file: Path, in_image: str) -> bool:
    if file.is_symlink() or not file.is_file():
        return False
    with file.open("rb") as stream:
        return holds_credential(in_image, stream.read(HEAD))


def _ignored_by_git(source: Path, members: Sequence[str], top: Path) -> list[str]:
    """Return the topmost ignored path of each member."""
    verdicts: dict[PurePosixPath, bool] = {}
    with contextlib.suppress(Error):  # Without git, nobody has asked it to ignore anything.
        is_ignored = GitIgnore(source, top if source.is_relative_to(top) else source)
        for member in map(PurePosixPath, members):
            for path in (*reversed(member.parents[:-1]), member):
                if path not in verdicts:
                    verdicts[path] = is_ignored(source / path, path != member)
                if verdicts[path]:
                    break
    return [str(path) for path, ignored in verdicts.items() if ignored]


def _listed(names: Sequence[str]) -> str:
    more = len(names) - MAX_NAMED
    return ", ".join(names[:MAX_NAMED]) + (f" and {more} more" if more > 0 else "")
