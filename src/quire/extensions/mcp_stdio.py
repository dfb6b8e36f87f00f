"""The transport to a local MCP server, which is started like any other child process."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from mcp import types
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

from quire.core.process import Launch, Runner, Sink
from quire.extensions.mcp_config import McpServerConfig
from quire.workspace.environment import user_environment

_SECONDS_TO_EXIT = 2


@asynccontextmanager
async def stdio_transport(
    server: McpServerConfig, root: Path, runner: Runner, err: Sink
) -> AsyncIterator[tuple[Any, Any]]:
    """Run a server, and yield the streams of messages from it and to it, which are JSON lines."""
    received, from_server = anyio.create_memory_object_stream[SessionMessage](math.inf)
    to_server, unsent = anyio.create_memory_object_stream[SessionMessage](math.inf)
    unfinished = bytearray()

    async def feed() -> AsyncIterator[bytes]:
        async for each in unsent:
            yield each.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n"

    def receive(chunk: bytes) -> None:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line = (unfinished + end).decode(errors="replace")
            unfinished.clear()
            # Some servers print other things too, and some go on once the client has left.
            with suppress(ValueError, anyio.BrokenResourceError):
                message = types.jsonrpc_message_adapter.validate_json(line, by_name=False)
                received.send_nowait(SessionMessage(message))
        unfinished.extend(rest)

    async def run() -> None:
        env = {**dict.fromkeys(user_environment(root)), **get_default_environment(), **server.env}
        argv = [server.command or "", *server.args]
        with received:
            await runner.run(
                Launch(argv, root / (server.cwd or "."), env=env, feed=feed()), receive, err
            )

    with from_server, unsent:
        running = asyncio.create_task(run())
        try:
            yield from_server, to_server
        finally:
            to_server.close()
            await _stop(running)


async def _stop(running: asyncio.Task[None]) -> None:
    """Let a server end, now that its input has, or else stop it. Raise if it never started."""
    try:
        await asyncio.wait([running], timeout=_SECONDS_TO_EXIT)
    finally:
        running.cancel()
        await asyncio.wait([running])
    if not running.cancelled():
        running.result()
