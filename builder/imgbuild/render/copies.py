"""The steps that put files into a stage, as instructions."""

import functools
import posixpath
import re
import stat
from dataclasses import replace
from pathlib import Path

from imgbuild import environment, shell
from imgbuild import plan as p
from imgbuild.plan.describe import without_credentials
from imgbuild.plan.members import member_states
from imgbuild.render import files, plain
from imgbuild.render.instructions import Command, ContextFile, Copy
from imgbuild.render.stage import BUILD_DIRECTORY, StageWriter

MAX_TAR_NAME = 100
LARGE_FILE = 16 << 20
STAGED = f"{environment.HOME}/staged"
FETCHED = f"{environment.HOME}/fetched"

CopyStep = p.Copy | p.CopyFromStage | p.File


def add(stage: StageWriter, step: CopyStep | p.Fetch | p.Git) -> None:
    origin = step.origin
    match step:
        case p.Git():
            _add(stage, _git(stage, step))
        case p.Fetch():
            _add(stage, _fetch(stage, step, stage.inputs.downloads.get(step.sha256)))
        case p.Copy() | p.CopyFromStage() if step.inner_name:
            _through_a_link(stage, step)
        case _ if step.chmod:
            _add(stage, _with_chmod(StageWriter(stage.shared), step))
        case p.File():
            name = f"inline/{stage.author(origin)}/{step.name or posixpath.basename(step.path)}"
            source = stage.shared.source(name, {"": ContextFile(step.content.encode())})
            _add(stage, Copy(origin, source, step.path, mode=step.mode, owner=step.owner))
        case p.CopyFromStage():
            _add(stage, Copy(origin, step.source, step.to, step.stage, step.mode, step.owner, ignore=step.ignore))
        case p.Copy():
            _from_context(stage, step)


def _add(stage: StageWriter, copy: Copy) -> None:
    name = posixpath.basename(copy.source if isinstance(copy.source, str) else copy.source.name)
    new_name = posixpath.basename(copy.to)
    is_simple = new_name == name or (new_name.isascii() and len(new_name) < MAX_TAR_NAME)
    if is_simple or not stage.inputs.copying.renames_to_ascii_only:
        stage.instructions.append(copy)
        return
    assert copy.origin
    temporary = posixpath.join(BUILD_DIRECTORY, "copy", name if _is_plain(name) else "file")
    stage.instructions.append(replace(copy, to=temporary))
    _move(stage, copy.origin, temporary, copy.to)


def _move(stage: StageWriter, origin: p.Origin, temporary: str, to: str) -> None:
    place = plain.rows([stage.helper(origin, "place.sh"), temporary, to])
    stage.system(origin, place, (f"rm -rf {temporary}",))


def _is_plain(name: str) -> bool:
    return re.fullmatch(r"(?a)\w[\w.-]{,90}", name) is not None


def _through_a_link(stage: StageWriter, step: p.Copy | p.CopyFromStage) -> None:
    """Only the build can see whether `to` is a directory. The copy follows a link that says where to go."""
    link = f"{BUILD_DIRECTORY}/target/{step.inner_name}"
    name, to, inside = map(shell.quote, (link, step.to, posixpath.join(step.to, step.inner_name)))
    choice = f"if [ -d {to} ]; then ln -sfn {inside} {name}; else ln -sfn {to} {name}; fi"
    stage.system(step.origin, (f"mkdir -p {BUILD_DIRECTORY}/target",), (choice,))
    if isinstance(step, p.CopyFromStage) and stage.inputs.copying.takes_links_for_directories:
        temporary = f"{BUILD_DIRECTORY}/copied"
        add(stage, replace(step, to=temporary, inner_name=""))
        _move(stage, step.origin, temporary, link)
    else:
        add(stage, replace(step, to=link, inner_name=""))


def _with_chmod(side: StageWriter, step: CopyStep) -> Copy:
    """Few builders take a symbolic mode, so chmod sets it in a stage of its own."""
    if isinstance(step, p.File):
        to, name = step.path, step.name or posixpath.basename(step.path)
        add(side, replace(step, path=f"{STAGED}/{name}", chmod="", owner=None))
    else:
        to, name = step.to, posixpath.basename(step.name if isinstance(step, p.Copy) else step.source)
        is_pattern = isinstance(step, p.CopyFromStage) and re.search(r"[*?]", step.source)
        name = "all/" if is_pattern or name in ("", ".") else name
        add(side, replace(step, to=f"{STAGED}/{name}", chmod="", owner=None))
    side.system(step.origin, plain.rows(["chmod", "-R", step.chmod, STAGED]))
    source = f"{STAGED}/{name if _is_plain(name := name.rstrip('/')) else '*'}"
    return Copy(step.origin, source, to, stage=side.finish("modes"), owner=step.owner)


def _from_context(stage: StageWriter, step: p.Copy) -> None:
    origin, source_of = step.origin, stage.shared.source
    is_the_blocks = origin.block and step.source.is_relative_to(Path(origin.at.file).resolve().parent)
    name = posixpath.normpath(f"{'blocks' if is_the_blocks else 'files'}/{step.name}")
    copy = functools.partial(Copy, origin, to=step.to, mode=step.mode, owner=step.owner)
    as_it_is = step.preserve and stage.inputs.copying.keeps_status
    if step.unpack:
        stage.instructions.append(copy(source_of(name, {"": ContextFile(step.source)}), unpack=True))
    elif as_it_is and step.members is None:
        # In a directory, since a source's own name is simplified, and `to` may leave the name to the file.
        source = source_of(name, files.preserved({f"/{posixpath.basename(name)}": step.source}, {}))
        stage.instructions.append(copy(source, each=True))
    elif as_it_is:
        paths = {f"/{member}": step.source / member for member in (".", *(step.members or ()))}
        digests = {f"/{member}": f"sha256:{state.content}" for member, state in member_states(step).items()}
        stage.instructions.append(copy(source_of(name, files.preserved(paths, digests)), to=step.to.rstrip("/") + "/"))
    elif step.members is None:
        file, to = files.plain_file(step.source), step.to + posixpath.basename(name) * step.to.endswith("/")
        own = step.source.stat().st_mode & 0o7777 if step.preserve else 0o755 if file.executable else 0o644
        _add(stage, copy(source_of(name, {"": file}), to=to, mode=own if step.mode is None else step.mode))
    else:
        _directory(stage, step, name)


def _directory(stage: StageWriter, step: p.Copy, name: str) -> None:
    # git keeps no empty directory and Apptainer follows links, so the context holds plain files only.
    origin, states = step.origin, member_states(step)
    special = {member: step.source / member for member, state in states.items() if not stat.S_ISREG(state.mode)}
    commands: list[Command] = []
    regular = {
        f"/{member}": ContextFile(
            step.source / member, bool(state.mode & 0o100), known_digest=f"sha256:{state.content}"
        )
        for member, state in states.items()
        if member not in special
    }
    if regular:
        # With a layer of their own, large files are not stored again after an edit.
        large = {
            key: file for key, file in regular.items() if stage.inputs.private and states[key[1:]].size >= LARGE_FILE
        }
        for held in filter(None, [large, {key: file for key, file in regular.items() if key not in large}]):
            source = stage.shared.source(f"large/{name}" if held is large else name, held)
            stage.instructions.append(Copy(origin, source, step.to.rstrip("/") + "/", mode=step.mode, owner=step.owner))
    if special or not regular:
        made = {posixpath.join(step.to, member): path for member, path in special.items()} or {step.to: step.source}
        commands += dict.fromkeys(files.remake(made))
        if step.owner:
            commands += files.for_each([stage.helper(origin, "user.sh"), "chown", step.owner], list(made))
    commands += files.restore_modes(step) if step.preserve and step.mode is None else ()
    if commands:
        stage.system(origin, *commands)


def _git(stage: StageWriter, step: p.Git) -> Copy:
    """`build` has cloned on the host, with the user's credentials. A generated file clones in a stage."""
    origin, url = step.origin, re.sub(r"(?<=//)[^/]*@", "", step.url) if step.url.startswith("http") else step.url
    if archive := stage.inputs.checkouts.get(step):
        return _fetch(stage, p.Fetch(origin, url, archive.name, step.to, unpack=True), archive)
    side = StageWriter(stage.shared)
    side.helper(origin, "install-packages.sh")
    words = [side.helper(origin, "clone.sh"), url, step.commit or step.ref]
    side.system(origin, plain.rows([*words, "--submodules"] if step.submodules else words))
    return Copy(origin, FETCHED, step.to, stage=side.finish(_fetch_stage(step.to)))


def _fetch(stage: StageWriter, step: p.Fetch, cached: Path | None) -> Copy:
    """Fetch in a stage of its own, which keeps the archive, curl and the unpacking tools out of the image."""
    origin, side = step.origin, StageWriter(stage.shared)
    if cached:
        source = stage.shared.source(f"downloads/{step.sha256}/fetched", {"": ContextFile(cached)})
        if not step.unpack:
            return Copy(origin, source, step.to, mode=step.mode)
        side.instructions.append(Copy(origin, source, f"{environment.HOME}/download", mode=0o644))
    side.helper(origin, "install-packages.sh")
    if step.strip:
        side.helper(origin, "place.sh")
    url = without_credentials(step.url) if cached else step.url  # Then it only appears in messages.
    words = [side.helper(origin, "fetch.sh"), url, step.sha256]
    side.system(origin, plain.rows([*words, str(step.strip)] if step.unpack else words), installs_packages=True)
    name = side.finish(_fetch_stage(step.to))
    return Copy(origin, FETCHED, step.to, stage=name, mode=None if step.unpack else step.mode)


def _fetch_stage(target: str) -> str:
    return "fetch-" + (re.sub(r"[^a-z0-9]+", "-", posixpath.basename(target).lower())[-40:] or "root")
