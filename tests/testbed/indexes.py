"""A package index on loopback with wheels of our own, git repositories, and a base that has Python already."""

import contextlib
import hashlib
import io
import zipfile

import pytest

from testbed.bases import derive, publish
from testbed.machine import new_directory, run, write
from testbed.services import web_server


def wheel(name, version, requires=(), build=""):
    """Return its file name and content. Its module has the attributes `version` and `build`."""
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
    files = {
        f"{name}.py": f"version = {version!r}\nbuild = {build!r}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, text in (files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in files)}).items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return f"{name}-{version}-py3-none-any.whl", buffer.getvalue()


@contextlib.contextmanager
def serving_wheels():
    """It has `url`, `wheels` by their file names, and `publish`, which takes the arguments of `wheel`."""

    def respond(request):
        name = request.path.strip("/").rpartition("/")[2]
        if name in server.wheels:
            return 200, {}, server.wheels[name]
        found = {file: hashlib.sha256(data) for file, data in server.wheels.items() if file.startswith(f"{name}-")}
        links = "".join(f'<a href="/{file}#sha256={digest.hexdigest()}">{file}</a>' for file, digest in found.items())
        return 200 if links else 404, {"Content-Type": "text/html"}, links.encode()

    with web_server(respond) as server:
        server.url, server.wheels = f"http://{server.address}/simple", {}
        server.publish = lambda *release: server.wheels.update([wheel(*release)])
        yield server


@pytest.fixture
def index():
    with serving_wheels() as server:
        yield server


@pytest.fixture
def other_index():
    with serving_wheels() as server:
        yield server


def git(directory, *words):
    settings = ["-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "protocol.file.allow=always"]
    return run("git", "-C", directory, *settings, *words).stdout.strip()


def commit(directory, files):
    for name, text in files.items():
        write(directory / name, text)
    git(directory, "add", "--all")
    git(directory, "commit", "--quiet", "--message", "A change")
    return git(directory, "rev-parse", "HEAD")


def repository(files):
    git(directory := new_directory("repository"), "init", "--quiet", "--initial-branch=main")
    commit(directory, files)
    return directory


@pytest.fixture(scope="session")
def python_base(debian, registry):
    install = "apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-venv python3-pip"
    publish(image := derive("python", f"FROM {debian}\nRUN {install}\n"), registry)
    return image
