"""The `context` tool."""

import asyncio
import os
from contextlib import suppress
from typing import Annotated, Literal

from msgspec import Meta

from quire.agent.services import SessionServices
from quire.agent.toolset import tool_factory
from quire.core.effects import Reads
from quire.core.errors import ToolError
from quire.core.messages import Image, Text
from quire.core.process import ignore
from quire.core.text import KB
from quire.core.tool import Tool, ToolContext, ToolResult, tool
from quire.workspace.capture import OutputCapture
from quire.workspace.git import STATUS, filterless_launch

_SHOWN = 40


@tool_factory(capability="read-only", kind="read")
def context_tool(services: SessionServices) -> Tool:

    @tool(effects=lambda _: [Reads()], cap=lambda args: (16 if args.scope == "docs" else 50) * KB)
    async def context(
        session: ToolContext,
        scope: Literal["recall", "workspace", "docs", "skills"],
        ref: str | None = None,
        query: str = "",
        path: str = "",
        *,
        name: str = "",
        limit: Annotated[int, Meta(ge=1, le=12)] = 5,
    ) -> ToolResult:
        """recall: get back evicted or summarised output by `ref`, or find it by `path` or `query`.
        workspace: outline the project. docs: search Quire's manual.

        A recalled result is as it was then, with a warning if its file has changed since.
        `limit` is the number of matches. With `skills`, `query` or `name` loads one, and `path`
        one of its files.
        """
        if scope == "skills":
            return ToolResult(services.load_skill(name or query, path))
        if scope == "workspace":
            return ToolResult(await _outline(session))
        if scope == "docs":
            from quire.tools.common.manual import search_manual

            return ToolResult(search_manual(query, limit))
        if ref is None or (not ref and (path or query)):
            found = await asyncio.to_thread(session.history.find, path, query, limit)
            if not found:
                raise ToolError("Nothing that was evicted or summarised fits. Try fewer words.")
            return ToolResult("\n".join(["Best first. Recall one by its ref.", *found]))
        body = session.history.recall(ref)
        text = "\n\n".join(block.text for block in body if isinstance(block, Text))
        if warning := await asyncio.to_thread(session.history.change_warning, ref):
            text = f"[{warning} Read again before you edit.]\n{text}"
        return ToolResult(
            text,
            images=tuple(block for block in body if isinstance(block, Image)),
            is_truncated=True,
        )

    return context


async def _outline(session: ToolContext) -> str:
    with os.scandir(session.root) as entries:
        names = sorted(e.name + ("/" if e.is_dir() else "") for e in entries if e.name != ".git")
    parts = [f"Project: {session.root}", _section("Top level", names)]
    for title, arguments in (
        ("Git status", ("status", *STATUS)),
        ("Recent commits", ("log", "-5", "--format=%h %s")),
    ):
        output = OutputCapture()
        with suppress(FileNotFoundError, TimeoutError):
            launch = await filterless_launch(session.runner, session.root, *arguments)
            if await session.runner.run(launch, output, ignore) == 0:
                parts.append(_section(title, output.text.splitlines()))
    return "\n\n".join(parts)


def _section(title: str, lines: list[str]) -> str:
    more = [f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    return "\n".join([f"{title}:", *lines[:_SHOWN], *more])
