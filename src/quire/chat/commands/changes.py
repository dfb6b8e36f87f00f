"""/undo, /redo and /diff."""

from collections.abc import Awaitable, Callable

from quire.chat.controller import ChatController
from quire.chat.ledger_events import format_time
from quire.chat.registry import command
from quire.core.errors import QuireError
from quire.core.screen import Patch, PickerRow, StyledText, View
from quire.core.text import format_count, one_line
from quire.workspace.undo.history import TurnChanges, UndoHistory
from quire.workspace.undo.moves import ConflictError, OnConflict
from quire.workspace.undo.report import change_lines, loss_lines

_ON_CONFLICT: list[PickerRow[OnConflict]] = [
    PickerRow("stop", "Change nothing"),
    PickerRow("keep", "Leave those, and restore the rest"),
    PickerRow("overwrite", "Overwrite them too", "this can be taken back"),
]


@command("undo")
async def undo(chat: ChatController, _: str) -> None:
    """Put back the files that the last turn changed."""
    await _restore(chat, "Undid", lambda how: chat.session.undo(on_conflict=how))


@command("redo")
async def redo(chat: ChatController, _: str) -> None:
    """Take back the last undo."""
    await _restore(chat, "Redid", chat.session.redo)


@command("diff [list]", anytime=True, words=["list"])
async def diff(chat: ChatController, which: str) -> None:
    """Show what the last turn changed, or pick a turn."""
    history = UndoHistory(chat.services.tool_env.store)
    if not which:
        turn = await history.find(None)
    elif not (turns := await history.turns()):
        raise QuireError("No turn has changed files here.")
    elif picked := await chat.screen.pick("Changes of", list(map(_turn_row, turns))):
        turn = picked
    else:
        return
    turn = await history.without_build_output(turn)
    patch, others = await history.patch(turn)
    views: list[View] = [Patch(patch.decode(errors="replace"))] if patch else []
    if lines := [
        *change_lines(others, reverse=False, sizes=True),
        *filter(None, [turn.build_note]),
    ]:
        views.append(StyledText("\n".join(lines)))
    heading = StyledText(f"Changes of “{one_line(turn.log.header.task, 70)}”", "strong")
    chat.screen.show(heading, *views, *_loss_warning(turn, "No copy of:"))


async def _restore(
    chat: ChatController, verb: str, restore: Callable[[OnConflict], Awaitable[TurnChanges]]
) -> None:
    """Undo or redo, and ask what to do if that meets a conflict."""
    try:
        done = await restore("stop")
    except ConflictError as conflict:
        chat.notify(f"Nothing has been changed yet, because {conflict.reason}", "warning")
        how = await chat.screen.pick("What about those?", _ON_CONFLICT)
        if how is None or how == "stop":
            return
        done = await restore(how)
    heading = StyledText(f"{verb} “{one_line(done.log.header.task, 70)}”", "strong")
    lines = StyledText("\n".join(change_lines(done.changes, reverse=True)))
    chat.screen.show(heading, lines, *_loss_warning(done, "Not restored:"))


def _loss_warning(turn: TurnChanges, heading: str) -> list[StyledText]:
    return [StyledText("\n".join(loss_lines(turn.lost, heading)), "warning")] if turn.lost else []


def _turn_row(turn: TurnChanges) -> PickerRow[TurnChanges]:
    header = turn.log.header
    state = " · undone" if turn.log.is_undone else ""
    note = f"{format_time(header.at)} · {format_count(len(turn.files), 'file')}{state}"
    return PickerRow(turn, header.task, note, "\n".join(turn.files[:20]))
