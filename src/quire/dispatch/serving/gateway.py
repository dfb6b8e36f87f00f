"""The program of a served model's job: it runs the server, relays to it, and ends when idle.

Its text is sent in the job's script, so it must need only the standard library of Python 3.6. Its
arguments are the launch's folder and the idle limit in seconds. The folder has `key` and `command`,
and gets `address`, where the gateway listens, and `ready`, once the server has answered.

A client sends the key, and then frames: a `HEADER` with a channel and a size, and that many bytes.
Each channel is one connection to the server, which an empty frame closes. On the channel `CONTROL`
the client sends the idle limit, to show that it is at work, and is sent the status.
"""

import hmac
import io
import os
import queue
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

HEADER = struct.Struct("!II")
CONTROL = 0
CHUNK_BYTES = 64 * 1024
READY = b"+"
"""The status of a server that answers. Until then it is `-` and the last line of the log."""

_KEY_VARIABLES = ("API_KEY", "LLAMA_API_KEY", "VLLM_API_KEY")
_FIRST_CONTACT_SECONDS = 60  # a client that waits on the queue looks less often than it pings
_STOP_SECONDS = 10


def frame(channel: int, data: bytes) -> bytes:
    return HEADER.pack(channel, len(data)) + data


class Gateway:
    """Runs one launch's command, on a free port of the node's loopback."""

    def __init__(self, folder: Path, idle_seconds: float) -> None:
        self.key = (folder / "key").read_text().strip()
        self.idle_seconds = idle_seconds
        self.used_at = time.monotonic() + _FIRST_CONTACT_SECONDS
        self._is_ready = False
        self._last_line = ""
        self._folder = folder
        self._clients: set[socket.socket] = set()
        self._listener = socket.socket()
        self._listener.bind(("", 0))
        self._listener.listen()
        with socket.socket() as free:
            free.bind(("", 0))
            self.port: int = free.getsockname()[1]

    @property
    def status(self) -> bytes:
        return READY if self._is_ready else b"-" + self._last_line[:200].encode()

    def run(self) -> int:
        """Serve until the command exits or nobody uses it, and return the exit status."""
        own = {"PORT": str(self.port), "API_KEY_FILE": str(self._folder / "key")}
        server = subprocess.Popen(
            ["bash", str(self._folder / "command")],
            env={**os.environ, **own, **dict.fromkeys(_KEY_VARIABLES, self.key)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        logging = _start(lambda: self._copy_log(server))
        try:
            _start(self._accept)
            address = f"{socket.gethostname()} {self._listener.getsockname()[1]}\n"
            (self._folder / "address").write_text(address)
            status, reason = self._watch(server)
        finally:
            self._shut_down(server)
            logging.join(1)
        _log(f"quire: {reason}")
        return status

    def _watch(self, server: "subprocess.Popen[bytes]") -> "tuple[int, str]":
        while server.poll() is None:
            if not self._is_ready:
                is_ready = self._answers()
                if _is_in_arguments(self.key):
                    return 1, "Stopped, since the key is in a command line, where `ps` shows it."
                if is_ready:
                    (self._folder / "ready").touch()
                    self._is_ready = True
            if time.monotonic() - self.used_at > self.idle_seconds:
                return 0, f"Stopped after {self.idle_seconds / 60:g} idle minutes."
            time.sleep(0.25 if self._is_ready else 1)
        return 1, f"The command exited with {server.returncode}."

    def _answers(self) -> bool:
        """Tell whether the server takes requests. One that is loading refuses, or answers 503."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=5)
        with suppress(OSError, HTTPException), closing(connection):
            connection.request("GET", "/v1/models", headers={"Authorization": f"Bearer {self.key}"})
            response = connection.getresponse()
            response.read()
            return response.status != 503
        return False

    def _copy_log(self, server: "subprocess.Popen[bytes]") -> None:
        assert server.stdout
        for line in io.TextIOWrapper(server.stdout, "utf-8", "replace"):
            text = line.replace(self.key, "[hidden]").rstrip()
            _log(text)
            if text and "/v1/models" not in text:  # which is only `_answers` at work
                self._last_line = text

    def _accept(self) -> None:
        while True:
            with suppress(OSError):
                client = self._listener.accept()[0]
                self._clients.add(client)
                _start(_ClientLink(self, client).serve)

    def _shut_down(self, server: "subprocess.Popen[bytes]") -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for name in ("address", "key"):
            with suppress(OSError):
                (self._folder / name).unlink()
        for client in list(self._clients):
            _hang_up(client)
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(OSError, subprocess.TimeoutExpired):
                os.killpg(server.pid, number)
                server.wait(_STOP_SECONDS)


class _ClientLink:
    """The connection of one Quire, with its channels."""

    def __init__(self, gateway: Gateway, client: socket.socket) -> None:
        self._gateway = gateway
        self._client = client
        self._sending = threading.Lock()
        self._channels: dict[int, queue.Queue[bytes]] = {}
        self._newest = CONTROL

    def serve(self) -> None:
        gateway = self._gateway
        key = gateway.key.encode()
        with suppress(OSError, struct.error), self._client, self._client.makefile("rb") as stream:
            self._client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._client.settimeout(_STOP_SECONDS)
            is_allowed = hmac.compare_digest(stream.read(len(key)), key)
            self._client.settimeout(None)
            while is_allowed:
                channel, size = HEADER.unpack(stream.read(HEADER.size))
                self._receive(channel, stream.read(size))
        for pending in list(self._channels.values()):
            pending.put(b"")

    def _receive(self, channel: int, data: bytes) -> None:
        gateway = self._gateway
        if data:
            gateway.used_at = time.monotonic()
            if channel == CONTROL:
                gateway.idle_seconds = float(data)
            self._send(CONTROL, gateway.status)
        if channel > self._newest:
            self._newest = channel
            self._channels[channel] = queue.Queue()
            _start(lambda: self._write_to_server(channel))
        with suppress(KeyError):
            self._channels[channel].put(data)

    def _write_to_server(self, channel: int) -> None:
        with socket.socket() as server:
            with suppress(OSError):
                server.connect(("127.0.0.1", self._gateway.port))
                server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            reading = _start(lambda: self._read_from_server(channel, server))
            for data in iter(self._channels[channel].get, b""):
                with suppress(OSError):  # its refusal is still to be read
                    server.sendall(data)
            _hang_up(server)
            reading.join()
        del self._channels[channel]

    def _read_from_server(self, channel: int, server: socket.socket) -> None:
        with suppress(OSError):
            for data in iter(lambda: server.recv(CHUNK_BYTES), b""):
                self._send(channel, data)
        self._send(channel, b"")

    def _send(self, channel: int, data: bytes) -> None:
        with suppress(OSError), self._sending:
            self._client.sendall(frame(channel, data))


def _is_in_arguments(key: str) -> bool:
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_own = process.stat().st_uid == os.getuid()
            if is_own and key.encode() in (process / "cmdline").read_bytes():
                return True
    return False


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _log(line: str) -> None:
    with suppress(OSError):  # a full quota must not stop the server
        os.write(1, f"{line}\n".encode())


def _start(work: "Callable[[], None]") -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    sys.exit(Gateway(Path(sys.argv[1]), float(sys.argv[2])).run())
