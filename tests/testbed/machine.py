"""The directories, users and programs that tests work with. Nothing here touches the machine's own images."""

import contextlib
import io
import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
TOOLS = Path("/opt/imgbuild-testbed")
CHECK_TOOLS = Path(sys.prefix, "tools/bin")
USER = "imgbuild-test"
LOGIN_USER = "imgbuild-login"  # As on a cluster's login node, this user has no subordinate ids.
HOMES = {USER: "home", LOGIN_USER: "login"}
# Not under /tmp, which containers hide or share, and open to the second user.
ROOT = Path(tempfile.mkdtemp(prefix="imgbuild-test-", dir="/var/tmp"))
OWN_LOOPBACK = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
# As on clusters, every user may then open /dev/fuse, so that Apptainer mounts images instead of unpacking them.
WITH_FUSE = (
    *("unshare", "--mount", "sh", "-c"),
    "mount -t tmpfs tmpfs /mnt && mknod -m 666 /mnt/fuse c 10 229 && mount --bind /mnt/fuse /dev/fuse"
    ' && umount /mnt && exec "$@"',
    "sh",
)
TEXT_COMMANDS = ("list", "show", "generate", "schema", "init", "job", "matrix", "doctor", "size")
PASSED_ON = ("SSL_CERT_FILE", "http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


def user_variables(name=USER):
    home = ROOT / HOMES[name]
    variables = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    variables |= {"PATH": f"/usr/local/bin:/usr/bin:/bin:/usr/sbin:{TOOLS}/bin", "LANG": "C.UTF-8"}
    variables |= {"HOME": str(home), "XDG_RUNTIME_DIR": str(home / "run"), "USER": name}
    variables |= {"PYTHONPYCACHEPREFIX": str(home / "bytecode"), "IMGBUILD_SCRATCH": str(ROOT / "scratch")}
    return variables | {"PYTHONPATH": str(ROOT / "copy/builder"), "NVIDIA_VISIBLE_DEVICES": "void"}


def _identity(user, env):
    """`user` is False for the tests' own, True for USER, or a name."""
    user = USER if user is True else user
    variables = {**(user_variables(user) if user else os.environ), **(env or {})}
    options = {"env": {name: str(value) for name, value in variables.items() if value is not None}}
    if user:
        assert has_testbed(), "a test that acts as the second user must be marked `testbed`"
        account = pwd.getpwnam(user)
        options |= {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
    return options


def spawn(*argv, user=False, env=None, **options):
    return _Spawned(list(map(str, argv)), **_identity(user, env), **options)


class _Spawned(subprocess.Popen):
    def __exit__(self, kind, *rest):
        if kind:  # Or a test that has failed would wait for it for ever.
            self.kill()
        return super().__exit__(kind, *rest)


def run(*argv, user=False, env=None, status=0, cwd=None, timeout=600, text=True, typed=""):
    """Run a program, as root or as the ordinary user, and check its exit status unless that is None."""
    argv = [str(word) for word in argv]
    options = {"cwd": cwd, "input": os.fsencode(typed), "timeout": timeout, **_identity(user, env)}
    done = subprocess.run(argv, capture_output=True, **options)
    if text:
        done.stdout, done.stderr = os.fsdecode(done.stdout), os.fsdecode(done.stderr)
    assert status is None or done.returncode == status, f"{argv} gave {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def imgbuild_command(user=False):
    return [str(TOOLS / "bin/python") if user else sys.executable, "-m", "imgbuild"]


def imgbuild(*argv, user=False, **options):
    """A command that only prints text, or is to be refused, runs in this process, which saves half a second."""
    command = argv[0] if argv else None
    is_refused = options.get("status") == 2 and command not in ("run", "attach")
    is_read_at_start = any(name.startswith(("PYTHON", "IMGBUILD_THREADS")) for name in options.get("env") or ())
    is_plain = not user and set(options) <= {"status", "env"} and not is_read_at_start
    if is_plain and (command in TEXT_COMMANDS or is_refused):
        return in_process(*argv, **options)
    done = run(*imgbuild_command(user), *argv, user=user, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def in_process(*argv, status=0, env=None):
    from imgbuild import cli

    streams = [io.TextIOWrapper(io.BytesIO(), "utf-8", "surrogateescape", write_through=True) for _ in range(2)]
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(streams[0]),
        contextlib.redirect_stderr(streams[1]),
    ):
        # What one command learns must not help the next.
        patch.setattr("imgbuild.errors._masks", [])
        patch.setattr("imgbuild.system.web._reached", set())
        for name, value in (env or {}).items():
            patch.delenv(name, raising=False) if value is None else patch.setenv(name, str(value))
        with pytest.raises(SystemExit) as ended:
            cli.run_command(list(map(str, argv)))
    done = subprocess.CompletedProcess(
        argv, ended.value.code or 0, *(os.fsdecode(s.buffer.getvalue()) for s in streams)
    )
    assert status is None or done.returncode == status, f"{argv} gave {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def imgbuild_json(*argv, **options):
    return json.loads(imgbuild(*argv, "--json", **options).stdout)


def write(path, text, mode=0o644):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
    path.chmod(mode)
    return path


def new_directory(name):
    path = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=ROOT))
    path.chmod(0o777)
    return path


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish():
    clean_up()  # After this hook, xdist gives a worker ten seconds, which is too few to delete many images.


def pytest_unconfigure():
    clean_up()


def clean_up():
    # Rootless podman leaves a process behind to hold its namespaces.
    for pause in ROOT.glob("*/run/libpod/tmp/pause.pid"):
        os.kill(int(pause.read_text()), signal.SIGKILL)
    mounts = [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()]
    for mount in sorted((m for m in mounts if m.startswith(f"{ROOT}/")), reverse=True):
        subprocess.run(["umount", "--lazy", mount], check=False)
    subprocess.run(["/bin/rm", "-rf", ROOT], check=False)  # It may be too deep for shutil.


@pytest.fixture(scope="session", autouse=True)
def isolation(request):
    """A run in which no test is marked `testbed` works for any user, and on any machine."""
    with_testbed = any(item.get_closest_marker("testbed") for item in request.session.items)
    if with_testbed and (os.getuid() != 0 or not (TOOLS / "installed").exists()):
        pytest.fail("some of these tests need root and the testbed; run `make test` or `make check`", pytrace=False)
    with prepared() if with_testbed else isolated():
        yield


@pytest.fixture(scope="session")
def machine(isolation):
    """For a fixture that needs root or the testbed. Every test that comes to use it is marked `testbed`."""


def has_testbed():
    return (ROOT / "copy").exists()


@contextlib.contextmanager
def isolated(**more):
    """Points every program at storage of its own under ROOT."""
    os.umask(0o022)
    # A run in the background ignores SIGINT, and so would the programs that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    write(ROOT / "docker/config.json", "{}")
    settings = {
        "PATH": f"{CHECK_TOOLS}:{os.environ['PATH']}",
        "IMGBUILD_CACHE": ROOT / "cache",
        "IMGBUILD_SCRATCH": ROOT / "scratch",
        "IMGBUILD_RECORDS": ROOT / "jobs",
        "IMGBUILD_SSH_SECONDS": 8,
        # Hundreds of commands start, and each would compile the package again.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": ROOT / "bytecode",
        "DOCKER_HOST": f"unix://{ROOT}/docker.sock",
        "DOCKER_CONFIG": ROOT / "docker",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("IMGBUILD_", "SOURCE_DATE", "DOCKER_"))]:
            patch.delenv(name)
        for name, value in (settings | more).items():
            patch.setenv(name, str(value))
        patch.chdir(ROOT)
        yield


def prepared():
    """Like `isolated`, with the testbed's programs and its two users."""
    ROOT.chmod(0o755)
    # The checkout and its Python may lie where the second user cannot look.
    for name in ("builder", "recipes"):
        shutil.copytree(CHECKOUT / name, ROOT / "copy" / name)
    (ROOT / "scratch").mkdir()
    (ROOT / "scratch").chmod(0o1777)
    (ROOT / "docker/cli-plugins").mkdir(parents=True)
    (ROOT / "docker/cli-plugins/docker-buildx").symlink_to(TOOLS / "bin/docker-buildx")
    run("chmod", "-R", "a+rX", ROOT / "copy")
    for name, home in HOMES.items():
        (ROOT / home / "run").mkdir(0o700, parents=True)
        run("chown", "-R", f"{name}:", ROOT / home)
    storage = f'[storage]\ndriver = "overlay"\ngraphroot = "{ROOT}/containers"\nrunroot = "{ROOT}/run"\n'
    return isolated(
        PATH=f"{os.environ['PATH']}:/usr/sbin:{TOOLS}/bin:{TOOLS}/ci/bin:{CHECK_TOOLS}",
        CONTAINERS_STORAGE_CONF=write(ROOT / "storage.conf", storage),
        APPTAINER_CACHEDIR=ROOT / "apptainer",
        **{f"ENROOT_{name.upper()}_PATH": ROOT / "enroot" / name for name in ("data", "cache", "runtime")},
        # Keeps enroot's hook from looking for a driver.
        NVIDIA_VISIBLE_DEVICES="void",
    )


@pytest.fixture
def work(monkeypatch):
    """An empty current directory that both users can write to."""
    path = new_directory("work")
    monkeypatch.chdir(path)
    yield path
    monkeypatch.undo()
    shutil.rmtree(path, ignore_errors=True)
