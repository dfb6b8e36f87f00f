"""The start panel, the footer and the list of suggestions."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.text import Text

from quire.chat.commands.surroundings import read_git_branch
from quire.chat.controller import ChatController
from quire.chat.registry import FooterItem, registered
from quire.core.screen import Table
from quire.core.version import VERSION
from quire.tui.composer import Suggestion
from quire.tui.drawings import render_text, render_view
from quire.tui.ink import MARGIN, render_line, styled

_FOOTER_ROWS = 2
_SUGGESTION_ROWS = 8
_SEPARATOR = " · "


def render_start_panel(chat: ChatController, width: int) -> Iterator[str]:
    """Render the heading of a session: its project, model, autonomy and sandbox."""
    session = chat.session
    sandbox = chat.services.tool_env.sandbox
    home = Path.home()
    branch = read_git_branch(chat.root)
    project = f"~/{chat.root.relative_to(home)}" if home in chat.root.parents else str(chat.root)
    network = "on" if sandbox.settings.network else "off"
    rows = [
        ("project", project + (f" on {branch}" if branch else "")),
        ("model", f"{session.model.target}/{session.model.name}, {session.model.window:,} tokens"),
        ("autonomy", session.autonomy),
        ("sandbox", f"{sandbox.backend.name}, network {network}" if sandbox.backend else "none"),
    ]
    yield from render_view(Table(f"Quire {VERSION}", rows), width)
    yield ""
    yield from render_text("/help for commands · @ for files · ! for the shell", width, "quiet")


def render_footer(chat: ChatController, width: int) -> list[str]:
    """Render as many footer items as two lines hold, dropping the least needed first."""
    items = registered(FooterItem)
    readings = [(item, styled(raw.text, raw.tone)) for item in items if (raw := item.read(chat))]
    readings.sort(key=lambda reading: reading[0].rank)
    while True:
        rows: list[Text] = []
        for _, text in sorted(readings, key=lambda reading: reading[0].place):
            if rows and rows[-1].cell_len + len(_SEPARATOR) + text.cell_len <= width - MARGIN:
                rows[-1] = Text.assemble(rows[-1], (_SEPARATOR, "quiet"), text)
            else:
                rows.append(text)
        if len(rows) <= _FOOTER_ROWS:
            return [render_line(row, width) for row in rows]
        readings.pop()


def render_suggestions(
    suggestions: Sequence[Suggestion], selected: int, width: int, rows: int
) -> list[str]:
    room = min(_SUGGESTION_ROWS, rows)
    first = max(0, min(selected - room // 2, len(suggestions) - room))
    column = max(len(each.text) for each in suggestions)
    lines = []
    for index, each in enumerate(suggestions[first : first + room], first):
        mark, style = ("› ", "strong") if index == selected else ("  ", "")
        label = styled(each.text.ljust(column if each.note else 0), style)
        note = styled(f"  {each.note}" if each.note else "", "quiet")
        lines.append(render_line(Text.assemble((mark, "accent"), label, note), width, 0))
    return lines
