"""Recall of messages that have left the working set: by ref, by path or by their words."""

import heapq
from collections.abc import Iterator
from typing import Literal

from quire.context.access import ALL_LINES, Lines, absolute_path
from quire.context.units import Unit, ref_rows
from quire.context.working_set import WorkingSet
from quire.core.errors import ToolError
from quire.core.messages import AssistantMessage, Block, Image, Text, ToolCall, UserMessage
from quire.core.patch_calls import expand_patch_call
from quire.core.records import to_json
from quire.core.text import one_line
from quire.core.tool import VisibleText
from quire.ledger.entries import Entry, MessageEntry, Summarised, ToolReturned
from quire.ledger.reader import LedgerReader

RecallFailure = Literal["invalid_ref", "not_on_active_path", "not_evicted"]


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


def lines_in_view(view: WorkingSet, path: str) -> list[Lines]:
    """Return the ranges of a file that the model can see as they now are, read or written."""
    ranges: list[Lines] = []
    version = None
    for unit in view.units:
        if unit.call is None or unit.outcome != "ok":
            continue
        is_edit = unit.call.name in ("edit", "apply_patch")
        if (seen := unit.hashes.get(path, version)) != version and not is_edit:
            ranges = []  # they were of another version
        version = seen
        if path in unit.hashes and _writes_whole(unit.call, unit.root, path):
            ranges.append(ALL_LINES)
        elif unit.call.name == "bash" and unit.observation.get("truncated"):
            continue  # the command names lines that its output does not show
        elif not unit.evicted and (path in unit.hashes or path in unit.access.paths):
            views = unit.access.views  # a read through a link names another path
            ranges += (v.lines for v in views if v.lines and (v.path == path or unit.hashes))
    return sorted(ranges)


def visible_text(view: WorkingSet, path: str) -> VisibleText:
    """Return the text in view, with the reads of one file set apart."""
    visible = VisibleText([], [], [], [])
    for unit in view.units:
        text = unit.message.text
        if isinstance(unit.message, AssistantMessage):
            visible.others.extend(_strings_in([call.arguments for call in unit.message.calls]))
        elif unit.is_from_user:
            visible.others.append(text)
        elif not unit.evicted:
            visible.outputs.append(text)
            if unit.call and unit.call.name == "read" and path in unit.hashes:
                visible.reads.append(text)
                if column := unit.observation.get("column"):
                    visible.line_parts.append((column, text.partition("\n")[0]))
    return visible


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(each)


def _writes_whole(call: ToolCall, root: str, path: str) -> bool:
    added = (each.arguments["path"] for each in expand_patch_call(call) if each.name == "write")
    return call.name == "write" or any(absolute_path(root, each) == path for each in added)


def _matches(
    view: WorkingSet, ledger: LedgerReader, path: str, query: str
) -> Iterator[tuple[int, int, str]]:
    """Yield the score, the recency and the row of each evicted message that matches."""
    wanted = absolute_path(view.root, path) + "/"
    words = query.split()

    def score(line: str) -> int:
        folded = line.casefold()
        return sum(word in folded for word in words) + (query in folded)

    for age, (entry, call) in enumerate(_entries_with_calls(ledger)):
        if path:
            paths = Unit(entry.id, UserMessage(()), 0, 0, view.root, call).access.paths
            if not any(f"{p}/".startswith(wanted) or p.endswith(f"/{path}") for p in paths):
                continue
        text = UserMessage(_body(entry)).text
        is_match = score(f"{call.summary}\n{text}" if call else text) >= len(words)
        # Whether it has left is asked last, since the answer may be on disk.
        if is_match and (absent := view.absent.get(entry.id)):
            best = max(text.split("\n"), key=score)
            at = max(0, best.casefold().find(words[0]) - 60) if words else 0
            row = f"{entry.id} ({absent.label}; {absent.reason}): {one_line(best[at:], 160)}"
            yield score(best), -age, row


def _entries_with_calls(ledger: LedgerReader) -> Iterator[tuple[Entry, ToolCall | None]]:
    """Yield each entry that can leave, newest first, with the call that it answers."""
    results: list[ToolReturned] = []
    for entry in ledger.branch_back():
        match entry:
            case ToolReturned():
                results.append(entry)
            case MessageEntry(message=AssistantMessage() as reply):
                calls = {each.id: each for each in reply.calls}
                yield from ((each, calls.get(each.message.tool_call_id)) for each in results)
                results = []
                yield entry, None
            case MessageEntry() | Summarised():
                yield entry, None


def _body(entry: Entry) -> tuple[Block, ...]:
    if isinstance(entry, Summarised):
        return (Text(entry.checkpoint),)
    assert isinstance(entry, MessageEntry | ToolReturned)
    return tuple(
        Text(f"{block.name} {to_json(block.arguments).decode()}")
        if isinstance(block, ToolCall)
        else block
        for block in entry.message.content
        if isinstance(block, Text | Image | ToolCall)
    )


def _advice(view: WorkingSet, ref: str) -> str:
    from difflib import get_close_matches

    if not view.absent_call_count:
        return " Nothing has been evicted."
    nearest = get_close_matches(ref.strip()[:64], view.absent, n=1)
    offer = f" The nearest ref is {nearest[0]}." if nearest else ""
    rows = ref_rows(view.absent_calls(), view.absent_call_count)
    return "\n".join([f"{offer} These can be recalled:", *rows])
