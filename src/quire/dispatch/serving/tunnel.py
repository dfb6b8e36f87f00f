"""The tunnel to a served model: a port on this machine, and one stream to the job's gateway.

The stream is the input and output of a command on the login host, as a worker's is. So it needs no
port forwarding, leaves nothing behind in a shared master connection, and suits any transport.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count
from shlex import quote

from msgspec.structs import replace

from quire.core.errors import describe_error
from quire.core.records import new_id
from quire.core.text import KB, one_line
from quire.dispatch.serving.gateway import CHUNK_BYTES, CONTROL, HEADER, READY, frame
from quire.dispatch.transports import NodeError, Transport

NOT_LISTENING = "the gateway is not listening"
"""Why a tunnel does not open in the first or the last moments of a job."""

_RELAY = (
    f'echo "$2" >&2; [ -s "$1" ] || {{ echo {NOT_LISTENING} >&2; exit 1; }}; '
    'read -r host port < "$1" && exec 3<> "/dev/tcp/$host/$port" && echo "$2" && '
    "exec cat 4< <(exec 2> /dev/null; cat >&3; kill $$) <&3"
)
_PING_SECONDS = 1.0
_SILENCE_SECONDS = 60
_UNAUTHORIZED = b"HTTP/1.1 401 Unauthorized\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Tunnel:
    """Carries HTTP connections to a gateway, from `url`. It is not reopened once it has closed."""

    def __init__(self, key: str, idle_seconds: float) -> None:
        self.key = key
        self.url = ""
        self.is_ready = False
        self.last_line = ""
        """Of the server's log, while it loads."""
        self._idle_seconds = idle_seconds
        self._outgoing: asyncio.Queue[bytes] = asyncio.Queue()
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._channels = count(CONTROL + 1)
        self._users = 0
        self._silence = 0.0
        self._answered = asyncio.Event()
        self._errors = bytearray()
        self._listener: asyncio.Server | None = None

    async def open(self, login: Transport, address_file: str) -> None:
        """Connect to the gateway whose address is in a file there, or raise `NodeError`."""
        self._task = asyncio.create_task(self._run(login, address_file))
        self._task.add_done_callback(self._hang_up)
        answered = asyncio.create_task(self._answered.wait())
        try:
            with self.in_use():
                await asyncio.wait([self._task, answered], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answered.cancel()
        if self.is_closed:
            raise NodeError(self._task.result())

    @property
    def is_closed(self) -> bool:
        return self._task.done()

    async def closes_within(self, seconds: float) -> bool:
        await asyncio.wait([self._task], timeout=seconds)
        return self.is_closed

    async def aclose(self) -> None:
        self._task.cancel()
        try:
            await asyncio.wait([self._task])
        finally:
            # No sooner, since asyncio neither serves nor closes a connection that it has just
            # accepted. A request that is sent again as the stream ends would wait on it.
            if self._listener:
                self._listener.close()

    def _hang_up(self, _: object) -> None:
        """Close the connections that are open. `_forward` closes any later one."""
        for writer in self._writers.values():
            writer.close()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the job from ending as idle, and close the tunnel if the gateway falls silent."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1

    async def _run(self, login: Transport, address_file: str) -> str:
        """Relay until the stream ends, and return the reason."""
        mark = new_id()
        launch = login.launch(f"exec bash -c {quote(_RELAY)} relay {address_file} {mark}")
        stream = asyncio.StreamReader()
        try:
            self._listener = await asyncio.start_server(self._forward, "127.0.0.1", 0)
        except OSError as error:
            return describe_error(error)
        self.url = f"http://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        process = login.runner.run(
            replace(launch, feed=self._feed()), stream.feed_data, self._errors.extend
        )
        tasks = [
            asyncio.create_task(work) for work in (process, self._ping(), self._read(stream, mark))
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        silence = tasks[1].result() if not tasks[1].cancelled() else None
        said = self._errors[-KB:].decode(errors="replace").rpartition(mark)[2]
        return str(silence or one_line(said[-200:], 200) or "the connection closed")

    async def _feed(self) -> AsyncIterator[bytes]:
        yield self.key.encode() + self._ping_frame()
        while True:
            yield await self._outgoing.get()

    def _ping_frame(self) -> bytes:
        return frame(CONTROL, str(self._idle_seconds).encode())

    async def _ping(self) -> str:
        """Ping while in use. Silence is counted in pings, since this process may have slept."""
        pause = min(_PING_SECONDS, self._idle_seconds / 4)
        while self._silence < _SILENCE_SECONDS:
            await asyncio.sleep(pause)
            if self._users:
                self._silence += pause
                self._outgoing.put_nowait(self._ping_frame())
        return f"no answer in {_SILENCE_SECONDS} s"

    async def _read(self, stream: asyncio.StreamReader, mark: str) -> None:
        await stream.readuntil(f"{mark}\n".encode())  # login scripts may print before it
        while True:
            channel, size = HEADER.unpack(await stream.readexactly(HEADER.size))
            data = await stream.readexactly(size)
            self._silence = 0
            if channel == CONTROL:
                self.is_ready = data == READY
                self.last_line = data[1:].decode(errors="replace")
                self._answered.set()
            elif (writer := self._writers.get(channel)) and not writer.is_closing():
                writer.write(data)
                if not data:
                    writer.close()

    async def _forward(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Carry one connection. It must have the key, since other users can reach the port."""
        failures = OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError
        with suppress(*failures), closing(writer):
            data = await reader.readuntil(b"\r\n\r\n")
            if self.key.encode() not in data:
                writer.write(_UNAUTHORIZED)
                return
            self._writers[channel := next(self._channels)] = writer
            try:
                while data and not self.is_closed:
                    self._outgoing.put_nowait(frame(channel, data))
                    data = await reader.read(CHUNK_BYTES)
            finally:
                del self._writers[channel]
                self._outgoing.put_nowait(frame(channel, b""))
