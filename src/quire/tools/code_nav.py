"""The `code_nav` tool."""

import asyncio
from itertools import islice
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from quire.agent.services import SessionServices
from quire.agent.toolset import tool_factory
from quire.core.effects import Reads
from quire.core.errors import ToolError
from quire.core.events import Progress
from quire.core.tool import Tool, ToolContext, ToolResult, tool
from quire.workspace.tool_helpers import list_result

Mode = Literal[
    "symbol", "references", "outline", "deps", "dependents", "entries", "path", "wiki", "unparsed"
]
_UNITS = {"symbol": "definitions", "references": "references", "outline": "definitions"}
_ONLY_IMPORTS = 'This goes by imports. For other uses, give mode="references" a name from the file.'


@tool_factory(capability="read-only", kind="search")
def code_nav_tool(services: SessionServices) -> Tool:
    index = services.paths.index_of(services.root)
    updating = asyncio.Lock()

    @tool(effects=lambda _: [Reads()])
    async def code_nav(
        session: ToolContext,
        mode: Mode,
        query: str = "",
        *,
        limit: Annotated[int, Meta(ge=1)] = 50,
    ) -> ToolResult:
        """Navigate code for far fewer tokens than reading. `query` is a name for symbol and
        references, and a file for outline, deps and dependents.

        `symbol` finds definitions, in any letter case; `Class.name` narrows it. `entries` lists
        programs, `path` source files and `unparsed` those that could not be read, by any part of
        their path. `wiki` lists the pages of the project's wiki that hold some words.
        """
        if mode == "wiki":
            from quire.handbook.wiki import search_pages

            return list_result(search_pages(session.root, query), "pages", limit, counted_all=True)
        if mode in ("symbol", "references") and not query.strip():
            raise ToolError("Give the name to look for as `query`.")
        from quire.project.index.building import current_index
        from quire.project.index.lookups import IndexQueries

        def show(progress: Progress) -> None:
            session.show(f"{progress.label}: {progress.done:,} of {progress.total:,} files")

        most = max(limit, 200) if mode == "outline" else limit
        async with updating, current_index(index, session.root, session.runner, show) as store:
            lookups = IndexQueries(store, session.root, session.hidden)
            lines = list(islice(getattr(lookups, mode)(query), most + 1))
            details = {"outlineOf": lookups.resolve_path(query)} if mode == "outline" else {}
            is_doubtful = mode in ("references", "dependents") or not lines
            caveats = (
                _ONLY_IMPORTS if mode == "dependents" else "",
                lookups.caveat if is_doubtful else "",
            )
        result = list_result(lines, _UNITS.get(mode, "files"), most, counted_all=False)
        text = "\n".join(filter(None, (result.text, *caveats)))
        return replace(result, text=text, details=details)

    return code_nav
