"""Private files that a plan would put into an image: which to leave out, and which to warn of."""

import contextlib
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from imgbuild import plan as p
from imgbuild.environment.credentials import HEAD, holds_credential, holds_password
from imgbuild.environment.rules import is_secret
from imgbuild.errors import Error, bad_input, hidden, shown
from imgbuild.progress import Progress
from imgbuild.recipe.blocks import bundled_directory
from imgbuild.recipe.ignored import GitIgnore

if TYPE_CHECKING:  # `generate` needs none of what that module imports.
    from imgbuild.pipeline.options import BuildOptions

MAX_NAMED = 12
READABLE = "Anyone who gets the image can read"
USE_A_SECRET = "A step can get a secret from `build --secret` instead."


def without_files(plan: p.Plan, options: "BuildOptions", progress: Progress) -> p.Plan:
    """Take the files that --secret reads, and the summary, out of every `copy` step, under any name."""
    secrets, others = options.secret_files(), filter(None, [options.summary])
    identities = {_identity(path.resolve()): path in secrets for path in (*others, *secrets) if path.is_file()}

    def without(step: p.Step) -> p.Step:
        if not identities or not isinstance(step, p.Copy):
            return step
        if step.members is None:
            if identities.get(_identity(step.source)):
                advice = "`run` steps find it in /run/secrets, and it stays out of the image."
                raise bad_input(f"{shown(step.source)} is a --secret, so it cannot be copied", step.origin.at, advice)
            return step
        found = {name: identities.get(_identity(step.source / name)) for name in step.members}
        for name in (name for name, is_a_secret in found.items() if is_a_secret):
            progress.note(f"{step.origin.at}: {name} is not copied, because --secret reads it")
        return replace(step, members=tuple(name for name in step.members if found[name] is None))

    return plan.with_steps(lambda _, steps: map(without, steps))


def _identity(path: Path) -> tuple[int, int]:
    status = path.lstat()
    return status.st_dev, status.st_ino


def exposures(plan: p.Plan, *, generated: bool = False) -> Iterator[str]:
    """Yield a warning for each step that brings in what looks private. With `generated`, also for its files' text."""
    for step in plan.every_step:
        at = step.origin.own_place
        if isinstance(step, p.Copy) and not step.source.is_relative_to(bundled_directory().resolve()):
            yield from (f"{at}: {text}" for text in _copied(step, plan.recipe.resolve().parent))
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


def _copied(step: p.Copy, top: Path) -> Iterator[str]:
    if step.members is None:
        if _is_credential(step.source, step.to) or _is_credential(step.source, f"/{step.source.name}"):
            yield f"{shown(step.source)} looks like a credential. {READABLE} it. {USE_A_SECRET}"
        return
    if private := [name for name in step.members if _is_credential(step.source / name, posixpath.join(step.to, name))]:
        yield (
            f"this step copies what looks like a credential: {_listed(private)}\n"
            f"{READABLE} it. Leave it out with `exclude: [{private[0]}]`, or in .dockerignore. {USE_A_SECRET}"
        )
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
