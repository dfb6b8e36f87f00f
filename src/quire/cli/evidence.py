"""`quire evidence`."""

from pathlib import Path

import click

from quire.cli.environment import env
from quire.cli.output import (
    json_option,
    local_time,
    show,
    show_error,
    show_errors,
    show_json,
    show_table,
)
from quire.core.errors import QuireError, UsageError
from quire.core.text import format_count, format_dollars, format_table
from quire.receipts.archive import RunArchive, receipts_of_session
from quire.reports.bundles import build_bundle, bundle_folders, find_bundle, read_bundle


@click.group()
def evidence() -> None:
    """Gather what a reviewer needs of a run or a session into one folder.

    \b
    Example:
      quire evidence build --session k3v9
    """


@evidence.command()
@click.option("--run", metavar="ID", help="One run; by default this project's newest.")
@click.option("--session", metavar="ID", help="Every run of a session.")
@json_option
def build(run: str | None, session: str | None, as_json: bool) -> None:
    """Build a bundle. If a receipt does not verify, it is still built, and the status is 1.

    \b
    Example:
      quire evidence build --run 7hq2
    """
    if run is not None and session is not None:
        raise UsageError("Give --run or --session, not both.")
    runs = RunArchive(env.paths)
    if session is not None:
        folder = build_bundle(runs, "session", *receipts_of_session(runs, session))
    else:
        path = runs.newest(env.root) if run is None else runs.find(run)
        folder = build_bundle(runs, "run", path.stem, [path])
    show_errors(runs.faults)
    env.exit(not _show_bundle(folder, as_json))


@evidence.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the bundles, newest first.

    \b
    Example:
      quire evidence list
    """
    found = []
    for folder in bundle_folders(env.paths):
        try:
            found.append(read_bundle(folder)[0])
        except QuireError as error:
            show_error(str(error))
    found.sort(key=lambda each: each.generated_at, reverse=True)
    if as_json:
        return show_json({"bundles": found})
    rows = [
        [b.evidence_id, local_time(b.generated_at), str(b.totals.runs), " ".join(b.tags)]
        for b in found
    ]
    empty = "There are no bundles yet. `quire evidence build` makes one."
    return show_table(["ID", "BUILT", "RUNS", "TAGS"], rows, empty=empty)


@evidence.command()
@click.argument("name", metavar="ID")
@json_option
def inspect(name: str, as_json: bool) -> None:
    """Print a bundle's totals and findings. ID is the bundle's, or its run's or session's.

    \b
    Example:
      quire evidence inspect run-7hq2
    """
    _show_bundle(find_bundle(env.paths, name), as_json)


def _show_bundle(folder: Path, as_json: bool) -> bool:
    """Print a bundle, and tell whether its receipts verified when it was built."""
    overview, findings = read_bundle(folder)
    totals = overview.totals
    if as_json:
        show_json({"folder": str(folder), "overview": overview, "findings": findings})
    else:
        work = f"{format_count(totals.runs, 'run')}, {format_count(totals.tool_calls, 'call')}"
        cost = format_dollars(totals.cost_usd, totals.cost_estimated)
        show(f"{folder}\n{work}, {totals.tokens:,} tokens, cost {cost}")
        show(format_table([[f.severity, f.tag, f.run_id, f.message] for f in findings]))
    return overview.intact
