"""The list of runs, and one run's timeline."""

from datetime import datetime
from typing import Any

from quire.core.text import dollars, duration, one_line, printable
from quire.receipts.trace.reading import TraceDatabase
from quire.receipts.trace.rows import Row
from quire.receipts.wording import VERIFICATION
from quire.reports.templating import templates_of

RUNS_A_PAGE = 100
EVENTS_A_PAGE = 1_000

_TOTALS = """SELECT count(*) AS runs, total(total_tokens) AS total_tokens,
    total(prompt_tokens) AS prompt_tokens, total(cache_read_tokens) AS cache_read_tokens,
    sum(total_cost_usd) AS total_cost_usd, count(total_cost_usd) AS priced FROM runs"""
_EVENTS = "SELECT * FROM events WHERE run_id = ? ORDER BY seq LIMIT ? OFFSET ?"
_EXTENT = "SELECT count(*) AS events, max(ended_at) AS last FROM events WHERE run_id = ?"


def runs_page(trace: TraceDatabase, number: int) -> str:
    (totals,) = trace.query(_TOTALS)
    runs = trace.runs(RUNS_A_PAGE, (number - 1) * RUNS_A_PAGE)
    is_live = any(run["status"] == "running" for run in runs)
    has_more = totals["runs"] > number * RUNS_A_PAGE
    return _render("runs.html", number, has_more, is_live, totals=totals, runs=runs)


def run_page(trace: TraceDatabase, name: str, number: int) -> str:
    run = trace.run(name)
    (extent,) = trace.query(_EXTENT, run["run_id"])
    events = trace.query(_EVENTS, run["run_id"], EVENTS_A_PAGE, (number - 1) * EVENTS_A_PAGE)
    whole = max(0.001, _between(run["started_at"], run["ended_at"] or extent["last"]))
    for event in events:
        event["start"] = max(0.0, _between(run["started_at"], event["started_at"]))
        event["seconds"] = _between(event["started_at"], event["ended_at"])
    (phase,) = trace.parts("phases", run["run_id"])[-1:] or [{"error": None}]
    has_more, is_live = extent["events"] > number * EVENTS_A_PAGE, run["status"] == "running"
    about = {"run": run, "error": phase["error"], "events": events, "whole": whole}
    return _render("run.html", number, has_more, is_live, **about)


def _render(template: str, number: int, has_more: bool, is_live: bool, **values: Any) -> str:
    templates = templates_of(__package__)
    templates.filters.update(
        number=lambda count: "" if count is None else f"{round(count):,}",
        dollars=dollars,
        duration=duration,
        line=one_line,
        local=lambda at: f"{datetime.fromisoformat(at).astimezone():%d %b %H:%M}",
        hits=_hits,
        took=lambda run: _between(run["started_at"], run["ended_at"]),
        changes=lambda run: VERIFICATION.get(run["verification"], "unknown"),
    )
    paging = {"page": number, "has_more": has_more, "is_live": is_live}
    return printable(templates.get_template(template).render(**paging, **values))


def _between(start: str, end: str | None) -> float:
    return (datetime.fromisoformat(end or start) - datetime.fromisoformat(start)).total_seconds()


def _hits(row: Row) -> str:
    """Word the share of the prompt that came from the server's cache."""
    return f"{row['cache_read_tokens'] / row['prompt_tokens']:.0%}" if row["prompt_tokens"] else ""
