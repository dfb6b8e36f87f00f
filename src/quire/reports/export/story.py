"""Telling a ledger's active branch as parts. Nothing that was evicted or summarised is lost."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime

from quire.context.working_set import WorkingSet
from quire.core.messages import AssistantMessage, Image, Text, Thinking, ToolCall, UserMessage
from quire.core.text import counted, one_line
from quire.ledger import entries
from quire.ledger.overview import SessionOverview, overview
from quire.ledger.reader import LedgerReader
from quire.reports.export.parts import (
    CallPart,
    CompactionPart,
    MessagePart,
    Part,
    RemarkPart,
    ReplyPart,
    SessionExport,
    StepPart,
    ThoughtPart,
)
from quire.reports.export.remarks import remark_on

_SPEAKERS = {"user": "User", "steer": "User, during the turn", "quire": "Quire"}
_CUT_SHORT = {
    "length": "The reply ran out of tokens.",
    "callCut": "The reply ran out of tokens in the middle of a call.",
    "malformed": "The reply held a call that could not be read.",
    "aborted": "The reply was interrupted.",
}


def story_of(ledger: LedgerReader) -> SessionExport:
    session, branch = overview(ledger), list(ledger.branch())
    evictions = [entry for entry in branch if isinstance(entry, entries.Evicted)]
    evicted = {item.ref: item.reason for entry in evictions for item in entry.evicted}
    parts: list[Part] = [RemarkPart(warning, "doubtful") for warning in ledger.warnings]
    view = WorkingSet(session.cwd)
    waiting: dict[str, tuple[int, ToolCall]] = {}
    for entry in branch:
        if isinstance(entry, entries.ToolReturned):
            # The result takes its call's place, or stands alone if the call was on a damaged line.
            unknown = ToolCall(entry.message.tool_call_id, entry.message.tool_name, {})
            at, call = waiting.pop(unknown.id, (len(parts), unknown))
            parts[at : at + 1] = [CallPart(call, entry, evicted.get(entry.id))]
        else:
            for part in _told(entry, view, evicted.get(entry.id)):
                if isinstance(part, CallPart):
                    waiting[part.call.id] = len(parts), part.call
                parts.append(part)
        view.advance(entry)
    return SessionExport(
        one_line(session.task, 160) or f"Session {session.id}", _facts(session), parts
    )


def _facts(session: SessionOverview) -> dict[str, str]:
    """Leave out what is not known, such as the tokens of a server that counts none."""
    usage = session.usage
    facts = {
        "Project": session.cwd,
        "Model": session.model,
        "Session": f"{session.id}, {counted(session.turns, 'turn')}",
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


def _told(entry: entries.Entry, before: WorkingSet, evicted: str | None) -> Iterator[Part]:
    match entry:
        case entries.Said(message=UserMessage() as said):
            images = tuple(block for block in said.content if isinstance(block, Image))
            text = said.text.removeprefix("[quire] ") if said.origin == "quire" else said.text
            yield MessagePart(_SPEAKERS[said.origin], text, images)
        case entries.Said(message=AssistantMessage() as reply):
            yield from _reply(reply, before, evicted)
        case entries.Evicted(evicted=items):
            counts = Counter(item.reason for item in items)
            reasons = ", ".join(f"{count} {reason}" for reason, count in counts.items())
            text = f"Evicted {counted(len(items), 'item')} ({reasons}): {_sizes(entry)}"
            yield CompactionPart(entry.id, "eviction", before.step, text)
        case entries.Summarised(summary=summary):
            text = f"{'Summarised' if summary else 'Cut'} the history: {_sizes(entry)}"
            yield CompactionPart(entry.id, "summary", before.step, text, summary)
        case _ if remark := remark_on(entry, before):
            yield remark


def _reply(reply: AssistantMessage, before: WorkingSet, evicted: str | None) -> Iterator[Part]:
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
    if reply.stop in _CUT_SHORT:
        yield RemarkPart(_CUT_SHORT[reply.stop], "doubtful")


def _sizes(entry: entries.Evicted | entries.Summarised) -> str:
    return f"{entry.tokens_before:,} → {entry.tokens_after:,} tokens"
