"""What a real login node has, and a clean test machine lacks. None of it may reach a command."""

from dataclasses import dataclass
from pathlib import Path

from imgbuild import shell

MARK = "imgbuild-planted"  # probe.sh looks for this name.
HOME = "/home/imgbuild-verify"
# One of each kind. No path with the mark exists, so a program that follows one fails.
VARIABLES = {
    "SSL_CERT_FILE": f"/etc/pki/{MARK}/cert.pem",
    "JAVA_HOME": f"/usr/lib/jvm/{MARK}",
    "CC": f"{MARK}-cc",
    "LC_TIME": f"xx_XX.{MARK}",
    "SITE_TOOL_ROOT": f"/usr/lib:/opt/{MARK}/lib",
    **{name: f"/{MARK}/{name.lower()}" for name in ("PYTHONPATH", "PYTHONUSERBASE", "R_LIBS_USER", "PERL5LIB")},
}
# Enough for an MPI's launcher to take the container for a Slurm job.
SLURM = {"SLURM_JOB_ID": "1", "SLURM_NODELIST": "localhost", "SLURM_NNODES": "1", "SLURM_TASKS_PER_NODE": "2"}
PYTHONS = ("2.7", *(f"3.{minor}" for minor in range(5, 20)))


@dataclass(frozen=True)
class Planted:
    home: Path  # With packages and start-up files of its own.
    glvnd: Path  # What `--nv` would bring: a glvnd that no program can load.


def plant(directory: Path) -> Planted:
    profile = "".join(f"{shell.export(*pair)}\n" for pair in VARIABLES.items())
    files = {f"home/.local/lib/python{version}/site-packages/imgbuild_planted.py": "" for version in PYTHONS}
    files |= {"home/.profile": profile, f"home/.{MARK}": "", "libGLdispatch.so.0": MARK}
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    for path in directory.rglob("*"):  # For a user who owns nothing, whatever our umask is.
        path.chmod(0o777 if path == directory / "home" else 0o755)
    return Planted(directory / "home", directory / "libGLdispatch.so.0")
