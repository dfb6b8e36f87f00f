"""A stored conversation as the events that it once gave, and as a list of its turns."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from quire.core import events
from quire.core.messages import AssistantMessage, ToolCall, UserMessage
from quire.core.records import Record
from quire.ledger import entries
from quire.ledger.reader import LedgerReader
from quire.settings.paths import Paths


class PastTurn(Record, frozen=True):
    """One turn. `before` is the entry that it follows, and `last` its own last entry."""

    words: str
    at: str
    before: str | None
    last: str
    depth: int
    """How many forks lie between it and the first turn."""
    answer: str = ""


def events_from_ledger(stored: Iterable[entries.Entry]) -> Iterator[events.Event]:
    calls: dict[str, ToolCall] = {}
    unended: dict[str, str] = {}
    for entry in stored:
        match entry:
            case entries.Said(message=message):
                is_reply = isinstance(message, AssistantMessage)
                calls = {
                    call.id: call
                    for call in message.content
                    if is_reply and isinstance(call, ToolCall)
                }
                yield events.MessageAdded(entry.id, message)
            case entries.ToolReturned(message=result):
                call = calls.get(result.tool_call_id) or ToolCall("", result.tool_name, {})
                yield events.ToolEnded(
                    entry.id, call, result, entry.outcome, entry.duration_ms, entry.details
                )
            case entries.WorkerBegan():
                unended[entry.run] = entry.agent
            case entries.WorkerRan():
                unended.pop(entry.run, None)
                yield _worker_event(entry)
            case entries.Summarised():
                yield events.Notice("info", "The model has a summary in place of what is above.")
            case entries.TurnClosed(status="failed" | "stopped" | "cancelled"):
                yield events.Notice(
                    "warning", ": ".join(filter(None, (entry.status, entry.reason)))
                )
    for run, agent in unended.items():
        told = f"{agent} · run {run} had not ended. See `quire receipt show {run}`."
        yield events.Notice("warning", told)


def _worker_event(entry: entries.WorkerRan) -> events.Event:
    from quire.chat.past_workers import past_run

    if run := past_run(Paths.from_environment(), entry.run):
        return events.WorkerChanged(run)
    return events.Notice("warning", f"{entry.agent} · run {entry.run} · receipt unavailable")


def turns_in(ledger: LedgerReader, *, every_branch: bool) -> list[PastTurn]:
    """List turns, each after the one that it follows, with each branch kept together."""
    heads: dict[str, entries.Said] = {}
    turn_of: dict[str | None, str | None] = {None: None}
    lasts: dict[str, str] = {}
    answers: dict[str, str] = {}
    following: dict[str | None, list[str]] = {}
    for entry in ledger.every_entry() if every_branch else ledger.branch():
        turn = turn_of.get(entry.parent)
        match entry:
            case entries.Said(message=UserMessage(origin="user")):
                following.setdefault(turn, []).append(entry.id)
                heads[turn := entry.id] = entry
            case entries.Said(message=AssistantMessage(text=answer)) if turn and answer:
                answers[turn] = answer
        turn_of[entry.id] = turn
        if (
            turn and isinstance(entry, entries.TurnClosed | entries.ToolReturned)
        ) or turn == entry.id:
            lasts[turn or ""] = entry.id
    found: list[PastTurn] = []
    pending = [(turn, 0) for turn in reversed(following.get(None, []))]
    while pending:
        turn, depth = pending.pop()
        head, after = heads[turn], following.get(turn, [])
        words = own_words(head.message)
        found.append(
            PastTurn(words, head.at, head.parent, lasts[turn], depth, answers.get(turn, ""))
        )
        pending += [(each, depth + (len(after) > 1)) for each in reversed(after)]
    return found


def own_words(message: UserMessage | AssistantMessage) -> str:
    """Return what the user typed, without the files that went with it."""
    return UserMessage(message.content[-1:]).text


def when(at: str) -> str:
    """Word a time as people say it: 14:05, Tue 14:05, or 3 Mar 2026."""
    time, now = datetime.fromisoformat(at).astimezone(), datetime.now().astimezone()
    if time.date() == now.date():
        return f"{time:%H:%M}"
    return f"{time:%a %H:%M}" if (now - time).days < 6 else f"{time.day} {time:%b %Y}"
