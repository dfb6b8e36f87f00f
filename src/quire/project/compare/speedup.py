"""The speed-up of paired runs with its 95% interval, and the rules for their order and number."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import cache
from statistics import fmean, geometric_mean, stdev

from quire.core.records import Record
from quire.project.compare.shell import CLOCK_STEP

MIN_PAIRS = 6
MAX_PAIRS = 200

# Stopping at the first tight interval favours samples that happen to vary little, and times have
# long tails. Student's interval at this level covers 95% under both.
_LEVEL = 0.975
_LEAST_MARGIN = 0.01  # two copies of one program can differ by this much in every run
_TIGHT_MARGIN = 0.02
_TIGHT_SHARE = 0.1  # of the effect

Pair = tuple[float, float]
"""The seconds of the base and of the working tree, in runs that followed each other."""


class Speedup(Record, frozen=True, omit_defaults=False):
    """The base's time over the working tree's. One pair of runs gives no interval."""

    low: float | None
    estimate: float
    high: float | None

    @property
    def is_measurable(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 1 <= self.high


def estimate_speedup(pairs: Sequence[Pair]) -> Speedup:
    """Return the geometric mean of the pairs' ratios, with its interval."""
    logs = [math.log(base / new) for base, new in pairs]
    mean = fmean(logs)
    if len(logs) < 2:
        return Speedup(None, math.exp(mean), None)
    noise = student_quantile(_LEVEL, len(logs) - 1) * stdev(logs) / math.sqrt(len(logs))
    rounding = sum(CLOCK_STEP / 2 / geometric_mean(side) for side in zip(*pairs, strict=True))
    margin = max(noise, rounding, _LEAST_MARGIN)
    return Speedup(math.exp(mean - margin), math.exp(mean), math.exp(mean + margin))


def is_enough(pairs: Sequence[Pair]) -> bool:
    """Tell whether to stop: each side has gone first equally often, and the interval is tight."""
    if len(pairs) < MIN_PAIRS or len(pairs) % 2:
        return False
    found = estimate_speedup(pairs)
    margin = math.log((found.high or math.inf) / found.estimate)
    wanted = max(_TIGHT_MARGIN, _TIGHT_SHARE * abs(math.log(found.estimate)))
    return margin <= wanted or len(pairs) >= MAX_PAIRS


def base_goes_first(chance: random.Random) -> Iterator[bool]:
    """Yield the order of each pair. Of every two, a random one starts with the base."""
    while True:
        first = chance.random() < 0.5
        yield from (first, not first)


@cache
def student_quantile(level: float, degrees: int) -> float:
    """Return the t within which `level` of Student's distribution lies, on both sides together."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _student_mass(angle, degrees) < level else (low, angle)
    return math.sqrt(degrees) * math.tan(low)


def _student_mass(angle: float, degrees: int) -> float:
    """Return the probability that |t| is below sqrt(degrees) * tan(angle), by its finite series."""
    is_odd = degrees % 2
    term = math.cos(angle) if is_odd else 1.0
    total = 0.0
    for power in range(is_odd, degrees - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if is_odd else total
