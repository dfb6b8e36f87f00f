"""/plan: a mode in which the model can only read, and answers with a plan."""

from quire.chat.controller import ChatController
from quire.chat.registry import KeyBinding, command, gauge
from quire.core.events import Outcome
from quire.core.screen import PickerRow, StyledText

_SAVED_AUTONOMY = "autonomy before planning"
_PROCEED = "Carry out the plan."
_INSTRUCTIONS = (
    "Plan mode is on. Look into the task, ask what you must, and answer with a short numbered "
    "plan: the files, the changes, and how you will check them. The user then decides."
)


@command("plan [task]", keys=[KeyBinding("plan.toggle", "alt+m", "Plan mode on or off")])
async def plan(chat: ChatController, task: str) -> None:
    """Turn read-only plan mode on or off."""
    if not _is_planning(chat):
        chat.state[_SAVED_AUTONOMY] = chat.session.autonomy
        chat.after_turn = _offer_to_proceed
        chat.after_switch = _begin
        await _begin(chat)
    elif not task:
        await _end(chat)
    if task:
        await chat.run_turn(task)


@gauge(rank=0, place=30)
def autonomy(chat: ChatController) -> StyledText:
    if _is_planning(chat):
        return StyledText("plan mode", "accent")
    return StyledText(chat.session.autonomy, "quiet")


def end_plan_if_writable(chat: ChatController) -> None:
    """End plan mode if the session may write again."""
    if _SAVED_AUTONOMY in chat.state and not _is_planning(chat):
        _clear_state(chat)


def _is_planning(chat: ChatController) -> bool:
    return _SAVED_AUTONOMY in chat.state and chat.session.autonomy == "read-only"


async def _begin(chat: ChatController) -> None:
    await chat.session.configure({"autonomy": "read-only"})
    chat.session.tell(_INSTRUCTIONS)
    chat.notify("Plan mode: the model can only read. /plan ends it.", "accent")


async def _end(chat: ChatController) -> None:
    await chat.session.configure({"autonomy": chat.state[_SAVED_AUTONOMY]})
    _clear_state(chat)


def _clear_state(chat: ChatController) -> None:
    del chat.state[_SAVED_AUTONOMY]
    chat.after_turn = chat.after_switch = None
    chat.session.tell("Plan mode is off.")
    chat.notify(f"Plan mode is off. Autonomy is {chat.session.autonomy}.")


async def _offer_to_proceed(chat: ChatController, outcome: Outcome) -> None:
    """Offer to carry out the plan that a turn has ended with."""
    if outcome.status != "completed" or not _is_planning(chat):
        return
    proceed = PickerRow(_PROCEED, "Carry it out", chat.state[_SAVED_AUTONOMY])
    choices = [PickerRow("", "Keep planning"), proceed]
    if words := await chat.screen.ask_choice("The plan", choices):
        if words == _PROCEED:
            await _end(chat)
        await chat.run_turn(words)
