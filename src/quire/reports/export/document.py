"""The format-independent content of an export, built from a ledger. All its text is untrusted."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import Literal, assert_never

from quire.context.working_set import WorkingSet
from quire.core.messages import AssistantMessage, Image, Text, Thinking, ToolCall, UserMessage
from quire.core.records import Record, to_json
from quire.core.text import format_count, one_line
from quire.ledger import entries
from quire.ledger.overview import SessionOverview, build_overview
from quire.ledger.reader import LedgerReader
from quire.reports.transcript import describe_entry, token_change

SIGNATURE = "<!-- A session exported by Quire -->"
"""The first line of every export, by which a later one knows that it may replace it."""


class MessagePart(Record, frozen=True):
    """A message from the user, or a note from Quire to the model."""

    speaker: str
    text: str
    images: tuple[Image, ...]


class StepPart(Record, frozen=True):
    """The start of a reply, with the size of the request that it answers."""

    number: int
    tokens: int
    estimated: bool
    window: int | None


class ReplyPart(Record, frozen=True):
    """The model's words, in Markdown."""

    text: str


class ThoughtPart(Record, frozen=True):
    """The model's reasoning. `evicted` gives the reason if it has left the working set."""

    text: str
    evicted: str | None


class CallPart(Record, frozen=True):
    """A call and its result, whole even if it has been `evicted`."""

    call: ToolCall
    result: entries.ToolReturned | None = None
    evicted: str | None = None

    @property
    def target(self) -> str:
        return self.call.summary.removeprefix(one_line(self.call.name, 120)).strip()

    @property
    def outcome(self) -> str:
        return self.result.outcome if self.result else "unanswered"

    @property
    def time(self) -> str:
        if self.result is None:
            return ""
        taken = self.result.duration_ms
        return f"{taken} ms" if taken < 1000 else f"{taken / 1000:,.1f} s"

    @property
    def arguments(self) -> str:
        """The arguments, one to a line. Strings are unquoted, so that a script can be copied."""
        lines = []
        for name, value in self.call.arguments.items():
            text = value if isinstance(value, str) else to_json(value).decode()
            lines.append(f"{name}:\n{text}" if "\n" in text else f"{name}: {text}")
        return "\n".join(lines)

    @property
    def output(self) -> str:
        return self.result.message.text if self.result else ""

    @property
    def images(self) -> list[Image]:
        blocks = self.result.message.content if self.result else ()
        return [block for block in blocks if isinstance(block, Image)]

    @property
    def diff(self) -> str:
        diff = self.result.details.get("diff") if self.result else None
        return diff if isinstance(diff, str) else ""


class CompactionPart(Record, frozen=True):
    """An eviction or a summary after `step`. `summary` is what the model wrote, in Markdown."""

    id: str
    kind: Literal["eviction", "summary"]
    step: int
    text: str
    summary: str = ""


class RemarkPart(Record, frozen=True):
    """Anything else that happened, in a sentence."""

    text: str
    tone: Literal["plain", "good", "doubtful", "bad"] = "plain"


Part = MessagePart | StepPart | ReplyPart | ThoughtPart | CallPart | CompactionPart | RemarkPart


class SessionExport(Record, frozen=True):
    """A whole export. `facts` are the header's lines, by their labels."""

    title: str
    facts: dict[str, str]
    parts: list[Part]


_SPEAKERS = {"user": "User", "steer": "User, during the turn", "quire": "Quire"}
_EARLY_STOPS = {
    "length": "The reply ran out of tokens.",
    "callCut": "The reply ran out of tokens in the middle of a call.",
    "malformed": "The reply held a call that could not be read.",
    "aborted": "The reply was interrupted.",
}


def build_document(ledger: LedgerReader) -> SessionExport:
    """Build the export of a ledger's active branch, including what was evicted or summarised."""
    session = build_overview(ledger)
    branch = list(ledger.branch())
    evictions = [entry for entry in branch if isinstance(entry, entries.Evicted)]
    evicted = {item.ref: item.reason for entry in evictions for item in entry.evicted}
    parts: list[Part] = [RemarkPart(warning, "doubtful") for warning in ledger.warnings]
    view = WorkingSet(ledger.header.cwd)
    unanswered: dict[str, tuple[int, ToolCall]] = {}
    for entry in branch:
        if isinstance(entry, entries.ToolReturned):
            # The result takes its call's place, or stands alone if the call was on a damaged line.
            unknown = ToolCall(entry.message.tool_call_id, entry.message.tool_name, {})
            at, call = unanswered.pop(unknown.id, (len(parts), unknown))
            parts[at : at + 1] = [CallPart(call, entry, evicted.get(entry.id))]
        else:
            for part in _entry_parts(entry, view, evicted.get(entry.id)):
                if isinstance(part, CallPart):
                    unanswered[part.call.id] = len(parts), part.call
                parts.append(part)
        view.advance(entry)
    title = one_line(session.task, 160) or f"Session {session.id}"
    return SessionExport(title, _header_facts(session), parts)


def _header_facts(session: SessionOverview) -> dict[str, str]:
    """Return the header's lines, without what is unknown, such as tokens that nobody counted."""
    usage = session.usage
    facts = {
        "Project": session.cwd,
        "Model": session.model,
        "Session": f"{session.id}, {format_count(session.turns, 'turn')}",
        "Forked from": session.parent_session,
        "Last turn": session.turns and (session.status or "unfinished"),
        "Started": _local_time(session.created_at),
        "Updated": _local_time(session.updated_at),
        "Tokens": usage.prompt and f"{usage.prompt:,} in, {usage.output:,} out",
        "Cache rate": usage.prompt and f"{usage.cache_read / usage.prompt:.0%}",
        "Cost": usage.cost_usd is not None and f"${usage.cost_usd:,.4f}",
    }
    return {label: str(fact) for label, fact in facts.items() if fact}


def _local_time(at: str) -> str:
    try:
        return f"{datetime.fromisoformat(at).astimezone():%Y-%m-%d %H:%M %Z}"
    except (ValueError, OverflowError):
        return at


def _entry_parts(entry: entries.Entry, before: WorkingSet, evicted: str | None) -> Iterator[Part]:
    match entry:
        case entries.MessageEntry(message=UserMessage() as said):
            images = tuple(block for block in said.content if isinstance(block, Image))
            text = said.text.removeprefix("[quire] ") if said.origin == "quire" else said.text
            yield MessagePart(_SPEAKERS[said.origin], text, images)
        case entries.MessageEntry(message=AssistantMessage() as reply):
            yield from _reply_parts(reply, before, evicted)
        case entries.Evicted(evicted=items):
            counts = Counter(item.reason for item in items)
            reasons = ", ".join(f"{count} {reason}" for reason, count in counts.items())
            text = (
                f"Evicted {format_count(len(items), 'item')} "
                f"({reasons}): {token_change(entry, '→')}"
            )
            yield CompactionPart(entry.id, "eviction", before.step, text)
        case entries.Summarised(summary=summary):
            text = f"{'Summarised' if summary else 'Cut'} the history: {token_change(entry, '→')}"
            yield CompactionPart(entry.id, "summary", before.step, text, summary)
        case _ if remark := _remark_on(entry, before):
            yield remark


def _reply_parts(
    reply: AssistantMessage, before: WorkingSet, evicted: str | None
) -> Iterator[Part]:
    count = reply.usage.prompt if reply.usage else 0
    window = before.model.window if before.model else None
    yield StepPart(before.step + 1, count if count > 0 else before.tokens, count <= 0, window)
    for block in reply.content:
        match block:
            case Text() if block.text.strip():
                yield ReplyPart(block.text)
            case Thinking() if block.text.strip():
                yield ThoughtPart(block.text, evicted)
            case ToolCall():
                yield CallPart(block)
    if reply.stop in _EARLY_STOPS:
        yield RemarkPart(_EARLY_STOPS[reply.stop], "doubtful")


def _remark_on(entry: entries.Entry, before: WorkingSet) -> RemarkPart | None:  # noqa: C901
    """Put an entry in a sentence. Return None if it is routine, or is another kind of part."""
    label, details = describe_entry(entry)
    match entry:
        case entries.ModelSet():
            return RemarkPart(f"The model is now {details}.") if before.model else None
        case entries.AutonomySet():
            return RemarkPart(f"Autonomy is now {details}.") if before.autonomy else None
        case entries.Checked():
            return RemarkPart(f"Check {details}", "good" if entry.passed else "bad")
        case entries.WorkerRunStarted() | entries.WorkerRunEnded():
            return RemarkPart(f"The worker {details}.")
        case entries.Granted():
            return RemarkPart(f"Approved for the session: {details}")
        case entries.Protected():
            return RemarkPart(f"{label.capitalize()} {details}")
        case entries.TurnClosed():
            return _remark_on_ending(entry)
        case entries.BoardSet():
            done = sum(not task.is_open for task in entry.tasks)
            return RemarkPart(f"Tasks: {done} of {len(entry.tasks)} are settled.")
        case entries.MemorySet():
            return RemarkPart("The session's memory changed.")
        case entries.RootChanged():
            return RemarkPart(f"The project's root is now {entry.root}")
        case entries.Recalled():
            return RemarkPart(f"Recalled {entry.ref}: {entry.tokens_readmitted:,} tokens")
        case entries.Branched():
            return RemarkPart("The session came back to this point. What it left is not shown.")
        case entries.Unrecognised():
            return RemarkPart(f"This version of Quire cannot read entry {entry.id}.", "doubtful")
        case (
            entries.PromptSet()
            | entries.TurnOpened()
            | entries.Snapshotted()
            | entries.ShellChanged()
            | entries.RunJudged()
            | entries.RequestDiscarded()
            | entries.MessageEntry()
            | entries.ToolReturned()
            | entries.Evicted()
            | entries.Summarised()
        ):
            return None
        case _:
            assert_never(entry)


def _remark_on_ending(turn: entries.TurnClosed) -> RemarkPart | None:
    unverified = turn.verification == "unvalidated_mutation"
    if turn.status == "completed" and not unverified:
        return None
    text = f"Turn {turn.status}" + (", with unverified changes" if unverified else "")
    text += f": {turn.reason}" if turn.reason else "."
    return RemarkPart(text, "bad" if turn.status == "failed" else "doubtful")
