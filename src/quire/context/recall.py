"""Recall of messages that have left the working set: by ref, by path or by their words."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice, takewhile
from typing import Literal

from quire.context.access import PathAccess, absolute_path
from quire.context.units import Unit, ref_rows
from quire.context.working_set import WorkingSet
from quire.core.errors import ToolError
from quire.core.messages import AssistantMessage, Block, Image, Text, ToolCall, UserMessage
from quire.core.records import Record, strings_in, to_json
from quire.core.text import one_line
from quire.ledger.entries import Branched, Entry, MessageEntry, Summarised, ToolReturned
from quire.ledger.reader import LedgerReader

RecallFailure = Literal["invalid_ref", "not_on_active_path", "not_evicted"]

_MAX_STEP_ENTRIES = 200
_MAX_RANKED = 60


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
    """List the evicted messages that touched `path` and hold all words of `query`, best first.

    If there are many, only the newest are ranked, with any older ones that hold the very phrase.
    """
    query = query.casefold()
    words = query.split()

    def score(folded: str) -> int:
        return sum(word in folded for word in words) + (query in folded)

    def best_score(folded: str) -> int:
        if query in folded and "\n" not in query:
            return len(words) + 1
        fullest = lines = folded.split("\n")
        for word in words:
            fullest = [line for line in fullest if word in line]
        return len(words) if fullest else max(map(score, lines))

    def row(ref: str, text: str) -> str:
        absent = view.absent[ref]
        line = max(text.strip().split("\n"), key=lambda each: score(each.casefold()))
        at = max(0, line.casefold().find(words[0]) - 60) if words else 0
        return f"{ref} ({absent.label}; {absent.reason}): {one_line(line[at:], 160)}"

    most = max(limit + 1, _MAX_RANKED)
    found = dict(islice(_matches(view, ledger, path, words), most))
    is_all = len(found) < most
    scores = {ref: best_score(text.casefold()) for ref, text in found.items()}
    lacking = limit - sum(each > len(words) for each in scores.values())
    if not is_all and lacking > 0:
        phrase = to_json(query).decode()[1:-1]
        older = (m for m in _matches(view, ledger, path, [query], phrase) if m[0] not in found)
        for ref, text in islice(older, lacking):
            found[ref] = text
            scores[ref] = best_score(text.casefold())
    best = sorted(found, key=lambda ref: -scores[ref])[:limit]
    rest = len(found) - len(best)
    more = [f"and {'' if is_all else 'at least '}{rest} more"] if rest else []
    return [row(ref, found[ref]) for ref in best] + more


def _matches(
    view: WorkingSet, ledger: LedgerReader, path: str, words: list[str], json_text: str = ""
) -> Iterator[tuple[str, str]]:
    """Yield the ref and the text of each evicted message that matches, newest first.

    Steps whose JSON lacks `json_text` may be passed over.
    """
    wanted = absolute_path(view.root, path) + "/"
    stored = [json_text, *_stored_parts(" ".join(words), "")]
    stored += _stored_parts(wanted.split("/")[-2], view.root) if path else []
    stretches = (list(_with_calls(ledger, each)) for each in ledger.stretches_with(stored))
    for entry, calls in chain.from_iterable(map(reversed, stretches)):
        is_result = isinstance(entry, ToolReturned)
        # A call that a result's label gives in whole is found under that result.
        text = UserMessage(_body(entry)).text if is_result else _bulk_of(entry)
        if not (text or is_result):
            continue
        folded = "\n".join([*(call.summary for call in calls), text]).casefold()
        if not all(word in folded for word in words):
            continue
        if path:
            access = _access(view, calls)
            paths = access.paths if is_result else access.writes
            if not any(f"{p}/".startswith(wanted) or p.endswith(f"/{path}") for p in paths):
                continue
        # This is asked last, since the answer may be on disk. Only this branch has any that left.
        if entry.id in view.absent:
            yield entry.id, text


def _stored_parts(text: str, implied: str) -> list[str]:
    """Return the parts of a text that the JSON of a step must hold, for the step to match it.

    Punctuation may be escaped there. What is `implied`, and the words and list indexes with which
    a call is laid out, may be missing.
    """
    unstored = f"{implied} you called none".casefold()
    parts = re.findall(r"\w+", text.casefold())
    return [p for p in parts if p not in unstored and not (p.isdecimal() and len(p) < 4)]


def _with_calls(
    ledger: LedgerReader, stretch: list[Entry]
) -> Iterator[tuple[Entry, list[ToolCall]]]:
    """Yield each entry of a stretch that can leave, with the calls that it makes or answers."""
    calls: list[ToolCall] = []
    for entry in stretch:
        match entry:
            case ToolReturned():
                yield entry, [call for call in calls if call.id == entry.message.tool_call_id]
            case MessageEntry(message=AssistantMessage(calls=calls)):
                yield entry, calls
            case MessageEntry() | Summarised():
                yield entry, []
            case Branched() if entry.id in ledger.locations:
                earlier = ledger.branch_back(entry.id)
                messages = (each.message for each in earlier if isinstance(each, MessageEntry))
                calls = next((m.calls for m in messages if isinstance(m, AssistantMessage)), [])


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
