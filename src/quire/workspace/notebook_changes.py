"""Turning a notebook's changed text back into JSON, in which only the changed cells differ."""

import json
import re
from collections import Counter
from typing import Any
from uuid import uuid4

from quire.core.errors import ToolError
from quire.core.text import one_line, repair_unicode
from quire.workspace.json_text import JsonStyle, items_of, members_of, with_members
from quire.workspace.notebooks import HEADING, MARK, OUTPUT_MARK, Notebook, NotebookCell

_EMPTY = '{\n "cells": [],\n "metadata": {},\n "nbformat": 4,\n "nbformat_minor": 5\n}\n'
_KINDS = ("code", "markdown", "raw")
_FORM = "Each cell starts with a line `# %% [code]`, `# %% [markdown]` or `# %% [raw]`."
_FALSE_HEADINGS = {
    r"(?<!\\)# %% cell \d+ \[\w+\]": "A heading must have a line to itself, with no indentation.",
    r"(?m)^# %%(?!\S)": f"A `# %%` line needs the cell's type, and no more. {_FORM}",
}
_ATTACHED = re.compile(r"""(?<=[("'<])attachment:[^\s)"'>]+""")
_LINE_OF_STRING = re.compile(r"((?:[^\\]|\\[^n])*+)(?:\\n|\Z)")


def new_notebook(text: str) -> str:
    """Return the JSON for cells, or for JSON, with what the format requires filled in."""
    given = Notebook.parse(text)
    if given is None:
        empty = Notebook(_EMPTY, json.loads(_EMPTY), [])
        return changed_notebook(empty, text, is_whole=True)
    content = json.loads(_EMPTY) | given.content
    ids = Counter(str(cell["id"]) for cell in content["cells"] if "id" in cell)
    if content["nbformat"] != 4 or not isinstance(content["nbformat_minor"], int):
        raise _refusal('Give "nbformat": 4 and "nbformat_minor": 5.')
    if ids:
        content["nbformat_minor"] = max(5, content["nbformat_minor"])
    content["cells"] = [_completed(cell, content) for cell in content["cells"]]
    for cell in content["cells"] if ids else ():
        if ids[str(cell["id"])] > 1 or not re.fullmatch(r"[\w-]{1,64}", str(cell["id"]), re.ASCII):
            raise _refusal(f"The id {cell['id']!r} is repeated or not allowed. Leave ids out.")
    return text if content == given.content else JsonStyle.of(text).dump(content) + "\n"


def changed_notebook(old: Notebook, text: str, *, is_whole: bool) -> str:
    """Return the JSON for a new version of the text, or raise `ToolError`.

    A text that `is_whole` was written anew: it may be JSON, and it need not repeat the outputs.
    """
    given = Notebook.parse(text) if is_whole else None
    cells = given.cells if given else _parse_cells(text)
    origins = _origins(old.cells, cells)
    if not given:
        _check_layout(old, cells)
    _check_attachments(old, cells, origins)
    # An output may have slid under another heading, as when a cell is added just above it.
    strays = Counter[str]()
    for cell, origin in zip(cells, origins, strict=True):
        strays += _tally(cell.outputs) - _tally(origin.outputs if origin else [])
    style = JsonStyle.of(old.source)
    array = members_of(old.source)["cells"]
    stored = items_of(array)
    items = []
    for cell, origin in zip(cells, origins, strict=True):
        if origin is None or origin.kind != cell.kind:
            fields = old.content["cells"][origin.number - 1] if origin else {}
            items.append(style.dump(_new_cell(cell, fields, old.content), depth=2))
        elif origin.source != cell.source:
            items.append(_with_source(stored[origin.number - 1], cell.source, style))
        else:
            left = strays + _tally(origin.outputs if is_whole else cell.outputs)
            items.append(_with_outputs(stored[origin.number - 1], origin, left, style))
    if items == stored:
        return old.source
    return with_members(old.source, {"cells": style.with_items(array, items, depth=1)})


def _tally(outputs: list[str]) -> Counter[str]:
    """Count outputs without the blanks at their ends, which a model does not see to repeat."""
    return Counter(map(str.strip, outputs))


def _refusal(reason: str) -> ToolError:
    return ToolError(f"The notebook is unchanged. {reason}")


def _parse_cells(text: str) -> list[NotebookCell]:
    above, *parts = re.split(rf"(?m)^{HEADING}[ \t]*$\n?", re.sub(r"\r+\n", "\n", text))
    if above.lstrip().startswith("{"):
        raise _refusal(f"That is not the JSON of a notebook. Write cells as text instead. {_FORM}")
    if above.strip():
        raise _refusal(f"`{one_line(above, 60)}` is in no cell. {_FORM}")
    cells = []
    for number, kind, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        pieces = re.split(rf"(?m)^{OUTPUT_MARK}[ \t]*$\n?", body)
        source, *outputs = (piece.rstrip("\n") for piece in pieces)
        kind = kind.lower() if kind.lower() in _KINDS else kind
        cells.append(NotebookCell(int(number or 0), kind, source, outputs))
    return cells


def _check_layout(old: Notebook, cells: list[NotebookCell]) -> None:
    """Refuse text that would be dropped as an output, or a heading that would become code."""
    known = {output.strip() for cell in old.cells for output in cell.outputs}
    for output in (each for cell in cells for each in cell.outputs if each.strip() not in known):
        raise _refusal(
            f"An output can be removed, but not written: `{one_line(output, 60)}`. Put code above "
            f"the `{OUTPUT_MARK}` line, or in a new cell. {_FORM} If that line is a comment of "
            f"yours, write `\\{OUTPUT_MARK}`."
        )
    for pattern, reason in _FALSE_HEADINGS.items():
        had, has = (sum(len(re.findall(pattern, c.source)) for c in x) for x in (old.cells, cells))
        if has > had:
            raise _refusal(reason)


def _check_attachments(
    old: Notebook, cells: list[NotebookCell], origins: list[NotebookCell | None]
) -> None:
    """Refuse to part a link from its image, which is stored in the cell that had the link."""
    owners = [
        cell for cell in old.cells if old.content["cells"][cell.number - 1].get("attachments")
    ]
    for cell, origin in zip(cells, origins, strict=True):
        gained = Counter(_ATTACHED.findall(cell.source))
        gained -= Counter(_ATTACHED.findall(origin.source if origin else ""))
        for owner in (each for each in owners if each is not origin):
            for link in (each for each in _ATTACHED.findall(owner.source) if each in gained):
                raise _refusal(
                    f"`{one_line(link, 60)}` is stored in cell {owner.number}, and would not show "
                    f"in another. Keep it under `{owner.heading.strip()}`, and move the other text."
                )


def _origins(old: list[NotebookCell], new: list[NotebookCell]) -> list[NotebookCell | None]:
    """Tell which old cell each new one is. Numbers are only a hint, as a model may renumber."""
    free = {cell.number: cell for cell in old}
    found: dict[int, NotebookCell] = {}
    for at, cell in enumerate(new):
        if (same := free.get(cell.number)) and (same.kind, same.source) == (cell.kind, cell.source):
            found[at] = free.pop(cell.number)
    words = {cell.source: set(re.findall(r"\w+", cell.source)) for cell in (*old, *new)}

    def likeness(a: NotebookCell, b: NotebookCell) -> float:
        ours, theirs = words[a.source], words[b.source]
        shared = 2 if a.source == b.source else len(ours & theirs) / (len(ours | theirs) or 1)
        return shared + (a.number == b.number) / 2

    rest = [(at, cell) for at, cell in enumerate(new) if at not in found]
    pairs = ((-likeness(cell, each), at, n) for at, cell in rest for n, each in free.items())
    for _, at, number in sorted(pair for pair in pairs if pair[0] <= -0.5):
        if at not in found and number in free:
            found[at] = free.pop(number)
    return [found.get(at) for at in range(len(new))]


def _unescaped(source: str) -> str:
    return re.sub(rf"(?m)^\\(?=\\*{MARK})", "", source)


def _new_cell(cell: NotebookCell, fields: dict[str, Any], notebook: dict[str, Any]) -> Any:
    """Build a cell, with the `fields` that it had as one of another type."""
    if cell.kind == "code" and fields.get("attachments"):
        raise _refusal("A cell with attached images cannot become code. Add a new cell.")
    kept = {key: fields[key] for key in ("id", "metadata", "attachments") if key in fields}
    lines = re.findall(r"[^\n]*\n|[^\n]+", _unescaped(cell.source))
    whole = _completed(kept | {"cell_type": cell.kind, "source": lines}, notebook)
    return dict(sorted(whole.items()))


def _completed(cell: dict[str, Any], notebook: dict[str, Any]) -> dict[str, Any]:
    """Return a cell with the fields that its type must have, and none that it must not."""
    if cell["cell_type"] not in _KINDS:
        raise _refusal(f"`{cell['cell_type']}` is not a type of cell. {_FORM}")
    needed: dict[str, Any] = {"metadata": {}, "source": []}
    if isinstance(minor := notebook.get("nbformat_minor"), int) and minor >= 5:
        needed["id"] = uuid4().hex[:8]
    of_code: dict[str, Any] = {"execution_count": None, "outputs": []}
    is_code = cell["cell_type"] == "code"
    barred = ["attachments"] if is_code else list(of_code)
    whole = needed | of_code | cell
    return {key: value for key, value in whole.items() if key not in barred}


def _with_source(cell: str, source: str, style: JsonStyle) -> str:
    """Return a cell's JSON with a new source and no outputs. Lines that stay keep their escapes."""
    if (old := members_of(cell).get("source")) is None:
        raise _refusal("That cell has no source to change. Delete it, and add a new one.")
    is_list = old.startswith("[")
    body = "".join(each[1:-1] for each in (items_of(old) if is_list else [old]))
    spelled = {repair_unicode(json.loads(f'"{x}"')): x for x in _LINE_OF_STRING.findall(body)}
    before = "".join(json.loads(old))
    ending = before[len(before.rstrip("\r\n")) :].count("\n") if source else 0
    *ended, last = (_unescaped(source) + "\n" * ending).split("\n")
    if "\r\n" in before:
        ended = [x if x and x in spelled and not before.endswith(x) else f"{x}\r" for x in ended]
    lines = [spelled.get(line) or style.dump(line)[1:-1] for line in (*ended, last)]
    lines = [*(rf"{line}\n" for line in lines[:-1]), *filter(None, lines[-1:])]
    new = f'"{"".join(lines)}"'
    if is_list:
        new = style.with_items(old, [f'"{line}"' for line in lines], depth=3)
    return with_members(cell, {"source": new, "outputs": "[]", "execution_count": "null"})


def _with_outputs(cell: str, shown: NotebookCell, left: Counter[str], style: JsonStyle) -> str:
    """Return a cell's JSON with only those of its outputs that are `left` in the text."""
    if _tally(shown.outputs) <= left:
        return cell
    array = members_of(cell)["outputs"]
    kept = []
    for item, text in zip(items_of(array), map(str.strip, shown.outputs), strict=True):
        left[text] -= 1
        kept += [item] * (left[text] >= 0)
    return with_members(cell, {"outputs": style.with_items(array, kept, depth=3)})
