"""What a headless run says on standard error."""

import os
import shutil
import sys
import time

from quire.agent.session import Session
from quire.core import events
from quire.core.messages import AssistantMessage
from quire.core.text import counted, one_line, printable
from quire.core.work import LOCAL

_BAR_WIDTH = 24
_MARKS = {"ok": "✓", "error": "✗", "blocked": "⊘", "interrupted": "!"}


class ProgressReport:
    """Always gives notices and failures. When `live`, also each call and a status line."""

    def __init__(self, *, live: bool, holds_verdict: bool = False) -> None:
        self._holds_verdict = holds_verdict
        self._verdict = ""
        self._live = live
        self._can_redraw = live and os.environ.get("TERM", "dumb") != "dumb"
        self._dim = self._can_redraw and not os.environ.get("NO_COLOR")
        self._status = ""
        self._job = ""
        self._received = 0
        self._started = time.monotonic()

    def opened(self, session: Session) -> None:
        self.line(f"quire run: session {session.id}")
        self._detail(f"{session.model.target}/{session.model.name}, autonomy {session.autonomy}")

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Notice(topic="verdict") if self._holds_verdict:
                self._verdict = event.text
            case events.Notice():
                self.line(f"quire: {event.text}")
            case events.Progress():
                self._progress(event)
            case events.TurnEnded():
                self._ended(event.outcome)
            case _ if self._live:
                self._follow(event)

    def give_verdict(self) -> None:
        """Say what was held back so that it follows the answer."""
        if self._verdict:
            self.line(f"quire: {self._verdict}")

    def _follow(self, event: events.Event) -> None:
        match event:
            case events.StepStarted():
                self._received = 0
                self.redraw("waiting for the model")
            case events.TextDelta() | events.ThinkingDelta():
                self._received += len(event.text)
                doing = "writing" if isinstance(event, events.TextDelta) else "thinking"
                self.redraw(f"{doing} ({self._received:,} characters)")
            case events.MessageAdded(message=AssistantMessage() as reply):
                if reply.calls and reply.text:
                    self._detail(reply.text.strip())
            case events.ToolStarted():
                self.redraw(f"… {event.call.summary}")
            case events.ToolOutput():
                newest = event.text.strip().replace("\r", "\n").rpartition("\n")[2]
                self.redraw(f"… {one_line(event.call.summary, 40)}: {newest}")
            case events.WorkerChanged(run=run):
                line = f"◆ {run.commission.agent} · run {run.id} · {run.state}"
                if run.node != LOCAL:
                    line += f" on {run.node}"
                self.line(line) if run.settlement else self.redraw(line)
            case events.ToolEnded():
                seconds = event.duration_ms / 1000
                self.line(f"{_MARKS[event.outcome]} {event.call.summary} ({seconds:.1f} s)")

    def _progress(self, event: events.Progress) -> None:
        if event.label != self._job and not self._can_redraw:
            self.line(f"quire: {event.label}")
        self._job = event.label
        if not event.total:
            self.redraw(f"{event.label} ({event.done} s)")
            return
        share = event.done / event.total
        bar = ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
        self.redraw(f"[{bar}] {share:4.0%} {event.label}")

    def _ended(self, outcome: events.Outcome) -> None:
        usage, seconds = outcome.usage, time.monotonic() - self._started
        self._detail(
            f"{counted(outcome.requests, 'request')}, {usage.prompt:,} tokens in "
            f"({usage.cache_read:,} cached), {usage.output:,} out, {seconds:.1f} s"
            + (f", receipt {outcome.run_id}" if outcome.run_id else "")
        )
        if outcome.status != "completed":
            self.line(": ".join(filter(None, ("quire", outcome.status, outcome.reason))))

    def _detail(self, text: str) -> None:
        if self._live:
            self.line(text, dim=self._dim)

    def line(self, text: str, *, dim: bool = False) -> None:
        self.redraw("")
        sys.stderr.write(f"\x1b[2m{printable(text)}\x1b[0m\n" if dim else f"{printable(text)}\n")
        sys.stderr.flush()

    def redraw(self, status: str) -> None:
        if self._can_redraw and status != self._status:
            self._status = status
            line = one_line(printable(status), shutil.get_terminal_size().columns - 1)
            # Wrapping is off while it is drawn, because wide characters could still overflow.
            sys.stderr.write(f"\r\x1b[K\x1b[?7l{line}\x1b[?7h")
            sys.stderr.flush()
