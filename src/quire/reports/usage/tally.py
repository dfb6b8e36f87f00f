"""Counts of what the ledgers and the audit log hold for a span of time. Nothing is written."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from quire.core.errors import UsageError, error_sentence
from quire.core.messages import AssistantMessage, Usage, UserMessage
from quire.core.records import Record, timestamp
from quire.core.text import format_count
from quire.ledger.audit import AuditRecord, parse_audit_records
from quire.ledger.entries import (
    BACKGROUND_MODEL,
    Entry,
    MemorySet,
    MessageEntry,
    ModelSet,
    RequestDiscarded,
    Summarised,
    ToolReturned,
)
from quire.ledger.reader import LedgerReader
from quire.ledger.store import SessionStore
from quire.reports.usage.shapes import shape_of
from quire.settings.paths import Paths
from quire.settings.project_ids import ProjectRegistry

_TASK_PREFIX_LENGTH = 64
Warn = Callable[[str], None]


class Spending(Record, frozen=True):
    """The tokens and cost of some requests.

    Of the `requests`, the `unmeasured` have no token counts and the `unpriced` no cost. The
    counts of the `estimated` are Quire's own, in whole or in part.
    """

    usage: Usage = Usage()
    requests: int = 0
    unmeasured: int = 0
    unpriced: int = 0
    estimated: int = 0

    @classmethod
    def of(cls, usage: Usage | None) -> "Spending":
        usage = usage or Usage()
        return cls(
            usage,
            requests=1,
            unmeasured=int(not usage.prompt + usage.output),
            unpriced=int(usage.cost_usd is None),
            estimated=int(usage.estimated),
        )

    def __add__(self, other: "Spending") -> "Spending":
        return Spending(
            self.usage + other.usage,
            self.requests + other.requests,
            self.unmeasured + other.unmeasured,
            self.unpriced + other.unpriced,
            self.estimated + other.estimated,
        )


@dataclass
class UsageTally:
    """All the counts for one span of time.

    `shapes` and `tasks` give the session of each use. `working` has the shapes that did more than
    read. `sessions` and `decisions` are None if their store does not exist.
    """

    days: int
    start: str
    end: str
    sessions: set[str] | None = None
    decisions: Counter[str] | None = None
    turns: int = 0
    models: dict[str, Spending] = field(default_factory=lambda: defaultdict(Spending))
    tools: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    shapes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    working: set[str] = field(default_factory=set)
    tasks: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def covers(self, at: str) -> bool:
        return self.start <= at <= self.end


def count_usage(paths: Paths, days: int, repo: Path | None, warn: Warn) -> UsageTally:
    """Count the last `days`, in all projects or in those at or under `repo`."""
    end = datetime.now(UTC)
    start = end - timedelta(days=days)
    counts = UsageTally(days, timestamp(start), timestamp(end))
    registry = ProjectRegistry(paths.state)

    def is_under(ledger: LedgerReader, folder: Path) -> bool:
        place = registry.locate(ledger.header.cwd, ledger.header.at)
        return place is not None and place.is_relative_to(folder)

    ledgers = [
        ledger
        for ledger in _recent_ledgers(paths.sessions, start, warn)
        if repo is None or is_under(ledger, repo)
    ]
    if paths.sessions.is_dir():
        counts.sessions = set()
        seen: set[tuple[str, str]] = set()
        # The oldest goes first, so that what a fork copied is counted for the original.
        for ledger in sorted(ledgers, key=lambda each: each.header.at):
            with _skip_unreadable(warn):
                if _add_ledger(counts, ledger, seen):
                    counts.sessions.add(ledger.header.id)
            for warning in ledger.warnings:
                warn(warning)
    if paths.audit.is_dir():
        ids = {ledger.header.id for ledger in ledgers}
        records = _read_audit(paths.audit, counts, warn)
        counts.decisions = Counter(r.decision for r in records if not repo or r.session_id in ids)
    return counts


def _recent_ledgers(folder: Path, start: datetime, warn: Warn) -> Iterator[LedgerReader]:
    for path in SessionStore(folder).ledgers():
        with _skip_unreadable(warn):
            if path.stat().st_mtime >= start.timestamp():
                yield LedgerReader(path)


def _add_ledger(counts: UsageTally, ledger: LedgerReader, seen: set[tuple[str, str]]) -> bool:
    """Count a ledger's entries, and tell whether the session was used in the span.

    All branches count, since an abandoned one was paid for too.
    """
    session = ledger.header.id
    was_used = has_task = False
    models: dict[str | None, str] = {None: "unknown"}
    for entry in ledger.every_entry():
        models[entry.id] = models[ledger.locations[entry.id].parent]
        is_new = counts.covers(entry.at) and (entry.id, entry.at) not in seen
        match entry:
            case ModelSet(model=model):
                models[entry.id] = f"{model.target}/{model.name}"
            case MessageEntry(message=UserMessage(origin="user") as message):
                if is_new and not has_task:
                    counts.tasks[" ".join(message.text.split())[:_TASK_PREFIX_LENGTH]].append(
                        session
                    )
                has_task = True
        if is_new:
            seen.add((entry.id, entry.at))
            was_used |= isinstance(entry, MessageEntry | Summarised)
            _add_entry(counts, entry, session, models[entry.id])
    return was_used


def _add_entry(counts: UsageTally, entry: Entry, session: str, model: str) -> None:
    match entry:
        case MessageEntry(message=UserMessage(origin="user")):
            counts.turns += 1
        case MessageEntry(message=AssistantMessage() as reply):
            counts.models[model] += Spending.of(reply.usage)
            for command in (c.arguments.get("command") for c in reply.calls if c.name == "bash"):
                if isinstance(command, str) and (shape := shape_of(command)):
                    counts.shapes[shape.text].append(session)
                    if shape.is_worth_keeping:
                        counts.working.add(shape.text)
        case Summarised(usage=usage):
            counts.models[model] += Spending.of(usage)
        case MemorySet(usage=Usage() as usage):
            counts.models[BACKGROUND_MODEL] += Spending.of(usage)
        case RequestDiscarded(usage=usage):
            counts.models[BACKGROUND_MODEL if entry.background else model] += Spending.of(usage)
        case ToolReturned(message=message, outcome=outcome):
            counts.tools[message.tool_name][outcome] += 1


def _read_audit(folder: Path, counts: UsageTally, warn: Warn) -> Iterator[AuditRecord]:
    for path in sorted(folder.glob("????-??-??.jsonl")):
        if path.stem < counts.start[:10]:
            continue
        damaged = 0
        with _skip_unreadable(warn), path.open("rb") as file:
            for line in file:
                if (record := next(parse_audit_records([line]), None)) is None:
                    damaged += 1
                elif counts.covers(record.ts):
                    yield record
        if damaged:
            warn(f"Skipped {format_count(damaged, 'damaged line')} in {path}.")


@contextmanager
def _skip_unreadable(warn: Warn) -> Iterator[None]:
    try:
        yield
    except (UsageError, OSError) as error:
        warn(f"Skipped a file. {error_sentence(error)}")
