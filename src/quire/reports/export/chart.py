"""The geometry of the context chart, in percent of its size so that it fits any screen.

A long session has several steps to a bar, and several events to a mark.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from quire.core.records import Record
from quire.reports.export.parts import CompactionPart, Part, StepPart

_MIN_SLOTS = 12
_MAX_BARS = 120
_MAX_MARKS = 60
_MAX_TITLE_LINES = 8
_MAX_HEADROOM = 5
"""A window over this many times the largest request would flatten the bars, so it has no line."""
_MAX_LISTED_WINDOWS = 8
_LABEL_WIDTH = 30


class Bar(Record, frozen=True):
    """The bar of one or more steps. `step` is the largest of them."""

    x: float
    width: float
    y: float
    step: StepPart
    title: str


class LevelLine(Record, frozen=True):
    """A horizontal line of the grid."""

    y: float
    label: str


class WindowUse(Record, frozen=True):
    """A run of steps with one window, from `start` to `end`. `y` is None if it is off the chart."""

    start: float
    end: float
    y: float | None
    label: str
    sentence: str

    @property
    def has_room_for_label(self) -> bool:
        return self.end - self.start >= _LABEL_WIDTH


class ChartMark(Record, frozen=True):
    """The mark of one or more evictions or summaries. `first` is the earliest of them."""

    x: float
    first: CompactionPart
    title: str


class Chart(Record, frozen=True):
    """The whole chart. `ticks` has the position of each step that the axis names."""

    caption: str
    bars: list[Bar]
    grid: list[LevelLine]
    windows: list[WindowUse]
    sentences: list[str]
    marks: list[ChartMark]
    ticks: dict[int, float]


def build_chart(parts: Sequence[Part]) -> Chart | None:
    """Lay out the chart, or return None if the model has not replied yet."""
    if not (steps := [part for part in parts if isinstance(part, StepPart)]):
        return None
    peak = max(steps, key=lambda step: step.tokens)
    largest = max(1, peak.tokens)
    sizes = {step.window or 0 for step in steps}
    top = max(largest, *(size for size in {0, *sizes} if size <= _MAX_HEADROOM * largest))
    slot = 100 / max(len(steps), _MIN_SLOTS)
    grid = _round_numbers(top)
    windows = list(_window_uses(steps, slot, top))
    sentences = [each.sentence for each in windows]
    if (excess := len(sentences) - _MAX_LISTED_WINDOWS) > 0:
        sentences[_MAX_LISTED_WINDOWS:] = [f"And {excess:,} more."]
    return Chart(
        caption=f"Largest at step {peak.number:,} of {len(steps):,}: {_size_label(peak)}.",
        bars=list(_bars(steps, slot, top)),
        grid=[LevelLine(_y(tokens, top), _axis_label(tokens)) for tokens in [0, *grid]],
        windows=windows,
        sentences=sentences,
        marks=list(_marks([part for part in parts if isinstance(part, CompactionPart)], slot)),
        ticks={n: (n - 0.5) * slot for n in [1, *_round_numbers(len(steps))]},
    )


def _bars(steps: list[StepPart], slot: float, top: float) -> Iterator[Bar]:
    per_bar = math.ceil(len(steps) / _MAX_BARS)
    for at in range(0, len(steps), per_bar):
        group = steps[at : at + per_bar]
        peak = max(group, key=lambda step: step.tokens)
        span = f"Steps {at + 1:,} to {at + len(group):,}: up to"
        title = f"{span if len(group) > 1 else f'Step {at + 1:,}:'} {_size_label(peak)}"
        width = len(group) * slot
        yield Bar(at * slot + 0.1 * width, 0.8 * width, _y(peak.tokens, top), peak, title)


def _window_uses(steps: list[StepPart], slot: float, top: float) -> Iterator[WindowUse]:
    """Yield the use of each window, which changes with the model. The last runs to the edge."""
    for window, group in groupby(steps, lambda step: step.window):
        own = list(group)
        first = own[0].number
        last = own[-1].number
        if window:
            share = max(step.tokens for step in own) / window
            used = f"up to {share:.1%}" if share >= 0.001 else "under 0.1%"
            which = f"Step {first:,}" if first == last else f"Steps {first:,} to {last:,}"
            where = ", which is above the chart" if window > top else ""
            yield WindowUse(
                start=(first - 1) * slot,
                end=100 if last == len(steps) else last * slot,
                y=None if window > top else _y(window, top),
                label=f"window {window:,}",
                sentence=f"{which} used {used} of a window of {window:,} tokens{where}.",
            )


def _marks(compactions: list[CompactionPart], slot: float) -> Iterator[ChartMark]:
    neighbours = defaultdict(list)
    for compaction in compactions:
        neighbours[compaction.kind, int(compaction.step * slot * _MAX_MARKS / 100)].append(
            compaction
        )
    for group in neighbours.values():
        lines = [f"After step {each.step:,}. {each.text}" for each in group[:_MAX_TITLE_LINES]]
        more = [f"and {len(group) - len(lines):,} more"] if len(group) > len(lines) else []
        yield ChartMark(group[0].step * slot, group[0], "\n".join(lines + more))


def _round_numbers(limit: float) -> range:
    """Return up to five evenly spaced round numbers, none above `limit`."""
    unit = 10 ** (len(str(max(1, int(limit / 6)))) - 1)
    gap = next(unit * times for times in (1, 2, 5, 10) if limit < 6 * unit * times)
    return range(gap, int(limit) + 1, gap)


def _y(tokens: int, top: float) -> float:
    return 100 - 100 * min(1, max(0, tokens / top))


def _size_label(step: StepPart) -> str:
    return f"{step.tokens:,} tokens" + (" (estimated)" if step.estimated else "")


def _axis_label(tokens: int) -> str:
    return f"{tokens / 1000:,g}k" if tokens >= 1000 else str(tokens)
