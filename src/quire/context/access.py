"""The files that a tool call read or changed, worked out from the call alone."""

import posixpath
import sys
from collections.abc import Mapping
from typing import Any

from quire.core.messages import ToolCall
from quire.core.patch_calls import expand_patch_call
from quire.core.records import Record

LAST_LINE = sys.maxsize
"""Stands for the last line of a file."""

Lines = tuple[int, int]
ALL_LINES: Lines = (1, LAST_LINE)

LISTING_TOOLS = frozenset({"grep", "find", "ls"})


class FileView(Record, frozen=True):
    """One read or listing of a path. `lines` is None if the lines shown are unknown."""

    path: str
    lines: Lines | None = None

    def covers(self, other: "FileView") -> bool:
        """Tell whether this view shows all that `other` does. An unknown range covers nothing."""
        if self.path != other.path or self.lines is None:
            return False
        first, last = other.lines or ALL_LINES
        return self.lines[0] <= first and last <= self.lines[1]


class PathAccess(Record, frozen=True):
    """The absolute paths that a call touched. It is `mixed` if its output holds other text too."""

    views: tuple[FileView, ...] = ()
    writes: tuple[str, ...] = ()
    mixed: bool = False

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys([*(view.path for view in self.views), *self.writes]))


def absolute_path(folder: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(folder, path))


def relative_path(root: str, path: str) -> str:
    return "." if path == root else path.removeprefix(root.rstrip("/") + "/")


def moved_path(old: str, new: str, path: str) -> str:
    """Return where a path leads after the folder `old` has moved to `new`."""
    return new + path[len(old) :] if f"{path}/".startswith(f"{old}/") else path


def asks_for_help(call: ToolCall) -> bool:
    """Tell whether a call of a built-in tool only asks for its manual, so that nothing runs."""
    options = call.arguments.get("options")
    if isinstance(options, str):  # some models write an object as text
        return '"help"' in options
    return "help" in call.arguments or (isinstance(options, dict) and "help" in options)


def tool_access(call: ToolCall, observation: Mapping[str, Any], root: str) -> PathAccess:
    """Return what one of the file tools touched. Any other tool touches nothing."""
    if asks_for_help(call):
        return PathAccess()
    if call.name == "apply_patch":
        paths = (each.arguments.get("path") for each in expand_patch_call(call))
        return PathAccess(
            writes=tuple(dict.fromkeys(absolute_path(root, path) for path in paths if path))
        )
    path = call.arguments.get("path", "." if call.name in LISTING_TOOLS else None)
    if not isinstance(path, str):
        return PathAccess()
    path = absolute_path(root, path)
    if call.name in ("write", "edit"):
        return PathAccess(writes=(path,))
    if call.name == "read":
        return PathAccess((FileView(path, _lines_read(call.arguments, observation)),))
    return PathAccess((FileView(path),)) if call.name in LISTING_TOOLS else PathAccess()


def _lines_read(arguments: Mapping[str, Any], observation: Mapping[str, Any]) -> Lines | None:
    named = f"{list(arguments)} {arguments.get('options')}"
    if "column" in observation or "pages" in named or "variable" in named:
        return None
    if observation.get("truncated") is False:
        return ALL_LINES
    first = str(arguments.get("offset") or 1)
    count = str(observation.get("shownCount") or arguments.get("limit") or LAST_LINE)
    if arguments.get("tail") or not (first.isdecimal() and count.isdecimal()):
        return None
    last = int(first) + int(count) - 1
    return int(first), min(LAST_LINE, last)
