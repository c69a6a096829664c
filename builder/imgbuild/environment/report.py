"""What baking found, or would find, read back from a container."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from imgbuild.environment import HOME, SCRIPTS
from imgbuild.oci.image import RuntimeConfig
from imgbuild.progress import Progress
from imgbuild.shell import quote

REPORT = f"{HOME}/report"
SURVEY_SCRIPTS = ("survey.sh", "rules.sh", "observe.sh", "judge.sh", "capture.sh", "snapshot.sh", "watch.sh", "hook.sh")
SURVEY_SECONDS = 120
# Delimit the records, since the image's own scripts may print to the same output.
BEGIN, END = "\0imgbuild-begin\0", "imgbuild-end\0"

Record = tuple[str, str, str]


@dataclass(frozen=True)
class Report:
    image: dict[str, str] = field(default_factory=dict)  # The whole environment, baked values included.
    baked: dict[str, str] = field(default_factory=dict)  # Variables for ENV.
    # Variables whose value starts with the user's HOME, each with the rest of that value.
    per_user: dict[str, str] = field(default_factory=dict)
    commands: dict[str, str] = field(default_factory=dict)  # Aliases that become commands.
    present: dict[str, str] = field(default_factory=dict)  # Alias commands that the image has already.
    complaints: dict[str, str] = field(default_factory=dict)  # The shell's error messages, as keys.
    skipped: dict[str, str] = field(default_factory=dict)  # What was left out, with the reason.
    defaults: dict[str, str] = field(default_factory=dict)  # Variables for ENV that keep the host's software out.
    entrypoint: dict[str, str] = field(default_factory=dict)  # How it ended, if it was watched: see watch.sh.
    from_entrypoint: dict[str, str] = field(default_factory=dict)  # What one that is stripped by default set, as keys.
    closed: dict[str, str] = field(default_factory=dict)  # Not empty if a job may be unable to use some files.

    @property
    def unwatched(self) -> str:
        """Say which part of the entrypoint could not be watched, if any."""
        match next(iter(self.entrypoint.items()), None):
            case ("exit", status) if status != "0":
                return f"it ended with status {status}, perhaps before it had set everything"
            case ("waiting", command):
                return f"it was stopped while it waited for `{command.split('/tmp/.imgbuild.')[0].strip()[:80]}`"
            case ("missing", program):
                return f"it runs {program}, which the image does not have"
            case ("unseen", _):
                return "it ended without running a command that could be followed"
        return ""


def records_in(text: str) -> list[Record]:
    """Each record has three fields, and each field ends with NUL."""
    fields = text.rpartition(BEGIN)[2].partition(END)[0].split("\0")
    return list(zip(fields[::3], fields[1::3], fields[2::3], strict=False))


def parse_report(data: bytes) -> Report:
    return from_records(records_in(data.decode(errors="surrogateescape")))


def from_records(records: Iterable[Record]) -> Report:
    report = Report()
    tables = {"image": report.image, "baked": report.baked, "per-user": report.per_user}
    tables |= {"command": report.commands, "present": report.present, "complaint": report.complaints}
    tables |= {"default": report.defaults, "entrypoint": report.entrypoint, "closed": report.closed}
    tables |= {"from-entrypoint": report.from_entrypoint}
    for kind, name, text in records:
        if kind == "baked" and text != text.encode(errors="replace").decode():
            report.skipped[name] = "it is not UTF-8, so only shells and Apptainer get it"
        else:
            tables.get(kind, report.skipped)[name] = text
    return report


def survey_command(runtime: RuntimeConfig, *, files: bool = True) -> Sequence[str]:
    """Return a command that runs survey.sh in any image. Without `files`, it reads only the entrypoint."""
    lines = ["_tools=/usr/bin:/bin:$PATH", "_to=$(PATH=$_tools mktemp -d /tmp/.imgbuild.XXXXXX) || exit"]
    lines += [f'printf %s {quote((SCRIPTS / name).read_text())} >"$_to/{name}"' for name in SURVEY_SCRIPTS]
    lines += ['/bin/sh "$_to/survey.sh" "$@"', "_status=$?", 'PATH=$_tools rm -rf "$_to"', 'exit "$_status"']
    who = [runtime.user.partition(":")[0] or "0", runtime.env.get("HOME", ""), runtime.workdir or "."]
    entrypoint = runtime.entrypoint if any(runtime.entrypoint) else ()
    return ["/bin/sh", "-c", "\n".join(lines), "sh", "all" if files else "entrypoint", *who, *entrypoint]


def announce(report: Report, progress: Progress) -> None:
    """Say what was baked and what was not. Only names are shown, since a value may be private."""
    for complaint in report.complaints:
        progress.warn(f"a start-up file has a fault, so something may not be baked: {complaint}")
    if report.unwatched:
        progress.warn(f"not all that the entrypoint sets may be baked: {report.unwatched}")
    if report.baked:
        progress.note(f"Baked into ENV and /etc/profile.d: {', '.join(report.baked)}")
    if report.per_user:
        progress.note(f"Follows each user's HOME, so it is in scripts and not in ENV: {', '.join(report.per_user)}")
    if report.commands:
        progress.note(f"Aliases made into commands: {', '.join(report.commands)}")
    for reason in dict.fromkeys(report.skipped.values()):
        names = ", ".join(name for name, why in report.skipped.items() if why == reason)
        progress.note(f"Not baked, as {reason}: {names}")
