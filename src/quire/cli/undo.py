"""`quire undo` and `quire redo`."""

import asyncio
from typing import Any

import click

from quire.agent.undo import Direction, undo_or_redo
from quire.cli.environment import env
from quire.cli.options import combine_options
from quire.cli.output import json_option, show, show_json
from quire.core.errors import UsageError
from quire.core.text import one_line
from quire.workspace.history import open_store
from quire.workspace.snapshots.history import TurnChanges
from quire.workspace.snapshots.report import change_lines, loss_lines
from quire.workspace.snapshots.undo import OnConflict

_options = combine_options(
    click.option("--keep-changed", is_flag=True, help="Pass over files that you changed."),
    click.option("--force", is_flag=True, help="Overwrite them, after saving them."),
    json_option,
)


@click.command()
@click.argument("turn", required=False)
@_options
def undo(turn: str | None, keep_changed: bool, force: bool, as_json: bool) -> None:
    """Put back the files that the last turn changed, or those of TURN.

    Each further undo goes one turn back. If you have changed one of the files since, nothing
    happens and it is named. Git's commits, index and stash are left alone.

    \b
    Example:
      quire undo
    """
    asyncio.run(_move("undo", turn, _on_conflict(keep_changed, force), as_json))


@click.command()
@_options
def redo(keep_changed: bool, force: bool, as_json: bool) -> None:
    """Take back the last undo.

    \b
    Example:
      quire redo
    """
    asyncio.run(_move("redo", None, _on_conflict(keep_changed, force), as_json))


def as_data(turn: TurnChanges) -> dict[str, Any]:
    begun = turn.log.begun
    about = {"turn": begun.id, "sessionId": begun.session, "at": begun.at, "task": begun.task}
    return about | {"undone": turn.log.is_undone, "files": turn.files, "notRestorable": turn.lost}


def _on_conflict(keep_changed: bool, force: bool) -> OnConflict:
    if keep_changed and force:
        raise UsageError("Give --keep-changed or --force, not both.")
    return "keep" if keep_changed else "overwrite" if force else "stop"


async def _move(direction: Direction, turn: str | None, how: OnConflict, as_json: bool) -> None:
    async with open_store(env.paths, env.root) as store:
        done = await undo_or_redo(direction, store, env.sessions, turn, how)
    if as_json:
        return show_json(as_data(done))
    begun = done.log.begun
    heading = (
        f"{'Undid' if direction == 'undo' else 'Redid'} turn {begun.id}: {one_line(begun.task, 70)}"
    )
    lines = [f"  {line}" for line in change_lines(done.changes, reverse=True)]
    return show("\n".join([heading, *lines, *loss_lines(done.lost, "Not restored:")]))
