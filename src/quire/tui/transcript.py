"""The printed conversation, made from events, and unfolding what it showed folded."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, takewhile
from typing import Any

from rich.text import Text

from quire.chat.ledger_events import events_from_ledger, typed_text
from quire.core import events
from quire.core.events import ToolEnded
from quire.core.messages import AssistantMessage, Image, Thinking, UserMessage
from quire.core.schema import SchemaError
from quire.core.screen import PickerRow, StackedBar, Table, View
from quire.core.text import format_count, one_line
from quire.core.work import RunJudgement, WorkerRun
from quire.ledger.entries import MessageEntry
from quire.ledger.reader import LedgerReader
from quire.storage.spilling import SpillingDict
from quire.tui.call_rows import CallRow, render_body, render_preview
from quire.tui.dialogs import Dialogs
from quire.tui.markdown import MarkdownStream
from quire.tui.rendering import (
    INDENT,
    render_line,
    render_lines,
    render_marked,
    render_text,
    render_view,
    styled,
)
from quire.tui.terminal import Piece, Scrollback


def _render_worker(
    run: WorkerRun, end: RunJudgement, width: int, *, unfolded: bool
) -> Iterator[str]:
    """Render a finished worker. The model's own are folded, since its call's result has them."""
    from quire.dispatch.reports import (
        MAX_SHOWN,
        contract_state,
        describe_spending,
        run_heading,
        tool_line,
    )

    yield render_line(
        styled(run_heading(run), "quiet" if run.commission.is_internal else "strong"), width
    )
    rail = [(one_line(run.commission.task, width - 8), "quiet")]
    if unfolded:
        rail += [(_readable_answer(run)[:MAX_SHOWN].strip(), "plain"), (tool_line(run), "quiet")]
    for text, tone in [*rail, (end.detail or "", "bad")]:
        for paragraph in text.splitlines():
            lines = list(render_lines(styled(paragraph, tone), width - 4, 0)) or [""]
            yield from (render_line(styled("│", "quiet"), width) + f" {line}" for line in lines)
    is_ok = end.outcome == "succeeded"
    facts = ["✓ ok" if is_ok else f"✗ {end.outcome}", describe_spending(run), contract_state(end)]
    yield render_line(styled(f"└ {' · '.join(facts)}", "quiet" if is_ok else "bad"), width)


def _readable_answer(run: WorkerRun) -> str:
    """Return a worker's answer, with a report of the kinds that users ask for as lines of text."""
    from quire.dispatch.contracts import ReportedCheck, parse_answer
    from quire.dispatch.recipes import ResultContract

    def listed(checks: list[ReportedCheck]) -> list[str]:
        return [f"{'✓' if c.passed else '✗'} {c.name}: {c.evidence}" for c in checks]

    if run.state != "succeeded":
        return run.answer
    with suppress(SchemaError):  # it is some other kind of answer
        report = parse_answer(ResultContract("verifier-report"), run.answer)
        return "\n".join([f"Verdict: {report.verdict}", *listed(report.checks)])
    with suppress(SchemaError):
        report = parse_answer(ResultContract("mutation-report"), run.answer)
        changed = f"Changed: {', '.join(report.mutated_paths) or 'nothing'}"
        lines = [report.summary, changed, *listed(report.validations), report.commit_message]
        return "\n".join(filter(None, lines))
    with suppress(SchemaError):
        report = parse_answer(ResultContract("debugger-report"), run.answer)
        facts = (f"- {fact}" for fact in report.evidence)
        return "\n".join([report.diagnosis, f"Reproduction: {report.reproduction}", *facts])
    return run.answer


_NOTICES = {"info": ("·", "quiet"), "warning": ("!", "warning"), "error": ("✗", "bad")}
_MAX_EVICTED_ROWS = 6


class Transcript:
    """The printer of a conversation, which is called with each event."""

    def __init__(
        self, scrollback: Scrollback, eviction_reason: Callable[[str], str | None]
    ) -> None:
        self.rows = SpillingDict[str, CallRow]()
        """The row of each call, by the entry of its result."""
        self.thoughts = SpillingDict[str, None]()
        """The entry of each reply that has reasoning."""
        self.eviction_reason = eviction_reason
        self.unfolds_tools = self.unfolds_thinking = False
        self._stream: MarkdownStream | None = None
        self._thinking = ""
        """The reasoning of the reply that is arriving, until its words begin."""
        self._scrollback = scrollback
        self._last_kind: str | None = None
        self._has_streamed = False

    def add(self, piece: Piece, kind: str = "") -> None:
        """Print a piece after a blank line, or without one if the last was of the same `kind`."""
        gap = [""] if self._last_kind is not None and (not kind or kind != self._last_kind) else []
        self._last_kind = kind
        if self._stream:  # what comes in the middle of a reply must not wait for its end
            self._scrollback.interject(lambda width: chain(gap, piece(width), [""]))
        else:
            self._scrollback.add(lambda width: chain(gap, piece(width)))

    def show(self, views: Iterable[View]) -> None:
        self._last_kind = ""
        for view in views:  # each with a title of its own starts a new paragraph
            if isinstance(view, Table | StackedBar):
                self._last_kind = ""
            self.add(partial(render_view, view), "view")

    def __call__(self, event: events.Event) -> None:  # noqa: C901 (one case for each event)
        match event:
            case events.ThinkingDelta():
                self._thinking += event.text
            case events.TextDelta():
                self._write(event.text)
            case events.Retracted():
                self._retract()
            case events.MessageAdded(message=AssistantMessage() as reply):
                self._show_reply(event.entry, reply)
            case events.MessageAdded(message=UserMessage() as message):
                self._show_user_message(message)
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
                self._show_outcome(event.outcome)

    def preview(self, width: int, rows: int) -> list[str]:
        """Draw what is arriving and not yet printed."""
        if self._stream:
            return self._stream.preview(width, rows)
        if not (thought := self._thinking[-width * rows :].strip()):
            return []
        if self.unfolds_thinking:
            return list(render_text(thought, width, "dim italic", INDENT))
        last_line = thought.rpartition("\n")[2][-(width - 6) :]
        return ["", render_line(styled(f"∴ {last_line}", "dim italic"), width)]

    def notice(self, level: str, text: str) -> None:
        mark, tone = _NOTICES[level]
        style = "" if level == "warning" else tone
        self.add(partial(render_marked, Text(mark, tone), text, style), "notice")

    def show_call(self, event: events.ToolEnded, *, unfolded: bool) -> None:
        row = CallRow.of(event)
        reason = self.eviction_reason(event.entry)
        rest = render_body if unfolded else render_preview
        self.add(lambda width: chain([row.line(width, reason)], rest(event, width)), "row")

    def show_thought(self, text: str, *, unfolded: bool) -> None:
        heading = styled(f"∴ thought · {format_count(len(text.split()), 'word')}", "quiet")
        shown = text.strip() if unfolded else ""
        body = partial(render_text, shown, style="dim italic", indent=INDENT)
        self.add(lambda width: chain([render_line(heading, width)], body(width)), "row")

    def _write(self, text: str) -> None:
        self._has_streamed = True
        if self._stream is None and text.strip():
            self._close_thought()
            stream = MarkdownStream()
            self.add(lambda _: self._stream_lines(stream))
            self._stream = stream
        if self._stream:
            self._stream.feed(text)

    def _close_thought(self) -> None:
        if self._thinking.strip():
            self.show_thought(self._thinking, unfolded=self.unfolds_thinking)
        self._thinking = ""

    def _close_reply(self) -> None:
        self._close_thought()
        if self._stream:
            self._stream.end()
        self._stream = None
        self._has_streamed = False

    def _retract(self) -> None:
        self._thinking = ""
        was_printed = self._stream is not None
        self._close_reply()
        if was_printed:
            self.notice("info", "The text above is withdrawn, and the reply starts again.")

    def _show_reply(self, entry: str, reply: AssistantMessage) -> None:
        reasoning = "".join(block.text for block in reply.content if isinstance(block, Thinking))
        if reasoning.strip():
            self.thoughts[entry] = None
        if not self._has_streamed:
            self._thinking = reasoning
            self._write(reply.text)
        self._close_reply()

    def _show_user_message(self, message: UserMessage) -> None:
        if message.origin == "quire":
            return
        text = typed_text(message)
        self.add(partial(render_marked, Text("❯", "accent"), text, "strong", indent=0))
        files = [
            "an image" if isinstance(b, Image) else UserMessage((b,)).text.split('"')[1]
            for b in message.content[:-1]
        ]
        if files:
            self._scrollback.add(partial(render_text, f"with {', '.join(files)}", style="quiet"))

    def _show_worker(self, run: WorkerRun) -> None:
        if run.settlement:
            is_open = self.unfolds_tools or run.commission.started_by == "user"
            self.add(partial(_render_worker, run, run.settlement, unfolded=is_open))

    def _show_evicted(self, reasons: dict[str, str]) -> None:
        """Print the rows of evicted results again, tagged, since a printed row cannot change."""
        count = sum(entry in self.rows for entry in reasons)
        rows = (row for entry, row in self.rows.newest_first() if entry in reasons)
        shown = list(islice(rows, min(count, _MAX_EVICTED_ROWS)))[::-1]
        rest = f"and {count - len(shown)} earlier" if count > len(shown) else ""

        def render(width: int) -> Iterator[str]:
            yield from (row.line(width, reasons[row.entry]) for row in shown)
            yield from render_text(rest, width, "quiet", INDENT)

        self.add(render, "notice")

    def _show_outcome(self, outcome: events.Outcome) -> None:
        self._close_reply()
        if outcome.status == "cancelled":
            self.notice("info", "Cancelled.")
        elif outcome.status != "completed":
            self.notice("error", f"{outcome.status.capitalize()}: {outcome.reason}")

    def _stream_lines(self, stream: MarkdownStream) -> Iterator[str | None]:
        """Yield a reply's lines as they settle, and None while it waits for more."""
        while True:
            is_last = stream.has_ended
            yield from stream.settled(self._scrollback.width)
            if is_last:
                return
            yield None


class Expander:
    """The actions that unfold from the ledger. Each further press goes one item further back."""

    def __init__(
        self, transcript: Transcript, dialogs: Dialogs, ledger: Callable[[], LedgerReader]
    ) -> None:
        self._dialogs = dialogs
        self._transcript = transcript
        self._ledger = ledger
        self._shown: set[str] = set()

    def expand_last_call(self) -> None:
        if entry := self._next_entry(self._transcript.rows, "tool call"):
            self._expand_call(entry)

    def expand_last_thought(self) -> None:
        if entry := self._next_entry(self._transcript.thoughts, "reasoning"):
            (reply,) = self._ledger().entries([entry])
            blocks = reply.message.content if isinstance(reply, MessageEntry) else ()
            text = "".join(block.text for block in blocks if isinstance(block, Thinking))
            self._transcript.show_thought(text, unfolded=True)

    def toggle_calls(self) -> None:
        self._transcript.unfolds_tools = not self._transcript.unfolds_tools
        self._announce("Tool calls are", self._transcript.unfolds_tools)

    def toggle_thoughts(self) -> None:
        self._transcript.unfolds_thinking = not self._transcript.unfolds_thinking
        self._announce("Reasoning is", self._transcript.unfolds_thinking)

    async def pick_call(self) -> None:
        choices = [self._picker_row(row) for _, row in self._transcript.rows.newest_first()]
        if not choices:
            self._transcript.notice("info", "There is no tool call yet.")
        elif entry := await self._dialogs.ask("picker", "Unfold", choices):
            self._expand_call(entry)

    def _announce(self, subject: str, is_expanded: bool) -> None:
        state = "unfolded" if is_expanded else "folded"
        self._transcript.notice("info", f"{subject} {state} from here on.")

    def _picker_row(self, row: CallRow) -> PickerRow[str]:
        reason = self._transcript.eviction_reason(row.entry)
        note = f"evicted · {reason}" if reason else row.result
        return PickerRow(row.entry, f"{row.tool} {row.target}", note)

    def _next_entry(self, entries: SpillingDict[str, Any], what: str) -> str | None:
        """Return the newest entry not yet unfolded. If there is none, say so and start over."""
        entry = next((each for each, _ in entries.newest_first() if each not in self._shown), None)
        if entry is None:
            self._shown.difference_update(entries)
            earlier = "earlier " if entries else ""
            self._transcript.notice("info", f"There is no {earlier}{what} to unfold.")
        else:
            self._shown.add(entry)
        return entry

    def _expand_call(self, entry: str) -> None:
        ledger = self._ledger()
        # The call's arguments are in the reply before its result.
        earlier = ledger.branch_back(entry)
        since = [each.id for each in takewhile(lambda each: not _is_reply(each), earlier)]
        reply = ledger.locations[since[-1]].parent
        *_, event = events_from_ledger(ledger.entries([*filter(None, [reply]), entry]))
        assert isinstance(event, ToolEnded)
        self._transcript.show_call(event, unfolded=True)


def _is_reply(entry: object) -> bool:
    return isinstance(entry, MessageEntry) and isinstance(entry.message, AssistantMessage)
