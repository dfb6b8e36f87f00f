"""The live area around the composer: activity, suggestions and footer. Also the start panel."""

import time
from collections.abc import Callable

from rich.text import Text

from quire.core import events
from quire.core.messages import AssistantMessage
from quire.core.text import as_last_drawn, duration
from quire.tui.ink import INDENT, render_line, styled
from quire.tui.rows import call_target

SILENCE_SECONDS = 180

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_OUTPUT_ROWS = 5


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
                    lines.append(render_line(styled(as_last_drawn(line), "quiet"), width, INDENT))
        return lines

    def status_lines(self, width: int, cancel_key: str) -> list[str]:
        now = self._clock()
        spinner = (f"{_SPINNER[int(now * 10) % len(_SPINNER)]} ", "accent")
        if step := self._progress:
            amount = f"{step.done / step.total:.0%}" if step.total else duration(step.done)
            return [render_line(Text.assemble(spinner, styled(f"{amount} {step.label}")), width)]
        if self.started is None:
            return []
        elapsed = duration(max(1, int(now - self.started))).replace(".0", "")
        about = f" · {elapsed} · {cancel_key} cancels"
        if (silence := now - self._last_event_at) >= SILENCE_SECONDS:
            phase = Text(f"Silent for {duration(silence)}", "warning")
        else:
            phase = Text(self._phase)
        return [render_line(Text.assemble(spinner, phase, (about, "quiet")), width)]
