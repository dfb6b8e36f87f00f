"""Connections to MCP servers. Each is made at its first use, and made again if it has broken."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, TypeVar, cast

import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from quire.core.errors import ToolError
from quire.core.proxies import proxy_for
from quire.core.proxy_transport import transport_through
from quire.core.text import one_line
from quire.extensions.mcp_config import McpServerConfig

MAX_PAGES = 100

_T = TypeVar("_T")

# Or the SDK would print over the terminal. Whatever matters is also raised.
logging.getLogger("mcp").addHandler(logging.NullHandler())
logging.getLogger("client").addHandler(logging.NullHandler())


class McpConnection:
    """One task holds it open, as the SDK's scopes must be left in the task that entered them."""

    def __init__(
        self, name: str, server: McpServerConfig, root: Path, adopting: Callable[[], dict[str, str]]
    ) -> None:
        self._name, self._server, self._root, self._adopting = name, server, root, adopting
        self._holding: asyncio.Task[None] | None = None
        self._ready: asyncio.Future[Client] = asyncio.Future()
        self._last_words = self._refusal = ""

    async def tools(self) -> list[types.Tool]:
        async def listed(client: Client) -> list[types.Tool]:
            found, cursor = list[types.Tool](), None
            for _ in range(MAX_PAGES):
                page = await client.list_tools(cursor=cursor)
                found += page.tools
                if not (cursor := page.next_cursor):
                    break
            return found

        return await self._ask(listed, self._server.start_timeout_ms)

    async def call(self, tool: str, arguments: dict[str, Any]) -> types.CallToolResult:
        return await self._ask(
            lambda client: client.call_tool(tool, arguments), self._server.timeout_ms
        )

    async def aclose(self) -> None:
        if holding := self._holding:
            self._holding = None
            holding.cancel()
            await asyncio.gather(holding, return_exceptions=True)

    async def _ask(self, asking: Callable[[Client], Awaitable[_T]], limit_ms: int) -> _T:
        """Raise `ToolError` whatever goes wrong. A server that answers with an error is kept."""
        client, waited = None, self._server.start_timeout_ms
        try:
            async with asyncio.timeout(waited / 1000):
                client = await self._client()
            async with asyncio.timeout((waited := limit_ms) / 1000):
                return await asking(client)
        except Exception as error:  # the SDK's, the transport's and the server's share no base
            is_answer = isinstance(error, MCPError) and error.code != types.CONNECTION_CLOSED
            if client and is_answer and not self._refusal:
                raise ToolError(f"`{self._name}` refused: {_cause(error)}.") from None
            is_late = isinstance(error, TimeoutError)
            why = f"no answer in {waited / 1000:g} s" if is_late else self._refusal or _cause(error)
            await self.aclose()
            said = f" It last said: {self._last_words}" if self._last_words else ""
            raise ToolError(f"The MCP server `{self._name}` failed: {why}.{said}") from None

    async def _note_status(self, response: httpx2.Response) -> None:
        """The SDK does not say which HTTP error it was."""
        if response.request.method == "POST":
            is_refusal = response.status_code > httpx2.codes.BAD_REQUEST
            self._refusal = (
                f"HTTP {response.status_code} {response.reason_phrase}" if is_refusal else ""
            )

    async def _client(self) -> Client:
        if not self._holding or self._holding.done():
            self._ready = asyncio.Future()
            self._holding = asyncio.create_task(self._hold())
        holding, ready = self._holding, self._ready
        either: list[asyncio.Future[Any]] = [holding, ready]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not ready.done():
            raise (
                ConnectionError("it was closed")
                if holding.cancelled()
                else cast("Exception", holding.exception())
            )
        return ready.result()

    async def _hold(self) -> None:
        server = self._server.expanded()
        with TemporaryFile("w+", errors="replace") as log:
            try:
                async with AsyncExitStack() as stack:
                    transport = await self._transport(server, stack, log)
                    self._ready.set_result(await stack.enter_async_context(Client(transport)))
                    await asyncio.Event().wait()
            finally:
                log.seek(max(0, log.seek(0, 2) - 300))
                self._last_words = one_line(log.read(), 300)

    async def _transport(self, server: McpServerConfig, stack: AsyncExitStack, log: IO[str]) -> Any:
        if server.url:
            transport = transport_through(proxy_for(server.url))
            http = httpx2.AsyncClient(headers=server.headers, timeout=None, transport=transport)
            http.event_hooks["response"].append(self._note_status)
            return streamable_http_client(
                server.url, http_client=await stack.enter_async_context(http)
            )
        asked = StdioServerParameters(
            command=server.command or "",
            args=server.args,
            env=server.env | self._adopting(),
            cwd=self._root / (server.cwd or "."),
        )
        return stdio_client(asked, cast("Any", log))


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return one_line(str(error) or type(error).__name__, 300).rstrip(".")
