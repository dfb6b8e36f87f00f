"""The conversation as it is printed: events in, pieces for the scrollback out."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice

from rich.text import Text

from quire.chat.ledger_events import own_words
from quire.core import events
from quire.core.messages import AssistantMessage, Image, Thinking, UserMessage
from quire.core.screen import StackedBar, Table, View
from quire.core.text import counted
from quire.core.work import WorkerRun
from quire.storage.spilling import SpillingDict
from quire.tui.drawings import drawn, marked, verbatim
from quire.tui.ink import line_of, styled
from quire.tui.prose import MarkdownStream
from quire.tui.rows import BODY, CallRow, body, glimpse
from quire.tui.scrollback import Piece, Scrollback

_NOTICES = {"info": ("·", "quiet"), "warning": ("!", "warning"), "error": ("✗", "bad")}
_MOST_EVICTED_ROWS = 6


class Transcript:
    def __init__(self, scrollback: Scrollback, why_absent: Callable[[str], str | None]) -> None:
        self.rows = SpillingDict[str, CallRow]()
        """By the entry of each call's result."""
        self.thoughts = SpillingDict[str, None]()
        """The entry of each reply that has reasoning."""
        self.why_absent = why_absent
        self.unfolds_tools = self.unfolds_thinking = False
        self.prose: MarkdownStream | None = None
        self.thinking = ""
        """The reasoning of the reply that is arriving, until its words begin."""
        self._scrollback = scrollback
        self._last_kind: str | None = None
        self._has_streamed = False

    def add(self, piece: Piece, kind: str = "") -> None:
        """Print a piece after a blank line, or without one if the last was of the same `kind`."""
        gap = [""] if self._last_kind is not None and (not kind or kind != self._last_kind) else []
        self._last_kind = kind
        if self.prose:  # what comes in the middle of a reply must not wait for its end
            self._scrollback.interject(lambda width: chain(gap, piece(width), [""]))
        else:
            self._scrollback.add(lambda width: chain(gap, piece(width)))

    def show(self, views: Iterable[View]) -> None:
        self._last_kind = ""
        for view in views:  # each with a title of its own starts a new paragraph
            if isinstance(view, Table | StackedBar):
                self._last_kind = ""
            self.add(partial(drawn, view), "view")

    def __call__(self, event: events.Event) -> None:  # noqa: C901 (one case for each event)
        match event:
            case events.ThinkingDelta():
                self.thinking += event.text
            case events.TextDelta():
                self._write(event.text)
            case events.Retracted():
                self._retract()
            case events.MessageAdded(message=AssistantMessage() as reply):
                self._replied(event.entry, reply)
            case events.MessageAdded(message=UserMessage() as message):
                self._heard(message)
            case events.ToolEnded():
                self.rows[event.entry] = CallRow.of(event)
                self.show_call(event, unfolded=self.unfolds_tools)
            case events.WorkerChanged():
                self._show_worker(event.run)
            case events.ResultsEvicted():
                self._show_evicted(event.reasons)
            case events.Notice() if event.topic != "denial":
                self.notice(event.level, event.text)
            case events.TurnEnded():
                self._ended(event.outcome)

    def preview(self, width: int, rows: int) -> list[str]:
        """Draw what is arriving and not yet printed."""
        if self.prose:
            return self.prose.preview(width, rows)
        if not (thought := self.thinking[-width * rows :].strip()):
            return []
        if self.unfolds_thinking:
            return list(verbatim(thought, width, "dim italic", BODY))
        return [
            "",
            line_of(
                styled("∴ " + thought.rpartition("\n")[2][-(width - 6) :], "dim italic"), width
            ),
        ]

    def notice(self, level: str, text: str) -> None:
        mark, tone = _NOTICES[level]
        self.add(
            partial(marked, Text(mark, tone), text, "" if level == "warning" else tone), "notice"
        )

    def show_call(self, event: events.ToolEnded, *, unfolded: bool) -> None:
        row, reason = CallRow.of(event), self.why_absent(event.entry)
        more = body if unfolded else glimpse
        self.add(lambda width: chain([row.line(width, reason)], more(event, width)), "row")

    def show_thought(self, text: str, *, unfolded: bool) -> None:
        heading = styled(f"∴ thought · {counted(len(text.split()), 'word')}", "quiet")
        shown = text.strip() if unfolded else ""
        self.add(
            lambda w: chain([line_of(heading, w)], verbatim(shown, w, "dim italic", BODY)), "row"
        )

    def _write(self, text: str) -> None:
        self._has_streamed = True
        if self.prose is None and text.strip():
            self._close_thought()
            prose = MarkdownStream()
            self.add(lambda _: self._as_it_settles(prose))
            self.prose = prose
        if self.prose:
            self.prose.feed(text)

    def _close_thought(self) -> None:
        if self.thinking.strip():
            self.show_thought(self.thinking, unfolded=self.unfolds_thinking)
        self.thinking = ""

    def _close_reply(self) -> None:
        self._close_thought()
        if self.prose:
            self.prose.end()
        self.prose, self._has_streamed = None, False

    def _retract(self) -> None:
        self.thinking, was_printed = "", self.prose is not None
        self._close_reply()
        if was_printed:
            self.notice("info", "The text above is withdrawn, and the reply starts again.")

    def _replied(self, entry: str, reply: AssistantMessage) -> None:
        reasoning = "".join(block.text for block in reply.content if isinstance(block, Thinking))
        if reasoning.strip():
            self.thoughts[entry] = None
        if not self._has_streamed:
            self.thinking = reasoning
            self._write(reply.text)
        self._close_reply()

    def _heard(self, message: UserMessage) -> None:
        if message.origin == "quire":
            return
        self.add(lambda width: marked(Text("❯", "accent"), own_words(message), "strong", width, 0))
        files = [
            "an image" if isinstance(b, Image) else UserMessage((b,)).text.split('"')[1]
            for b in message.content[:-1]
        ]
        if files:
            self._scrollback.add(lambda width: verbatim(f"with {', '.join(files)}", width, "quiet"))

    def _show_worker(self, run: WorkerRun) -> None:
        from quire.tui.workers import block

        if run.settlement:
            is_open = self.unfolds_tools or run.commission.origin == "user"
            self.add(partial(block, run, run.settlement, unfolded=is_open))

    def _show_evicted(self, reasons: dict[str, str]) -> None:
        """A row that has been printed cannot be changed, so it is printed again with its tag."""
        count = sum(entry in self.rows for entry in reasons)
        rows = (row for entry, row in self.rows.newest_first() if entry in reasons)
        shown = list(islice(rows, min(count, _MOST_EVICTED_ROWS)))[::-1]
        more = f"and {count - len(shown)} earlier" if count > len(shown) else ""
        self.add(
            lambda w: chain(
                (row.line(w, reasons[row.entry]) for row in shown), verbatim(more, w, "quiet", BODY)
            ),
            "notice",
        )

    def _ended(self, outcome: events.Outcome) -> None:
        self._close_reply()
        if outcome.status == "cancelled":
            self.notice("info", "Cancelled.")
        elif outcome.status != "completed":
            self.notice("error", f"{outcome.status.capitalize()}: {outcome.reason}")

    def _as_it_settles(self, prose: MarkdownStream) -> Iterator[str | None]:
        while True:
            is_last = prose.has_ended
            yield from prose.settled(self._scrollback.width)
            if is_last:
                return
            yield None
