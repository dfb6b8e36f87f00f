"""The start panel, the footer and the list of suggestions."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.text import Text

from quire.chat.commands.surroundings import branch_of
from quire.chat.controller import ChatController
from quire.chat.registry import FooterItem, registered
from quire.core.screen import Table
from quire.core.version import VERSION
from quire.tui.composer import Suggestion
from quire.tui.drawings import drawn, verbatim
from quire.tui.ink import MARGIN, line_of, styled

_FOOTER_ROWS = 2
_SUGGESTION_ROWS = 8
_BETWEEN = " · "


def start_panel(chat: ChatController, width: int) -> Iterator[str]:
    session, box = chat.session, chat.services.tool_env.sandbox
    home, branch = Path.home(), branch_of(chat.root)
    place = f"~/{chat.root.relative_to(home)}" if home in chat.root.parents else str(chat.root)
    confined = (
        box.backend and f"{box.backend.name}, network {'on' if box.settings.network else 'off'}"
    )
    rows = [
        ("project", place + (f" on {branch}" if branch else "")),
        ("model", f"{session.model.target}/{session.model.name}, {session.model.window:,} tokens"),
        ("autonomy", session.autonomy),
        ("sandbox", confined or "none"),
    ]
    yield from drawn(Table(f"Quire {VERSION}", rows), width)
    yield ""
    yield from verbatim("/help for commands · @ for files · ! for the shell", width, "quiet")


def footer(chat: ChatController, width: int) -> list[str]:
    """Fit as many gauges as two lines hold, giving up the least needed first."""
    readings = [(g, styled(w.text, w.tone)) for g in registered(FooterItem) if (w := g.read(chat))]
    readings.sort(key=lambda reading: reading[0].rank)
    while True:
        rows: list[Text] = []
        for _, text in sorted(readings, key=lambda reading: reading[0].place):
            if rows and rows[-1].cell_len + len(_BETWEEN) + text.cell_len <= width - MARGIN:
                rows[-1] = Text.assemble(rows[-1], (_BETWEEN, "quiet"), text)
            else:
                rows.append(text)
        if len(rows) <= _FOOTER_ROWS:
            return [line_of(row, width) for row in rows]
        readings.pop()


def suggestion_lines(
    suggestions: Sequence[Suggestion], chosen: int, width: int, rows: int
) -> list[str]:
    room = min(_SUGGESTION_ROWS, rows)
    first = max(0, min(chosen - room // 2, len(suggestions) - room))
    column = max(len(each.text) for each in suggestions)
    return [
        line_of(
            Text.assemble(
                ("› " if at == chosen else "  ", "accent"),
                styled(
                    each.text.ljust(column if each.note else 0), "strong" if at == chosen else ""
                ),
                styled(f"  {each.note}" if each.note else "", "quiet"),
            ),
            width,
            0,
        )
        for at, each in enumerate(suggestions[first : first + room], first)
    ]
