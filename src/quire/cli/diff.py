"""`quire diff`."""

import asyncio
import sys

import click

from quire.cli.environment import env
from quire.cli.output import complain, json_option, local_time, show, show_json
from quire.cli.undo import as_data
from quire.core.text import one_line, table
from quire.workspace.history import open_store
from quire.workspace.snapshots.history import TurnChanges, UndoHistory
from quire.workspace.snapshots.report import change_lines, loss_lines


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
    asyncio.run(_list(as_json) if every else _show(turn, stat, as_json))


async def _list(as_json: bool) -> None:
    async with open_store(env.paths, env.root) as store:
        turns = await UndoHistory(store).turns()
    if as_json:
        show_json({"turns": list(map(as_data, turns))})
    elif turns:
        show(table([["TURN", "STARTED", "FILES", "STATE", "TASK"], *map(_row, turns)]))
    else:
        show("No turn has changed files here.")


async def _show(name: str | None, stat: bool, as_json: bool) -> None:
    async with open_store(env.paths, env.root) as store:
        turn = await UndoHistory(store).find(name)
        patch = (
            b""
            if stat
            else await UndoHistory(store).patch(turn, binary=not (as_json or sys.stdout.isatty()))
        )
    if as_json:
        return show_json(as_data(turn) | {"patch": patch.decode(errors="replace")})
    if not patch:  # a change of mode or of an empty folder has no patch
        show("\n".join(change_lines(turn.changes, reverse=False)) or "No copied file changed.")
    elif sys.stdout.isatty():
        show(patch.decode(errors="replace").removesuffix("\n"))
    else:  # byte for byte, so that `git apply` takes it
        sys.stdout.buffer.write(patch)
    if turn.lost:
        complain("\n".join(loss_lines(turn.lost, "these have no copy, and are not shown:")))
    return None


def _row(turn: TurnChanges) -> list[str]:
    log = turn.log
    started = local_time(log.begun.at)
    state = "undone" if log.is_undone else "running" if log.is_running else "applied"
    return [log.begun.id, started, str(len(turn.files)), state, one_line(log.begun.task, 60)]
