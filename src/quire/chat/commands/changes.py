"""Seeing and taking back what the agent changed."""

from collections.abc import Awaitable, Callable

from quire.chat.controller import ChatController
from quire.chat.ledger_events import when
from quire.chat.registry import command
from quire.core.errors import QuireError
from quire.core.screen import Patch, PickerRow, StyledText
from quire.core.text import counted, one_line
from quire.workspace.snapshots.history import TurnChanges, UndoHistory
from quire.workspace.snapshots.report import change_lines, loss_lines
from quire.workspace.snapshots.undo import ConflictError, OnConflict

_ON_CONFLICT: list[PickerRow[OnConflict]] = [
    PickerRow("stop", "Change nothing"),
    PickerRow("keep", "Leave those, and restore the rest"),
    PickerRow("overwrite", "Overwrite them too", "this can be taken back"),
]


@command("undo")
async def undo(chat: ChatController, _: str) -> None:
    """Put back the files that the last turn changed."""
    await _move(chat, "Undid", lambda how: chat.session.undo(on_conflict=how))


@command("redo")
async def redo(chat: ChatController, _: str) -> None:
    """Take back the last undo."""
    await _move(chat, "Redid", chat.session.redo)


@command("diff [list]", anytime=True, words=["list"])
async def diff(chat: ChatController, which: str) -> None:
    """Show what the last turn changed, or pick a turn."""
    history = UndoHistory(chat.services.tool_env.store)
    if not which:
        turn = await history.find(None)
    elif not (turns := await history.turns()):
        raise QuireError("No turn has changed files here.")
    elif picked := await chat.screen.pick("Changes of", list(map(_choice, turns))):
        turn = picked
    else:
        return
    patch = (await history.patch(turn)).decode(errors="replace")
    named = StyledText("\n".join(change_lines(turn.changes, reverse=False)))
    heading = StyledText(f"Changes of “{one_line(turn.log.begun.task, 70)}”", "strong")
    chat.screen.show(heading, Patch(patch) if patch else named, *_lost(turn, "No copy of:"))


async def _move(
    chat: ChatController, did: str, move: Callable[[OnConflict], Awaitable[TurnChanges]]
) -> None:
    try:
        done = await move("stop")
    except ConflictError as conflict:
        chat.notify(f"Nothing has been changed yet, because {conflict.doubt}", "warning")
        how = await chat.screen.pick("What about those?", _ON_CONFLICT)
        if how is None or how == "stop":
            return
        done = await move(how)
    heading = StyledText(f"{did} “{one_line(done.log.begun.task, 70)}”", "strong")
    lines = StyledText("\n".join(change_lines(done.changes, reverse=True)))
    chat.screen.show(heading, lines, *_lost(done, "Not restored:"))


def _lost(turn: TurnChanges, heading: str) -> list[StyledText]:
    return [StyledText("\n".join(loss_lines(turn.lost, heading)), "warning")] if turn.lost else []


def _choice(turn: TurnChanges) -> PickerRow[TurnChanges]:
    begun, state = turn.log.begun, " · undone" if turn.log.is_undone else ""
    note = f"{when(begun.at)} · {counted(len(turn.files), 'file')}{state}"
    return PickerRow(turn, begun.task, note, "\n".join(turn.files[:20]))
