"""A session's MCP servers, and the one `mcp` tool through which the model uses all their tools."""

import asyncio
import base64
import re
import time
from collections.abc import Mapping
from contextlib import aclosing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from quire.agent.plugin import Plugin
from quire.core.effects import Calls, Effect, UsesSession
from quire.core.errors import QuireError, ToolError
from quire.core.messages import Image
from quire.core.process import Runner
from quire.core.records import to_json
from quire.core.text import did_you_mean, one_line
from quire.core.tool import Tool, ToolContext, ToolResult, tool
from quire.extensions.mcp_config import McpServerConfig
from quire.workspace import formats
from quire.workspace.processes import Processes
from quire.workspace.tool_helpers import Positive, list_result

if TYPE_CHECKING:
    from mcp import types

    from quire.agent.tool_environment import ToolEnvironment
    from quire.extensions.mcp_client import McpConnection
    from quire.extensions.mcp_undo import RecordedServer

RETRY_SECONDS = 300


class McpServers:
    """Some servers. Nothing is loaded or started until a tool is asked for."""

    def __init__(self, declared: Mapping[str, McpServerConfig], root: Path, runner: Runner) -> None:
        self.declared = declared
        self._root = root
        self._runner = runner
        self._connections: dict[str, McpConnection] = {}
        self._failures: dict[str, tuple[str, float]] = {}

    async def connection(self, name: str) -> "McpConnection":
        if name not in self.declared:
            raise ToolError(f"There is no MCP server `{name}`. {did_you_mean(name, self.declared)}")
        connection_type = await asyncio.to_thread(_import_client)
        if name not in self._connections:
            connection = connection_type(
                name, self.declared[name], self._root, self._runner_of(name)
            )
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

    def _runner_of(self, name: str) -> Runner:
        return self._runner


class SessionServers(McpServers, Plugin):
    """The plugin that holds the servers of a session, whose changes can be undone."""

    def __init__(
        self, declared: Mapping[str, McpServerConfig], tool_env: "ToolEnvironment"
    ) -> None:
        super().__init__(declared, tool_env.root, tool_env.runner)
        self._tool_env = tool_env
        self._recorded: dict[str, RecordedServer] = {}

    async def connection(self, name: str) -> "McpConnection":
        connection = await super().connection(name)
        if self.declared[name].command:  # probed now, so as to take none of its time to start
            await self._tool_env.sandbox.interception_fault()
        return connection

    async def call(self, name: str, tool: str, arguments: dict[str, Any]) -> "types.CallToolResult":
        connection = await self.connection(name)
        await connection.start()  # what that writes, such as its own installation, is no change
        async with self._recorded[name].calling(arguments):
            return await connection.call(tool, arguments)

    async def before_undo(self) -> None:
        """Stop each server that has a file open, since it would go on with the replaced one."""
        holding = [name for name, each in self._recorded.items() if await each.has_files_open()]
        await asyncio.gather(*map(self._stop, holding))

    async def aclose(self) -> None:
        await asyncio.gather(*map(self._stop, self._connections))

    async def _stop(self, name: str) -> None:
        try:
            await self._recorded[name].before_stop()
        finally:
            await self._connections[name].aclose()

    def _runner_of(self, name: str) -> Runner:
        from quire.extensions.mcp_undo import RecordedServer

        return self._recorded.setdefault(name, RecordedServer(self._tool_env, self.declared[name]))


async def probe_servers(
    declared: Mapping[str, McpServerConfig], root: Path
) -> "dict[str, list[types.Tool] | str]":
    """Start the servers, return their catalog, and stop them again."""
    async with (
        aclosing(Processes(root)) as runner,
        aclosing(McpServers(declared, root, runner)) as servers,
    ):
        return await servers.catalog()


def _import_client() -> "type[McpConnection]":
    """Import the client and its SDK. That takes most of a second, so call this in a thread."""
    from quire.extensions.mcp_client import McpConnection

    return McpConnection


def mcp_tool(servers: SessionServers) -> Tool:
    def effects(call: Any) -> list[Effect]:
        return [Calls(call.name)] if call.name and call.arguments is not None else [UsesSession()]

    @tool(effects=effects)
    async def mcp(
        session: ToolContext,
        query: str = "",
        name: str = "",
        arguments: dict[str, Any] | None = None,
        *,
        limit: Positive = 20,
    ) -> ToolResult:
        """Use the tools of the user's MCP servers. `query` finds them. `name` alone gives one's
        parameters, and with `arguments` calls it."""
        for config in servers.declared.values():
            with suppress(QuireError):  # connecting will say which variable is missing
                session.redact.note_variables(config.variables())
        if not name:
            return await _search(servers, query, limit)
        candidates = (each for each in servers.declared if name.startswith(f"{each}/"))
        server = max(candidates, key=len, default=name.partition("/")[0])
        tool_name = name[len(server) + 1 :]
        if arguments is not None:
            return _to_result(await servers.call(server, tool_name, arguments), session)
        connection = await servers.connection(server)
        by_name = {each.name: each for each in await connection.tools()}
        if tool_name not in by_name:
            advice = did_you_mean(tool_name, by_name)
            raise ToolError(f"`{server}` has no tool `{tool_name}`. {advice}")
        parameters = to_json(by_name[tool_name].input_schema).decode()
        description = by_name[tool_name].description or ""
        return ToolResult(f"{description}\n\nParameters: {parameters}".strip())

    return mcp


async def _search(servers: McpServers, query: str, limit: int) -> ToolResult:
    words = re.findall(r"[^\W_]+", query.lower())
    scored = []
    faults = []
    for server, tools in (await servers.catalog()).items():
        if isinstance(tools, str):
            faults.append(tools)
            continue
        for each in tools:
            name = f"{server}/{each.name}"
            about = each.description or ""
            score = sum(2 * (word in name.lower()) + (word in about.lower()) for word in words)
            if score or not words:
                scored.append((-score, f"{name}: {one_line(about, 140)}"))
    found = list_result([line for _, line in sorted(scored)], "tools", limit, counted_all=True)
    return replace(found, text="\n".join([*faults, found.text]))


def _to_result(given: "types.CallToolResult", session: ToolContext) -> ToolResult:
    texts = []
    images = list[Image]()
    for block in given.content:
        data = base64.b64decode(block.data) if block.type == "image" and session.vision else b""
        if (kind := formats.image_type(data)) and len(data) <= formats.MAX_IMAGE_BYTES:
            images.append(formats.store_image(session.blobs, data, kind))
        else:
            inner = getattr(block, "resource", block)
            placeholder = f"[{block.type} {getattr(inner, 'uri', 'not shown')}]"
            texts.append(getattr(inner, "text", placeholder))
    if not texts and given.structured_content is not None:
        texts.append(to_json(given.structured_content).decode())
    return ToolResult("\n".join(texts) or "Done.", bool(given.is_error), tuple(images))
