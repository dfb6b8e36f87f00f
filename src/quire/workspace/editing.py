"""Replacing passages of a file so that only the lines that differ change."""

from collections.abc import Sequence
from contextlib import suppress
from difflib import SequenceMatcher, unified_diff
from os.path import commonprefix

from quire.core.errors import ToolError
from quire.core.records import Record
from quire.core.text import KB
from quire.workspace.passages import Passage, line_number, locate, reindent
from quire.workspace.textfile import TextFile

_MAX_DIFF = 32 * KB


class Edit(Record, frozen=True):
    """A replacement of text that occurs `count` times, or with None at least once."""

    old: str
    new: str
    count: int | None = 1


class SpanChange(Record, frozen=True):
    """The `text` for a span of a file, and whether it is exactly what was asked for."""

    start: int
    end: int
    text: str
    exact: bool


class EditResult(Record, frozen=True):
    """The result of edits: the new text, each change's old line, and whether all were exact."""

    text: str
    lines: tuple[int, ...]
    exact: bool


def apply_edits(file: TextFile, edits: Sequence[Edit], margin: int = 1) -> EditResult:
    """Apply all edits, each found in the text as it is now, or raise `ToolError`."""
    text = file.text
    changes: list[SpanChange] = []
    for number, edit in enumerate(edits, start=1):
        old = edit.old.replace("\r\n", "\n")
        new = edit.new.replace("\r\n", "\n")
        try:
            if old == new:
                raise ToolError("oldText and newText are the same.")
            passages = _locate(file, text, Edit(old, new, edit.count), margin)
        except ToolError as error:
            which = f"Edit {number} of {len(edits)}: " if len(edits) > 1 else ""
            raise ToolError(f"The file is unchanged. {which}{error}") from None
        for passage in passages:
            replacement = _build_replacement(file, text, passage, old, new)
            exact = passage.exact and replacement.replace("\r\n", "\n") == new
            changes.append(SpanChange(passage.start, passage.end, replacement, exact))
    edited = apply_changes(text, changes)
    if edited.text == text:
        raise ToolError("The file is unchanged: it already reads as newText does.")
    return edited


def _locate(file: TextFile, text: str, edit: Edit, margin: int) -> list[Passage]:
    """Find an edit's passages. In a notebook, what the cells' own text has comes first."""
    if not file.notebook:
        return locate(text, edit.old, edit.count, margin)
    with suppress(ToolError):
        return locate(file.notebook.sources, edit.old, edit.count, margin)
    try:
        return locate(text, edit.old, edit.count, margin)
    except ToolError as error:
        raise ToolError(f"A notebook is edited as read shows it, not as JSON. {error}") from None


def apply_changes(text: str, changes: Sequence[SpanChange]) -> EditResult:
    """Apply the changes to the text, or raise `ToolError` if two overlap."""
    parts: list[str] = []
    lines: list[int] = []
    done = 0
    line = 1
    for change in sorted(changes, key=lambda each: (each.start, each.end)):
        if change.start < done:
            line = line_number(text, change.start)
            raise ToolError(f"The file is unchanged. Two edits overlap at line {line}. Join them.")
        old = text[change.start : change.end]
        line += text.count("\n", done, change.start)
        lines.append(line + commonprefix([old, change.text]).count("\n"))
        line += old.count("\n")
        parts += [text[done : change.start], change.text]
        done = change.end
    return EditResult("".join([*parts, text[done:]]), tuple(lines), all(c.exact for c in changes))


def _build_replacement(file: TextFile, text: str, passage: Passage, old: str, new: str) -> str:
    """Build the replacement. A line that the model repeated keeps the file's own bytes."""
    *ended, last = text[passage.start : passage.end].split("\n")
    bodies = [*(line.removesuffix("\r") for line in ended), last]
    ends = ["\r\n" if line.endswith("\r") else "\n" for line in ended]
    ends.append(line_end_near(text, passage.end))
    wanted = reindent(text, passage.start, passage.end, old, new)
    parts: list[str] = []
    matcher = SequenceMatcher(None, old.split("\n"), new.split("\n"), autojunk=False)
    for change, old_from, old_to, new_from, new_to in matcher.get_opcodes():
        for step, line in enumerate(wanted[new_from:new_to]):
            old_index = max(0, min(old_from + step, old_to - 1))
            # The first line of a passage may lack its indentation, so it cannot be moved.
            repeated = change == "equal" and (old_index == 0) == (new_from + step == 0)
            if not repeated:
                file.check_can_hold(line)
            parts += [bodies[old_index] if repeated else line, ends[old_index]]
    return "".join(parts[:-1])


def line_end_near(text: str, offset: int) -> str:
    """Return the end of the line at `offset`, or of the one before if this one has none."""
    at = text.find("\n", offset)
    at = text.rfind("\n") if at < 0 else at
    return "\r\n" if at > 0 and text[at - 1] == "\r" else "\n"


def diff(before: str, after: str, most: int | None = _MAX_DIFF, context: int = 3) -> str:
    """Return unified-diff hunks for people to read, cut short after `most` characters."""
    old, new = (_split_lines(text) for text in (before, after))
    # The matcher is slow on long files, so it sees only the part that differs.
    same_start = len(commonprefix([old, new]))
    same_end = len(commonprefix([old[same_start:][::-1], new[same_start:][::-1]]))
    skip = max(0, same_start - context)
    drop = max(0, same_end - context)
    parts = old[skip : len(old) - drop], new[skip : len(new) - drop]
    lines = list(unified_diff(*parts, n=context))[2:]
    return "\n".join(_shift_heading(x, skip) if x.startswith("@@") else x for x in lines)[:most]


def _split_lines(text: str) -> list[str]:
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []


def _shift_heading(heading: str, lines: int) -> str:
    ranges = (part.partition(",") for part in heading.split()[1:3])
    moved = (f"{at[0]}{int(at[1:]) + lines}{comma}{count}" for at, comma, count in ranges)
    return f"@@ {' '.join(moved)} @@"
