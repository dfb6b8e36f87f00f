"""The speed-up's interval covers the truth, under the rules by which a comparison stops."""

import math
import random

import pytest

from quire.project.compare.report import ComparisonReport, SideResult
from quire.project.compare.speedup import (
    base_goes_first,
    estimate_speedup,
    is_enough,
    student_quantile,
)

NOISES = {
    "near the stopping rule": lambda chance, run: chance.gauss(0, 0.02),
    "wide": lambda chance, run: chance.gauss(0, 0.15),
    "long tail": lambda chance, run: chance.expovariate(30) + (chance.random() < 0.1) * 0.7,
    "drift": lambda chance, run: chance.gauss(0, 0.02) + 0.03 * run,
    "the second is faster": lambda chance, run: chance.gauss(0, 0.02) - 0.1 * (run % 2),
    "slow spells": lambda chance, run: chance.gauss(0, 0.02) + 0.3 * (run // 7 % 2),
}


def simulate(chance, noise, truth, most_pairs):
    order, pairs = base_goes_first(chance), []
    while not is_enough(pairs) and len(pairs) < most_pairs:
        times = [math.exp(noise(chance, 2 * len(pairs) + turn)) for turn in (0, 1)]
        base, new = times if next(order) else reversed(times)
        pairs.append((round(truth * base, 3), round(new, 3)))
    return estimate_speedup(pairs)


@pytest.mark.parametrize("truth", [1, 1.5])
@pytest.mark.parametrize("noise", NOISES)
def test_the_interval_covers_the_truth_95_times_in_100(noise, truth):
    chance = random.Random(noise)
    found = [simulate(chance, NOISES[noise], truth, chance.randint(2, 30)) for _ in range(500)]
    assert sum(each.low <= truth <= each.high for each in found) >= 475


def test_a_real_change_is_found():
    chance = random.Random(0)
    found = [simulate(chance, NOISES["near the stopping rule"], 1.05, 30) for _ in range(100)]
    assert all(each.is_measurable and each.estimate > 1 for each in found)


@pytest.mark.parametrize(("degrees", "t"), [(1, 12.706), (2, 4.303), (5, 2.571), (30, 2.042)])
def test_students_quantiles_are_those_of_the_tables(degrees, t):
    assert student_quantile(0.95, degrees) == pytest.approx(t, abs=1e-3)


def test_neither_one_pair_nor_one_step_of_the_clock_shows_a_change():
    assert estimate_speedup([(2.0, 1.0)]).low is None
    assert not estimate_speedup([(0.003, 0.002)] * 20).is_measurable


@pytest.mark.parametrize(
    ("times", "said"),
    [
        ((0.9, 1.1, 0.8, 1.0), "no measurable change (speed-up 1.06x"),
        ((0.49, 0.51, 0.48, 0.5), "faster (speed-up 2.02x"),
        ((1.9, 2.1, 1.8, 2.0), "slower (speed-up 0.51x"),
    ],
)
def test_the_report_claims_a_change_only_beyond_the_noise(times, said):
    speedup = estimate_speedup([(1.0, each) for each in times])
    sides = SideResult(1.0), SideResult(sum(times) / 4)
    report = ComparisonReport(True, speedup, "HEAD", "0" * 40, "./sim", (), 4, *sides)
    assert f"\nSpeed: {said}" in report.text
    assert f"; {said}" in report.summary
