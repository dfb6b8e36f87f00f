"""`quire trace`."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import wraps
from pathlib import Path
from typing import Any

import click

from quire.cli.environment import env
from quire.cli.output import json_option, local_time, show, show_error, show_errors, show_json
from quire.core.errors import QuireError
from quire.core.text import escape_controls, format_dollars, format_table, one_line
from quire.receipts.trace import TraceRow
from quire.reports.trace import TraceDatabase, update_trace

_POLL_SECONDS = 0.5

TraceOpener = Callable[[], TraceDatabase]
"""Returns the trace, which is first brought up to date unless the user has named another."""

_run_argument = click.argument("name", metavar="RUN")


def _with_trace(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--db` to a command, and run it with a `TraceOpener` if there is a trace."""

    @click.option("--db", type=click.Path(path_type=Path), help="Read this file, as it is.")
    @wraps(command)
    def run_command(db: Path | None, **options: Any) -> None:
        reported: set[str] = set()

        def open_trace() -> TraceDatabase:
            if db is None:
                faults = [fault for fault in update_trace(env.paths) if fault not in reported]
                show_errors(faults)
                reported.update(faults)
            return TraceDatabase(db or env.paths.trace)

        if open_trace().path.exists():
            return command(open_trace, **options)
        if db:
            raise QuireError(f"There is no file {db}. Leave out --db for Quire's own trace.")
        show_error("There is no trace yet, as there has been no run.")
        return show_json([]) if options.get("as_json", "query" in options) else None

    return run_command


@click.group()
def trace() -> None:
    """Look into runs through a SQLite mirror, which is rebuilt if you delete it.

    \b
    Example:
      quire trace runs
    """


@trace.command()
@click.option("--limit", type=click.IntRange(1, 500), default=50, show_default=True)
@json_option
@_with_trace
def runs(open_trace: TraceOpener, limit: int, as_json: bool) -> None:
    """List the runs of every project, newest first.

    \b
    Example:
      quire trace runs --limit 5
    """
    columns = {"RUN": "run_id", "STARTED": "started_at", "STATUS": "status", "MODEL": "model"}
    _show_rows(
        open_trace().runs(limit), columns | _SPENDING_COLUMNS | {"REQUEST": "request"}, as_json
    )


@trace.command()
@_run_argument
@json_option
@_with_trace
def phases(open_trace: TraceOpener, name: str, as_json: bool) -> None:
    """List a run's phases.

    \b
    Example:
      quire trace phases 7hq2
    """
    rows = open_trace().rows_of_run("phases", name)
    columns = {"PHASE": "name", "OWNER": "owner", "STARTED": "started_at", "STATUS": "status"}
    _show_rows(rows, columns | _SPENDING_COLUMNS | {"ERROR": "error"}, as_json)


@trace.command()
@_run_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the run has ended.")
@_with_trace
def tail(open_trace: TraceOpener, name: str, follow: bool) -> None:
    """Print a run's events.

    \b
    Example:
      quire trace tail 7hq2 --follow
    """
    seen = 0
    while True:
        run = (opened := open_trace()).run(name)
        for event in opened.rows_of_run("events", run["run_id"], seen):
            seen = event["seq"]
            at = datetime.fromisoformat(event["ended_at"]).astimezone()
            what = " ".join(filter(None, (event["name"], event["outcome"])))
            show(escape_controls(f"{at:%H:%M:%S}  {event['type']:<13}  {what}: {event['label']}"))
        if not follow or run["status"] != "running":
            return
        time.sleep(_POLL_SECONDS)


@trace.command()
@_run_argument
@json_option
@_with_trace
def procs(open_trace: TraceOpener, name: str, as_json: bool) -> None:
    """List a run's own process and the commands that it ran.

    \b
    Example:
      quire trace procs 7hq2
    """
    rows = open_trace().rows_of_run("processes", name)
    columns = {"KIND": "kind", "NAME": "name", "PID": "pid", "HOST": "host"}
    _show_rows(rows, columns | {"STARTED": "started_at", "COMMAND": "command"}, as_json)


@trace.command()
@click.argument("query")
@_with_trace
def sql(open_trace: TraceOpener, query: str) -> None:
    """Run one SELECT or WITH, and print its rows as a JSON array.

    \b
    Example:
      quire trace sql "select model, sum(total_tokens) as tokens from runs group by model"
    """
    show_json(open_trace().query(query))


@trace.command()
@click.option("--port", type=click.IntRange(0, 65_535), default=0, help="By default a free one.")
@_with_trace
def ui(open_trace: TraceOpener, port: int) -> None:
    """Serve read-only pages on this machine's loopback, until Ctrl+C.

    \b
    Example:
      quire trace ui --port 8765
    """
    from quire.reports.trace_ui import TraceServer

    with TraceServer(open_trace, port) as server, suppress(KeyboardInterrupt):
        show(server.url)
        server.serve_forever()


_SPENDING_COLUMNS = {"TOKENS": "total_tokens", "COST": "total_cost_usd"}
_FORMATS: dict[str, Callable[[Any], str]] = {
    "started_at": local_time,
    "total_tokens": "{:,}".format,
    "total_cost_usd": format_dollars,
}


def _show_rows(rows: Sequence[TraceRow], columns: Mapping[str, str], as_json: bool) -> None:
    if as_json:
        return show_json(rows)
    cells = [[_FORMATS.get(c, _format_plain)(row[c]) for c in columns.values()] for row in rows]
    return show(format_table([list(columns), *cells]))


def _format_plain(value: object) -> str:
    return "" if value is None else one_line(str(value), 80)
