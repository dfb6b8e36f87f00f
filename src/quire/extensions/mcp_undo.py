"""Putting an MCP server's calls under undo."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace

from quire.agent.tool_environment import ToolEnvironment
from quire.core.process import Launch, Sink
from quire.extensions.mcp_config import McpServerConfig
from quire.workspace.files import paths_in_arguments
from quire.workspace.interception.privileges import names_program, needs_privileges
from quire.workspace.undo.coverage import Coverage
from quire.workspace.undo.servers import ServerObserver

# These have the server run by a process that is not their own child.
_ELSEWHERE = "docker|nerdctl|ssh|srun|flatpak|systemd-run|mcp-remote|mcp-proxy"


class RecordedServer:
    """The `Runner` of one server, whose writes are intercepted or else found by snapshots."""

    def __init__(self, tool_env: ToolEnvironment, config: McpServerConfig) -> None:
        self._tool_env = tool_env
        self._config = config
        self._observer: ServerObserver | None = None

    async def run(self, launch: Launch, out: Sink, err: Sink | None = None) -> int:
        if self._is_out_of_reach(launch) or not await self._tool_env.can_intercept():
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

    async def has_files_open(self) -> bool:
        """Tell whether the server is still writing to a file that undo covers."""
        return bool(self._observer and await asyncio.to_thread(self._observer.has_files_open))

    async def before_stop(self) -> None:
        """Take what the server writes as it ends, such as a database's checkpoint, for its work."""
        if self._observer:
            await asyncio.to_thread(self._observer.end_idling)

    def _is_out_of_reach(self, launch: Launch) -> bool:
        program, *rest = launch.argv
        folders = {word for word in rest if "/" in word and os.path.isdir(launch.cwd / word)}  # noqa: PTH112
        line = " ".join([program, *(word for word in rest if word not in folders)])
        is_apart = needs_privileges(line) or names_program(line, _ELSEWHERE)
        return is_apart or not self._config.intercept

    def _coverage(self, arguments: object) -> Coverage:
        """Cover what commands may write and what a call names. All else is the server's own."""
        tool_env = self._tool_env
        named: list[Path] = []
        for path in paths_in_arguments(tool_env.root, arguments):
            if path.is_relative_to(tool_env.root):
                continue
            # The folders that lead to it may have to be made.
            missing = [*takewhile(lambda each: not os.path.lexists(each), (path, *path.parents))]
            if not Path.home().is_relative_to(top := (missing or [path])[-1]):
                named.append(top)
        return tool_env.coverage(named)
