"""A worker process's three streams, which can be opened before its task is known."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from msgspec.structs import replace

from quire.core.events import Event, MessageAdded, TurnEnded
from quire.core.messages import AssistantMessage
from quire.core.process import Launch, Runner, Sink, ignore

QUIRE_ARGV = (sys.executable, "-P", "-m", "quire")


def _worker_launch(root: Path) -> Launch:
    return Launch((*QUIRE_ARGV, "worker"), root, env={"PATH": os.environ.get("PATH")})


class ProcessChannel:
    """A running process and its input. Output is dropped until `out` and `err` are set."""

    def __init__(self, runner: Runner, launch: Launch) -> None:
        self.out: Sink = ignore
        self.err: Sink = ignore
        self._lines: asyncio.Queue[bytes] = asyncio.Queue()
        sinks = (lambda chunk: self.out(chunk)), (lambda chunk: self.err(chunk))
        self.running = asyncio.create_task(runner.run(replace(launch, feed=self._feed()), *sinks))

    def write(self, line: bytes) -> None:
        self._lines.put_nowait(line)

    def close_input(self) -> None:
        self._lines.put_nowait(b"")

    async def aclose(self) -> None:
        """Kill the process, with all that it started."""
        self.running.cancel()
        await asyncio.gather(self.running, return_exceptions=True)

    async def _feed(self) -> AsyncIterator[bytes]:
        while line := await self._lines.get():
            yield line


class PrestartedWorker:
    """A worker started as the model calls `dispatch`, to load while the plan is made."""

    def __init__(self, runner: Runner, root: Path) -> None:
        self._runner = runner
        self._root = root
        self._channel: ProcessChannel | None = None

    def on_event(self, event: Event) -> None:
        match event:
            case MessageAdded(message=AssistantMessage(calls=calls)) if not self._channel:
                if any(call.name == "dispatch" for call in calls):
                    self._channel = ProcessChannel(self._runner, _worker_launch(self._root))
            case TurnEnded() if self._channel:
                self._channel.close_input()
                self._channel = None

    def take(self) -> ProcessChannel:
        """Return the waiting process, or else a new one."""
        channel = self._channel
        self._channel = None
        if channel and not channel.running.done():
            return channel
        return ProcessChannel(self._runner, _worker_launch(self._root))
