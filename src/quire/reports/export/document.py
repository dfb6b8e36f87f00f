"""The format-independent content of an export, built from a ledger. All its text is untrusted."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import TypeGuard, assert_never

from msgspec.structs import replace

from quire.context.working_set import WorkingSet
from quire.core.effects import Calls, Runs, Unknown
from quire.core.errors import QuireError
from quire.core.messages import AssistantMessage, Image, Text, Thinking, ToolCall, UserMessage
from quire.core.records import Record, map_strings
from quire.core.text import format_count, format_list, one_line
from quire.core.work import ParentSpan
from quire.ledger import entries
from quire.ledger.overview import SessionOverview, build_overview, split_attachments
from quire.ledger.reader import LedgerReader
from quire.receipts.index import read_receipt, receipt_path
from quire.reports.export.command_changes import CommandChanges, read_command_changes
from quire.reports.export.parts import (
    CallPart,
    CheckPart,
    CompactionPart,
    MessagePart,
    Part,
    RemarkPart,
    ReplyPart,
    StepPart,
    ThoughtPart,
)
from quire.reports.export.safe_markdown import plain_title
from quire.reports.transcript import describe_entry, token_change
from quire.settings.paths import Paths
from quire.workspace.secrets.redactor import Redactor

SIGNATURE = "<!-- A session exported by Quire -->"
"""The first line of every export, by which a later one knows that it may replace it."""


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


def build_document(
    ledger: LedgerReader, paths: Paths, redactor: Redactor, *, command_diffs: bool
) -> SessionExport:
    """Build the redacted export of the active branch, with what was evicted or summarised."""
    session = build_overview(ledger)
    branch = list(ledger.branch())
    parts: list[Part] = [RemarkPart(warning, "doubtful") for warning in ledger.warnings]
    parts += _branch_parts(branch, WorkingSet(ledger.header.cwd), paths)
    if command_diffs:
        spans = {e.span for e in branch if _is_command(e) and e.span}
        changes = read_command_changes(paths, spans, redactor) if spans else {}
        parts = list(_with_changes(parts, changes, _unshown_changes(branch, changes)))
    title = one_line(plain_title(redactor(session.task)), 160) or f"Session {session.id}"
    return map_strings(SessionExport(title, _header_facts(session), parts), redactor)


def _branch_parts(branch: list[entries.Entry], view: WorkingSet, paths: Paths) -> list[Part]:
    evictions = [entry for entry in branch if isinstance(entry, entries.Evicted)]
    evicted = {ref: why for entry in reversed(evictions) for ref, why in entry.reasons.items()}
    ended = {entry.run for entry in branch if isinstance(entry, entries.WorkerRunEnded)}
    parts: list[Part] = []
    unanswered: dict[str, tuple[int, CallPart]] = {}
    answered = None
    for entry in branch:
        match entry:
            case entries.ToolReturned(message=result):
                # A result stands alone if its call was on a damaged line, or was Quire's own.
                unknown = CallPart(entry.call_from_effects())
                at, part = unanswered.pop(result.tool_call_id, (len(parts), unknown))
                answered = at, replace(part, result=entry, evicted=evicted.get(entry.id))
                parts[at : at + 1] = [answered[1]]
            case entries.Checked():
                check = CheckPart(entry.check, entry.passed, entry.exit_code, entry.facts)
                if answered and entry.check in answered[1].call.subject:
                    at, part = answered
                    answered = at, replace(part, checks=(*part.checks, check))
                    parts[at] = answered[1]
                else:
                    parts.append(check)
            case entries.WorkerRunStarted() if entry.run not in ended:
                text = f"The worker {entry.agent} began run {entry.run}, which had not ended."
                parts.append(RemarkPart(text, "doubtful"))
            case entries.WorkerRunEnded():
                parts += _worker_parts(entry, paths)
            case _:
                for each in _entry_parts(entry, view, evicted.get(entry.id)):
                    if isinstance(each, CallPart):
                        unanswered[each.call.id] = len(parts), each
                    parts.append(each)
                    answered = None
        view.advance(entry)
    return parts


def _worker_parts(ended: entries.WorkerRunEnded, paths: Paths) -> Iterator[Part]:
    """Yield the last result of each of a worker's checks, and its outcome by its receipt."""
    for each in {check.check: check for check in ended.checks}.values():
        yield CheckPart(each.check, each.passed, None, each.facts, ended.agent)
    who = f"The worker {ended.agent} (run {ended.run})"
    try:
        receipt, _ = read_receipt(receipt_path(paths, ended.run))
    except QuireError:
        yield RemarkPart(f"{who} ended. How is unknown: its receipt cannot be read.", "doubtful")
        return
    if receipt.worker:
        order = receipt.worker.commission
        attempt = f", attempt {order.attempt + 1}" if order.attempt else ""
        who = f"The worker {ended.agent} (“{one_line(order.task, 60)}”, run {ended.run}{attempt})"
    end = receipt.worker.settlement if receipt.worker else None
    if end and end.outcome == "succeeded":
        if end.quality == "fail":
            yield RemarkPart(f"{who} finished, and its result is a failure.", "doubtful")
        else:
            yield RemarkPart(f"{who} succeeded.", "good")
        return
    outcome = end.outcome if end else receipt.outcome
    how = "" if outcome == "failed" else f" ({outcome.replace('_', ' ')})"
    reason = (end and (end.detail or end.code)) or receipt.reason or "no reason was recorded"
    if outcome == "canceled":
        yield RemarkPart(f"{who} was cancelled: {reason}", "doubtful")
    else:
        yield RemarkPart(f"{who} failed{how}: {reason}", "bad")


def _is_command(entry: entries.Entry) -> TypeGuard[entries.ToolReturned]:
    """Tell whether an entry is the result of a call that ran, and could change any file."""
    if not isinstance(entry, entries.ToolReturned) or entry.outcome == "blocked":
        return False
    return any(isinstance(effect, Runs | Calls | Unknown) for effect in entry.effects)


def _unshown_changes(
    branch: list[entries.Entry], changes: dict[ParentSpan, CommandChanges]
) -> dict[str, str]:
    """Return a note for each turn whose commands' changes are not known, by its first command."""
    notes = {}
    first = None
    for entry in branch:
        if _is_command(entry) and entry.span not in changes and not first:
            first = entry
            why = "undo's copies have been pruned" if entry.span else "the session has no record"
            notes[first.id] = f"What this turn's commands changed is not shown: {why}."
        elif isinstance(entry, entries.TurnClosed | entries.TurnOpened) and first:
            if isinstance(entry, entries.TurnClosed) and entry.changed:
                notes[first.id] += f" The turn changed {format_list(entry.changed, 10)}."
            elif isinstance(entry, entries.TurnClosed):
                del notes[first.id]
            first = None
    return notes


def _with_changes(
    parts: list[Part], changes: dict[ParentSpan, CommandChanges], notes: dict[str, str]
) -> Iterator[Part]:
    for part in parts:
        if not (isinstance(part, CallPart) and (result := part.result)):
            yield part
        elif result.span and result.span in changes:
            yield replace(part, changes=changes[result.span])
        else:
            yield part
            if result.id in notes:
                yield RemarkPart(notes[result.id], "doubtful")


def _header_facts(session: SessionOverview) -> dict[str, str]:
    """Return the header's lines, without what is unknown, such as tokens that nobody counted."""
    usage = session.usage
    estimate = " (estimated)" if usage.estimated else ""
    facts = {
        "Project": session.cwd,
        "Model": session.model,
        "Session": f"{session.id}, {format_count(session.turns, 'turn')}",
        "Forked from": session.parent_session,
        "Last turn": session.turns and (session.status or "unfinished"),
        "Started": _local_time(session.created_at),
        "Updated": _local_time(session.updated_at),
        "Tokens": usage.prompt and f"{usage.prompt:,} in, {usage.output:,} out{estimate}",
        "Cache rate": usage.prompt and not estimate and f"{usage.cache_read / usage.prompt:.0%}",
        "Cost": usage.cost_usd is not None and f"${usage.cost_usd:,.4f}{estimate}",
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
            text, files = split_attachments(said)
            text = text.removeprefix("[quire] ") if said.origin == "quire" else text
            yield MessagePart(_SPEAKERS[said.origin], text, images, files)
        case entries.MessageEntry(message=AssistantMessage() as reply):
            yield from _reply_parts(reply, before, evicted)
        case entries.Evicted(evicted=items):
            counts = Counter(item.reason for item in items)
            reasons = ", ".join(f"{count} {reason}" for reason, count in counts.items())
            text = (
                f"Evicted {entry.extent}{reasons and f' ({reasons})'}: {token_change(entry, '→')}"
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
    estimated = count <= 0 or bool(reply.usage and reply.usage.estimated)
    yield StepPart(before.step + 1, count if count > 0 else before.tokens, estimated, window)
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
            | entries.Checked()
            | entries.WorkerRunStarted()
            | entries.WorkerRunEnded()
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
