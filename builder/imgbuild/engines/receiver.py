"""Gets an image's top layers from a Docker daemon, which can save only whole images but pushes layer by layer.

The daemon pushes to a temporary registry on loopback, top layer first and several uploads at once. An upload does not
say which layer it carries, so they are admitted one at a time: the next layer to report progress is that upload's.
Uploads of lower layers are then stalled. That only saves work; a layer is identified by the digest of its bytes.
"""

import contextlib
import http.server
import queue
import secrets
import socketserver
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from imgbuild.oci.layer import CHUNK, DAMAGE, diff_id_of
from imgbuild.oci.reference import Reference

TLS_HANDSHAKE = b"\x16"
PROGRESS_SECONDS = 2
POLL_SECONDS = 0.01


class LayerReceiver(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, diff_ids: Sequence[str], first: int, *, directory: Path, advance: Callable[[int], None]) -> None:
        super().__init__(("127.0.0.1", 0), _Upload)
        # A random name keeps out the machine's other users.
        self.reference = Reference(f"127.0.0.1:{self.server_address[1]}", f"imgbuild-{secrets.token_hex(12)}", "new")
        self.directory = directory
        self.advance = advance
        self.arrived: dict[str, Path] = {}
        self.sizes: dict[str, int] = {}
        self.unwanted: set[str] = set()
        self.ended = threading.Event()
        self._wanted = set(diff_ids[first:])
        self._lower = {_short(diff_id) for diff_id in set(diff_ids) - self._wanted}
        self._admitting = threading.Lock()
        self._started: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._identifying = True

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        with self:
            threading.Thread(target=self.serve_forever, args=(POLL_SECONDS,), daemon=True).start()
            try:
                yield
            finally:
                self.ended.set()
                self.shutdown()

    def follow(self, events: Iterable[Mapping[str, Any]], limit: int) -> dict[str, Path] | None:
        """Read the push's events until the layers are here. None if it fails, or if they are over `limit` bytes."""
        sizes: dict[str, int] = {}
        for event in events:
            if self._wanted <= self.arrived.keys():
                return {diff_id: self.arrived[diff_id] for diff_id in self._wanted}
            status, layer = event.get("status", ""), event.get("id", "")
            if status in ("Pushing", "Pushed") and layer not in sizes:
                sizes[layer] = event.get("progressDetail", {}).get("total", 0)
                self._started.put(layer)
            too_much = sum(sizes.get(_short(diff_id), 0) for diff_id in self._wanted) > limit
            if too_much or status.startswith("Retrying"):
                break
        return None

    def admit(self, upload: str, answer: Callable[[], None]) -> None:
        with self._admitting:
            answer()
            try:
                if self._identifying and self._started.get(timeout=PROGRESS_SECONDS) in self._lower:
                    self.unwanted.add(upload)
            except queue.Empty:
                self._identifying = False

    def handle_error(self, request: Any, client_address: Any) -> None:
        """The daemon hangs up when the push is cut short. Any other failure shows in the push's events."""


def _short(diff_id: str) -> str:
    return diff_id.removeprefix("sha256:")[:12]


class _Upload(http.server.BaseHTTPRequestHandler):
    """Closes the connection after each answer, since the thread that admitted an upload is still busy."""

    server: LayerReceiver
    rfile: Any

    def handle(self) -> None:
        if self.rfile.peek(1).startswith(TLS_HANDSHAKE):
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")  # The daemon then tries plain HTTP.
        else:
            super().handle()

    def _serve(self) -> None:
        url, blobs = urlsplit(self.path), f"/v2/{self.server.reference.path}/blobs/"
        directory, _, name = url.path.rpartition("/")
        file = self.server.directory / name
        if url.path == "/v2/":
            self._answer(200)
        elif self.command == "POST" and url.path == f"{blobs}uploads/":
            upload = secrets.token_hex(8)
            (self.server.directory / upload).touch()
            self.server.admit(upload, lambda: self._answer(202, Location=url.path + upload, Range="0-0"))
        elif self.command in ("PATCH", "PUT") and directory == f"{blobs}uploads" and file.is_file():
            self._receive(file)
            if self.command == "PATCH":
                self._answer(202, Location=url.path, Range=f"0-{max(file.stat().st_size - 1, 0)}")
                return
            [digest] = parse_qs(url.query)["digest"]
            with contextlib.suppress(*DAMAGE), file.open("rb") as stream:
                self.server.arrived[diff_id_of(stream)] = file
            self.server.sizes[digest] = file.stat().st_size
            self._answer(201, Location=blobs + digest, **{"Docker-Content-Digest": digest})
        elif self.command == "HEAD" and f"{directory}/" == blobs and name in self.server.sizes:
            self._answer(200, **{"Docker-Content-Digest": name, "Content-Length": str(self.server.sizes[name])})
        else:
            self._answer(404)

    do_GET = do_HEAD = do_POST = do_PATCH = do_PUT = _serve

    def _receive(self, path: Path) -> None:
        with path.open("ab") as file:
            for size in self._chunk_sizes():
                while size:
                    if path.name in self.server.unwanted:
                        self.server.ended.wait()
                    if self.server.ended.is_set() or not (data := self.rfile.read(min(size, CHUNK))):
                        raise ConnectionAbortedError
                    size -= file.write(data)
                    self.server.advance(len(data))

    def _chunk_sizes(self) -> Iterator[int]:
        if self.headers.get("Transfer-Encoding") != "chunked":
            yield int(self.headers.get("Content-Length", 0))
            return
        while size := int(self.rfile.readline(100), 16):
            yield size
            self.rfile.readline(2)
        self.rfile.readline(2)

    def _answer(self, status: int, **headers: str) -> None:
        self.send_response(status)
        common = {"Content-Length": "0", "Content-Type": "application/octet-stream"}
        for name, value in (common | {"Docker-Distribution-API-Version": "registry/2.0"} | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass
