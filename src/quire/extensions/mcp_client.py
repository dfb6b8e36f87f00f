"""Connections to MCP servers. Each is made at its first use, and made again if it has broken."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, TypeVar, cast

import httpx2
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client

from quire.core.errors import ToolError
from quire.core.process import Runner
from quire.core.text import one_line
from quire.extensions.mcp_config import McpServerConfig
from quire.extensions.mcp_stdio import stdio_transport
from quire.settings.proxies import proxy_for
from quire.settings.proxy_transport import create_transport

MAX_PAGES = 100

_TAIL_BYTES = 300
_LACKS_PRIVILEGES = re.compile(r"(?i)privilege|set-?uid|suid|not permitted")

_T = TypeVar("_T")

# Without a handler, the SDK's logs would print over the terminal. What matters is also raised.
logging.getLogger("mcp").addHandler(logging.NullHandler())
logging.getLogger("client").addHandler(logging.NullHandler())


class McpConnection:
    """A connection to one server.

    One task holds it open, since the SDK's scopes must be left in the task that entered them.
    """

    def __init__(self, name: str, server: McpServerConfig, root: Path, runner: Runner) -> None:
        self._name = name
        self._server = server
        self._root = root
        self._runner = runner
        self._holder: asyncio.Task[None] | None = None
        self._ready: asyncio.Future[Client] = asyncio.Future()
        self._stderr_tail = b""
        self._http_error = ""

    async def start(self) -> None:
        """Connect, unless that has been done."""
        await self._request(lambda _: asyncio.sleep(0), self._server.start_timeout_ms)

    async def tools(self) -> list[types.Tool]:
        async def list_pages(client: Client) -> list[types.Tool]:
            found = list[types.Tool]()
            cursor = None
            for _ in range(MAX_PAGES):
                page = await client.list_tools(cursor=cursor)
                found += page.tools
                if not (cursor := page.next_cursor):
                    break
            return found

        return await self._request(list_pages, self._server.start_timeout_ms)

    async def call(self, tool: str, arguments: dict[str, Any]) -> types.CallToolResult:
        return await self._request(
            lambda client: client.call_tool(tool, arguments), self._server.timeout_ms
        )

    async def aclose(self) -> None:
        if holder := self._holder:
            self._holder = None
            holder.cancel()
            await asyncio.gather(holder, return_exceptions=True)

    async def _request(self, send: Callable[[Client], Awaitable[_T]], limit_ms: int) -> _T:
        """Make a request, and raise `ToolError` if it fails. An error reply does not disconnect."""
        client = None
        timeout_ms = self._server.start_timeout_ms
        try:
            async with asyncio.timeout(timeout_ms / 1000):
                client = await self._connect()
            async with asyncio.timeout((timeout_ms := limit_ms) / 1000):
                return await send(client)
        except Exception as error:  # the SDK's, the transport's and the server's share no base
            is_answer = isinstance(error, MCPError) and error.code != types.CONNECTION_CLOSED
            if client and is_answer and not self._http_error:
                raise ToolError(f"`{self._name}` refused: {_describe_cause(error)}.") from None
            is_timeout = isinstance(error, TimeoutError)
            cause = self._http_error or _describe_cause(error)
            why = f"no answer in {timeout_ms / 1000:g} s" if is_timeout else cause
            await self.aclose()
            said = one_line(self._stderr_tail.decode(errors="replace"), _TAIL_BYTES)
            tail = f" It last said: {said}" if said else ""
            if self._server.intercept and _LACKS_PRIVILEGES.search(said):
                tail += ' If it needs privileges, give it `"intercept": false` in mcp.json.'
            raise ToolError(f"The MCP server `{self._name}` failed: {why}.{tail}") from None

    def _note_stderr(self, chunk: bytes) -> None:
        self._stderr_tail = (self._stderr_tail + chunk)[-_TAIL_BYTES:]

    async def _note_status(self, response: httpx2.Response) -> None:
        """Remember an HTTP error's status, which the SDK does not report."""
        if response.request.method == "POST":
            is_error = response.status_code > httpx2.codes.BAD_REQUEST
            status = f"HTTP {response.status_code} {response.reason_phrase}"
            self._http_error = status if is_error else ""

    async def _connect(self) -> Client:
        """Return the client, and connect first if need be."""
        if not self._holder or self._holder.done():
            self._ready = asyncio.Future()
            self._holder = asyncio.create_task(self._hold_open())
        holder = self._holder
        ready = self._ready
        either: list[asyncio.Future[Any]] = [holder, ready]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if ready.done():
            return ready.result()
        if holder.cancelled():
            raise ConnectionError("it was closed")
        raise cast("Exception", holder.exception())

    async def _hold_open(self) -> None:
        self._stderr_tail = b""
        async with AsyncExitStack() as stack:
            transport = await self._open_transport(self._server.expand(), stack)
            self._ready.set_result(await stack.enter_async_context(Client(transport)))
            await asyncio.Event().wait()

    async def _open_transport(self, server: McpServerConfig, stack: AsyncExitStack) -> Any:
        if server.url:
            transport = create_transport(proxy_for(server.url))
            http = httpx2.AsyncClient(headers=server.headers, timeout=None, transport=transport)
            http.event_hooks["response"].append(self._note_status)
            await stack.enter_async_context(http)
            return streamable_http_client(server.url, http_client=http)
        return stdio_transport(server, self._root, self._runner, self._note_stderr)


def _describe_cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return one_line(str(error) or type(error).__name__, 300).rstrip(".")
