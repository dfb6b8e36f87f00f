"""Views of a stored conversation: the events that it once gave, and its turns."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from quire.core import events
from quire.core.messages import AssistantMessage, ToolCall, UserMessage
from quire.core.records import Record
from quire.ledger import entries
from quire.ledger.reader import LedgerReader
from quire.settings.paths import Paths


class PastTurn(Record, frozen=True):
    """A stored turn. `before` is the entry that it follows, and `last` is its own last entry."""

    words: str
    at: str
    before: str | None
    last: str
    depth: int
    """How many forks lie between it and the first turn."""
    answer: str = ""


def events_from_ledger(stored: Iterable[entries.Entry]) -> Iterator[events.Event]:
    """Yield the events that stored entries stand for, and warn of workers that never ended."""
    calls: dict[str, ToolCall] = {}
    unfinished: dict[str, str] = {}
    for entry in stored:
        match entry:
            case entries.MessageEntry(message=message):
                calls = {call.id: call for call in message.content if isinstance(call, ToolCall)}
                yield events.MessageAdded(entry.id, message)
            case entries.ToolReturned(message=result):
                call = calls.get(result.tool_call_id) or entry.call_from_effects()
                yield events.ToolEnded(
                    entry.id, call, result, entry.outcome, entry.duration_ms, entry.details
                )
            case entries.WorkerRunStarted():
                unfinished[entry.run] = entry.agent
            case entries.WorkerRunEnded():
                unfinished.pop(entry.run, None)
                yield _worker_event(entry)
            case entries.Summarised():
                yield events.Notice("info", "The model has a summary in place of what is above.")
            case entries.TurnClosed(status="failed" | "stopped" | "cancelled"):
                text = ": ".join(filter(None, (entry.status, entry.reason)))
                yield events.Notice("warning", text)
    for run, agent in unfinished.items():
        text = f"{agent} · run {run} had not ended. See `quire receipt show {run}`."
        yield events.Notice("warning", text)


def _worker_event(entry: entries.WorkerRunEnded) -> events.Event:
    from quire.chat.past_workers import load_past_run

    if run := load_past_run(Paths.from_environment(), entry.run):
        return events.WorkerChanged(run)
    return events.Notice("warning", f"{entry.agent} · run {entry.run} · receipt unavailable")


def list_turns(ledger: LedgerReader, *, every_branch: bool) -> list[PastTurn]:
    """List turns, each after the one that it follows, with each branch kept together."""
    prompts: dict[str, entries.MessageEntry] = {}
    turn_of: dict[str | None, str | None] = {None: None}
    last_entries: dict[str, str] = {}
    answers: dict[str, str] = {}
    following: dict[str | None, list[str]] = {}
    for entry in ledger.every_entry() if every_branch else ledger.branch():
        turn = turn_of.get(entry.parent)
        match entry:
            case entries.MessageEntry(message=UserMessage(origin="user")):
                following.setdefault(turn, []).append(entry.id)
                prompts[turn := entry.id] = entry
            case entries.MessageEntry(message=AssistantMessage(text=answer)) if turn and answer:
                answers[turn] = answer
        turn_of[entry.id] = turn
        can_end_turn = isinstance(entry, entries.TurnClosed | entries.ToolReturned)
        if turn and (can_end_turn or turn == entry.id):
            last_entries[turn] = entry.id
    found: list[PastTurn] = []
    pending = [(turn, 0) for turn in reversed(following.get(None, []))]
    while pending:
        turn, depth = pending.pop()
        head = prompts[turn]
        after = following.get(turn, [])
        words = typed_text(head.message)
        answer = answers.get(turn, "")
        found.append(PastTurn(words, head.at, head.parent, last_entries[turn], depth, answer))
        pending += [(each, depth + (len(after) > 1)) for each in reversed(after)]
    return found


def typed_text(message: UserMessage | AssistantMessage) -> str:
    """Return what the user typed, without the files that went with it."""
    return UserMessage(message.content[-1:]).text


def format_time(at: str) -> str:
    """Format a time briefly: 14:05, Tue 14:05, or 3 Mar 2026."""
    time = datetime.fromisoformat(at).astimezone()
    now = datetime.now().astimezone()
    if time.date() == now.date():
        return f"{time:%H:%M}"
    return f"{time:%a %H:%M}" if (now - time).days < 6 else f"{time.day} {time:%b %Y}"
