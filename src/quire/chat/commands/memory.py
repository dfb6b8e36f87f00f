"""/memory: what this session remembers, and handing it on."""

from quire.chat.controller import ChatController
from quire.chat.registry import command
from quire.core.errors import UsageError
from quire.core.screen import StyledText, Table, View
from quire.core.text import counted, did_you_mean
from quire.memory.bank import bank_lines
from quire.memory.task_plugin import TaskMemoryPlugin
from quire.memory.tasks import task_line
from quire.settings.paths import Paths

_ACTIONS = ("seed", "handoff")


@command("memory [seed | handoff]", anytime=True, words=_ACTIONS)
async def memory(chat: ChatController, argument: str) -> None:
    """Show the session's memory; take in the newest handoff; or write one for the next session."""
    action = argument.strip().lower()
    if action == "seed":
        _seed(chat)
    elif action == "handoff":
        plugin = chat.session.services.plugin(TaskMemoryPlugin)
        chat.screen.show(StyledText(f"Wrote {plugin.hand_off()}.", "quiet"))
    elif action:
        raise UsageError(f"/memory has no `{action}`. {did_you_mean(action, _ACTIONS)}")
    else:
        _show(chat)


def _show(chat: ChatController) -> None:
    from quire.memory.lessons import in_use, read_lessons

    own = [line.split(": ", 1) for line in bank_lines(chat.session.services.journal.view.bank)]
    lessons = in_use(read_lessons(Paths.from_environment()), chat.root)
    tables = ("This session", own), ("Lessons", [[each.id, each.lesson] for each in lessons])
    views: list[View] = [Table(title, rows) for title, rows in tables if rows]
    chat.screen.show(*views or [StyledText("Nothing is remembered yet.", "quiet")])


def _seed(chat: ChatController) -> None:
    from quire.memory.handoffs import newest_handoff

    (path, handoff), journal = newest_handoff(chat.root), chat.session.services.journal
    if (board := handoff.board_after(journal.view.board)) is not journal.view.board:
        journal.record(board)
    bank = journal.record(handoff.added_to(journal.view.bank))
    lines = bank_lines(bank, chat.session.model.window // 4)
    lines += (task_line(task) for task in board.tasks if task.is_open or task.status == "blocked")
    chat.session.tell("\n".join(["An earlier session left these notes and tasks:", *lines]))
    chat.screen.show(StyledText(f"Took {counted(len(lines), 'note')} from {path.name}.", "quiet"))
