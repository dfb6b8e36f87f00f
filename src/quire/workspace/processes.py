"""The one place where child processes start."""

import asyncio
import os
import subprocess
import sys
import threading
from contextlib import closing, suppress
from functools import cached_property, partial
from itertools import count
from pathlib import Path

from quire.core.process import Launch, Sink, ignore
from quire.core.records import new_id
from quire.core.text import KB
from quire.workspace import reaper
from quire.workspace.environment import trusted_search_path, user_environment

_DRAIN_SECONDS = 0.2
_GATHER_SECONDS = 0.005
_MAX_READ = 64 * KB  # what a pipe holds


class Processes:
    """A `Runner` whose children lack the user's terminal and end with it, even on `kill -9`."""

    def __init__(self, project: Path) -> None:
        self._project = project
        self._mark = new_id() + "."
        self._numbers = count()
        self._pipes: set[_Pipe] = set()
        self._reaper: subprocess.Popen[bytes] | None = None

    async def run(self, launch: Launch, out: Sink, err: Sink | None = None) -> int:
        mark = f"{self._mark}{next(self._numbers)}."
        sessions: list[int] = []
        self._start_reaper()  # it must be running before there is anything to reap
        pipes = [_Pipe(out, self._pipes, gathers=launch.gathers_output)]
        pipes += [] if err is None else [_Pipe(err, self._pipes)]
        environment = {**self._environment, **launch.env, reaper.MARK: mark}
        stdin = subprocess.PIPE if launch.stdin or launch.feed else subprocess.DEVNULL
        outputs = [*(pipe.child_end for pipe in pipes[:-1]), launch.terminal or pipes[-1].child_end]
        start = partial(
            subprocess.Popen,
            launch.argv,
            cwd=launch.cwd,
            env={name: value for name, value in environment.items() if value is not None},
            stdin=stdin,
            stdout=outputs[0],
            stderr=outputs[-1],
            start_new_session=True,
        )
        exited = None
        try:
            try:
                process = launch.start_with(start)
            finally:
                for pipe in pipes:
                    os.close(pipe.child_end)
            exited = _watch_exit(process)
            sessions.append(process.pid)
            self._tell_reaper(reaper.STARTED, process.pid)
            async with asyncio.timeout(launch.timeout):
                return await _feed_and_wait(process, launch, exited)
        except (TimeoutError, asyncio.CancelledError):
            await asyncio.to_thread(reaper.sweep, mark, sessions)
            if exited:
                await asyncio.wait([exited], timeout=1)
            raise
        finally:
            for session in sessions:
                self._tell_reaper(reaper.EXITED, session)
            pipes[0].stop_gathering()
            # A background child may keep a pipe open for ever, so do not wait for its end.
            await asyncio.wait([pipe.ended for pipe in pipes], timeout=_DRAIN_SECONDS)
            for pipe in pipes:
                pipe.detach()

    async def aclose(self) -> None:
        """Stop whatever is still running."""
        if started := self._reaper:
            self._reaper = None
            await asyncio.to_thread(started.communicate, reaper.END)
        for pipe in list(self._pipes):
            pipe.close()

    @cached_property
    def _environment(self) -> dict[str, str]:
        return user_environment(self._project) | {"PATH": trusted_search_path(self._project)}

    def _start_reaper(self) -> None:
        if self._reaper is None or self._reaper.poll() is not None:
            self._reaper = subprocess.Popen(
                [sys.executable, "-P", reaper.__file__, self._mark, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
                env={key: value for key, value in os.environ.items() if key != reaper.MARK},
            )

    def _tell_reaper(self, word: bytes, session: int) -> None:
        if self._reaper and self._reaper.stdin:
            with suppress(BrokenPipeError):
                self._reaper.stdin.write(b"%s %d\n" % (word, session))


def _watch_exit(process: subprocess.Popen[bytes]) -> asyncio.Future[int]:
    """Return the future exit status of a process, for which a thread waits."""
    loop = asyncio.get_running_loop()
    exited = loop.create_future()

    def wait() -> None:
        status = process.wait()
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(exited.set_result, status)

    threading.Thread(target=wait, name="wait", daemon=True).start()
    return exited


async def _feed_and_wait(
    process: subprocess.Popen[bytes], launch: Launch, exited: asyncio.Future[int]
) -> int:
    if process.stdin is None:
        return await asyncio.shield(exited)
    loop = asyncio.get_running_loop()
    protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader())
    pipe, _ = await loop.connect_write_pipe(lambda: protocol, process.stdin)
    feeding = asyncio.create_task(_feed(asyncio.StreamWriter(pipe, protocol, None, loop), launch))
    try:
        return await asyncio.shield(exited)
    finally:
        feeding.cancel()
        if pipe.get_write_buffer_size() or not pipe.is_closing():
            pipe.abort()


async def _feed(stdin: asyncio.StreamWriter, launch: Launch) -> None:
    with suppress(ConnectionError), closing(stdin):
        if launch.feed is None:
            stdin.write(launch.stdin)
            return
        async for piece in launch.feed:
            stdin.write(piece)
            await stdin.drain()


class _Pipe:
    """A pipe that passes a child's output to a sink as it arrives.

    One that `gathers` pauses after a small piece, so that many lines are read at once.
    """

    def __init__(self, sink: Sink, open_pipes: "set[_Pipe]", *, gathers: bool = False) -> None:
        self._sink: Sink = sink
        self._open_pipes = open_pipes
        self._gathers = gathers
        self._pause: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._read_end, self.child_end = os.pipe()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._loop.add_reader(self._read_end, self._read)
        open_pipes.add(self)

    def stop_gathering(self) -> None:
        self._gathers = False
        self._resume()

    def detach(self) -> None:
        """Go on reading, so that a background child gets no SIGPIPE, but discard the output."""
        self._sink = ignore

    def close(self) -> None:
        self._resume()
        self._open_pipes.remove(self)
        self._loop.remove_reader(self._read_end)
        os.close(self._read_end)
        self.ended.set_result(None)

    def _read(self) -> None:
        if not (chunk := os.read(self._read_end, _MAX_READ)):
            self.close()
            return
        self._sink(chunk)
        if self._gathers and len(chunk) < _MAX_READ / 2:
            self._loop.remove_reader(self._read_end)
            self._pause = self._loop.call_later(_GATHER_SECONDS, self._resume)

    def _resume(self) -> None:
        if self._pause:
            self._pause.cancel()
            self._pause = None
            self._loop.add_reader(self._read_end, self._read)
