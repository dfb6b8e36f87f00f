"""Which files a call looked at or changed, worked out from the call alone."""

import posixpath
import sys
from collections.abc import Mapping
from typing import Any

from quire.core.messages import ToolCall
from quire.core.patch_calls import file_calls
from quire.core.records import Record

END = sys.maxsize
"""Stands for the last line of a file."""

Lines = tuple[int, int]
WHOLE: Lines = (1, END)

LISTING_TOOLS = frozenset({"grep", "find", "ls"})


class FileView(Record, frozen=True):
    """A look at a path. `lines` is None when it is not known which were shown."""

    path: str
    lines: Lines | None = None

    def covers(self, other: "FileView") -> bool:
        """A full read covers any other. A range covers one within it; an unknown one, none."""
        if self.path != other.path or self.lines is None:
            return False
        first, last = other.lines or WHOLE
        return self.lines[0] <= first and last <= self.lines[1]


class PathAccess(Record, frozen=True):
    """Paths are absolute and normalised. `mixed`: the output also holds something else."""

    views: tuple[FileView, ...] = ()
    writes: tuple[str, ...] = ()
    mixed: bool = False

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys([*(view.path for view in self.views), *self.writes]))


def located(folder: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(folder, path))


def relative(root: str, path: str) -> str:
    return "." if path == root else path.removeprefix(root.rstrip("/") + "/")


def tool_access(call: ToolCall, observation: Mapping[str, Any], root: str) -> PathAccess:
    """Return what one of the file tools touched. Any other tool touches nothing."""
    if call.name == "apply_patch":
        paths = (each.arguments.get("path") for each in file_calls(call))
        return PathAccess(
            writes=tuple(dict.fromkeys(located(root, path) for path in paths if path))
        )
    path = call.arguments.get("path", "." if call.name in LISTING_TOOLS else None)
    if not isinstance(path, str):
        return PathAccess()
    path = located(root, path)
    if call.name in ("write", "edit"):
        return PathAccess(writes=(path,))
    if call.name == "read":
        return PathAccess((FileView(path, _lines_read(call.arguments, observation)),))
    return PathAccess((FileView(path),)) if call.name in LISTING_TOOLS else PathAccess()


def _lines_read(arguments: Mapping[str, Any], observation: Mapping[str, Any]) -> Lines | None:
    if observation.get("truncated") is False:
        return WHOLE
    first = str(arguments.get("offset") or 1)
    count = str(observation.get("shownCount") or arguments.get("limit") or END)
    if arguments.get("tail") or not (first.isdecimal() and count.isdecimal()):
        return None
    last = int(first) + int(count) - 1
    return int(first), min(END, last)
