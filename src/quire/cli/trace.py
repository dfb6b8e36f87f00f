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
from quire.cli.output import complain, complain_of, json_option, local_time, show, show_json
from quire.core.errors import QuireError
from quire.core.text import dollars, one_line, printable, table
from quire.receipts.trace.reading import TraceDatabase
from quire.receipts.trace.rows import Row
from quire.receipts.trace.updating import update_trace

POLL_SECONDS = 0.5

Opener = Callable[[], TraceDatabase]
"""Returns the trace, which is first brought up to date unless the user has named another."""

_run = click.argument("name", metavar="RUN")


def _with_trace(command: Callable[..., None]) -> Callable[..., None]:
    @click.option("--db", type=click.Path(path_type=Path), help="Read this file, as it is.")
    @wraps(command)
    def opening(db: Path | None, **options: Any) -> None:
        told: set[str] = set()

        def current() -> TraceDatabase:
            if db is None:
                faults = [fault for fault in update_trace(env.paths) if fault not in told]
                complain_of(faults)
                told.update(faults)
            return TraceDatabase(db or env.paths.trace)

        if current().path.exists():
            return command(current, **options)
        if db:
            raise QuireError(f"There is no file {db}. Leave out --db for Quire's own trace.")
        complain("There is no trace yet, as there has been no run.")
        return show_json([]) if options.get("as_json", "query" in options) else None

    return opening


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
def runs(current: Opener, limit: int, as_json: bool) -> None:
    """List the runs of every project, newest first.

    \b
    Example:
      quire trace runs --limit 5
    """
    columns = {"RUN": "run_id", "STARTED": "started_at", "STATUS": "status", "MODEL": "model"}
    _print(current().runs(limit), columns | _SPENT | {"REQUEST": "request"}, as_json)


@trace.command()
@_run
@json_option
@_with_trace
def phases(current: Opener, name: str, as_json: bool) -> None:
    """List a run's phases.

    \b
    Example:
      quire trace phases 7hq2
    """
    rows = current().parts("phases", name)
    columns = {"PHASE": "name", "OWNER": "owner", "STARTED": "started_at", "STATUS": "status"}
    _print(rows, columns | _SPENT | {"ERROR": "error"}, as_json)


@trace.command()
@_run
@click.option("-f", "--follow", is_flag=True, help="Go on until the run has ended.")
@_with_trace
def tail(current: Opener, name: str, follow: bool) -> None:
    """Print a run's events.

    \b
    Example:
      quire trace tail 7hq2 --follow
    """
    seen = 0
    while True:
        run = (opened := current()).run(name)
        for event in opened.parts("events", run["run_id"], seen):
            seen, at = event["seq"], datetime.fromisoformat(event["ended_at"]).astimezone()
            what = " ".join(filter(None, (event["name"], event["outcome"])))
            show(printable(f"{at:%H:%M:%S}  {event['type']:<13}  {what}: {event['label']}"))
        if not follow or run["status"] != "running":
            return
        time.sleep(POLL_SECONDS)


@trace.command()
@_run
@json_option
@_with_trace
def procs(current: Opener, name: str, as_json: bool) -> None:
    """List a run's own process and the commands that it ran.

    \b
    Example:
      quire trace procs 7hq2
    """
    rows = current().parts("processes", name)
    columns = {"KIND": "kind", "NAME": "name", "PID": "pid", "HOST": "host"}
    _print(rows, columns | {"STARTED": "started_at", "COMMAND": "command"}, as_json)


@trace.command()
@click.argument("query")
@_with_trace
def sql(current: Opener, query: str) -> None:
    """Run one SELECT or WITH, and print its rows as a JSON array.

    \b
    Example:
      quire trace sql "select model, sum(total_tokens) as tokens from runs group by model"
    """
    show_json(current().query(query))


@trace.command()
@click.option("--port", type=click.IntRange(0, 65_535), default=0, help="By default a free one.")
@_with_trace
def ui(current: Opener, port: int) -> None:
    """Serve read-only pages on this machine's loopback, until Ctrl+C.

    \b
    Example:
      quire trace ui --port 8765
    """
    from quire.reports.trace_ui.server import TraceServer

    with TraceServer(current, port) as server, suppress(KeyboardInterrupt):
        show(server.url)
        server.serve_forever()


_SPENT = {"TOKENS": "total_tokens", "COST": "total_cost_usd"}
_FORMATS: dict[str, Callable[[Any], str]] = {
    "started_at": local_time,
    "total_tokens": "{:,}".format,
    "total_cost_usd": dollars,
}


def _print(rows: Sequence[Row], columns: Mapping[str, str], as_json: bool) -> None:
    if as_json:
        return show_json(rows)
    cells = [[_FORMATS.get(c, _plain)(row[c]) for c in columns.values()] for row in rows]
    return show(table([list(columns), *cells]))


def _plain(value: object) -> str:
    return "" if value is None else one_line(str(value), 80)
