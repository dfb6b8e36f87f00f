"""Comparison of two evals on the tasks that both have, with 95% confidence intervals."""

import random
from collections import defaultdict
from collections.abc import Sequence
from math import hypot, sqrt
from statistics import fmean, quantiles

from quire.core.errors import QuireError
from quire.core.records import Record
from quire.core.text import format_list
from quire.evals.artifact import EvalArtifact, ItemResult
from quire.evals.components import ComponentChanges, changes_between

Interval = tuple[float, float]

_Z = 1.959964
_RESAMPLES = 2_000
_MIN_PAIRS = 5


def wilson(passed: int, runs: int) -> Interval:
    """Return Wilson's score interval for a rate, which is valid for few runs and at 0 and 1."""
    middle = (passed + _Z**2 / 2) / (runs + _Z**2)
    half = _Z * sqrt(passed * (runs - passed) / runs + _Z**2 / 4) / (runs + _Z**2)
    return max(0.0, middle - half), min(1.0, middle + half)


def newcombe(before: tuple[int, int], after: tuple[int, int]) -> Interval:
    """Return Newcombe's interval for the rise of a rate, given each side's passes and runs."""
    old, new = before[0] / before[1], after[0] / after[1]
    (old_low, old_high), (new_low, new_high) = wilson(*before), wilson(*after)
    rise = new - old
    return rise - hypot(new - new_low, old_high - old), rise + hypot(new_high - new, old - old_low)


def bootstrap(differences: Sequence[float]) -> Interval | None:
    """Return a seeded percentile interval for the mean, or None if there are too few values."""
    if len(differences) < _MIN_PAIRS:
        return None
    draw = random.Random(0).choices
    means = [fmean(draw(differences, k=len(differences))) for _ in range(_RESAMPLES)]
    cuts = quantiles(means, n=40)
    return cuts[0], cuts[-1]


Groups = dict[str, list[ItemResult]]


class MetricChange(Record, frozen=True, omit_defaults=False):
    """A metric in both evals, with a confidence `interval` for the difference."""

    baseline: float
    candidate: float
    interval: Interval | None


class Comparison(Record, frozen=True, omit_defaults=False):
    """The differences between two evals. Tokens and time are means for a run.

    The pass rate leaves out a run that passed but did not solve its task.
    """

    baseline: str
    candidate: str
    pass_rate: MetricChange
    tokens: MetricChange | None
    wall_ms: MetricChange | None
    broken: list[str]
    mended: list[str]
    missing: list[str]
    added: list[str]
    conditions: list[str]
    components: ComponentChanges

    @property
    def regressions(self) -> list[str]:
        assert self.pass_rate.interval
        has_fallen = self.pass_rate.interval[1] < 0
        faults = {
            "The pass rate has fallen by more than chance explains.": has_fallen,
            f"These have got worse: {format_list(self.broken, 20)}.": self.broken,
            f"These were not run: {format_list(self.missing, 20)}.": self.missing,
        }
        return [fault for fault, holds in faults.items() if holds]


def compare(baseline: EvalArtifact, candidate: EvalArtifact) -> Comparison:
    """Compare two evals: target by target for matrices, and directly for two single targets."""
    if baseline.eval_id == candidate.eval_id:
        raise QuireError(f"Both are {baseline.eval_id}. Name two evals.")
    by_target = len(baseline.matrix) > 1 or len(candidate.matrix) > 1
    old, new = _groups(baseline, by_target), _groups(candidate, by_target)
    if not (shared := [name for name in old if name in new]):
        raise QuireError("They have no task and target in common, so they cannot be compared.")
    counts = {name: (_successes(old[name]), _successes(new[name])) for name in shared}
    before, after = (_successes([r for n in shared for r in side[n]]) for side in (old, new))
    return Comparison(
        baseline=baseline.eval_id,
        candidate=candidate.eval_id,
        pass_rate=MetricChange(before[0] / before[1], after[0] / after[1], newcombe(before, after)),
        tokens=_metric_change("tokens.total", old, new, shared),
        wall_ms=_metric_change("latency.wallMs", old, new, shared),
        broken=[name for name, (was, now) in counts.items() if _has_fallen(was, now)],
        mended=[name for name, (was, now) in counts.items() if _has_fallen(now, was)],
        missing=[name for name in old if name not in new],
        added=[name for name in new if name not in old],
        conditions=[
            f"{key}: {was} to {now}"
            for key, was in _conditions(baseline).items()
            if was != (now := _conditions(candidate)[key])
        ],
        components=changes_between(baseline.components, candidate.components),
    )


def _successes(results: list[ItemResult]) -> tuple[int, int]:
    return sum(each.is_success for each in results), len(results)


def _has_fallen(before: tuple[int, int], after: tuple[int, int]) -> bool:
    """Tell whether a pass rate fell. From always to never counts even with one run a side."""
    return (before[0], after[0]) == (before[1], 0) or newcombe(before, after)[1] < 0


def _groups(artifact: EvalArtifact, by_target: bool) -> Groups:
    groups: Groups = defaultdict(list)
    for each in artifact.results:
        groups[each.task_id + (f" on {each.target}" if by_target else "")].append(each)
    return dict(groups)


def _metric_change(metric: str, old: Groups, new: Groups, shared: list[str]) -> MetricChange | None:
    """Return how a metric's mean changed, or None unless every run was measured."""
    try:
        before, after = (
            [fmean(float(each.metrics[metric]) for each in side[name]) for name in shared]
            for side in (old, new)
        )
    except (KeyError, ValueError):
        return None
    differences = [b - a for a, b in zip(before, after, strict=True)]
    return MetricChange(fmean(before), fmean(after), bootstrap(differences))


def _conditions(artifact: EvalArtifact) -> dict[str, str]:
    return {
        "tasks": artifact.suite.get("hash", "")[:12],
        "targets": ", ".join(map(str, artifact.matrix)),
        "Quire": artifact.quire.get("version", ""),
        "platform": artifact.environment.get("platform", ""),
    }
