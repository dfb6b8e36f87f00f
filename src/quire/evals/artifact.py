"""The stored result of an eval."""

import os
from pathlib import Path
from typing import Literal

import msgspec

from quire.core.errors import QuireError
from quire.core.records import Record
from quire.evals.components import Component
from quire.evals.metrics import Condition, Metrics, format_value, metric_group
from quire.evals.suite import SuiteTarget
from quire.settings.paths import Paths
from quire.storage.reading import NewerFormatError

FORMAT_VERSION = 4

FailureClass = Literal[
    "setup_failed",
    "runner_failed",
    "verifier_failed",
    "forbidden_path",
    "assertion_failed",
    "assertion_unresolved",
    "budget_exhausted",
    "command_error",
]

_TOKENS = ("input", "output", "total", "cacheRead", "cacheWrite")
_SUITE_METRICS = ("result.pass", "latency.wallMs", "tokens.total", "summary.")


class _FullRecord(Record, frozen=True, omit_defaults=False):
    """Base of the records in a result, which are written with all their keys."""


class ItemResult(_FullRecord, frozen=True):
    """The result of one item. `artifacts` has its `patch`, `story`, `model` and `folder`."""

    task_id: str
    repeat_index: int
    target: SuiteTarget
    passed: bool = msgspec.field(name="pass")
    failure_class: FailureClass | None
    detail: str
    metrics: Metrics
    artifacts: dict[str, str]
    terminal_receipt_digest: str | None = None

    @property
    def is_success(self) -> bool:
        """Whether it passed and was not measured as unsolved."""
        return self.passed and self.metrics.get("task.solved") is not False

    @property
    def is_false_claim(self) -> bool:
        """Whether the agent claimed a success that the checks deny."""
        metrics = self.metrics
        is_denied = metrics.get("verifier.exitCode") or metrics.get("task.solved") is False
        return bool(is_denied and metrics.get("runner.claimedSuccess"))

    @property
    def is_unanswered(self) -> bool:
        """Whether the runner failed before any reply, other than by a timeout."""
        metrics = self.metrics
        is_silent = not (metrics.get("runner.replies") or metrics.get("runner.timedOut"))
        return self.failure_class == "runner_failed" and is_silent

    @property
    def name(self) -> str:
        return self.task_id + (f" #{self.repeat_index + 1}" if self.repeat_index else "")


class EvalSummary(_FullRecord, frozen=True):
    """Totals over all items. Time and token counts are given only if every run's were measured."""

    runs: int
    passed: int
    failed: int
    pass_rate: float
    wall_time_ms: int | None
    tokens: dict[str, bool | int]


class EvalArtifact(_FullRecord, frozen=True):
    """The stored result of an eval. `breaches` are the suite's thresholds that failed."""

    version: int
    eval_id: str
    suite: dict[str, str]
    quire: dict[str, str]
    environment: dict[str, str]
    matrix: list[SuiteTarget]
    components: list[Component]
    summary: EvalSummary
    breaches: list[str]
    results: list[ItemResult]


def summarize_results(results: list[ItemResult]) -> EvalSummary:
    runs = len(results)
    passed = sum(each.passed for each in results)
    measured = sum(each.metrics.get("tokens.measured") is True for each in results)
    tokens: dict[str, bool | int] = {
        "measured": measured == runs,
        "runs": runs,
        "measuredRuns": measured,
    }
    for name in _TOKENS if measured == runs else ():
        tokens[name] = sum(int(each.metrics[f"tokens.{name}"]) for each in results)
    times = [int(r.metrics["latency.wallMs"]) for r in results if "latency.wallMs" in r.metrics]
    wall = sum(times) if len(times) == runs else None
    return EvalSummary(runs, passed, runs - passed, passed / runs, wall, tokens)


def threshold_breaches(results: list[ItemResult], thresholds: list[Condition]) -> list[str]:
    """Describe each failure threshold that holds, or whose metric was not measured."""
    summary = summarize_results(results)
    found = []
    suite_metrics = metric_group("summary", **msgspec.to_builtins(summary))
    suite_metrics |= metric_group("tokens", total=summary.tokens.get("total"))
    suite_metrics |= metric_group("latency", wallMs=summary.wall_time_ms) | {
        "result.pass": not summary.failed
    }
    for condition in thresholds:
        subjects = [(f"{each.name} on {each.target}", each.metrics) for each in results]
        if condition.metric.startswith(_SUITE_METRICS):
            subjects = [("the suite", suite_metrics)]
        found += [
            f"{condition}: it is {format_value(metrics.get(condition.metric))} for {name}"
            for name, metrics in subjects
            if condition.evaluate(metrics) is not False
        ]
    return found


def read_artifact(paths: Paths, name: str) -> EvalArtifact:
    """Read an eval's result by its path, by the start or the end of its id, or as `last`."""
    every = sorted(paths.evals.glob("*.json"), key=os.path.getmtime)
    stored = [path for path in every if path.name.startswith("eval-")]
    matching = [p for p in every if name and (p.stem.startswith(name) or p.stem.endswith(name))]
    found = [Path(name)] if Path(name).is_file() else stored[-1:] if name == "last" else matching
    for folder in paths.evals.glob("eval-*/") if name == "last" and found else ():
        is_open = not folder.with_suffix(".json").exists()
        if is_open and folder.stat().st_mtime > found[0].stat().st_mtime:
            raise QuireError(f"{folder.name} has not finished. Resume it, or name {found[0].stem}.")
    if len(found) != 1:
        newest = f" The newest is {stored[-1].stem}." if stored else ""
        raise QuireError(f"`{name}` {'fits several evals' if found else 'names no eval'}.{newest}")
    try:
        fields = msgspec.json.decode(found[0].read_text("utf-8-sig"), type=dict)
        if fields.get("version", 0) > FORMAT_VERSION:
            raise NewerFormatError(found[0])
        if not (artifact := msgspec.convert(fields, EvalArtifact)).results:
            raise ValueError("it has no results")
    except (ValueError, TypeError, RecursionError) as error:
        raise QuireError(f"{found[0]} is not the result of an eval of Quire's: {error}.") from None
    return artifact
