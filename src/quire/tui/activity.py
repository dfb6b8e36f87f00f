"""What the agent is doing just now, drawn above the composer."""

import time
from collections.abc import Callable

from rich.text import Text

from quire.core import events
from quire.core.messages import AssistantMessage
from quire.core.text import as_last_drawn, duration
from quire.tui.ink import line_of, styled
from quire.tui.rows import BODY, target_of

SILENCE_SECONDS = 180

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_OUTPUT_ROWS = 5


class LiveActivity:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.shows_output = True
        self.started: float | None = None
        self.running: dict[str, tuple[str, str]] = {}
        """For each call, its label and the end of its output."""
        self._clock, self._heard = clock, 0.0
        self._doing = ""
        self._progress: events.Progress | None = None

    def __call__(self, event: events.Event) -> None:
        self.touch()
        self._progress = event if isinstance(event, events.Progress) else None
        match event:
            case events.TurnStarted():
                self.started, self._doing = self._clock(), "Working"
            case events.StepStarted():
                self._doing = "Waiting for the model"
            case events.ThinkingDelta():
                self._doing = "Thinking"
            case events.TextDelta():
                self._doing = "Writing"
            case events.MessageAdded(message=AssistantMessage()):
                self._doing = "Working"
            case events.ToolStarted(call=call):
                self.running[call.id] = f"{call.name} {target_of(call)}", ""
            case events.ToolOutput(call=call) if call.id in self.running:
                self.running[call.id] = self.running[call.id][0], event.text
            case events.ToolEnded():
                self.running.pop(event.call.id, None)
            case events.TurnEnded():
                self.started, self.running = None, {}

    def touch(self) -> None:
        """Note a sign of life. The time that the user takes to answer is not silence."""
        self._heard = self._clock()

    def calls(self, width: int) -> list[str]:
        lines = []
        for label, output in self.running.values():
            lines.append(line_of(Text.assemble(("◦ ", "accent"), styled(label)), width))
            newest = (
                output.rstrip("\n").split("\n")[-_OUTPUT_ROWS:]
                if output and self.shows_output
                else []
            )
            lines += (line_of(styled(as_last_drawn(line), "quiet"), width, BODY) for line in newest)
        return lines

    def status(self, width: int, cancel_key: str) -> list[str]:
        now = self._clock()
        spinner = (f"{_SPINNER[int(now * 10) % len(_SPINNER)]} ", "accent")
        if step := self._progress:
            amount = f"{step.done / step.total:.0%}" if step.total else duration(step.done)
            return [line_of(Text.assemble(spinner, styled(f"{amount} {step.label}")), width)]
        if self.started is None:
            return []
        elapsed = duration(max(1, int(now - self.started))).replace(".0", "")
        about = f" · {elapsed} · {cancel_key} cancels"
        if (silence := now - self._heard) >= SILENCE_SECONDS:
            doing = Text(f"Silent for {duration(silence)}", "warning")
        else:
            doing = Text(self._doing)
        return [line_of(Text.assemble(spinner, doing, (about, "quiet")), width)]
