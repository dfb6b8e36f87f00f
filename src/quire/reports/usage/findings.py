"""The findings of a usage report, facts and opportunities, in the form that `--json` prints."""

from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, Any

from quire.receipts.receipt import token_counts

if TYPE_CHECKING:
    from quire.core.messages import Usage
    from quire.reports.usage.tally import Spending, UsageTally

Finding = dict[str, Any]

_MAX_REPORTED = 10
"""How many tools, shapes and opportunities of each kind are reported."""
_HABIT_SESSIONS = 3


def usage_fields(usage: "Usage") -> dict[str, Any]:
    """Return token counts and cost under the keys that all JSON output uses."""
    return {**token_counts(usage), "costUsd": usage.cost_usd, "estimated": usage.estimated}


def list_findings(counts: "UsageTally") -> list[Finding]:
    """Return the facts, then the opportunities. What is not known is None or left out, never 0."""
    span = {"schema": "experimental", "windowDays": counts.days}
    heading = span | {"from": counts.start, "to": counts.end}
    return [
        *(heading | {"kind": "fact"} | fact for fact in _facts(counts)),
        *(heading | {"kind": "opportunity"} | each for each in _opportunities(counts)),
    ]


def _facts(counts: "UsageTally") -> Iterator[Finding]:
    if counts.sessions is None:
        yield {"fact": "session-store-missing"}
    else:
        yield {"fact": "sessions", "value": len(counts.sessions), "turns": counts.turns}
    if counts.decisions is None:
        yield {"fact": "audit-store-missing"}
    else:
        # A question is followed by its answer, so only the answer counts as the call.
        allowed, denied, asked = (counts.decisions[each] for each in ("allow", "deny", "ask"))
        figures = {"allowed": allowed, "denied": denied, "asked": asked}
        yield {"fact": "audit-tool-calls", "value": allowed + denied, **figures}
    if counts.models:
        yield {"fact": "tokens", **_spending_fields(reduce(add, counts.models.values()))}
    for model, spent in sorted(counts.models.items()):
        yield {"fact": "model-usage", "model": model, **_spending_fields(spent)}
    for tool, outcomes in sorted(counts.tools.items(), key=lambda t: (-t[1].total(), t[0]))[
        :_MAX_REPORTED
    ]:
        figures = {
            "count": outcomes.total(),
            "errors": outcomes["error"],
            "blocked": outcomes["blocked"],
        }
        yield {"fact": "top-tool", "tool": tool, **figures}
    for shape, uses in _most_used(counts.shapes, 1):
        yield {"fact": "bash-shape", "shape": shape, "count": len(uses), "sessions": len(set(uses))}


def _spending_fields(spent: "Spending") -> Finding:
    usage = spent.usage
    tokens = token_counts(usage)
    return {
        "apiCalls": spent.requests,
        **(dict.fromkeys(tokens) if spent.unmeasured == spent.requests else tokens),
        "costUsd": None if usage.cost_usd is None else round(usage.cost_usd, 8),
        "costPartial": 0 < spent.unpriced < spent.requests,
        "estimated": usage.estimated,
        "estimatedCalls": spent.estimated,
        "unpricedCalls": spent.unpriced,
        "unmeasuredCalls": spent.unmeasured,
    }


def _opportunities(counts: "UsageTally") -> Iterator[Finding]:
    working = {shape: counts.shapes[shape] for shape in counts.working}
    for shape, uses in _most_used(working, _HABIT_SESSIONS):
        seen = f"`{shape}` came up in {len(set(uses))} sessions."
        yield {
            "opportunity": "workflow-distiller",
            "suggestion": f"{seen} A script or a make target would save working it out again.",
            "evidence": {"shape": shape, "sessions": sorted(set(uses))},
        }
    for prefix, uses in _most_used(counts.tasks, 2):
        seen = f'{len(uses)} sessions began with "{prefix}".'
        yield {
            "opportunity": "recipe",
            "suggestion": f"{seen} Keep that task in a file, and use `quire run < FILE`.",
            "evidence": {"taskPrefix": prefix, "sessions": sorted(uses)},
        }


def _most_used(uses: dict[str, list[str]], sessions: int) -> list[tuple[str, list[str]]]:
    """Rank what was used in at least this many sessions."""
    enough = [(name, each) for name, each in uses.items() if len(set(each)) >= sessions]
    return sorted(enough, key=lambda pair: (-len(pair[1]), pair[0]))[:_MAX_REPORTED]
