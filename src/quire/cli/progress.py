"""The progress of a headless run, on standard error."""

import os
import sys
import time

from quire.agent.session import Session
from quire.core import events
from quire.core.messages import AssistantMessage
from quire.core.text import escape_controls, format_count, one_line
from quire.core.work import LOCAL

_BAR_WIDTH = 24
_MARKS = {"ok": "✓", "error": "✗", "blocked": "⊘", "interrupted": "!"}


class ProgressReport:
    """A listener that prints notices and failures and, when `live`, each call and a status line.

    With `holds_verdict`, the turn's verdict waits for `show_verdict`.
    """

    def __init__(self, *, live: bool, holds_verdict: bool = False) -> None:
        self._holds_verdict = holds_verdict
        self._verdict = ""
        self._live = live
        self._can_redraw = live and os.environ.get("TERM", "dumb") != "dumb"
        self._dim = self._can_redraw and not os.environ.get("NO_COLOR")
        self._status = ""
        self._progress_label = ""
        self._characters_received = 0
        self._started = time.monotonic()

    def show_header(self, session: Session) -> None:
        self.print_line(f"quire run: session {session.id}")
        self._show_detail(
            f"{session.model.target}/{session.model.name}, autonomy {session.autonomy}"
        )

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Notice(topic="verdict") if self._holds_verdict:
                self._verdict = event.text
            case events.Notice():
                self.print_line(f"quire: {event.text}")
            case events.Progress():
                self._show_progress(event)
            case events.TurnEnded():
                self._show_ending(event.outcome)
            case _ if self._live:
                self._show_live(event)

    def show_verdict(self) -> None:
        """Print the verdict, which was held back so that it follows the answer."""
        if self._verdict:
            self.print_line(f"quire: {self._verdict}")

    def _show_live(self, event: events.Event) -> None:  # noqa: C901 (one case for each event)
        match event:
            case events.StepStarted():
                self._characters_received = 0
                self.set_status("waiting for the model")
            case events.TextDelta() | events.ThinkingDelta():
                self._characters_received += len(event.text)
                activity = "writing" if isinstance(event, events.TextDelta) else "thinking"
                self.set_status(f"{activity} ({self._characters_received:,} characters)")
            case events.MessageAdded(message=AssistantMessage() as reply):
                if reply.calls and reply.text:
                    self._show_detail(reply.text.strip())
            case events.ToolStarted():
                self.set_status(f"… {event.call.summary}")
            case events.ToolOutput():
                newest = event.text.strip().replace("\r", "\n").rpartition("\n")[2]
                self.set_status(f"… {one_line(event.call.summary, 40)}: {newest}")
            case events.WorkerChanged(run=run):
                line = f"◆ {run.commission.agent} · run {run.id} · {run.state}"
                if run.node != LOCAL:
                    line += f" on {run.node}"
                if run.settlement:
                    self.print_line(line)
                else:
                    self.set_status(line)
            case events.ToolEnded():
                seconds = event.duration_ms / 1000
                self.print_line(f"{_MARKS[event.outcome]} {event.call.summary} ({seconds:.1f} s)")

    def _show_progress(self, event: events.Progress) -> None:
        if event.label != self._progress_label and not self._can_redraw:
            self.print_line(f"quire: {event.label}")
        self._progress_label = event.label
        if not event.total:
            self.set_status(f"{event.label} ({event.done} s)")
            return
        share = event.done / event.total
        bar = ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
        self.set_status(f"[{bar}] {share:4.0%} {event.label}")

    def _show_ending(self, outcome: events.Outcome) -> None:
        usage = outcome.usage
        seconds = time.monotonic() - self._started
        self._show_detail(
            f"{format_count(outcome.requests, 'request')}, {usage.prompt:,} tokens in "
            f"({usage.cache_read:,} cached), {usage.output:,} out"
            + (" (estimated)" if usage.estimated else "")
            + f", {seconds:.1f} s"
            + (f", receipt {outcome.run_id}" if outcome.run_id else "")
        )
        if outcome.status != "completed":
            self.print_line(": ".join(filter(None, ("quire", outcome.status, outcome.reason))))

    def _show_detail(self, text: str) -> None:
        if self._live:
            self.print_line(text, dim=self._dim)

    def print_line(self, text: str, *, dim: bool = False) -> None:
        """Print a line that stays, in place of the status line."""
        self.set_status("")
        sys.stderr.write(
            f"\x1b[2m{escape_controls(text)}\x1b[0m\n" if dim else f"{escape_controls(text)}\n"
        )
        sys.stderr.flush()

    def set_status(self, status: str) -> None:
        """Replace the status line. An empty one erases it."""
        if self._can_redraw and status != self._status:
            import shutil

            self._status = status
            line = one_line(escape_controls(status), shutil.get_terminal_size().columns - 1)
            # Wrapping is off while it is drawn, because wide characters could still overflow.
            sys.stderr.write(f"\r\x1b[K\x1b[?7l{line}\x1b[?7h")
            sys.stderr.flush()
