"""`quire session`."""

from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import click
import msgspec

from quire.cli.completion import complete_session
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
from quire.core.errors import UsageError
from quire.core.text import one_line
from quire.ledger.overview import SessionOverview, build_overview
from quire.ledger.reader import LedgerReader
from quire.ledger.store import LEDGER_NAME
from quire.ledger.writer import Ledger
from quire.reports.transcript import render_transcript
from quire.reports.usage.findings import usage_fields
from quire.settings.project_root import enter_project

_session_argument = click.argument(
    "name", metavar="[SESSION]", required=False, shell_complete=complete_session
)


@click.group()
def session() -> None:
    """List, show, export, import, fork and branch sessions.

    The start of an id is enough to name a session.

    \b
    Example:
      quire session list
    """


@session.command("list")
@click.option("--all", "everywhere", is_flag=True, help="Include other projects.")
@json_option
def list_(everywhere: bool, as_json: bool) -> None:
    """List this project's sessions, newest first.

    \b
    Example:
      quire session list --all
    """
    sessions = []
    for path in env.sessions.ledgers(None if everywhere else env.root):
        try:
            sessions.append(build_overview(LedgerReader(path)))
        except (UsageError, OSError) as error:
            show_error(str(error))
    sessions = [each for each in sessions if each.turns]
    if as_json:
        show_json({"sessions": list(map(_session_json, sessions))})
    else:
        heading = ["ID", "UPDATED", "TURNS", "STATUS", *(["PROJECT"] if everywhere else []), "TASK"]
        rows = (_session_row(each, everywhere) for each in sessions)
        show_table(
            heading, rows, empty="There are no sessions here yet. Start one with `quire run`."
        )


@session.command("show")
@_session_argument
@click.option("--all", "every_branch", is_flag=True, help="Include abandoned branches.")
@click.option("--full", is_flag=True, help="Print reasoning and tool results in full.")
@json_option
def show_(name: str | None, every_branch: bool, full: bool, as_json: bool) -> None:
    """Print a session, by default the newest, with its entry ids.

    \b
    Example:
      quire session show k3v9 --full
    """
    ledger = open_ledger(name)
    ids = list(ledger.locations) if every_branch else ledger.lineage()
    if as_json:
        entries = [msgspec.Raw(line) for line in ledger.lines(ids)]
        return show_json({"session": _session_json(build_overview(ledger)), "entries": entries})
    return show(
        "\n".join(render_transcript(build_overview(ledger), ledger.entries(ids), full=full))
    )


@session.command()
@_session_argument
@click.option("--out", metavar="PATH", help="A file, a folder, or - to print it.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["html", "md"], case_sensitive=False),
    help="By default md if PATH ends in .md, and otherwise html.",
)
def export(name: str | None, out: str | None, form: Literal["html", "md"] | None) -> None:
    """Save a session, by default the newest, as one HTML page or as Markdown.

    It goes to the project's .quire/exports unless you name a place, and its path is printed.

    \b
    Example:
      quire session export k3v9 --out review.html
    """
    from quire.reports.export import export_session, render_session

    ledger = open_ledger(name)
    if out == "-":
        return show(render_session(ledger, env.paths, form or "html").removesuffix("\n"))
    if out and out.endswith("/") and not Path(out).is_dir():
        raise UsageError(f"There is no folder {out}. Create it, or name a file.")
    return show(str(export_session(ledger, env.paths, Path(out) if out else None, form)))


@session.command()
@_session_argument
@click.option("--at", "entry", metavar="ENTRY", help="Copy only up to this entry.")
def fork(name: str | None, entry: str | None) -> None:
    """Copy a session to a new one, and print its id.

    \b
    Example:
      quire run --session "$(quire session fork k3v9)" "Try it with a direct solver"
    """
    show(env.sessions.fork(open_ledger(name), entry).parent.name)


@session.command()
@click.argument("name", metavar="SESSION", shell_complete=complete_session)
@click.argument("entry")
def branch(name: str, entry: str) -> None:
    """Make a session go on from an earlier entry.

    What followed that entry stays in the ledger. The project's files are not changed.

    \b
    Example:
      quire session branch k3v9 7hq2m4xa
    """
    with closing(Ledger(env.sessions.find(name))) as ledger:
        ledger.branch_from(entry)
        show(f"Session {ledger.header.id} now goes on from {entry}.")


@session.command("import")
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@json_option
def import_(path: Path, as_json: bool) -> None:
    """Make another agent's log a session of this project, and print its id.

    It reads the logs of Clio Coder, Claude Code, Codex, pi and mini-swe-agent, and Quire's own.

    \b
    Example:
      quire --resume "$(quire session import old/current.jsonl)"
    """
    from quire.admin.imports import import_session
    from quire.ledger.logs import UnreadableLogError, read_log

    try:
        trace = read_log(path / LEDGER_NAME if path.is_dir() else path)
    except UnreadableLogError as error:
        raise UsageError(str(error)) from None
    for warning in trace.warnings:
        show_error(f"Read in part: {warning}")
    root = enter_project(env.paths.state, env.start, stores_data=True)
    name = import_session(env.sessions, trace, root)
    return show_json({"id": name, "entries": len(trace.entries)}) if as_json else show(name)


def open_ledger(name: str | None) -> LedgerReader:
    """Open a session by its id or the path of its ledger or folder, by default the newest."""
    if name and ("/" in name or name.endswith(".jsonl")):
        path = Path(name, LEDGER_NAME) if Path(name).is_dir() else Path(name)
        if not path.is_file():
            raise UsageError(f"There is no ledger at {path}.")
    else:
        path = env.sessions.find(name) if name else env.sessions.newest(env.root, env.start)
    ledger = LedgerReader(path)
    show_errors(ledger.warnings)
    return ledger


def _session_json(each: SessionOverview) -> dict[str, Any]:
    return {**msgspec.to_builtins(each), "usage": usage_fields(each.usage)}


def _session_row(each: SessionOverview, with_project: bool) -> list[str]:
    updated = local_time(each.updated_at)
    status = each.status or "unfinished"
    project = [each.cwd] if with_project else []
    return [each.id, updated, str(each.turns), status, *project, one_line(each.task, 60)]
