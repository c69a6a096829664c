"""A distant server: a relay on loopback that limits each connection's rate, and cuts, stalls or refuses some."""

import contextlib
import socket
import struct
import sys
import threading
import time
from typing import NamedTuple

from testbed.layouts import layout
from testbed.machine import new_directory, run

# imgbuild, with every wait of its retry policy cut to a fraction.
IMPATIENT = (
    sys.executable,
    "-c",
    "from imgbuild.system import web; from imgbuild.cli import main\n"
    "web.STALL_SECONDS = web.CONNECT_SECONDS = 1.5; web.FIRST_PAUSE = 0.02; main()",
)


class Fault(NamedTuple):
    kind: str  # "cut", "stall" or "reset"
    after: int  # How many bytes the connection carries first, in both directions together.


class Relay:
    """`fault()` is asked for each new connection. `carried` counts bytes, and `stalled` is set by a stall."""

    def __init__(self, target, *, rate=None, fault=lambda: None):
        host, port = target.split(":")
        self.target, self.rate, self.fault = (host, int(port)), rate, fault
        self.carried, self.most_at_once, self.faults = {"up": 0, "down": 0}, 0, []
        self.stalled, self._ended, self._open, self._lock = threading.Event(), threading.Event(), 0, threading.Lock()
        self._listen(0)
        self.address = f"127.0.0.1:{self._port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._ended.set()
        self._stop_listening()

    def refuse_for(self, seconds):
        """As while a server restarts."""
        with self._lock:
            if self._listener.fileno() >= 0:
                self._stop_listening()
                threading.Timer(seconds, lambda: self._ended.is_set() or self._listen(self._port)).start()

    def _stop_listening(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _listen(self, port):
        self._listener = socket.create_server(("127.0.0.1", port), backlog=64)
        self._port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=[self._listener], daemon=True).start()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        with self._lock:
            self._open += 1
            self.most_at_once = max(self.most_at_once, self._open)
        fault = self.fault()
        left = [fault.after if fault else float("inf")]
        with client, socket.create_connection(self.target) as server:
            other = threading.Thread(target=self._carry, args=[server, client, "down", fault, left], daemon=True)
            other.start()
            self._carry(client, server, "up", fault, left)
            other.join()
            if fault and fault.kind == "reset":
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with self._lock:
            self._open -= 1

    def _carry(self, source, sink, direction, fault, left):
        due = 0
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                allowed = data[: max(min(left[0], len(data)), 0)]
                left[0] -= len(allowed)
                if self.rate:
                    due = max(due, time.monotonic() - 0.02) + len(allowed) / self.rate
                    time.sleep(max(due - time.monotonic(), 0))
                sink.sendall(allowed)
                with self._lock:
                    self.carried[direction] += len(allowed)
                if allowed != data:
                    self.faults.append(fault)
                    if fault.kind == "stall":
                        self.stalled.set()
                        self._ended.wait()
                    break
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RD if fault and fault.kind == "reset" else socket.SHUT_RDWR)


def upload(layers, name, **options):
    """Put an image into a registry without imgbuild, in Docker's format. Returns its OCI layout."""
    directory = layout(new_directory("layout") / "image", layers, **options)
    run("skopeo", "copy", "--format=v2s2", "--dest-tls-verify=false", f"oci:{directory}", f"docker://{name}")
    return directory
