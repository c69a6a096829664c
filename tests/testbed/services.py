"""The real servers that tests need, each on loopback or on a socket of its own."""

import contextlib
import http.server
import os
import socket
import subprocess
import threading
import time

import pytest

from testbed.machine import ROOT, new_directory, run, write


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.1)
    return result


@contextlib.contextmanager
def daemon(*argv, ready, **options):
    log = new_directory("log") / "output"
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, argv)), stdout=output, stderr=output, **options)
    try:
        wait_until(lambda: process.poll() is not None or ready(), argv[0])
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        process.terminate()
        process.wait(60)


@pytest.fixture(scope="session")
def dockerd(machine):
    with docker_daemon():
        yield


@contextlib.contextmanager
def docker_daemon(home=ROOT, config="{}", programs=None):
    """`programs` is a directory with another release's daemon."""
    directories = ["--data-root", home / "dockerd", "--exec-root", home / "exec", "--pidfile", home / "dockerd.pid"]
    variables = {"DOCKER_HOST": f"unix://{home}/docker.sock"}
    no_network = ["--iptables=false", "--ip-forward=false", "--ip-masq=false", "--bridge=none"]
    own = ["--host", variables["DOCKER_HOST"], "--config-file", write(home / "daemon.json", config)]

    def ready():
        return run("docker", "version", env=variables, status=None).returncode == 0

    env = {**os.environ, "PATH": f"{programs}:{os.environ['PATH']}"} if programs else None
    with daemon("dockerd", *directories, *own, *no_network, ready=ready, env=env):
        yield variables


@contextlib.contextmanager
def docker_registry(extra="", http="", inside=()):
    """`inside` are the words that enter another network namespace."""
    directory, port = new_directory("registry"), free_port()
    config = f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {directory}}}}}\n"
    config += f"http: {{addr: '127.0.0.1:{port}', {http}}}\n"

    def ready():
        return f":{port} " in run(*inside, "ss", "-ltn").stdout if inside else listens(port)

    with daemon(*inside, "docker-registry", "serve", write(directory / "config.yml", config + extra), ready=ready):
        yield f"127.0.0.1:{port}"


@pytest.fixture(scope="session")
def registry(machine):
    with docker_registry() as address:
        yield address


@pytest.fixture(scope="session")
def private_registry(machine):
    """Takes the user ada with the password secret-word."""
    passwords = write(new_directory("auth") / "htpasswd", run("htpasswd", "-Bbn", "ada", "secret-word").stdout)
    with docker_registry(f"auth: {{htpasswd: {{realm: test, path: {passwords}}}}}\n") as address:
        yield address


@contextlib.contextmanager
def web_server(respond, tls=None):
    """Serves `respond(request) -> (status, headers, body)`. For None it hangs up. It has `address` and `seen`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            server.seen.append(self.path)
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (answer := respond(self)) is None:
                self.close_connection = True
                return
            status, headers, body = answer
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.seen, server.address = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def serving(files, tls=None):
    return web_server(lambda r: (200, {}, files[r.path]) if r.path in files else (404, {}, b""), tls)
