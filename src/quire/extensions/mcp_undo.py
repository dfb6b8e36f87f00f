"""Putting an MCP server's calls under undo."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from quire.agent.tool_environment import ToolEnvironment, needs_privileges
from quire.core.errors import ToolError
from quire.core.patterns import lazy_pattern
from quire.core.process import Launch, Sink
from quire.core.records import map_strings
from quire.extensions.mcp_config import McpServerConfig
from quire.workspace.files import resolve
from quire.workspace.undo.coverage import Coverage
from quire.workspace.undo.servers import ServerObserver

# These have the server run by a process that is not their own child.
_ELSEWHERE = lazy_pattern(r"\b(docker|nerdctl|ssh|srun|flatpak|systemd-run|mcp-remote|mcp-proxy)\b")


class RecordedServer:
    """The `Runner` of one server, whose writes are intercepted or else found by snapshots."""

    def __init__(self, tool_env: ToolEnvironment, config: McpServerConfig) -> None:
        self._tool_env = tool_env
        self._config = config
        self._observer: ServerObserver | None = None

    async def run(self, launch: Launch, out: Sink, err: Sink | None = None) -> int:
        line = " ".join(launch.argv)
        is_apart = not self._config.intercept or needs_privileges(line) or _ELSEWHERE.search(line)
        if is_apart or not await self._tool_env.can_intercept():
            return await self._tool_env.runner.run(launch, out, err)
        observer = self._observer = ServerObserver()
        launch = replace(launch, start_with=observer.start_with)
        try:
            return await self._tool_env.runner.run(launch, out, err)
        finally:
            await asyncio.shield(asyncio.to_thread(observer.settle))

    @asynccontextmanager
    async def calling(self, arguments: object) -> AsyncIterator[None]:
        """Record what the server, which has started, changes as the work of the running call."""
        span = self._tool_env.span
        if observer := self._observer:
            async with observer.following(span, self._coverage(arguments)):
                yield
        else:
            await self._tool_env.recorder.scan(span, in_doubt=True)
            yield

    def _coverage(self, arguments: object) -> Coverage:
        """Cover what commands may write and what a call names. All else is the server's own."""
        tool_env = self._tool_env
        named: list[Path] = []

        def note(text: str) -> str:
            if text.startswith(("/", "~/", "../", "file:///")):
                with suppress(ToolError, OSError, ValueError):  # then it is no path
                    path = resolve(tool_env.root, text.removeprefix("file://"))
                    if os.path.lexists(path.parent) and not Path.home().is_relative_to(path):
                        named.append(path)
            return text

        map_strings(arguments, note)
        return tool_env.coverage(named)
