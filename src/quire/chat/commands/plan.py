"""Plan mode: the gate lets the model only read, and it answers with a plan."""

from quire.chat.controller import ChatController
from quire.chat.registry import KeyBinding, command, gauge
from quire.core.events import Outcome
from quire.core.screen import PickerRow, StyledText

_BEFORE = "autonomy before planning"
_GO = "Carry out the plan."
_PLANNING = (
    "Plan mode is on. Look into the task, ask what you must, and answer with a short numbered "
    "plan: the files, the changes, and how you will check them. The user then decides."
)


@command("plan [task]", keys=[KeyBinding("plan.toggle", "alt+m", "Plan mode on or off")])
async def plan(chat: ChatController, task: str) -> None:
    """Turn read-only plan mode on or off."""
    if not _is_planning(chat):
        chat.state[_BEFORE], chat.after_turn, chat.after_switch = (
            chat.session.autonomy,
            _offer,
            _begin,
        )
        await _begin(chat)
    elif not task:
        await _end(chat)
    if task:
        await chat.ask(task)


@gauge(rank=0, place=30)
def autonomy(chat: ChatController) -> StyledText:
    if _is_planning(chat):
        return StyledText("plan mode", "accent")
    return StyledText(chat.session.autonomy, "quiet")


def follow_autonomy(chat: ChatController) -> None:
    """End plan mode if the session may write again."""
    if _BEFORE in chat.state and not _is_planning(chat):
        _leave(chat)


def _is_planning(chat: ChatController) -> bool:
    return _BEFORE in chat.state and chat.session.autonomy == "read-only"


async def _begin(chat: ChatController) -> None:
    await chat.session.configure({"autonomy": "read-only"})
    chat.session.tell(_PLANNING)
    chat.notify("Plan mode: the model can only read. /plan ends it.", "accent")


async def _end(chat: ChatController) -> None:
    await chat.session.configure({"autonomy": chat.state[_BEFORE]})
    _leave(chat)


def _leave(chat: ChatController) -> None:
    del chat.state[_BEFORE]
    chat.after_turn = chat.after_switch = None
    chat.session.tell("Plan mode is off.")
    chat.notify(f"Plan mode is off. Autonomy is {chat.session.autonomy}.")


async def _offer(chat: ChatController, outcome: Outcome) -> None:
    if outcome.status != "completed" or not _is_planning(chat):
        return
    choices = [PickerRow("", "Keep planning"), PickerRow(_GO, "Carry it out", chat.state[_BEFORE])]
    if words := await chat.screen.answer("The plan", choices):
        if words == _GO:
            await _end(chat)
        await chat.ask(words)
