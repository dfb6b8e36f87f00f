"""The start panel, and the live panels around the composer: activity, suggestions, footer."""

import time
from collections.abc import Callable, Iterator, Sequence

from rich.text import Text

from quire.chat.commands.status import session_rows
from quire.chat.controller import ChatController
from quire.chat.registry import FooterItem, registered
from quire.core import events
from quire.core.messages import AssistantMessage
from quire.core.screen import Table
from quire.core.text import collapse_redraws, format_duration
from quire.core.version import VERSION
from quire.tui.call_rows import call_target
from quire.tui.composer import Suggestion
from quire.tui.rendering import INDENT, MARGIN, render_line, render_text, render_view, styled

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_OUTPUT_ROWS = 5

_FOOTER_ROWS = 2
_SUGGESTION_ROWS = 8
_SEPARATOR = " · "


class LiveActivity:
    """The status line and the running calls, kept up to date by calling it with each event."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.shows_output = True
        self.started: float | None = None
        self.running: dict[str, tuple[str, str]] = {}
        """For each call, its label and the end of its output."""
        self._clock = clock
        self._last_event_at = 0.0
        self._phase = ""
        self._progress: events.Progress | None = None

    def __call__(self, event: events.Event) -> None:
        self.touch()
        self._progress = event if isinstance(event, events.Progress) else None
        match event:
            case events.TurnStarted():
                self.started = self._clock()
                self._phase = "Working"
            case events.StepStarted():
                self._phase = "Waiting for the model"
            case events.ThinkingDelta():
                self._phase = "Thinking"
            case events.TextDelta():
                self._phase = "Writing"
            case events.MessageAdded(message=AssistantMessage()):
                self._phase = "Working"
            case events.ToolStarted(call=call):
                self.running[call.id] = f"{call.name} {call_target(call)}", ""
            case events.ToolOutput(call=call) if call.id in self.running:
                self.running[call.id] = self.running[call.id][0], event.text
            case events.ToolEnded():
                self.running.pop(event.call.id, None)
            case events.TurnEnded():
                self.started = None
                self.running = {}

    def touch(self) -> None:
        """Restart the clock of silence, as after an event or an answer from the user."""
        self._last_event_at = self._clock()

    def call_lines(self, width: int) -> list[str]:
        lines = []
        for label, output in self.running.values():
            lines.append(render_line(Text.assemble(("◦ ", "accent"), styled(label)), width))
            if output and self.shows_output:
                for line in output.rstrip("\n").split("\n")[-_OUTPUT_ROWS:]:
                    lines.append(
                        render_line(styled(collapse_redraws(line), "quiet"), width, INDENT)
                    )
        return lines

    def status_lines(self, width: int, cancel_key: str, stuck_ms: int | None = None) -> list[str]:
        now = self._clock()
        spinner = (f"{_SPINNER[int(now * 10) % len(_SPINNER)]} ", "accent")
        if step := self._progress:
            amount = f"{step.done / step.total:.0%}" if step.total else format_duration(step.done)
            return [render_line(Text.assemble(spinner, styled(f"{amount} {step.label}")), width)]
        if self.started is None:
            return []
        elapsed = format_duration(max(1, int(now - self.started))).replace(".0", "")
        about = f" · {elapsed} · {cancel_key} cancels"
        if stuck_ms and (silence := now - self._last_event_at) >= stuck_ms / 1000:
            phase = Text(f"Silent for {format_duration(silence)}", "warning")
        else:
            phase = Text(self._phase)
        return [render_line(Text.assemble(spinner, phase, (about, "quiet")), width)]


def render_start_panel(chat: ChatController, width: int) -> Iterator[str]:
    """Render the heading of a session: its project, model, autonomy and sandbox."""
    yield from render_view(Table(f"Quire {VERSION}", session_rows(chat)), width)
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
