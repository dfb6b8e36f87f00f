"""`quire undo`, `quire redo` and `quire diff`."""

import asyncio
import sys
from typing import Any

import click

from quire.agent.undo import Direction, undo_or_redo
from quire.cli.environment import env
from quire.cli.options import combine_options
from quire.cli.output import json_option, local_time, show, show_error, show_json, show_table
from quire.core.errors import UsageError
from quire.core.text import format_list, one_line
from quire.workspace.undo.history import TurnChanges, UndoHistory
from quire.workspace.undo.moves import OnConflict
from quire.workspace.undo.report import change_lines, loss_lines
from quire.workspace.undo.store import open_store

_conflict_options = combine_options(
    click.option("--keep-changed", is_flag=True, help="Pass over files that you changed."),
    click.option("--force", is_flag=True, help="Overwrite them, after saving them."),
    json_option,
)


@click.command()
@click.argument("turn", required=False)
@_conflict_options
def undo(turn: str | None, keep_changed: bool, force: bool, as_json: bool) -> None:
    """Put back the files that the last turn changed, or those of TURN.

    Each further undo goes one turn back. If you have changed one of the files since, nothing
    happens and it is named. Commits and changes of branch are taken back too.

    \b
    Example:
      quire undo
    """
    asyncio.run(_restore("undo", turn, _conflict_policy(keep_changed, force), as_json))


@click.command()
@_conflict_options
def redo(keep_changed: bool, force: bool, as_json: bool) -> None:
    """Take back the last undo.

    \b
    Example:
      quire redo
    """
    asyncio.run(_restore("redo", None, _conflict_policy(keep_changed, force), as_json))


def _turn_json(turn: TurnChanges) -> dict[str, Any]:
    begun = turn.log.header
    about = {"turn": begun.id, "sessionId": begun.session, "at": begun.at, "task": begun.task}
    paths: dict[str, Any] = {"files": turn.files, "shared": turn.shared, "notRestorable": turn.lost}
    paths |= {"buildOutput": turn.build_note} if turn.build_note else {}
    return about | {"undone": turn.log.is_undone} | paths


def _conflict_policy(keep_changed: bool, force: bool) -> OnConflict:
    if keep_changed and force:
        raise UsageError("Give --keep-changed or --force, not both.")
    return "keep" if keep_changed else "overwrite" if force else "stop"


async def _restore(
    direction: Direction, turn: str | None, on_conflict: OnConflict, as_json: bool
) -> None:
    async with open_store(env.paths, env.undo_root) as store:
        done = await undo_or_redo(direction, store, env.sessions, turn, on_conflict)
    if as_json:
        return show_json(_turn_json(done))
    begun = done.log.header
    heading = (
        f"{'Undid' if direction == 'undo' else 'Redid'} turn {begun.id}: {one_line(begun.task, 70)}"
    )
    lines = [f"  {line}" for line in change_lines(done.changes, reverse=True)]
    return show("\n".join([heading, *lines, *loss_lines(done.lost, "Not restored:")]))


@click.command()
@click.argument("turn", required=False)
@click.option("--list", "every", is_flag=True, help="List the turns that changed files.")
@click.option("--stat", is_flag=True, help="Name the files, without their content.")
@json_option
def diff(turn: str | None, every: bool, stat: bool, as_json: bool) -> None:
    """Show what the last turn changed, or what TURN did.

    \b
    Examples:
      quire diff
      quire diff --list
    """
    asyncio.run(_list_turns(as_json) if every else _show_diff(turn, stat, as_json))


async def _list_turns(as_json: bool) -> None:
    async with open_store(env.paths, env.undo_root) as store:
        history = UndoHistory(store)
        turns = [await history.without_build_output(turn) for turn in await history.turns()]
    if as_json:
        show_json({"turns": list(map(_turn_json, turns))})
    else:
        heading = ["TURN", "STARTED", "FILES", "STATE", "TASK"]
        show_table(heading, map(_turn_row, turns), empty="No turn has changed files here.")


async def _show_diff(name: str | None, stat: bool, as_json: bool) -> None:
    async with open_store(env.paths, env.undo_root) as store:
        history = UndoHistory(store)
        turn = await history.without_build_output(await history.find(name))
        is_binary = not (as_json or sys.stdout.isatty())
        patch, others = (b"", turn.changes) if stat else await history.patch(turn, binary=is_binary)
    if as_json:
        return show_json(_turn_json(turn) | {"patch": patch.decode(errors="replace")})
    if patch and sys.stdout.isatty():
        show(patch.decode(errors="replace").removesuffix("\n"))
    else:  # byte for byte, so that `git apply` takes it, and passes over the list
        sys.stdout.buffer.write(patch)
        sys.stdout.buffer.flush()
    lines = change_lines(others, reverse=False, sizes=not stat)
    lines += filter(None, [turn.build_note])
    if lines or not patch:
        show("\n".join([*["", "Other files:"] * bool(patch), *lines]) or "No saved file changed.")
    if turn.shared:
        show_error(f"these may also hold changes of yours: {format_list(turn.shared, 20)}")
    if turn.lost:
        show_error("\n".join(loss_lines(turn.lost, "these have no copy, and are not shown:")))
    return None


def _turn_row(turn: TurnChanges) -> list[str]:
    log = turn.log
    started = local_time(log.header.at)
    state = "undone" if log.is_undone else "running" if log.is_running else "applied"
    return [log.header.id, started, str(len(turn.files)), state, one_line(log.header.task, 60)]
