"""/apply, which takes a candidate of a competition into the project."""

from quire.chat.controller import ChatController
from quire.chat.registry import command
from quire.core.errors import QuireError, UsageError
from quire.core.screen import Patch, PickerRow
from quire.core.text import format_count, format_list, one_line


@command("apply [candidate]", gives_way=True)
async def apply(chat: ChatController, argument: str) -> None:
    """Read a candidate of a competition, and apply it. /undo takes it back."""
    from quire.dispatch.compete import apply_candidate, render_edits

    rows = _candidate_rows(chat)
    if not rows:
        raise QuireError("No competition in this project has left a candidate with changes.")
    if wanted := argument.strip():
        if (chosen := (rows[0].value[0], wanted)) not in [row.value for row in rows]:
            raise UsageError(
                f"The last competition has no candidate {wanted} with changes. /apply lists them."
            )
    elif picked := await chat.screen.pick("Candidates", rows):
        chosen = picked
    else:
        return
    batch, candidate = chosen
    record, _ = chat.dispatcher.collect(batch)
    chat.screen.show(Patch(render_edits(chat.services.paths.blobs, record.candidates[candidate])))
    if not await chat.confirm(f"Apply candidate {candidate}?"):
        chat.notify("Nothing was applied.")
        return
    what = f"candidate {candidate} of batch {batch}"
    tool_env = chat.services.tool_env
    await tool_env.begin_turn(f"Apply {what}")  # so that it is undone by itself
    try:
        applied = await apply_candidate(chat.dispatcher.context, record, candidate)
    except QuireError as error:
        raise QuireError(f"{error} If another candidate is applied, /undo that.") from None
    finally:
        await tool_env.end_turn(has_changed=False)
    chat.notify(f"{applied} /undo takes it back.")
    chat.session.tell(f"The user chose {what}. {applied}")


def _candidate_rows(chat: ChatController) -> list[PickerRow[tuple[str, str]]]:
    """List each candidate that changed something, by batch and number, from the newest batch."""
    from quire.dispatch.compete import winner_of

    rows = []
    for record in (each for each in reversed(chat.dispatcher.records()) if each.is_over):
        runs = {each.step: each.runs[-1] for each in record.assignments if each.runs}
        for name, edits in sorted(record.candidates.items()):
            if edits and (run := runs.get(name)):
                state = "won" if name == winner_of(record) else run.state
                label = f"{name} · {one_line(run.commission.task, 50)}"
                note = f"{state} · {format_count(len(edits), 'file')} · batch {record.id}"
                files = format_list([edit.path for edit in edits], 20)
                rows.append(PickerRow((record.id, name), label, note, files))
    return rows
