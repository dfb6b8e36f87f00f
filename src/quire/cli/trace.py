"""`quire trace`."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial, wraps
from pathlib import Path
from textwrap import indent
from typing import Any

import click

from quire.cli.environment import env
from quire.cli.output import json_option, local_time, show, show_error, show_errors, show_json
from quire.core.errors import QuireError
from quire.core.text import escape_controls, format_table, one_line
from quire.receipts.trace import TraceRow
from quire.reports import trace_labels as labels
from quire.reports.trace import TraceDatabase
from quire.reports.trace_update import update_trace

_POLL_SECONDS = 0.5

TraceOpener = Callable[[], TraceDatabase]
"""Returns the trace, which is first brought up to date unless the user has named another."""

_Columns = Mapping[str, str | Callable[[TraceRow], str]]
"""For each heading, the name of a column or a function that gives a row's cell."""

_run_argument = click.argument("name", metavar="RUN")


def _with_trace(command: Callable[..., None], waits: bool = False) -> Callable[..., None]:
    """Add `--db` to a command, and give it a `TraceOpener`. It needs a trace, unless it `waits`."""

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

        if open_trace().path.exists() or (waits and not db):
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
    columns: _Columns = {
        "RUN": "run_id",
        "STARTED": _started,
        "OUTCOME": lambda run: labels.outcome_of(run).text,
        "CHANGES": lambda run: labels.changes_of(run).text,
        "PARENT": "parent_run_id",
        "MODEL": "model",
        **_SPENDING_COLUMNS,
        "REQUEST": "request",
    }
    _show_rows(open_trace().runs(limit), columns, as_json)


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
    columns: _Columns = {"PHASE": "name", "OWNER": "owner", "STARTED": _started, "STATUS": "status"}
    rows = _rows_of_run(open_trace(), "phases", name)
    _show_rows(rows, {**columns, **_SPENDING_COLUMNS, "ERROR": "error"}, as_json)


@trace.command()
@_run_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the run has ended.")
@_with_trace
def tail(open_trace: TraceOpener, name: str, follow: bool) -> None:
    """Print a run's events, and then how its workers ended.

    \b
    Example:
      quire trace tail 7hq2 --follow
    """
    seen = 0
    running = None
    while True:
        run = (opened := open_trace()).run(name)
        for event in opened.rows_of_run("events", run["run_id"], seen):
            if event["ended_at"]:
                seen = event["seq"]
            elif event["outcome"] == "running" and event["event_id"] != running:
                running = event["event_id"]
            else:
                continue
            what = " ".join(filter(None, (event["name"], event["outcome"])))
            notes = [note.text for note in labels.notes_on(event, opened)]
            _show_step(event, event["type"], f"{what}: {event['label']}", notes)
        if not follow or run["status"] != "running":
            break
        time.sleep(_POLL_SECONDS)
    for worker in opened.workers(run["run_id"]):
        what = f"{worker['agent']} {worker['run_id']} {labels.outcome_of(worker).text}"
        _show_step(worker, "worker", f"{what}: {_cell(worker, 'request')}", [worker["error"] or ""])
    _warn_if_unverified(run)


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
    rows = _rows_of_run(open_trace(), "processes", name)
    columns = {"KIND": "kind", "NAME": "name", "PID": "pid", "HOST": "host"}
    _show_rows(rows, {**columns, "STARTED": _started, "COMMAND": "command"}, as_json)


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
@partial(_with_trace, waits=True)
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


_SPENDING_COLUMNS: _Columns = {
    "TOKENS": lambda row: labels.format_number(row["total_tokens"]),
    "COST": labels.cost_of,
}


def _rows_of_run(opened: TraceDatabase, table: str, name: str) -> list[TraceRow]:
    run = opened.run(name)
    _warn_if_unverified(run)
    return opened.rows_of_run(table, run["run_id"])


def _warn_if_unverified(run: TraceRow) -> None:
    if run["integrity_fault"]:
        show_error(f"Run {run['run_id']} is not verified. {run['integrity_fault']}")


def _show_step(row: TraceRow, kind: str, text: str, notes: Sequence[str]) -> None:
    at = datetime.fromisoformat(row["ended_at"] or row["started_at"]).astimezone()
    lines = [f"{at:%H:%M:%S}  {kind:<13}  {text}", *(indent(n, " " * 27) for n in notes if n)]
    show(escape_controls("\n".join(lines)))


def _show_rows(rows: Sequence[TraceRow], columns: _Columns, as_json: bool) -> None:
    if as_json:
        return show_json(rows)
    cells = [[_cell(row, column) for column in columns.values()] for row in rows]
    return show(format_table([list(columns), *cells]))


def _cell(row: TraceRow, column: str | Callable[[TraceRow], str]) -> str:
    value = column(row) if callable(column) else row[column]
    return "" if value is None else one_line(str(value), 80)


def _started(row: TraceRow) -> str:
    return local_time(row["started_at"])
