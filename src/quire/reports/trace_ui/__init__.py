"""`quire trace ui`: a server of read-only pages, which have no script and nothing to fetch."""

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs

from quire.core.errors import QuireError, UsageError, describe_error
from quire.core.text import escape_controls, format_dollars, format_duration, one_line
from quire.receipts.display import VERIFICATION_LABELS
from quire.receipts.trace import TraceRow
from quire.reports.templating import load_templates
from quire.reports.trace import TraceDatabase

_RUNS_PER_PAGE = 100
_EVENTS_PER_PAGE = 1_000

_TOTALS_QUERY = """SELECT count(*) AS runs, total(total_tokens) AS total_tokens,
    total(prompt_tokens) AS prompt_tokens, total(cache_read_tokens) AS cache_read_tokens,
    sum(total_cost_usd) AS total_cost_usd, count(total_cost_usd) AS priced FROM runs"""
_EVENTS_QUERY = "SELECT * FROM events WHERE run_id = ? ORDER BY seq LIMIT ? OFFSET ?"
_EXTENT_QUERY = "SELECT count(*) AS events, max(ended_at) AS last FROM events WHERE run_id = ?"


def _render_runs_page(trace: TraceDatabase, number: int) -> str:
    """Render one page of the list of runs."""
    (totals,) = trace.query(_TOTALS_QUERY)
    runs = trace.runs(_RUNS_PER_PAGE, (number - 1) * _RUNS_PER_PAGE)
    is_live = any(run["status"] == "running" for run in runs)
    has_more = totals["runs"] > number * _RUNS_PER_PAGE
    return _render("runs.html", number, has_more, is_live, totals=totals, runs=runs)


def _render_run_page(trace: TraceDatabase, name: str, number: int) -> str:
    """Render one page of a run's timeline."""
    run = trace.run(name)
    (extent,) = trace.query(_EXTENT_QUERY, run["run_id"])
    events = trace.query(
        _EVENTS_QUERY, run["run_id"], _EVENTS_PER_PAGE, (number - 1) * _EVENTS_PER_PAGE
    )
    whole = max(0.001, _seconds_between(run["started_at"], run["ended_at"] or extent["last"]))
    for event in events:
        event["start"] = max(0.0, _seconds_between(run["started_at"], event["started_at"]))
        event["seconds"] = _seconds_between(event["started_at"], event["ended_at"])
    (phase,) = trace.rows_of_run("phases", run["run_id"])[-1:] or [{"error": None}]
    has_more = extent["events"] > number * _EVENTS_PER_PAGE
    is_live = run["status"] == "running"
    about = {"run": run, "error": phase["error"], "events": events, "whole": whole}
    return _render("run.html", number, has_more, is_live, **about)


def _render(template: str, number: int, has_more: bool, is_live: bool, **values: Any) -> str:
    templates = load_templates(__package__)
    templates.filters.update(
        number=lambda count: "" if count is None else f"{round(count):,}",
        dollars=format_dollars,
        duration=format_duration,
        line=one_line,
        local=lambda at: f"{datetime.fromisoformat(at).astimezone():%d %b %H:%M}",
        hits=_cache_share,
        took=lambda run: _seconds_between(run["started_at"], run["ended_at"]),
        changes=lambda run: VERIFICATION_LABELS.get(run["verification"], "unknown"),
    )
    paging = {"page": number, "has_more": has_more, "is_live": is_live}
    return escape_controls(templates.get_template(template).render(**paging, **values))


def _seconds_between(start: str, end: str | None) -> float:
    return (datetime.fromisoformat(end or start) - datetime.fromisoformat(start)).total_seconds()


def _cache_share(row: TraceRow) -> str:
    """Format the share of the prompt that came from the server's cache."""
    return f"{row['cache_read_tokens'] / row['prompt_tokens']:.0%}" if row["prompt_tokens"] else ""


_HOST = "127.0.0.1"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}


class TraceServer(ThreadingHTTPServer):
    """Serves the trace's pages on loopback.

    It answers only under a secret path, since a login node has other users.
    """

    def __init__(self, open_trace: Callable[[], TraceDatabase], port: int) -> None:
        self.token = secrets.token_urlsafe(24)
        self._open_trace = open_trace
        self._lock = threading.Lock()
        try:
            super().__init__((_HOST, port), _TraceHandler)
        except OSError as error:
            raise UsageError(
                f"Cannot use port {port}: {describe_error(error)}. Leave out --port."
            ) from None

    @property
    def url(self) -> str:
        return f"http://{_HOST}:{self.server_port}/{self.token}/"

    def page(self, run: str, number: int) -> str:
        with self._lock:
            trace = self._open_trace()
        return _render_run_page(trace, run, number) if run else _render_runs_page(trace, number)


class _TraceHandler(BaseHTTPRequestHandler):
    server: TraceServer
    timeout = 30

    def do_GET(self) -> None:
        with suppress(ConnectionError):
            status, text = self._answer()
            body = text.encode()
            kind = "html" if status == HTTPStatus.OK else "plain"
            self.send_response(status)
            own = {"Content-Type": f"text/{kind}; charset=utf-8", "Content-Length": str(len(body))}
            for name, value in (_HEADERS | own).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def _answer(self) -> tuple[HTTPStatus, str]:
        path, _, query = self.path.partition("?")
        token, slash, run = path[1:].partition("/")
        if not (slash and secrets.compare_digest(token.encode(), self.server.token.encode())):
            return HTTPStatus.FORBIDDEN, "Open the whole address that `quire trace ui` printed."
        number = parse_qs(query).get("page", ["1"])[0]
        try:
            is_number = number.isdecimal() and len(number) < 10
            return HTTPStatus.OK, self.server.page(run, max(1, int(number)) if is_number else 1)
        except UsageError as error:
            return HTTPStatus.NOT_FOUND, str(error)
        except QuireError as error:
            return HTTPStatus.INTERNAL_SERVER_ERROR, str(error)

    def log_message(self, *_: object) -> None:
        """Log nothing, since a request's line holds the token."""
