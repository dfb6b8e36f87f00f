"""Plan mode: the gate lets the model only read, and it answers with a plan."""

from quire.chat.controller import Desk
from quire.chat.registry import Key, command, gauge
from quire.core.events import Outcome
from quire.core.screen import Choice, Words

_BEFORE = "autonomy before planning"
_GO = "Carry out the plan."
_PLANNING = (
    "Plan mode is on. Look into the task, ask what you must, and answer with a short numbered "
    "plan: the files, the changes, and how you will check them. The user then decides."
)


@command("plan [task]", keys=[Key("plan.toggle", "alt+m", "Plan mode on or off")])
async def plan(desk: Desk, task: str) -> None:
    """Turn read-only plan mode on or off."""
    if not _is_planning(desk):
        desk.memory[_BEFORE], desk.after_turn, desk.after_move = (
            desk.session.autonomy,
            _offer,
            _begin,
        )
        await _begin(desk)
    elif not task:
        await _end(desk)
    if task:
        await desk.ask(task)


@gauge(rank=0, place=30)
def autonomy(desk: Desk) -> Words:
    if _is_planning(desk):
        return Words("plan mode", "accent")
    return Words(desk.session.autonomy, "quiet")


def follow_autonomy(desk: Desk) -> None:
    """End plan mode if the session may write again."""
    if _BEFORE in desk.memory and not _is_planning(desk):
        _leave(desk)


def _is_planning(desk: Desk) -> bool:
    return _BEFORE in desk.memory and desk.session.autonomy == "read-only"


async def _begin(desk: Desk) -> None:
    await desk.session.configure({"autonomy": "read-only"})
    desk.session.tell(_PLANNING)
    desk.screen.show(Words("Plan mode: the model can only read. /plan ends it.", "accent"))


async def _end(desk: Desk) -> None:
    await desk.session.configure({"autonomy": desk.memory[_BEFORE]})
    _leave(desk)


def _leave(desk: Desk) -> None:
    del desk.memory[_BEFORE]
    desk.after_turn = desk.after_move = None
    desk.session.tell("Plan mode is off.")
    desk.screen.show(Words(f"Plan mode is off. Autonomy is {desk.session.autonomy}.", "quiet"))


async def _offer(desk: Desk, outcome: Outcome) -> None:
    if outcome.status != "completed" or not _is_planning(desk):
        return
    choices = [Choice("", "Keep planning"), Choice(_GO, "Carry it out", desk.memory[_BEFORE])]
    if words := await desk.screen.answer("The plan", choices):
        if words == _GO:
            await _end(desk)
        await desk.ask(words)
