"""The shapes of the context chart, in percent of its width and height so that it fits any screen.

A long session has several steps to a bar, and several events to a mark.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from quire.core.records import Record
from quire.reports.export.parts import CompactionPart, Part, StepPart

_FEWEST_SLOTS, _MOST_BARS, _MOST_MARKS = 12, 120, 60
_MOST_TITLE_LINES = 8
_MOST_HEADROOM = 5
"""A window over this many times the largest request would flatten the bars if drawn to scale."""


class Bar(Record, frozen=True):
    """`step` is the largest of those that it stands for."""

    x: float
    width: float
    y: float
    step: StepPart
    title: str


class LevelLine(Record, frozen=True):
    """A level line from `start` to `end`."""

    start: float
    end: float
    y: float
    label: str


class ChartMark(Record, frozen=True):
    """`first` is the earliest of the events that it stands for."""

    x: float
    first: CompactionPart
    title: str


class Chart(Record, frozen=True):
    """`ticks` has the place of each step that the axis names."""

    caption: str
    bars: list[Bar]
    grid: list[LevelLine]
    windows: list[LevelLine]
    marks: list[ChartMark]
    ticks: dict[int, float]


def chart_of(parts: Sequence[Part]) -> Chart | None:
    """Return None if the model has not replied yet."""
    if not (steps := [part for part in parts if isinstance(part, StepPart)]):
        return None
    peak = max(steps, key=lambda step: step.tokens)
    largest, window = max(1, peak.tokens), max(step.window or 0 for step in steps)
    to_scale = window <= _MOST_HEADROOM * largest
    top = max(largest, window) if to_scale else largest * 1.25
    slot = 100 / max(len(steps), _FEWEST_SLOTS)
    grid = _round_numbers(top if to_scale else largest)
    return Chart(
        caption=f"Largest at step {peak.number:,} of {len(steps):,}: {_size(peak)}.",
        bars=list(_bars(steps, slot, top)),
        grid=[LevelLine(0, 100, _y(tokens, top), _brief(tokens)) for tokens in [0, *grid]],
        windows=list(_windows(steps, slot, top)),
        marks=list(_marks([part for part in parts if isinstance(part, CompactionPart)], slot)),
        ticks={n: (n - 0.5) * slot for n in [1, *_round_numbers(len(steps))]},
    )


def _bars(steps: list[StepPart], slot: float, top: float) -> Iterator[Bar]:
    each = -(-len(steps) // _MOST_BARS)
    for at in range(0, len(steps), each):
        group = steps[at : at + each]
        peak = max(group, key=lambda step: step.tokens)
        span = f"Steps {at + 1:,} to {at + len(group):,}: up to"
        title = f"{span if len(group) > 1 else f'Step {at + 1:,}:'} {_size(peak)}"
        width = len(group) * slot
        yield Bar(at * slot + 0.1 * width, 0.8 * width, _y(peak.tokens, top), peak, title)


def _windows(steps: list[StepPart], slot: float, top: float) -> Iterator[LevelLine]:
    """The window changes with the model. The last one runs on to the edge."""
    for window, group in groupby(steps, lambda step: step.window):
        numbers = [step.number for step in group]
        end = 100 if numbers[-1] == len(steps) else numbers[-1] * slot
        if window:
            label = f"window {window:,}" + (", not to scale" if window > top else "")
            yield LevelLine((numbers[0] - 1) * slot, end, _y(window, top), label)


def _marks(reliefs: list[CompactionPart], slot: float) -> Iterator[ChartMark]:
    neighbours = defaultdict(list)
    for relief in reliefs:
        neighbours[relief.kind, int(relief.step * slot * _MOST_MARKS / 100)].append(relief)
    for group in neighbours.values():
        lines = [f"After step {each.step:,}. {each.text}" for each in group[:_MOST_TITLE_LINES]]
        more = [f"and {len(group) - len(lines):,} more"] if len(group) > len(lines) else []
        yield ChartMark(group[0].step * slot, group[0], "\n".join(lines + more))


def _round_numbers(most: float) -> range:
    """Return up to five evenly spaced ones, none above `most`."""
    unit = 10 ** (len(str(max(1, int(most / 6)))) - 1)
    gap = next(unit * times for times in (1, 2, 5, 10) if most < 6 * unit * times)
    return range(gap, int(most) + 1, gap)


def _y(tokens: int, top: float) -> float:
    return 100 - 100 * min(1, max(0, tokens / top))


def _size(step: StepPart) -> str:
    return f"{step.tokens:,} tokens" + (" (estimated)" if step.estimated else "")


def _brief(tokens: int) -> str:
    return f"{tokens / 1000:,g}k" if tokens >= 1000 else str(tokens)
