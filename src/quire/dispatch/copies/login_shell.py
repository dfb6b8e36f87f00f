"""One connection to a node's login host, which carries many requests."""

import asyncio
import io
import os
from collections.abc import AsyncIterator
from typing import Any, BinaryIO

from msgspec.structs import replace

from quire.core.errors import describe_error
from quire.core.process import Sink
from quire.core.records import new_id
from quire.core.text import KB, one_line
from quire.dispatch.transports import NodeError, NodeUnreachableError, Transport

_SERVE = 'while IFS= read -r line; do eval "$line"; done'


class _Reply:
    """A sink that passes on what stands between two marks."""

    def __init__(self, out: Sink) -> None:
        self.mark = new_id(24)
        self.has_begun = False
        self.ended: asyncio.Future[OSError | None] = asyncio.get_running_loop().create_future()
        self._out = out
        self._unread = b""

    def __call__(self, chunk: bytes) -> None:
        mark = self.mark.encode()
        self._unread += chunk
        while not self.ended.done():
            data, found, self._unread = self._unread.partition(mark)
            if not found:
                data, self._unread = data[: -len(mark)], data[-len(mark) :]
            try:
                if self.has_begun:
                    self._out(data)
            except OSError as error:
                return self.ended.set_result(error)
            if not found:
                return None
            if self.has_begun:
                self.ended.set_result(None)
            self.has_begun = True
        return None


class LoginShell:
    """A shell at a node's login host, which runs one line after another.

    It connects when it is first asked, and again if the connection was lost while it was idle. A
    line that fails ends the shell, so that no unread input can be taken for a command.
    """

    def __init__(self, transport: Transport) -> None:
        self._login = transport.login
        self._running: asyncio.Task[int] | None = None
        self._requests: asyncio.Queue[BinaryIO] = asyncio.Queue()
        self._reply: _Reply | None = None
        self._errors = b""

    def connect(self) -> asyncio.Task[int]:
        """Start the shell, unless that has been done."""
        if not self._running:
            self._requests = asyncio.Queue()
            launch = replace(self._login.launch(_SERVE), feed=_contents(self._requests))
            running = self._login.runner.run(launch, self._on_output, self._on_error)
            self._running = asyncio.create_task(running)
        return self._running

    async def output_of(self, script: str, given: bytes = b"") -> bytes:
        output = bytearray()
        await self.run(script, io.BytesIO(given), output.extend)
        return bytes(output)

    async def run(self, script: str, given: BinaryIO, out: Sink) -> None:
        """Run a line under `set -e`, or raise `NodeError`, or the `OSError` that `out` raised."""
        was_used = bool(self._running and self._reply)
        running = self.connect()
        reply = self._reply = _Reply(out)
        size = given.seek(0, os.SEEK_END)
        line = (
            f"printf {reply.mark}; printf {reply.mark} >&2; {f'head -c {size}' if size else ':'} | "
            f"(set -e; {script}; cat >/dev/null); [ $? = 0 ] || exit 1; printf {reply.mark}\n"
        )
        self._requests.put_nowait(io.BytesIO(os.fsencode(line)))
        self._requests.put_nowait(given)
        ends: list[asyncio.Future[Any]] = [running, reply.ended]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not reply.ended.done() or reply.ended.result():
                await self.aclose()
        if not reply.ended.done():
            if reply.has_begun or not was_used:
                raise self._failure(running, reply.mark)
            await self.run(script, given, out)
        elif error := reply.ended.result():
            raise error

    async def aclose(self) -> None:
        if running := self._running:
            self._running = None
            if self._reply and self._reply.ended.done() and not self._reply.ended.result():
                self._requests.put_nowait(io.BytesIO(b"exit\n"))
                await asyncio.wait([running], timeout=1)
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)

    def _on_output(self, chunk: bytes) -> None:
        if self._reply and not self._reply.ended.done():
            self._reply(chunk)

    def _on_error(self, chunk: bytes) -> None:
        self._errors = (self._errors + chunk)[-2 * KB :]

    def _failure(self, running: asyncio.Task[int], mark: str) -> NodeError:
        node = self._login.node.id
        if error := running.exception():
            return NodeError(f"{node} cannot be reached: {describe_error(error)}.")
        said = self._errors.decode(errors="replace").rpartition(mark)[2]
        said = one_line(said[-600:], 600).rstrip(".") or f"exit {running.result()}"
        if running.result() < 0 or self._login.is_disconnect(running.result()):
            return NodeUnreachableError(f"The connection to {node} failed: {said}.")
        return NodeError(f"On {node}: {said}.")


async def _contents(files: asyncio.Queue[BinaryIO]) -> AsyncIterator[bytes]:
    while True:
        file = await files.get()
        left = file.seek(0, os.SEEK_END)
        file.seek(0)
        while left:  # the file may be closed as soon as its last byte has gone
            piece = file.read(256 * KB)
            left -= len(piece)
            yield piece
