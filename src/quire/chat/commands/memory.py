"""/memory: what this session remembers, and handing it on."""

from quire.chat.controller import ChatController
from quire.chat.registry import command
from quire.core.errors import UsageError
from quire.core.screen import Table
from quire.core.text import counted, did_you_mean
from quire.memory.bank import bank_lines
from quire.memory.task_plugin import TaskMemoryPlugin
from quire.memory.tasks import task_line

_ACTIONS = ("seed", "handoff")


@command("memory [seed | handoff]", anytime=True, words=_ACTIONS)
async def memory(chat: ChatController, argument: str) -> None:
    """Show the session's memory; take in the newest handoff; or write one for the next session."""
    action = argument.strip().lower()
    if action == "seed":
        _seed(chat)
    elif action == "handoff":
        plugin = chat.services.plugin(TaskMemoryPlugin)
        chat.notify(f"Wrote {plugin.hand_off()}.")
    elif action:
        raise UsageError(f"/memory has no `{action}`. {did_you_mean(action, _ACTIONS)}")
    else:
        _show(chat)


def _show(chat: ChatController) -> None:
    from quire.memory.lessons import in_use, read_lessons

    own = [line.split(": ", 1) for line in bank_lines(chat.journal.view.bank)]
    lessons = in_use(read_lessons(chat.services.paths), chat.root)
    tables = Table("This session", own), Table("Lessons", [[e.id, e.lesson] for e in lessons])
    chat.show_tables(*tables, empty="Nothing is remembered yet.")


def _seed(chat: ChatController) -> None:
    from quire.memory.handoffs import newest_handoff

    path, handoff = newest_handoff(chat.root)
    journal = chat.journal
    if (board := handoff.board_after(journal.view.board)) is not journal.view.board:
        journal.record(board)
    bank = journal.record(handoff.added_to(journal.view.bank))
    lines = bank_lines(bank, chat.session.model.window // 4)
    lines += (task_line(task) for task in board.tasks if task.is_open or task.status == "blocked")
    chat.session.tell("\n".join(["An earlier session left these notes and tasks:", *lines]))
    chat.notify(f"Took {counted(len(lines), 'note')} from {path.name}.")
