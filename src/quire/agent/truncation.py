"""Truncating results to their share of a step's output budget, and saying how to get the rest."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from quire.context.tokens import BYTES_PER_TOKEN
from quire.core.records import Record
from quire.core.text import (
    CUT_MARK,
    MB,
    byte_length,
    clip_line,
    format_size,
    line_count,
    repair_unicode,
)
from quire.core.tool import ResultExtent, Tool, ToolResult
from quire.settings.schema import Guardrails
from quire.workspace.files import store_blob
from quire.workspace.lines import MAX_LINE_LENGTH, MAX_LINES

MAX_OFFLOAD = 10 * MB

_CALL_SHARE = 0.15
_STEP_SHARE = 0.30
_LEAST = 256
_CLOSING_LINES = 1_024


class OutputBudget(Record, frozen=True):
    """The bytes that the results of one `step` may show together, and that one `call` may."""

    step: int
    call: int


def output_budget(guardrails: Guardrails, window: int) -> OutputBudget:
    window_bytes = window * BYTES_PER_TOKEN
    step = min(guardrails.observation_turn_budget_bytes, window_bytes * _STEP_SHARE)
    call = min(guardrails.read_max_bytes, window_bytes * _CALL_SHARE, step)
    return OutputBudget(max(_LEAST, int(step)), max(_LEAST, int(call)))


class _Shown(Record, frozen=True):
    text: str
    lines: int
    cut: bool


def truncate_result(result: ToolResult, tool: Tool, limit: int, blobs: Path) -> ToolResult:
    """Cut a result to `limit` bytes, save the whole of it, and end it with a line that says so."""
    limit = max(limit, _LEAST)
    whole = repair_unicode(result.text)
    lines = line_count(whole)
    extent = result.extent or ResultExtent("lines", lines, lines)
    shown = _Shown(whole, lines, cut=False)
    if not result.is_truncated or byte_length(whole) > limit + _CLOSING_LINES:
        shown = _cut(whole, lines, limit, "end" if extent.from_end else tool.keep)
    offload = None
    if shown.cut:
        extent = replace(extent, shown=extent.shown * shown.lines // lines)
        if extent.offset:
            extent = replace(extent, next=f"offset={extent.offset + extent.shown}")
        elif not extent.from_end:
            offload = _offload(whole, blobs)
    size, total = byte_length(shown.text), extent.total_bytes or byte_length(whole)
    truncated = shown.cut or extent.open_ended or extent.shown < extent.total
    observation: dict[str, Any] = {
        "tool": tool.name,
        "unit": extent.unit,
        "shownCount": extent.shown,
        "totalCount": extent.total,
        "shownBytes": size,
        "totalBytes": total,
        "truncated": truncated,
        "format": "text",
    }
    optional = {"next": extent.next, "offloadPath": offload, "column": extent.column}
    observation |= {key: value for key, value in optional.items() if value}
    text = shown.text
    advice = _long_line_advice(text, extent)
    if truncated or advice:
        count = (
            f"{extent.shown}/{extent.total}{'+' if extent.open_ended else ''} {extent.unit} shown"
        )
        sizes = f" ({format_size(size)} of {format_size(total)})" if size < total else ""
        parts = [
            count + sizes,
            advice,
            offload and f"full: {offload}",
            extent.next and f"next: {extent.next}",
        ]
        text = text.removesuffix("\n") + f"\n[{tool.name}: {' | '.join(filter(None, parts))}]"
    return replace(result, text=text, details={**result.details, "observation": observation})


def _long_line_advice(text: str, extent: ResultExtent) -> str | None:
    """Say how to get the first shortened line of a page of a file."""
    if not (extent.offset or extent.from_end) or not (mark := CUT_MARK.search(text)):
        return None
    first = extent.offset or extent.total - extent.shown + 1
    is_numbered = extent.offset or not extent.open_ended
    line = first + text.count("\n", 0, mark.start()) if is_numbered else "LINE"
    return f'to see a shortened line whole: offset={line}, options={{"column":1}}'


def _cut(text: str, count: int, limit: int, keep: Literal["start", "end", "ends"]) -> _Shown:
    if byte_length(text) <= limit and count <= MAX_LINES:
        short = keep != "ends" or max(map(len, text.split("\n"))) <= MAX_LINE_LENGTH
        if short:
            return _Shown(text, count, cut=False)
    if keep == "end":
        kept = _take_fitting(text.removesuffix("\n").split("\n")[::-1][:MAX_LINES], limit)[::-1]
        return _Shown("\n".join(kept), len(kept), cut=True)
    start = text.removesuffix("\n").split("\n", MAX_LINES)[:MAX_LINES]
    if keep == "start":
        kept = _take_fitting(start, limit)
        return _Shown("\n".join(kept), len(kept), cut=True)
    # The first error and the final verdict are both worth seeing, the verdict more so.
    first = _take_fitting(start[: MAX_LINES // 4], limit // 4)
    room = min(count - len(first), MAX_LINES - len(first) - 1)
    last = _take_fitting(text.rsplit("\n", room)[:0:-1], limit - limit // 4 - 40)[::-1]
    gap = ["[…]"] if len(first) + len(last) < count else []
    return _Shown("\n".join([*first, *gap, *last]), len(first) + len(last), cut=True)


def _take_fitting(lines: Iterable[str], room: int) -> list[str]:
    """Take lines while they fit. Each is short enough that the first always does."""
    kept: list[str] = []
    width = min(MAX_LINE_LENGTH, room - 1)
    for line in lines:
        clipped = clip_line(line, width if line.isascii() else min(width, room // 4))
        if (room := room - byte_length(clipped) - 1) < 0:
            break
        kept.append(clipped)
    return kept


def _offload(text: str, blobs: Path) -> str | None:
    try:
        return str(store_blob(blobs, text.encode()[:MAX_OFFLOAD], ".txt"))
    except OSError:  # on a full disk, the part that is shown is still worth having
        return None


class PendingResult(Record, frozen=True):
    """The result of a call that has ended, before it is recorded.

    `need` is how many bytes of it count against the budget. `shorten` gives it in fewer.
    """

    result: ToolResult
    need: int
    shorten: Callable[[int], ToolResult]
    record: Callable[[ToolResult], None]


class StepResults:
    """Records each result as soon as it is sure to fit, and the rest when the step ends."""

    def __init__(self, budget: OutputBudget, calls: int) -> None:
        self.call_limit = budget.call
        self.recorded: list[ToolResult] = []
        self._total = budget.step
        self._calls = calls
        self._needs: list[int] = []
        self._waiting: list[PendingResult] = []

    def add(self, pending: PendingResult) -> None:
        self._needs.append(pending.need)
        self._waiting = [_without_stale_hashes(pending.result, each) for each in self._waiting]
        self._waiting.append(pending)
        unknown = [self.call_limit] * (self._calls - len(self._needs))
        share = fair_share(self._total, [*self._needs, *unknown])
        fitting = [each for each in self._waiting if each.need <= share]
        self._waiting = [each for each in self._waiting if each.need > share]
        for each in fitting:
            self._record(each, each.result)

    def close(self) -> None:
        """Cut the results that are left to their share, and record them."""
        share = fair_share(self._total, self._needs)
        while self._waiting:
            each = self._waiting.pop(0)
            result = each.result if each.need <= share else each.shorten(share)
            self._record(each, replace(result, hashes=each.result.hashes))

    def _record(self, pending: PendingResult, result: ToolResult) -> None:
        pending.record(result)
        self.recorded.append(result)


def fair_share(total: int, needs: Sequence[int]) -> int:
    """Return the most that one may take, when what the small ones leave goes to the others."""
    for served, need in enumerate(sorted(needs)):
        share = total // (len(needs) - served)
        if need > share:
            return share
        total -= need
    return max(needs, default=0)


def _without_stale_hashes(newer: ToolResult, older: PendingResult) -> PendingResult:
    """Keep a result that is recorded late from bringing back an old version of a file."""
    hashes = {
        path: digest
        for path, digest in older.result.hashes.items()
        if newer.hashes.get(path, digest) == digest
    }
    return replace(older, result=replace(older.result, hashes=hashes))
