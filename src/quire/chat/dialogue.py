"""/context init, refresh and reset."""

from quire.chat.controller import Desk
from quire.core.screen import Choice, Patch, Words
from quire.dispatch.request import Errand
from quire.handbook import drafting


async def _init(desk: Desk) -> None:
    draft = await drafting.drafted(desk.crew, Errand(), "none", rewrite=False)
    if draft.after == draft.before:
        return desk.screen.show(Words(f"There is nothing to add to {draft.path.name}.", "quiet"))
    desk.screen.show(Patch(draft.diff))
    if not await _agrees(desk, f"Write this to {draft.path.name}?"):
        return desk.screen.show(Words("Nothing was written.", "quiet"))
    draft.apply()
    return desk.screen.show(Words(f"Wrote {draft.path.name}.", "quiet"))


async def _refresh(desk: Desk) -> None:
    desk.screen.show(Words(await drafting.refreshed(desk.crew), "quiet"))


async def _reset(desk: Desk) -> None:
    found = drafting.derived(desk.crew.host.paths, desk.root, with_handbook=False)
    desk.screen.show(Words("\n".join(map(str, found)) or "There is nothing to remove.", "quiet"))
    if found and await _agrees(desk, "Remove these for good?"):
        drafting.remove(found)
        desk.screen.show(Words("They are removed.", "quiet"))


async def _agrees(desk: Desk, question: str) -> bool:
    return bool(await desk.screen.pick(question, [Choice(False, "No"), Choice(True, "Yes")]))


ACTIONS = {"init": _init, "refresh": _refresh, "reset": _reset}
