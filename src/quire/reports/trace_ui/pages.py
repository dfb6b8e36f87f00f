"""The trace's two pages, the list of runs and one run, as they are at this moment."""

import base64
import hashlib
from datetime import datetime
from pathlib import Path
from typing import Any

from quire.core.records import now
from quire.core.text import escape_controls, format_count, format_dollars, format_duration, one_line
from quire.receipts.trace import TraceRow
from quire.reports import trace_labels as labels
from quire.reports.templating import load_templates
from quire.reports.trace import TraceDatabase

_RUNS_PER_PAGE = 100
_EVENTS_PER_PAGE = 1_000

_SCRIPT = Path(__file__).with_name("live.js").read_text()
SCRIPT_HASH = f"sha256-{base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()}"
"""Names the one script that a page may run."""

_TOTALS_QUERY = """SELECT count(*) AS runs, total(total_tokens) AS total_tokens,
    total(prompt_tokens) AS prompt_tokens, total(cache_read_tokens) AS cache_read_tokens,
    sum(total_cost_usd) AS total_cost_usd, count(total_cost_usd) AS priced,
    max(cost_estimated AND total_cost_usd NOT NULL) AS cost_estimated,
    total(integrity = 'failed') AS unverified FROM runs"""
_RUNS_QUERY = """SELECT *,
    (SELECT count(DISTINCT assignment_id) FROM runs WHERE parent_run_id = run.run_id) AS workers,
    (SELECT total(status = 'fail') FROM (SELECT status, max(started_at) FROM runs
        WHERE parent_run_id = run.run_id GROUP BY assignment_id)) AS failed,
    (SELECT count(*) FROM runs WHERE parent_run_id = run.run_id AND integrity = 'failed')
        AS unverified,
    CASE status WHEN 'running' THEN (SELECT name || ' ' || label FROM events
        WHERE run_id = run.run_id AND outcome = 'running') END AS doing
    FROM runs AS run WHERE NOT EXISTS (SELECT 1 FROM runs WHERE run_id = run.parent_run_id)
    ORDER BY started_at DESC LIMIT ? OFFSET ?"""
_EXTENT_QUERY = """SELECT count(*) AS events, max(ended_at) AS last,
    total(outcome = 'running') AS running FROM events WHERE run_id = ?"""
_FAILED_CHECKS_QUERY = """SELECT * FROM events WHERE run_id = ?1 AND outcome = 'error' AND seq IN (
    SELECT max(seq) FROM events WHERE run_id = ?1 AND type = 'check' GROUP BY coalesce(text, label)
    ) ORDER BY seq DESC LIMIT 3"""


def render_runs(trace: TraceDatabase, number: int) -> str:
    """Render one page of the list. A worker is counted under its parent, if that is listed."""
    if not trace.path.exists():
        return _render("runs.html", trace, number, False, totals=None, runs=[])
    (totals,) = trace.query(_TOTALS_QUERY)
    runs = trace.query(_RUNS_QUERY, _RUNS_PER_PAGE + 1, (number - 1) * _RUNS_PER_PAGE)
    has_more = len(runs) > _RUNS_PER_PAGE
    return _render("runs.html", trace, number, has_more, totals=totals, runs=runs[:_RUNS_PER_PAGE])


def render_run(trace: TraceDatabase, name: str, number: int) -> str:
    """Render one page of a run's timeline."""
    run = trace.run(name)
    run_id = run["run_id"]
    (extent,) = trace.query(_EXTENT_QUERY, run_id)
    skipped = (number - 1) * _EVENTS_PER_PAGE
    has_failed = labels.changes_of(run).tone == "bad"
    about = {
        "run": run,
        "parents": trace.query("SELECT * FROM runs WHERE run_id = ?", run["parent_run_id"]),
        "phases": trace.rows_of_run("phases", run_id),
        "failed_checks": trace.query(_FAILED_CHECKS_QUERY, run_id) if has_failed else [],
        "workers": trace.workers(run_id),
        "events": trace.rows_of_run("events", run_id, skipped, _EVENTS_PER_PAGE),
        "extent": extent,
    }
    has_more = extent["events"] > number * _EVENTS_PER_PAGE
    return _render("run.html", trace, number, has_more, **about)


def _render(template: str, trace: TraceDatabase, number: int, has_more: bool, **values: Any) -> str:
    common = {"trace": trace, "page": number, "has_more": has_more, "script": _SCRIPT}
    return escape_controls(_TEMPLATES.get_template(template).render(**common, **values))


def _seconds_between(start: str, end: str | None) -> float:
    """Return the time from `start` to `end`, or until now."""
    elapsed = datetime.fromisoformat(end or now()) - datetime.fromisoformat(start)
    return max(0.0, elapsed.total_seconds())


def _time_taken(row: TraceRow) -> str:
    """Format how long a run or a step took. One that goes on gets a clock, with its seconds."""
    seconds = _seconds_between(row["started_at"], row["ended_at"])
    if row["ended_at"]:
        return format_duration(seconds) if seconds else ""
    if row["outcome"] != "running":
        return ""
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}".removeprefix("0:")


def _bar_style(row: TraceRow, run: TraceRow) -> str:
    """Return the CSS that places a step or a worker on its run's timeline."""
    whole = max(0.001, _seconds_between(run["started_at"], run["ended_at"]))
    left = min(1, _seconds_between(run["started_at"], row["started_at"]) / whole)
    width = min(1 - left, _seconds_between(row["started_at"], row["ended_at"]) / whole)
    return f"left: {left:.2%}; width: {width:.2%}"


def _cache_share(row: TraceRow) -> str:
    """Format the share of the prompt that came from the server's cache."""
    return f"{row['cache_read_tokens'] / row['prompt_tokens']:.0%}" if row["prompt_tokens"] else ""


_TEMPLATES = load_templates(__package__)
_TEMPLATES.filters.update(
    number=labels.format_number,
    count_of=format_count,
    cost=labels.cost_of,
    dollars=format_dollars,
    line=one_line,
    local=lambda at: f"{datetime.fromisoformat(at).astimezone():%d %b %H:%M}",
    hits=_cache_share,
    took=_time_taken,
    bar=_bar_style,
    outcome=labels.outcome_of,
    changes=labels.changes_of,
    state=labels.state_of,
    notes=labels.notes_on,
)
