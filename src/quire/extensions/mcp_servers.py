"""A session's MCP servers, and the one `mcp` tool through which the model uses all their tools."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING

from quire.core.errors import ToolError
from quire.core.text import did_you_mean
from quire.extensions.mcp_config import McpServerConfig
from quire.workspace.processes import Processes

if TYPE_CHECKING:
    from mcp import types

    from quire.extensions.mcp_client import McpConnection

RETRY_SECONDS = 300


class McpServers:
    """The servers of one session. Nothing is loaded or started until the model asks for a tool."""

    def __init__(
        self,
        declared: Mapping[str, McpServerConfig],
        root: Path,
        extra_env: Callable[[], dict[str, str]],
    ) -> None:
        self.declared = declared
        self._root = root
        self._extra_env = extra_env
        self._connections: dict[str, McpConnection] = {}
        self._failures: dict[str, tuple[str, float]] = {}

    async def connection(self, name: str) -> "McpConnection":
        if name not in self.declared:
            raise ToolError(f"There is no MCP server `{name}`. {did_you_mean(name, self.declared)}")
        connection_type = await asyncio.to_thread(_import_client)
        if name not in self._connections:
            connection = connection_type(name, self.declared[name], self._root, self._extra_env)
            self._connections[name] = connection
        return self._connections[name]

    async def catalog(self) -> "dict[str, list[types.Tool] | str]":
        """Return each server's tools, or why it has none. A failure is cached for a while."""

        async def list_tools(name: str) -> "list[types.Tool] | str":
            fault, until = self._failures.get(name, ("", 0.0))
            if time.monotonic() < until:
                return fault
            try:
                return await (await self.connection(name)).tools()
            except ToolError as error:
                self._failures[name] = str(error), time.monotonic() + RETRY_SECONDS
                return str(error)

        results = await asyncio.gather(*map(list_tools, self.declared))
        return dict(zip(self.declared, results, strict=True))

    async def aclose(self) -> None:
        await asyncio.gather(*(each.aclose() for each in self._connections.values()))


async def probed(
    declared: Mapping[str, McpServerConfig], root: Path
) -> "dict[str, list[types.Tool] | str]":
    """Start the servers, return their catalog, and stop them again."""
    async with (
        aclosing(Processes(root)) as runner,
        aclosing(McpServers(declared, root, runner.adopting)) as servers,
    ):
        return await servers.catalog()


def _import_client() -> "type[McpConnection]":
    """Import the client and its SDK. That takes most of a second, so call this in a thread."""
    from quire.extensions.mcp_client import McpConnection

    return McpConnection
