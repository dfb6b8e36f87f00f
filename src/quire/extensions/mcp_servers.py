"""A session's MCP servers. Nothing is loaded or started until the model asks for a tool."""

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

REST_SECONDS = 300


class McpServers:
    def __init__(
        self,
        declared: Mapping[str, McpServerConfig],
        root: Path,
        adopting: Callable[[], dict[str, str]],
    ) -> None:
        self.declared, self._root, self._adopting = declared, root, adopting
        self._connections: dict[str, McpConnection] = {}
        self._faults: dict[str, tuple[str, float]] = {}

    async def connection(self, name: str) -> "McpConnection":
        if name not in self.declared:
            raise ToolError(f"There is no MCP server `{name}`. {did_you_mean(name, self.declared)}")
        connection_type = await asyncio.to_thread(_import_client)
        if name not in self._connections:
            made = connection_type(name, self.declared[name], self._root, self._adopting)
            self._connections[name] = made
        return self._connections[name]

    async def catalog(self) -> "dict[str, list[types.Tool] | str]":
        """Return each server's tools, or why it has none. One that has failed is left to rest."""

        async def of(name: str) -> "list[types.Tool] | str":
            fault, until = self._faults.get(name, ("", 0.0))
            if time.monotonic() < until:
                return fault
            try:
                return await (await self.connection(name)).tools()
            except ToolError as error:
                self._faults[name] = str(error), time.monotonic() + REST_SECONDS
                return str(error)

        return dict(zip(self.declared, await asyncio.gather(*map(of, self.declared)), strict=True))

    async def aclose(self) -> None:
        await asyncio.gather(*(each.aclose() for each in self._connections.values()))


async def probed(
    declared: Mapping[str, McpServerConfig], root: Path
) -> "dict[str, list[types.Tool] | str]":
    async with (
        aclosing(Processes(root)) as runner,
        aclosing(McpServers(declared, root, runner.adopting)) as servers,
    ):
        return await servers.catalog()


def _import_client() -> "type[McpConnection]":
    """Import the client and its SDK. That takes most of a second, so call this in a thread."""
    from quire.extensions.mcp_client import McpConnection

    return McpConnection
