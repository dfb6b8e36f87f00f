"""The names and types of metrics, and conditions on them. An unmeasured metric is absent."""

import operator
from collections.abc import Mapping
from typing import Literal

from quire.core.schema import SchemaError
from quire.core.text import did_you_mean
from quire.settings.schema import Section

MetricValue = bool | int | float | str
Metrics = dict[str, MetricValue]

_NUMBERS = {
    "task": "exitCode",
    "runner": "exitCode replies",
    "verifier": "exitCode",
    "cost": "usd estimatedUsd partialUsd",
    "tokens": "input output total cacheRead cacheWrite",
    "receiptUsage": "receiptCount totalTokens costUsd",
    "latency": "wallMs modelMs",
    "tools": "totalCalls failed blocked",
    "patch": "bytes filesChanged testFilesModified",
    "context": "indexedFiles coverage handbookBytes clioMdBytes",
    "dispatch": "count scoutCount",
    "receipt": "count rootCount recoveryCount",
    "ledger": "formatVersion sessionCount toolPairsUnmatched assistantBetweenCallAndResult "
    "lostEntries",
    "stream": "messageUpdateCount cumulativeSnapshots",
    "continuity": "turnsAfterCompaction",
    "process": "attestedWorkers orphanedChildren",
    "chaos": "seed exitCode",
    "boundary": "verdictCount violationsDetected violationsRolledBack rollbackIncomplete",
    "loop": "count attemptsSpent repairsSpent unneededNodes skippedNodes",
    "summary": "runs passed failed passRate wallTimeMs",
}
_FLAGS = {
    "result": "pass",
    "task": "solved",
    "runner": "timedOut claimedSuccess",
    "tokens": "measured",
    "receiptUsage": "measured",
    "evidence": "firstPassSuccess",
    "receipt": "sealed integrityValid outcomeMatchesExit",
    "stream": "usageDoubleCounted segmentUsageMatchesMessages",
    "continuity": "compactionSummaryPresent answeredFromPreCompaction",
    "chaos": "faultInjected",
    "boundary": "verdictSealed",
    "loop": "resolved reasonDeclared reasonExhausted receiptsMatchRepairs",
}
_TEXTS = {"result": "failureClass", "evidence": "verification", "chaos": "fault"}

METRIC_KINDS = {
    f"{group}.{name}": kind
    for kind, table in (("a number", _NUMBERS), ("true or false", _FLAGS), ("text", _TEXTS))
    for group, names in table.items()
    for name in names.split()
}

_OPERATORS = {"lte": "le", "gte": "ge", "neq": "ne"}


class Condition(Section, frozen=True):
    """A comparison of one metric with a value."""

    metric: str
    op: Literal["lt", "lte", "gt", "gte", "eq", "neq"]
    value: MetricValue

    def __str__(self) -> str:
        return f"{self.metric} {self.op} {format_value(self.value)}"

    def evaluate(self, metrics: Mapping[str, MetricValue]) -> bool | None:
        """Tell whether the condition holds, or return None if the metric was not measured."""
        if self.metric not in metrics:
            return None
        compare = getattr(operator, _OPERATORS.get(self.op, self.op))
        return bool(compare(metrics[self.metric], self.value))

    def validate(self, where: str) -> None:
        if (kind := METRIC_KINDS.get(self.metric)) is None:
            advice = did_you_mean(self.metric, METRIC_KINDS)
            raise SchemaError(f"`{where}.metric` cannot be `{self.metric}`. {advice}")
        if kind != kind_of(self.value) or self.value != self.value:
            raise SchemaError(f"`{where}.value` must be {kind}, as {self.metric} is.")
        if kind != "a number" and self.op not in ("eq", "neq"):
            raise SchemaError(f"`{where}.op` must be eq or neq, since {self.metric} is {kind}.")


def kind_of(value: object) -> str | None:
    kinds = (bool, "true or false"), (int | float, "a number"), (str, "text")
    return next((name for kind, name in kinds if isinstance(value, kind)), None)


def metric_group(group: str, /, **values: object) -> Metrics:
    """Return values as the metrics of a group, leaving out any that is None or of a wrong type."""
    named = ((f"{group}.{name}", value) for name, value in values.items())
    return {
        n: v for n, v in named if isinstance(v, MetricValue) and METRIC_KINDS.get(n) == kind_of(v)
    }


def format_value(value: MetricValue | None) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if value is None:
        return "unmeasured"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
