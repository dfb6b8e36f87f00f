"""Searching a folder for `find` and `grep`, and then the folders that it links to."""

import asyncio
import re
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from msgspec.structs import replace

from quire.core.errors import ToolError
from quire.core.text import format_list
from quire.core.tool import ToolContext, ToolResult
from quire.workspace.files import display_path, real_path
from quire.workspace.walk import SEARCH_SECONDS, walk

LINK_SECONDS = 10

FoundPaths = AsyncIterator[tuple[Path, Path]]
"""Each path as it is named, and where it really is."""
Collector = Callable[[FoundPaths], Awaitable[bool]]
"""Takes the paths of one folder, and tells whether it has had enough."""


async def search_tree(
    session: ToolContext, top: Path, glob: str | None, everything: bool, collect: Collector
) -> list[str]:
    """Give `collect` what is under `top`, or that file. Return remarks on the links left out.

    Links come last and have a time of their own, since one may lead to a whole file system.
    """
    search = _TreeSearch(session, top, glob, everything)
    try:
        async with asyncio.timeout(SEARCH_SECONDS):
            is_done = await collect(search.paths(top, top))
    except TimeoutError:
        raise ToolError(f"The search took over {SEARCH_SECONDS} s. Narrow the path.") from None
    if not is_done:
        await search.follow_links(collect)
    skipped = search.skipped.items()
    return [f"[Linked folders {why}: {format_list(names, 5)}]" for why, names in skipped]


def with_remarks(result: ToolResult, remarks: list[str]) -> ToolResult:
    return replace(result, text="\n".join([result.text, *remarks]))


class _TreeSearch:
    """The state of one search: the links that wait, and those `skipped`, by the reason."""

    def __init__(self, session: ToolContext, top: Path, glob: str | None, everything: bool) -> None:
        self.skipped = defaultdict[str, list[str]](list)
        self._session = session
        self._top = top
        self._glob = glob
        self._everything = everything
        self._links = deque[Path]()
        self._followed = set[Path]()

    async def paths(self, folder: Path, real: Path) -> FoundPaths:
        if not real.is_dir():
            yield folder, real
            return
        session = self._session
        linked_files = []  # these come last, so that a file is found by its own name first
        entries = walk(
            folder, session.root, session.runner, self._glob, self._everything,
            base=self._top, on_link=self._note_link,
        )  # fmt: skip
        async for entry in entries:
            name = Path(entry.path)
            if entry.is_symlink():
                linked_files.append(name)
            elif folder == real:
                yield name, name
            elif not session.hidden(place := real / name.relative_to(folder)):
                yield name, place
        for name in linked_files:
            if folder == real or not session.hidden(real / name.relative_to(folder)):
                yield name, real_path(name)

    async def follow_links(self, collect: Collector) -> None:
        try:
            async with asyncio.timeout(LINK_SECONDS):
                while self._links and not await self._follow(self._links[0], collect):
                    self._links.popleft()
        except TimeoutError:
            for link in self._links:
                self._skip(link, f"not searched to the end in {LINK_SECONDS} s; give one as path")

    async def _follow(self, link: Path, collect: Collector) -> bool:
        real = real_path(link)
        if self._top.is_relative_to(real) or real_path(link.parent).is_relative_to(real):
            if not real.is_relative_to(self._session.root):
                self._skip(link, "not searched, as they lead to a folder above")
        elif self._session.hidden(real) or self._session.hidden(link):
            self._skip(link, "not searched, as they are hidden")
        elif real in self._followed:
            self._skip(link, "not searched, as another link leads to the same place")
        else:
            self._followed.add(real)
            try:
                return await collect(self.paths(link, real))
            except PermissionError:
                self._skip(link, "that cannot be read")
        return False

    def _note_link(self, link: Path, is_ignored: bool) -> None:
        if not self._may_match_under(link) or self._session.hidden(real_path(link.parent)):
            return
        if is_ignored:
            self._skip(link, "not searched, as git ignores them; give one as path")
        else:
            self._links.append(link)

    def _may_match_under(self, link: Path) -> bool:
        """Tell whether the plain folders that start the glob allow for this one."""
        plain = re.match(r"(?:\./)?((?:[\w.-]+/)*)", self._glob or "", re.ASCII)
        start = plain[1] if plain else ""
        names = (f"{display_path(base, link)}/" for base in (self._top, self._session.root))
        return any(n.startswith(start) or start.startswith(n) or not n.isascii() for n in names)

    def _skip(self, link: Path, why: str) -> None:
        self.skipped[why].append(display_path(self._session.root, link))
