"""The `web_fetch` tool."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from quire.agent.services import SessionServices
from quire.agent.toolset import tool_factory
from quire.core.effects import Fetches
from quire.core.errors import ToolError
from quire.core.text import MB, clip_line, format_size
from quire.core.tool import Tool, ToolContext, ToolResult, tool
from quire.workspace.addresses import AddressRule
from quire.workspace.formats import SNIFF_BYTES, binary_kind
from quire.workspace.tool_helpers import NotEmpty, Positive

if TYPE_CHECKING:
    from quire.core.fetch_scope import FetchScope
    from quire.workspace.web import WebPage

MAX_BYTES = 5 * MB

Format = Literal["auto", "markdown", "raw"]

_ERROR_CHARACTERS = 2_000
_HTML = ("text/html", "application/xhtml+xml")
_MEDIA = ("image/", "audio/", "video/", "font/")


@tool_factory(capability="read-only", kind="fetch")
def web_fetch_tool(services: SessionServices) -> Tool | None:
    web = services.settings.web
    if not web.enabled:
        return None
    return make_web_fetch(web.allow_private, services.fetch_scope)


def make_web_fetch(allowed: Sequence[str], get_scope: Callable[[], "FetchScope"]) -> Tool:
    """Make the tool. `allowed` lists the private hosts, addresses and ranges that it may reach."""
    rule = AddressRule(allowed)

    def effects(args: Any) -> list[Fetches]:
        from quire.workspace.web import unnamed_hosts

        scope = get_scope()
        sends = args.method not in ("GET", "HEAD") or bool(args.body)
        if not (sends or args.headers) and scope.has_url(args.url):
            return [Fetches(args.url, is_given=True)]
        return [Fetches(args.url, sends, hosts=unnamed_hosts(args.url, rule, scope))]

    @tool(effects=effects)
    async def web_fetch(
        context: ToolContext,
        url: NotEmpty,
        *,
        method: Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"] = "GET",
        headers: dict[str, str] | None = None,
        body: str | None = None,
        timeout_ms: Positive = 30_000,
        max_bytes: Annotated[int, Meta(ge=1, le=MAX_BYTES)] = 600_000,
        format: Format = "auto",  # noqa: A002
    ) -> ToolResult:
        """Fetch a URL as text or Markdown.

        `timeout_ms`, 30 s by default, covers the whole fetch with its redirects. `max_bytes`,
        600000 by default and 5MB at most, is how much is read after decompression. `format` is
        `auto` to convert what is served as HTML, `markdown` to convert regardless, or `raw`.
        Binary content is refused, and so are private addresses that the user has not allowed.
        """
        from quire.workspace.web import fetch

        (effect,) = (each for each in context.effects if isinstance(each, Fetches))
        scope = get_scope().with_hosts(effect.hosts)
        scope = replace(scope, is_open=scope.is_open or effect.is_given)
        try:
            async with asyncio.timeout(timeout_ms / 1000):
                page = await fetch(
                    url,
                    rule,
                    scope,
                    method=method,
                    headers=headers or {},
                    body=body,
                    max_bytes=max_bytes,
                )
                return await asyncio.to_thread(_result, page, format)
        except TimeoutError:
            more = f'options={{"timeout_ms":{4 * timeout_ms}}}'
            raise ToolError(
                f"The fetch was stopped after {timeout_ms / 1000:g} s. To allow longer, add {more}."
            ) from None

    return web_fetch


def _result(page: "WebPage", form: Format) -> ToolResult:
    heading = f"{page.status} {page.reason}".strip() + f" from {clip_line(page.url, 300)}"
    details = {"url": page.url, "status": page.status, "contentType": page.media_type}
    if binary := _binary(page):
        told = f"{heading}\nThe body is not text, so it is not shown. It is {binary}."
        return ToolResult(told, is_error=True, details=details)
    try:
        text = page.data.decode(page.encoding, errors="replace").removeprefix("\ufeff")
    except (LookupError, UnicodeError):
        raise ToolError(f"{heading}\nIts charset, {page.encoding}, is not one for text.") from None
    if form == "markdown" or (form == "auto" and page.media_type in _HTML):
        from quire.workspace.markup import to_markdown

        text = to_markdown(text, page.url)
    if page.status >= 300:
        return ToolResult(f"{heading}\n\n{text[:_ERROR_CHARACTERS]}".strip(), True, details=details)
    if page.cut:
        advice = "; raise `max_bytes` for more" if len(page.data) < MAX_BYTES else ""
        heading += f" (only the first {format_size(len(page.data))} was read{advice})"
    return ToolResult(f"{heading}\n\n{text or '(no content)'}", details=details)


def _binary(page: "WebPage") -> str | None:
    is_media = page.media_type.startswith(_MEDIA) and not page.media_type.endswith("+xml")
    return page.media_type if is_media and page.data else binary_kind(page.data[:SNIFF_BYTES])
