"""/context init, refresh and reset."""

from quire.chat.controller import ChatController
from quire.core.screen import Patch, PickerRow, StyledText
from quire.dispatch.request import WorkerTask
from quire.handbook import drafting


async def _init(chat: ChatController) -> None:
    draft = await drafting.drafted(chat.dispatcher, WorkerTask(), "none", rewrite=False)
    if draft.after == draft.before:
        return chat.screen.show(
            StyledText(f"There is nothing to add to {draft.path.name}.", "quiet")
        )
    chat.screen.show(Patch(draft.diff))
    if not await _agrees(chat, f"Write this to {draft.path.name}?"):
        return chat.screen.show(StyledText("Nothing was written.", "quiet"))
    draft.apply()
    return chat.screen.show(StyledText(f"Wrote {draft.path.name}.", "quiet"))


async def _refresh(chat: ChatController) -> None:
    chat.screen.show(StyledText(await drafting.refreshed(chat.dispatcher), "quiet"))


async def _reset(chat: ChatController) -> None:
    found = drafting.derived(chat.dispatcher.host.paths, chat.root, with_handbook=False)
    chat.screen.show(
        StyledText("\n".join(map(str, found)) or "There is nothing to remove.", "quiet")
    )
    if found and await _agrees(chat, "Remove these for good?"):
        drafting.remove(found)
        chat.screen.show(StyledText("They are removed.", "quiet"))


async def _agrees(chat: ChatController, question: str) -> bool:
    return bool(await chat.screen.pick(question, [PickerRow(False, "No"), PickerRow(True, "Yes")]))


ACTIONS = {"init": _init, "refresh": _refresh, "reset": _reset}
