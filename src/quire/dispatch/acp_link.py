"""Another agent's process, as a transport for the ACP SDK."""

import asyncio
from typing import Any

from quire.core.process import Launch, Runner
from quire.core.records import to_json
from quire.dispatch.channel import ProcessChannel
from quire.dispatch.protocol import FrameReader
from quire.workspace.capture import OutputCapture


class AgentProcess:
    """A line of its output that is not JSON, such as a banner, goes with its `errors`."""

    def __init__(self, runner: Runner, launch: Launch) -> None:
        self.errors, self.heard = OutputCapture(), asyncio.Event()
        self.channel = ProcessChannel(runner, launch)
        self._received: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
        self.channel.out = FrameReader(dict[str, Any], self._received.put_nowait, self.errors)
        self.channel.err = self.errors
        self.channel.running.add_done_callback(lambda _: self._received.put_nowait(None))

    async def send(self, message: dict[str, Any]) -> None:
        self.channel.write(to_json(message) + b"\n")

    async def receive(self) -> dict[str, Any] | None:
        message = await self._received.get()
        self.heard.set()
        return message

    async def close(self) -> None:
        """It has a moment to save its own session."""
        self.channel.close_input()
        await asyncio.wait([self.channel.running], timeout=2)
        await self.channel.aclose()
