"""Guards against losing text that the model was shown only in shortened form."""

import re
from collections.abc import Iterator
from pathlib import Path

from quire.core.errors import ToolError
from quire.core.text import CUT_MARK, READ_WHOLE_LINE
from quire.core.tool import ToolContext, VisibleText
from quire.workspace.files import display_path

_CONTEXT = 20  # characters beside a mark that tell which text it was put into
_NEVER_SHORTENED = 40  # a line of this length is shown whole under any limit


def check_no_cut_marks(
    session: ToolContext, path: Path, before: str, after: str, state: str
) -> None:
    """Refuse new text that holds a mark which Quire put in place of what it cut.

    A mark that the file already had, or that the model made up, is ordinary text.
    """
    added = [m for m in CUT_MARK.finditer(after) if after.count(m[0]) > before.count(m[0])]
    if not added:
        return
    outputs = session.history.visible_text(str(path)).outputs
    for mark in added:
        head, tail = _sides(mark)
        is_shown = any(head + mark[0] in text or mark[0] + tail in text for text in outputs)
        if is_shown or _stands_for_part_of(mark, before):
            raise ToolError(
                f"The new text of {display_path(session.root, path)} holds `{mark[0]}`, which "
                f"stands for text that you were not shown. {state} Use edit on passages that you "
                f"can see, and leave the rest of that line alone. {READ_WHOLE_LINE}"
            )


def check_no_shortened_line_lost(
    session: ToolContext, path: Path, before: str, after: str, state: str
) -> None:
    """Refuse an overwrite that drops or changes a line which the model has not seen whole."""
    visible = session.history.visible_text(str(path))
    if not _was_shortened(visible, before):
        return
    known = "\n".join([after, *visible.outputs, *visible.others])
    known_lines = set(known.split("\n"))
    for number, line in _long_lines(before):
        if line not in known_lines and line not in known and not _is_pieced_together(line, visible):
            raise ToolError(
                f"You have not seen all of line {number} of {display_path(session.root, path)}, "
                f"so an overwrite could lose part of it. {state} Use edit, which keeps what you "
                f'do not name, or first read it with offset={number}, options={{"column":1}}.'
            )


def _sides(mark: re.Match[str]) -> tuple[str, str]:
    """Return the text on each side of a mark, within its line."""
    head = mark.string[max(0, mark.start() - _CONTEXT) : mark.start()]
    tail = mark.string[mark.end() : mark.end() + _CONTEXT]
    return head.rpartition("\n")[2], tail.partition("\n")[0].removesuffix("\r")


def _stands_for_part_of(mark: re.Match[str], text: str) -> bool:
    """Tell whether a line of the text has both sides of a mark, with something else between."""
    head, tail = _sides(mark)
    if mark[0] in text or max(len(head), len(tail)) < _CONTEXT:
        return False
    return any(
        head in line and tail in line.partition(head or line[0])[2] for _, line in _long_lines(text)
    )


def _was_shortened(visible: VisibleText, text: str) -> bool:
    """Tell whether a result in view shows part of this file's text with a cut in it."""
    if any(mark[0] not in text for each in visible.reads for mark in CUT_MARK.finditer(each)):
        return True
    marks = (mark for each in visible.outputs for mark in CUT_MARK.finditer(each))
    sides = {side for mark in marks if mark[0] not in text for side in _sides(mark)}
    return any(len(side) == _CONTEXT and side in text for side in sides)


def _long_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the number and the text, as `read` decodes it, of each line that could be shortened."""
    shown = text.encode(errors="surrogateescape").decode(errors="replace")
    for number, line in enumerate(shown.split("\n"), start=1):
        if len(line) > _NEVER_SHORTENED:
            yield number, line.removesuffix("\r")


def _is_pieced_together(line: str, visible: VisibleText) -> bool:
    """Tell whether the parts that were read by column cover the whole of a line."""
    data = line.encode()
    covered = 0
    for column, text in sorted(visible.line_parts):
        if column - 1 <= covered and data.startswith(part := text.encode(), column - 1):
            covered = max(covered, column - 1 + len(part))
    return covered == len(data)
