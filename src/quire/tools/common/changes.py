"""How the tools that change files allow for what the model has seen of them."""

import re
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING

from quire.core.errors import ToolError
from quire.core.text import HIDDEN_KEY, KB, clip_line, line_count
from quire.core.tool import ToolContext
from quire.workspace.files import digest, display_path
from quire.workspace.textfile import TextFile

if TYPE_CHECKING:
    from quire.workspace.editing import EditResult

MARGIN_WHEN_UNSEEN = 15

_MOST_SHOWN = 6 * KB
_LINE_WIDTH = 300
_NEIGHBOURS = 2


def show_change_if_unseen(
    session: ToolContext, path: Path, before: TextFile, edited: "EditResult"
) -> str:
    """Return the words that show the model a change, unless it knows how that came out."""
    from quire.workspace.editing import diff

    ranges = session.history.lines_in_view(str(path))
    is_current = session.known.get(str(path)) in (None, digest(before.data))
    unread = [line for line in edited.lines if not any(a <= line <= b + 1 for a, b in ranges)]
    if not is_current or (unread and not _is_quoted(session, path, before, unread)):
        why, margin = "You had not seen this passage", MARGIN_WHEN_UNSEEN
    elif not edited.exact:
        why, margin = "It was fitted to the file", 3
    else:
        return ""
    changes = diff(before.text, edited.text, most=None, context=margin)
    text = "\n".join(clip_line(line, _LINE_WIDTH) for line in changes.split("\n"))
    if len(text) > _MOST_SHOWN:
        text = text[:_MOST_SHOWN].rpartition("\n")[0] + "\n[Read the file for the rest.]"
    return f" {why}, so check the change:\n{text}"


def _is_quoted(session: ToolContext, path: Path, file: TextFile, numbers: list[int]) -> bool:
    """Tell whether these lines and their neighbours are in view, as in a recall, grep or diff.

    The model also knows what its own edits have since made of them.
    """
    lines = file.text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    visible = session.history.visible_text(str(path))
    plain = "\n".join(["", *visible.outputs, ""]).replace("\r\n", "\n")
    found = re.sub(rf"(?m)^{re.escape(display_path(session.root, path))}[:-]\d+[:-] ", "", plain)
    patched = re.sub(r"(?m)^(?:-.*\n|[+ ])", "", plain)
    shown = f"{plain}\0{found}\0{patched}"
    edited = reduce(lambda text, edit: text.replace(*edit), visible.edits, shown)
    passages = ("\n".join(lines[max(0, n - 1 - _NEIGHBOURS) : n + _NEIGHBOURS]) for n in numbers)
    return all(p.strip() and (f"\n{p}\n" in shown or f"\n{p}\n" in edited) for p in passages)


async def errors_note(
    session: ToolContext, path: Path, before: str, after: str, *, may_compile: bool = True
) -> str:
    """Return the lines that close the report of a saved change, if it brought in errors."""
    from quire.project.syntax import new_errors

    runner_for = session.read_only_runner if may_compile else None
    errors = await new_errors(session.root, path, before, after, runner_for, session.hidden)
    return "\n".join(["\nThe file was saved, but check these errors:", *errors]) if errors else ""


def hash_if_known(
    session: ToolContext, path: Path, before: TextFile, after: TextFile
) -> dict[str, str]:
    """Return a changed file's hash if the model knew all of it, which lets it overwrite that."""
    has_shrunk = line_count(after.text) < line_count(before.text)
    if has_shrunk and _first_unseen(session.history.lines_in_view(str(path)), before.text):
        return {}  # unread lines have moved up, to numbers that were read
    was_known = session.known.get(str(path)) == digest(before.data)
    return {str(path): digest(after.data)} if was_known else {}


def check_may_overwrite(session: ToolContext, path: Path, before: TextFile, state: str) -> None:
    """Refuse to overwrite text that the model cannot see. The error tells of the `state`."""
    name = display_path(session.root, path)
    known = session.known.get(str(path))
    if before.data and known != digest(before.data):
        why = "has changed since you read it" if known else "exists, and you have not read it"
        raise ToolError(f"{name} {why}. {state} Read it first.")
    if missing := _first_unseen(session.history.lines_in_view(str(path)), before.text):
        raise ToolError(
            f"Line {missing} of {name} is not in your view, so an overwrite could "
            f"lose it. {state} Read on from offset={missing}, or use edit. "
            "If it is too long to see at once, write a new file and move it into place."
        )


def check_no_secret_lost(
    session: ToolContext, path: Path, before: str, after: str, state: str
) -> None:
    """Refuse an overwrite that drops a value which the model was shown only as a marker."""
    lost = [(a, before[a:b]) for a, b in session.redact.spans(before) if before[a:b] not in after]
    written = session.history.visible_text(str(path)).others if lost else []
    for start, value in lost:
        if not any(value in text for text in written):
            number = before.count("\n", 0, start) + 1
            raise ToolError(
                f"Line {number} of {display_path(session.root, path)} has a value that you saw as "
                f"`{HIDDEN_KEY}`, and an overwrite would lose it. {state} Keep that line as you "
                "saw it, or use edit."
            )


def _first_unseen(ranges: list[tuple[int, int]], text: str) -> int | None:
    line = 1
    for first, last in ranges:
        line = max(line, last + 1) if first <= line else line
    return line if line <= line_count(text) else None
