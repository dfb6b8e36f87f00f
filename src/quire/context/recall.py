"""Recall of messages that have left the working set: by ref, by path or by their words."""

import heapq
from collections import deque
from collections.abc import Iterator
from itertools import takewhile
from typing import Literal

from quire.context.access import PathAccess, absolute_path
from quire.context.units import Unit, ref_rows
from quire.context.working_set import WorkingSet
from quire.core.errors import ToolError
from quire.core.messages import AssistantMessage, Block, Image, Text, ToolCall, UserMessage
from quire.core.records import Record, strings_in, to_json
from quire.core.text import one_line
from quire.ledger.entries import Entry, MessageEntry, Summarised, ToolReturned
from quire.ledger.reader import LedgerReader

RecallFailure = Literal["invalid_ref", "not_on_active_path", "not_evicted"]

_MAX_STEP_ENTRIES = 200


class RecallError(ToolError):
    """The error for a ref that cannot be recalled. Its message starts with `failure`."""

    def __init__(self, failure: RecallFailure, message: str) -> None:
        super().__init__(f"{failure}: {message}")


def recall(view: WorkingSet, ledger: LedgerReader, ref: str) -> tuple[Block, ...]:
    """Return a body exactly as it was first sent, or raise `RecallError`."""
    if ref in view.absent:
        (entry,) = ledger.entries([ref])
        return _body(entry)
    if not ref or any(char.isspace() for char in ref):
        raise RecallError("invalid_ref", f"a ref is one word, from a marker.{_advice(view, ref)}")
    if ref not in ledger.locations or all(ref != each for each, _ in ledger.locations_back()):
        raise RecallError("not_on_active_path", f"{ref} is not on this branch.{_advice(view, ref)}")
    is_thought = any(u.ref == ref and u.call is None and u.evicted for u in view.units)
    state = "is reasoning, which cannot be recalled" if is_thought else "has not been evicted"
    raise RecallError("not_evicted", f"{ref} {state}.{_advice(view, ref)}")


class RecalledFile(Record, frozen=True):
    """A file as a call showed or left it: the time, and its fingerprint if that was taken."""

    path: str
    at: str
    fingerprint: str | None
    was_shown: bool
    """It existed then. A call that changed a file may have deleted it."""


def files_behind(view: WorkingSet, ledger: LedgerReader, ref: str) -> Iterator[RecalledFile]:
    """Yield the files that a result showed or changed, or that a reply's calls changed."""
    # A reply's results follow it closely, so only the entries from there back are read.
    later = deque(takewhile(ref.__ne__, (i for i, _ in ledger.locations_back())), _MAX_STEP_ENTRIES)
    has_passed = False
    for entry, calls, reply in _entries_with_calls(ledger, later[0] if later else None):
        has_passed |= entry.id == ref
        if isinstance(entry, ToolReturned) and entry.outcome == "ok" and ref in (entry.id, reply):
            if ref == entry.id and (original := _recalled_ref(calls)) in view.absent:
                yield from files_behind(view, ledger, original)
            access = _access(view, calls)
            shown = [each.path for each in access.views if each.lines and ref == entry.id]
            hashes = entry.hashes if ref == entry.id or access.writes else {}
            named = list(dict.fromkeys((*shown, *access.writes)))
            if len(named) == len(hashes) == 1:  # the project may have moved since
                hashes = dict(zip(named, hashes.values(), strict=True))
            for path in hashes or named:
                yield RecalledFile(path, entry.at, hashes.get(path), path in shown)
        if has_passed:
            return


def _recalled_ref(calls: list[ToolCall]) -> str:
    """Return the ref of which a result is a copy, if its call was a recall."""
    recalls = (c for c in calls if c.name == "context" and c.arguments.get("scope") == "recall")
    return next((str(call.arguments.get("ref")) for call in recalls), "")


def find_evicted(
    view: WorkingSet, ledger: LedgerReader, path: str, query: str, limit: int
) -> list[str]:
    """List the evicted messages that touched `path` and hold all words of `query`, best first."""
    best: list[tuple[int, int, str]] = []
    count = 0
    for match in _matches(view, ledger, path, query.casefold()):
        count += 1
        (heapq.heappush if len(best) < limit else heapq.heappushpop)(best, match)
    more = [f"and {count - limit} more"] if count > limit else []
    return [row for *_, row in sorted(best, reverse=True)] + more


def _matches(
    view: WorkingSet, ledger: LedgerReader, path: str, query: str
) -> Iterator[tuple[int, int, str]]:
    """Yield the score, the recency and the row of each evicted message that matches."""
    wanted = absolute_path(view.root, path) + "/"
    words = query.split()

    def score(line: str) -> int:
        folded = line.casefold()
        return sum(word in folded for word in words) + (query in folded)

    for age, (entry, calls, _) in enumerate(_entries_with_calls(ledger)):
        is_result = isinstance(entry, ToolReturned)
        if path:
            access = _access(view, calls)
            paths = access.paths if is_result else access.writes
            if not any(f"{p}/".startswith(wanted) or p.endswith(f"/{path}") for p in paths):
                continue
        # A call that a result's label gives in whole is found under that result.
        text = UserMessage(_body(entry)).text if is_result else _bulk_of(entry)
        is_match = score("\n".join([*(call.summary for call in calls), text])) >= len(words)
        is_match &= bool(text) or is_result
        # Whether it has left is asked last, since the answer may be on disk.
        if is_match and (absent := view.absent.get(entry.id)):
            best = max(text.split("\n"), key=score)
            at = max(0, best.casefold().find(words[0]) - 60) if words else 0
            row = f"{entry.id} ({absent.label}; {absent.reason}): {one_line(best[at:], 160)}"
            yield score(best), -age, row


def _entries_with_calls(
    ledger: LedgerReader, leaf: str | None = None
) -> Iterator[tuple[Entry, list[ToolCall], str | None]]:
    """Yield each entry that can leave, newest first, with the calls that it makes or answers.

    A result also has the ref of its reply.
    """
    results: list[ToolReturned] = []
    for entry in ledger.branch_back(leaf):
        match entry:
            case ToolReturned():
                results.append(entry)
            case MessageEntry(message=AssistantMessage(calls=calls)):
                for each in results:
                    yield each, [c for c in calls if c.id == each.message.tool_call_id], entry.id
                results = []
                yield entry, calls, None
            case MessageEntry() | Summarised():
                yield entry, [], None


def _access(view: WorkingSet, calls: list[ToolCall]) -> PathAccess:
    each = [Unit("", UserMessage(()), 0, 0, view.root, call).access for call in calls]
    return PathAccess(sum((a.views for a in each), ()), sum((a.writes for a in each), ()))


def _body(entry: Entry) -> tuple[Block, ...]:
    if isinstance(entry, Summarised):
        return (Text(entry.checkpoint),)
    assert isinstance(entry, MessageEntry | ToolReturned)
    return tuple(
        Text(_call_text(block)) if isinstance(block, ToolCall) else block
        for block in entry.message.content
        if isinstance(block, Text | Image | ToolCall)
    )


def _bulk_of(entry: Entry) -> str:
    """Return a message's text, without the calls that say no more than their own summaries."""
    if not (isinstance(entry, MessageEntry) and isinstance(entry.message, AssistantMessage)):
        return UserMessage(_body(entry)).text
    calls = entry.message.calls
    long = (c for c in calls if any(text not in c.summary for text in strings_in(c.arguments)))
    return "\n".join(filter(None, (entry.message.text, *map(_call_text, long))))


def _call_text(call: ToolCall) -> str:
    """Lay out a call with each string as it was, unescaped, under the name of its argument."""
    return "\n".join([f"You called {call.name}.", *_argument_lines("", call.arguments)])


def _argument_lines(name: str, value: object) -> Iterator[str]:
    if isinstance(value, dict) and (value or not name):
        for key, each in value.items():
            yield from _argument_lines(f"{name}.{key}" if name else key, each)
    elif isinstance(value, list) and value:
        for number, each in enumerate(value):
            yield from _argument_lines(f"{name}[{number}]", each)
    else:
        text = value if isinstance(value, str) else to_json(value).decode()
        yield f"--- {name}:\n{text}" if "\n" in text else f"--- {name}: {text}"


def _advice(view: WorkingSet, ref: str) -> str:
    from difflib import get_close_matches

    if not view.absent_call_count:
        return " Nothing has been evicted."
    nearest = get_close_matches(ref.strip()[:64], view.absent, n=1)
    offer = f" The nearest ref is {nearest[0]}." if nearest else ""
    rows = ref_rows(view.absent_calls(), view.absent_call_count)
    return "\n".join([f"{offer} These can be recalled:", *rows])
