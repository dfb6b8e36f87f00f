"""Comparing two evals, on the tasks that both have."""

from collections import defaultdict
from statistics import fmean

from quire.core.errors import QuireError
from quire.core.records import Record
from quire.core.text import listed
from quire.evals.artifact import EvalArtifact, ItemResult
from quire.evals.components import ComponentChanges, changes_between
from quire.evals.statistics import Interval, bootstrap, newcombe

Groups = dict[str, list[ItemResult]]


class MetricChange(Record, frozen=True, omit_defaults=False):
    """The `interval` is for the difference."""

    baseline: float
    candidate: float
    interval: Interval | None


class Comparison(Record, frozen=True, omit_defaults=False):
    """The pass rate leaves out a run that passed unsolved. Tokens and time are for a run."""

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
        faults = {
            "The pass rate has fallen by more than chance explains.": self.pass_rate.interval[1]
            < 0,
            f"These have got worse: {listed(self.broken, 20)}.": self.broken,
            f"These were not run: {listed(self.missing, 20)}.": self.missing,
        }
        return [fault for fault, holds in faults.items() if holds]


def compare(baseline: EvalArtifact, candidate: EvalArtifact) -> Comparison:
    """Matrices are compared target by target. Two single targets are compared with each other."""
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
        tokens=_shift("tokens.total", old, new, shared),
        wall_ms=_shift("latency.wallMs", old, new, shared),
        broken=[name for name, (was, now) in counts.items() if _has_fallen(was, now)],
        mended=[name for name, (was, now) in counts.items() if _has_fallen(now, was)],
        missing=[name for name in old if name not in new],
        added=[name for name in new if name not in old],
        conditions=[
            f"{key}: {was} to {now}"
            for key, was in _about(baseline).items()
            if was != (now := _about(candidate)[key])
        ],
        components=changes_between(baseline.components, candidate.components),
    )


def _successes(results: list[ItemResult]) -> tuple[int, int]:
    return sum(each.is_success for each in results), len(results)


def _has_fallen(before: tuple[int, int], after: tuple[int, int]) -> bool:
    """From always to never counts even with one run on each side."""
    return (before[0], after[0]) == (before[1], 0) or newcombe(before, after)[1] < 0


def _groups(artifact: EvalArtifact, by_target: bool) -> Groups:
    groups: Groups = defaultdict(list)
    for each in artifact.results:
        groups[each.task_id + (f" on {each.target}" if by_target else "")].append(each)
    return dict(groups)


def _shift(metric: str, old: Groups, new: Groups, shared: list[str]) -> MetricChange | None:
    """There is none unless every run on both sides was measured."""
    try:
        before, after = (
            [fmean(float(each.metrics[metric]) for each in side[name]) for name in shared]
            for side in (old, new)
        )
    except (KeyError, ValueError):
        return None
    differences = [b - a for a, b in zip(before, after, strict=True)]
    return MetricChange(fmean(before), fmean(after), bootstrap(differences))


def _about(artifact: EvalArtifact) -> dict[str, str]:
    return {
        "tasks": artifact.suite.get("hash", "")[:12],
        "targets": ", ".join(map(str, artifact.matrix)),
        "Quire": artifact.quire.get("version", ""),
        "platform": artifact.environment.get("platform", ""),
    }
