"""Suggestions for `/commands` and `@paths`."""

import asyncio
import heapq
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from quire.chat.controller import ChatController
from quire.chat.registry import commands
from quire.tui.composer import Suggestion
from quire.workspace.walk import walk

MAX_PATHS = 50_000

_MAX_SUGGESTIONS = 30
_FRESH_SECONDS = 10


class Completer:
    """The source of the composer's suggestions. It calls `on_listed` with each new file list."""

    def __init__(self, chat: ChatController, on_listed: Callable[[], None]) -> None:
        self._chat = chat
        self._on_listed = on_listed
        self._paths: list[str] = []
        self._listed_at = -float("inf")
        self._listing: asyncio.Task[None] | None = None

    def __call__(self, before: str) -> list[Suggestion]:
        """Return the suggestions for the text before the cursor."""
        if found := re.fullmatch(r"/([\w-]*)", before):
            known = {name: each.summary for name, each in commands().items()}
            known |= {n: t.description for n, t in self._chat.templates.items() if n not in known}
            matches = (name for name in known if name.startswith(found[1].lower()))
            return [Suggestion(f"/{name}", before, known[name]) for name in matches]
        if (found := re.fullmatch(r"/([\w-]+) +(\w+)", before)) and found[1] in commands():
            words = commands()[found[1]].words
            return [Suggestion(w, found[2]) for w in words if w.startswith(found[2])]
        if found := re.search(r"(?<!\S)@((?:\\ |\S)*)\Z", before[-500:]):
            paths = self._matching_paths(found[1].replace("\\ ", " "))
            return [Suggestion("@" + path.replace(" ", "\\ "), found[0]) for path in paths]
        return []

    async def aclose(self) -> None:
        if self._listing:
            self._listing.cancel()
            await asyncio.wait([self._listing])

    def _matching_paths(self, typed: str) -> list[str]:
        if not typed or typed.startswith(("/", "~", "../")) or typed.endswith("/"):
            return _folder_entries(self._chat.root, typed)
        if time.monotonic() - self._listed_at > _FRESH_SECONDS:
            self._listed_at = time.monotonic()
            self._listing = asyncio.create_task(self._list_files())
        wanted = typed.lower()
        matches = [path for path in self._paths if wanted in path.lower()]

        def rank(path: str) -> tuple[bool, int]:
            return wanted not in path.rstrip("/").rpartition("/")[2].lower(), len(path)

        best = heapq.nsmallest(_MAX_SUGGESTIONS, matches, rank)
        return list(dict.fromkeys([*_folder_entries(self._chat.root, typed), *best]))

    async def _list_files(self) -> None:
        root = self._chat.root
        paths = []
        with suppress(OSError):
            async for entry in walk(root, root, self._chat.services.tool_env.runner, None, False):
                paths.append(entry.path.removeprefix(f"{root}/") + ("/" if entry.is_dir() else ""))
                if len(paths) == MAX_PATHS:
                    break
        self._paths = paths
        self._on_listed()


def _folder_entries(root: Path, typed: str) -> list[str]:
    folder, slash, start = typed.rpartition("/")
    try:
        with os.scandir(root / os.path.expanduser(folder + slash)) as entries:  # noqa: PTH111
            return sorted(
                folder + slash + entry.name + ("/" if entry.is_dir() else "")
                for entry in entries
                if entry.name.startswith(start) and (start or entry.name[0] != ".")
            )[:_MAX_SUGGESTIONS]
    except (OSError, ValueError):
        return []
