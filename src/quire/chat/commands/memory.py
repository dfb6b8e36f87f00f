"""/memory: what this session remembers, and handing it on."""

from quire.chat.controller import ChatController
from quire.chat.registry import command
from quire.core.errors import UsageError
from quire.core.screen import Table
from quire.core.text import counted, did_you_mean
from quire.memory.bank import memory_lines
from quire.memory.task_plugin import TaskMemoryPlugin
from quire.memory.tasks import task_line

_MEMORY_ACTIONS = ("seed", "handoff")


@command("memory [seed | handoff]", anytime=True, words=_MEMORY_ACTIONS)
async def memory(chat: ChatController, argument: str) -> None:
    """Show the session's memory; take in the newest handoff; or write one for the next session."""
    action = argument.strip().lower()
    if action == "seed":
        _seed_memory(chat)
    elif action == "handoff":
        plugin = chat.services.plugin(TaskMemoryPlugin)
        chat.notify(f"Wrote {plugin.hand_off()}.")
    elif action:
        raise UsageError(f"/memory has no `{action}`. {did_you_mean(action, _MEMORY_ACTIONS)}")
    else:
        _show_memory(chat)


def _show_memory(chat: ChatController) -> None:
    from quire.memory.lessons import in_use, read_lessons

    notes = [line.split(": ", 1) for line in memory_lines(chat.journal.view.bank)]
    lessons = in_use(read_lessons(chat.services.paths), chat.root)
    tables = Table("This session", notes), Table("Lessons", [[e.id, e.lesson] for e in lessons])
    chat.show_tables(*tables, empty="Nothing is remembered yet.")


def _seed_memory(chat: ChatController) -> None:
    from quire.memory.handoffs import newest_handoff

    path, handoff = newest_handoff(chat.root)
    journal = chat.journal
    if (board := handoff.add_to_board(journal.view.board)) is not journal.view.board:
        journal.record(board)
    notes = journal.record(handoff.add_to_memory(journal.view.bank))
    lines = memory_lines(notes, chat.session.model.window // 4)
    lines += (task_line(task) for task in board.tasks if task.is_open or task.status == "blocked")
    chat.session.tell("\n".join(["An earlier session left these notes and tasks:", *lines]))
    chat.notify(f"Took {counted(len(lines), 'note')} from {path.name}.")
