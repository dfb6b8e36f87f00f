"""The report on a session's working set, for `/context` and `quire context working-set`."""

from collections import Counter

from quire.context.access import LAST_LINE, relative_path
from quire.context.path_index import PathIndex
from quire.context.tokens import prompt_tokens
from quire.context.units import Unit
from quire.context.working_set import WorkingSet
from quire.core.messages import AssistantMessage
from quire.core.records import Record
from quire.core.text import format_count
from quire.ledger import entries
from quire.ledger.reader import LedgerReader
from quire.settings.schema import WorkingSetSettings

_COLD_REASONS: dict[entries.ColdReason, str] = {
    "working_set_evict": "working-set eviction",
    "compaction": "a summary",
    "model_change": "another model",
    "prompt_change": "other tools or system text",
    "branch": "another branch",
}


class MessageRow(Record, frozen=True):
    """One message of the next request. `evicted` gives the reason."""

    ref: str
    what: str
    tokens: int
    evicted: str | None


class PathRow(Record, frozen=True):
    """One row of the path index. `lines` is None for a change, or if they are not known."""

    path: str
    ref: str
    action: str
    lines: tuple[int, int | None] | None


class ContextReport(Record, frozen=True):
    """Figures on the active branch of a session. `churn` is recalls for each evicted item."""

    session_id: str
    window: int | None
    tokens: int
    fixed_tokens: int
    events: int
    last_event_policy: str | None
    evicted_items: int
    evicted_tokens: int
    summaries: int
    recallable: int
    recalls: int
    churn: float | None
    cache_verdicts: dict[str, int]
    last_cache: entries.PromptCache | None
    last_cold: entries.PromptCache | None
    """The verdict on the latest request, other than the first, that mostly missed the cache."""
    last_change: tuple[int, int] | None
    """The tokens before and after the latest eviction or summary."""
    items: list[MessageRow]
    paths: list[PathRow]


def context_report(ledger: LedgerReader) -> ContextReport:
    view = WorkingSet(ledger.header.cwd)
    counts = Counter[str]()
    verdicts = Counter[str]()
    policy: str | None = None
    cache: entries.PromptCache | None = None
    cold: entries.PromptCache | None = None
    change: tuple[int, int] | None = None
    for entry in ledger.branch():
        view.advance(entry)
        if isinstance(entry, entries.Evicted | entries.Summarised):
            change = entry.tokens_before, entry.tokens_after
        match entry:
            case entries.Evicted():
                items = len(entry.evicted) + sum(each.steps for each in entry.timelines)
                counts.update(events=1, items=items, tokens=entry.tokens_freed)
                policy = entry.policy_id
            case entries.Summarised():
                counts["summaries"] += 1
            case entries.Recalled():
                counts["recalls"] += 1
            case entries.MessageEntry(prompt_cache=entries.PromptCache() as current):
                missed = current.backend_verdict == "cold" or current.expected_cold_reasons
                cold = current if cache and missed else cold
                cache = current
                verdicts[cache.backend_verdict] += 1
    return ContextReport(
        session_id=ledger.header.id,
        window=view.model.window if view.model else None,
        tokens=view.tokens,
        fixed_tokens=prompt_tokens(view.prompt),
        events=counts["events"],
        last_event_policy=policy,
        evicted_items=counts["items"],
        evicted_tokens=counts["tokens"],
        summaries=counts["summaries"],
        recallable=len(view.absent),
        recalls=counts["recalls"],
        churn=round(counts["recalls"] / counts["items"], 3) if counts["items"] else None,
        cache_verdicts=dict(verdicts),
        last_cache=cache,
        last_cold=cold,
        last_change=change,
        items=[_message_row(unit, view) for unit in view.units],
        paths=_path_rows(view),
    )


def working_set_rows(figures: ContextReport, settings: WorkingSetSettings) -> list[list[str]]:
    """Return rows of a label and its text on the policy and what it has done."""
    policy: str = settings.policy if settings.enabled else "disabled"
    if figures.last_event_policy is None:
        policy += " · no events yet"
    elif figures.last_event_policy != policy:
        policy += f" (last event by {figures.last_event_policy})"
    evicted = f"{format_count(figures.evicted_items, 'item')}, {figures.evicted_tokens:,} tokens"
    cache = ", ".join(f"{count} {verdict}" for verdict, count in figures.cache_verdicts.items())
    rows = [
        ["policy", policy],
        ["evicted", f"{evicted}, in {format_count(figures.events, 'event')}"],
        ["summaries", str(figures.summaries)],
        [
            "recalls",
            f"{figures.recalls}, churn {figures.churn or 0:g}; {figures.recallable} recallable",
        ],
        ["cache", cache or "not reported"],
    ]
    if figures.last_change:
        rows.append(["last compaction", "{:,} to {:,} tokens".format(*figures.last_change)])
    if cold := figures.last_cold:
        why = ", ".join(map(_COLD_REASONS.__getitem__, cold.expected_cold_reasons))
        unexplained = "the prompt had only grown, so the server dropped its cache or reports none"
        rows.append(["last cold turn", f"{why} (expected)" if why else unexplained])
    return rows


def _message_row(unit: Unit, view: WorkingSet) -> MessageRow:
    if unit.call:
        reason = view.absent[unit.ref].reason if unit.evicted else None
        return MessageRow(unit.ref, unit.call.summary, unit.tokens, reason)
    if isinstance(unit.message, AssistantMessage):
        return MessageRow(
            unit.ref, "reply", unit.tokens, "thinking_turn_closed" if unit.evicted else None
        )
    is_summary = view.summary is not None and unit.ref == view.summary.id
    note = "summary" if is_summary else "timeline" if unit.timeline else "note"
    what = "user" if unit.is_from_user else note
    return MessageRow(unit.ref, what, unit.tokens, None)


def _path_rows(view: WorkingSet) -> list[PathRow]:
    rows = []
    for path, units in sorted(PathIndex(view.units, deep=True).by_path.items()):
        for unit in units:
            lines = next((each.lines for each in unit.access.views if each.path == path), None)
            action = "write" if path in unit.access.writes else "read" if lines else "search"
            shown = lines and (lines[0], None if lines[1] == LAST_LINE else lines[1])
            failed = " (failed)" if unit.outcome != "ok" else ""
            rows.append(PathRow(relative_path(view.root, path), unit.ref, action + failed, shown))
    return rows
