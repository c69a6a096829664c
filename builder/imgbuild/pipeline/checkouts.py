"""`git` steps. The host's own git clones, so the user's credentials never enter a build."""

import contextlib
import functools
import re
import tarfile
from pathlib import Path
from urllib.parse import unquote, urlsplit

from imgbuild import plan as p
from imgbuild.errors import Error, hide
from imgbuild.plan.describe import without_credentials
from imgbuild.progress import SILENT, Progress
from imgbuild.recipe.pins import git_key, with_commits
from imgbuild.system import cache, local, places, process
from imgbuild.system.digests import file_digest

CREDENTIALS = (
    "git cannot ask for a password here. It uses your ssh agent or credential helper, as `git ls-remote` does."
)
ASK_SECONDS = 60


def with_current_commits(
    plan: p.Plan, progress: Progress = SILENT, *, strict: bool = True, offline: bool = True
) -> p.Plan:
    """Ask the repositories what each ref is that no lock file pins.

    With `offline`, one that cannot be reached stays at the commit last seen. Without `strict`, a failure is left
    for later.
    """
    commits = {}
    for step in (step for step in plan.every_step if isinstance(step, p.Git) and not step.commit):
        answer = _ask(_location(step), step.ref)
        if isinstance(answer, str):
            commits[git_key(step)] = answer
        elif (
            offline
            and answer.advice == CREDENTIALS
            and (last := cache.read_record("checkouts", f"{_location(step)} {step.ref}"))
        ):
            progress.warn(f"{step.origin.own_place}: {answer.summary}, so {step.ref} stays at {last[:12]}")
            commits[git_key(step)] = last
        elif strict:
            answer.at = step.origin.own_place
            raise answer
    return with_commits(plan, commits) if commits else plan


def _location(step: p.Git) -> str:
    with contextlib.suppress(ValueError):
        if (password := urlsplit(step.url).password) and "@" in step.url:
            hide(unquote(password), "@")
    return step.url if re.match(r"[^/]+:", step.url) else str((step.directory / places.expanded(step.url)).resolve())


def _git(location: str, *words: str | Path, timeout: float | None = None) -> process.Result:
    process.require("git", "a `git` step", "Install it, or use a `fetch` step with the repository's archive.")
    settings = ["core.autocrlf=false", "core.eol=lf", "advice.detachedHead=false"]
    # A repository on this machine may have its submodules here too. A distant one must not reach for our files.
    settings += ["protocol.file.allow=always"] if location.startswith(("/", "file:")) else []
    options = [word for setting in settings for word in ("-c", setting)]
    env = {"GIT_TERMINAL_PROMPT": "0", **dict.fromkeys(("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"))}
    return process.run(["git", *options, *map(str, words)], env=env, timeout=timeout)


@functools.cache
def _ask(location: str, ref: str) -> str | Error:
    """Return the commit that a ref stands for. An abbreviated commit stands for itself."""
    name = without_credentials(location)
    try:
        listed = _git(location, "ls-remote", "--", location, ref, f"{ref}^{{}}", timeout=ASK_SECONDS)
    except Error as error:
        return error
    if listed.status:
        return Error(f"cannot reach {name}", details=listed.tail, advice=CREDENTIALS)
    refs = {found: commit for commit, found in re.findall(r"(?m)^(\w+)\t(\S+)$", listed.text)}
    for candidate in (f"{prefix}{ref}{end}" for prefix in ("", "refs/tags/", "refs/heads/") for end in ("^{}", "")):
        if commit := refs.get(candidate):
            cache.write_record("checkouts", f"{location} {ref}", commit)
            return str(commit)
    return ref if re.fullmatch("[0-9a-f]{7,64}", ref) else Error(f'{name} has no branch or tag "{ref}"')


def checkout(step: p.Git, progress: Progress) -> Path:
    """Return a tar archive of the commit's files, from the cache if it is there. Its name is its sha256."""
    location, name = _location(step), without_credentials(step.url)
    key = f"{without_credentials(location)} {step.commit} {step.submodules}"
    if isinstance(kept := cache.read_record("checkouts", key), str):
        with contextlib.suppress(OSError):
            if file_digest(path := cache.directory("downloads") / kept) == f"sha256:{kept}":
                cache.mark_used(path)
                return path
    with progress.task(f"Cloning {name}"), local.scratch() as work, cache.scratch() as scratch:

        def git(*words: str, failure: str = "") -> bool:
            done = _git(location, "-C", work, *words)
            if done.status and failure:
                raise Error(failure, at=step.origin.own_place, details=done.tail, advice=CREDENTIALS)
            return not done.status

        git("init", "--quiet", "--template=", failure=f"cannot clone {name}")
        git("remote", "add", "--", "origin", location, failure=f"cannot clone {name}")
        if not git("fetch", "--quiet", "--depth=1", "origin", step.commit):  # Not every server gives one commit.
            git("fetch", "--quiet", "--tags", "origin", failure=f"cannot clone {name}")
        if not git("checkout", "--quiet", "--detach", step.commit):
            advice = "Its history may have been rewritten. If imgbuild.lock pins that commit, run `imgbuild lock`."
            raise Error(f"{name} has no commit {step.commit}", at=step.origin.own_place, advice=advice)
        if step.submodules:
            git(
                "submodule", "update", "--quiet", "--init", "--recursive", failure=f"cannot clone a submodule of {name}"
            )
        with tarfile.open(scratch / "archive", "w", format=tarfile.GNU_FORMAT) as archive:
            archive.add(work, ".", filter=_as_git_has_it)
        path = cache.directory("downloads") / file_digest(scratch / "archive").removeprefix("sha256:")
        (scratch / "archive").replace(path)
    cache.mark_fetched(path)
    cache.write_record("checkouts", key, path.name)
    return path


def _as_git_has_it(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """The same commit always gives the same archive. .git stays out, since it can hold credentials."""
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    member.mode, member.mtime = 0o755 if member.mode & 0o100 else 0o644, 946684800  # Zip files need 1980 or later.
    return None if member.name.endswith("/.git") else member
