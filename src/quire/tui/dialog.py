"""A question in place of the composer: a picker, a short menu, a form's field, or a line."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, Literal

from rich.text import Text

from quire.core.screen import PickerRow
from quire.core.text import one_line
from quire.tui.drawings import verbatim
from quire.tui.ink import MARGIN, line_of, lines_of, styled

Kind = Literal["picker", "menu", "one", "several", "line", "secret"]
"""What is typed filters a `picker`, and is otherwise the user's own answer.

In a `menu` it may be a choice's number. No single key answers, so stray typing cannot.
"""

_HINTS: dict[Kind, str] = {
    "picker": "type to filter · Tab details · Esc",
    "menu": "or type why not · Esc cancels the turn",
    "one": "choose, or type your own · Esc skips",
    "several": "Tab ticks · Enter sends · Esc skips",
    "line": "Enter sends · Esc goes back",
}
PAGE = 10
_DETAIL_ROWS = 4
_WIDEST = 110


class Dialog:
    def __init__(
        self, kind: Kind, title: str, choices: Sequence[PickerRow[Any]], typed: Callable[[], str]
    ) -> None:
        self.kind, self.title = kind, title
        self.result: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._choices, self._typed = choices, typed
        self._at = next((at for at, choice in enumerate(choices) if choice.current), 0)
        self._query = typed()
        self._ticked: list[PickerRow[Any]] = []
        self._shows_detail = False

    @property
    def fitting(self) -> Sequence[PickerRow[Any]]:
        if self.kind != "picker":
            self._at = self._numbered if self._numbered is not None else self._at
            return self._choices
        if self._query != self._typed():
            self._query, self._at = self._typed(), 0
        words = self._query.casefold().split()
        return [
            c for c in self._choices if all(w in f"{c.label} {c.note}".casefold() for w in words)
        ]

    @property
    def _numbered(self) -> int | None:
        numbers = [str(at + 1) for at in range(len(self._choices))] if self.kind == "menu" else []
        return numbers.index(typed) if (typed := self._typed().strip()) in numbers else None

    def move(self, step: int) -> None:
        count = max(1, len(self.fitting))
        self._at = (
            (self._at + step) % count if abs(step) == 1 else max(0, min(count - 1, self._at + step))
        )

    def tab(self) -> None:
        if self.kind != "several" or not self._choices:
            self._shows_detail = not self._shows_detail
        elif (choice := self._choices[self._at]) in self._ticked:
            self._ticked.remove(choice)
        else:
            self._ticked.append(choice)

    def accept(self) -> None:
        fitting, typed = self.fitting, self._typed().strip()
        chosen = fitting[self._at :][:1]
        if self.kind in ("line", "secret") or (
            self.kind == "menu" and typed and self._numbered is None
        ):
            self.close(typed)
        elif self.kind in ("one", "several"):
            answers = [*(choice.value for choice in self._ticked), *filter(None, [typed])]
            self.close(", ".join(answers or [choice.value for choice in chosen]))
        elif chosen:
            self.close(chosen[0].value)

    def close(self, value: object = None) -> None:
        if not self.result.done():
            self.result.set_result(value)

    def heading(self, width: int, rows: int) -> list[str]:
        return list(islice(verbatim(self.title, width, "strong"), rows))

    def lines(self, width: int, rows: int) -> list[str]:
        fitting, width = self.fitting, min(width, _WIDEST)
        self._at = min(self._at, max(0, len(fitting) - 1))
        detail = fitting[self._at].detail[:2_000] if fitting and self._shows_detail else ""
        details = list(islice(verbatim(detail.strip(), width, "quiet", 2 * MARGIN), _DETAIL_ROWS))
        room = max(1, min(PAGE, rows - 1 - len(details)))
        first = max(0, min(self._at - room // 2, len(fitting) - room))
        shown = fitting[first : first + room]
        column = min(
            max((styled(one_line(c.label, width)).cell_len for c in shown), default=0),
            width * 2 // 3,
        )
        lines = [self._row(at, choice, column, width) for at, choice in enumerate(shown, first)]
        if not fitting and self._choices:
            lines.append(line_of(Text("nothing fits", "quiet"), width, 2 * MARGIN))
        place = f"{self._at + 1}/{len(fitting)} · " if len(fitting) > room else ""
        hint = _HINTS[self.kind if self._choices else "line"]
        return [*lines, *details, *lines_of(Text(place + hint, "quiet"), width)]

    def _row(self, at: int, choice: PickerRow[Any], column: int, width: int) -> str:
        is_here = at == self._at and not (
            self.kind in ("one", "menu") and self._typed() and self._numbered is None
        )
        box = {"menu": f"{at + 1}. ", "several": "[x] " if choice in self._ticked else "[ ] "}
        head = Text.assemble(("› " if is_here else "  ", "accent"), box.get(self.kind, ""))
        note = styled(
            one_line(f"{choice.note} ✓" if choice.current else choice.note, width), "quiet"
        )
        label = styled(one_line(choice.label, width), "strong" if is_here else "")
        free = width - MARGIN - head.cell_len
        if note:
            label.truncate(
                max(min(column, free // 2), min(column, free - note.cell_len - 2)),
                overflow="ellipsis",
                pad=True,
            )
        return line_of(Text.assemble(head, label, "  " if note else "", note), width)
