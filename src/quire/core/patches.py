"""Reading a patch in the `*** Begin Patch` format, which GPT models are trained to write."""

import posixpath
import re
from collections.abc import Iterator
from typing import Literal

from quire.core.errors import ToolError
from quire.core.records import Record
from quire.core.text import one_line

BEGIN = "*** Begin Patch"
END = "*** End Patch"

_END_OF_FILE = "*** End of File"
_FILE = r"(?i)\*\*\* (Add|Update|Delete) File:(.*)"
_MOVE = r"(?i)\*\*\* Move to:(.*)"
_LINE_NUMBERS = r"^-\d+(,\d+)? \+\d+(,\d+)?"
_FORMAT_HELP = f"""\
A patch looks like this:
{BEGIN}
*** Update File: old.py
@@ def a_line_above():
 kept
-removed
+added
*** Add File: new.py
+added
*** Delete File: gone.py
{END}"""

_NumberedLine = tuple[int, str]


class Hunk(Record, frozen=True):
    """One change within a file. Each of its `lines` starts with a blank, `-` or `+`.

    `anchors` are lines that stand above it, the outermost first.
    """

    anchors: tuple[str, ...]
    lines: tuple[str, ...]
    at_end: bool = False

    @property
    def old(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "+"]

    @property
    def new(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "-"]


class FilePatch(Record, frozen=True):
    """What a patch does to one file. Only an added file has `content`."""

    action: Literal["add", "update", "delete"]
    path: str
    hunks: tuple[Hunk, ...] = ()
    content: str = ""
    move_to: str | None = None


def parse_patch(text: str, folder: str = ".") -> list[FilePatch]:
    """Return the changes in their order, with paths joined to `folder`, or raise `ToolError`."""
    lines = text.strip().replace("\r\n", "\n").split("\n")
    if lines[0].rstrip() != BEGIN and BEGIN in map(str.rstrip, lines):
        raise ToolError(
            f"No file was changed. Something comes before `{BEGIN}`. Send the patch alone, "
            "and any other command in a call of its own."
        )
    if lines[0].rstrip() != BEGIN:
        raise ToolError(f"No file was changed. The first line must be `{BEGIN}`. {_FORMAT_HELP}")
    if lines[-1].strip() != END:
        raise ToolError(
            f"No file was changed. The last line must be `{END}`. Send the whole patch, "
            "and any command that follows it in a call of its own."
        )
    sections: list[list[_NumberedLine]] = []
    is_in_file = False
    for number, line in enumerate(lines[:-1], start=1):
        if line.rstrip() in (BEGIN, END):
            is_in_file = False
        elif re.match(_FILE, line):
            sections.append([(number, line)])
            is_in_file = True
        elif is_in_file:
            sections[-1].append((number, line))
        elif line.strip():
            raise _line_error((number, line), f"names no file. {_FORMAT_HELP}")
    if not sections:
        raise ToolError(f"No file was changed. The patch names none. {_FORMAT_HELP}")
    return [_parse_file(heading, _trim_blank_lines(body), folder) for heading, *body in sections]


def paths_in(text: str, folder: str) -> list[str]:
    """Return each path that a patch names, once. A malformed patch names none."""
    try:
        changes = parse_patch(text, folder)
    except ToolError:
        return []
    return list(dict.fromkeys(p for each in changes for p in (each.path, each.move_to) if p))


def _parse_file(heading: _NumberedLine, body: list[_NumberedLine], folder: str) -> FilePatch:
    path = _parse_path(heading, folder)
    action = heading[1].split()[1].lower()
    if action == "delete":
        if body:
            raise _line_error(body[0], "follows a deletion, which takes no lines.")
        return FilePatch("delete", path)
    if action == "add":
        for line in body:
            if line[1][:1] not in ("+", "") and line[1].rstrip() != _END_OF_FILE:
                raise _line_error(line, "is in a new file, so it must start with `+`.")
        added = (f"{line[1:]}\n" for _, line in body if not line.startswith("*"))
        return FilePatch("add", path, content="".join(added))
    move_to = _parse_path(body.pop(0), folder) if body and re.match(_MOVE, body[0][1]) else None
    hunks = tuple(_parse_hunks(body))
    if not (move_to or any(hunk.old != hunk.new for hunk in hunks)):
        raise _line_error(
            heading, "is followed by no change. Start lines with `-` or `+` to make one."
        )
    return FilePatch("update", path, hunks, move_to=move_to)


def _parse_path(line: _NumberedLine, folder: str) -> str:
    path = line[1].partition(":")[2].strip()
    if not path or path.endswith("/"):
        raise _line_error(line, "must end with the name of a file.")
    return path if folder == "." or path.startswith("~") else posixpath.join(folder, path)


def _parse_hunks(body: list[_NumberedLine]) -> Iterator[Hunk]:
    anchors: list[str] = []
    lines: list[_NumberedLine] = []
    for number, line in [*body, (0, "@@")]:
        at_end = line.rstrip() == _END_OF_FILE
        if not (at_end or line.startswith("@@") or line.rstrip() == "***"):
            if line[:1] not in (" ", "-", "+", ""):
                raise _line_error((number, line), "must start with a blank to be kept, `-` or `+`.")
            lines.append((number, line))
            continue
        if kept := _trim_blank_lines(lines):
            yield Hunk(tuple(anchors), tuple(text or " " for _, text in kept), at_end)
            anchors = []
        lines = []
        if line.startswith("@@") and (anchor := _parse_anchor(line)):
            anchors.append(anchor)


def _parse_anchor(line: str) -> str:
    """Return the text after `@@`, without the line numbers of a unified diff."""
    words = re.sub(_LINE_NUMBERS, "", line[2:].strip()).strip()
    return words.removeprefix("@@").removesuffix("@@").strip()


def _trim_blank_lines(lines: list[_NumberedLine]) -> list[_NumberedLine]:
    """Drop the empty lines that only set one part of a patch off from the next."""
    filled = [at for at, (_, line) in enumerate(lines) if line]
    return lines[filled[0] : filled[-1] + 1] if filled else []


def _line_error(line: _NumberedLine, what: str) -> ToolError:
    number, text = line
    return ToolError(
        f"No file was changed. Line {number} of the patch, `{one_line(text, 80)}`, {what}"
    )
