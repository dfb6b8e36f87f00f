"""/tasks and /memory: the model's board, the user's inbox, and the session's notes."""

from quire.chat.controller import ChatController
from quire.chat.registry import KeyBinding, command, gauge, split_action
from quire.core.errors import UsageError
from quire.core.screen import StyledText, Table
from quire.core.text import did_you_mean, format_count, one_line
from quire.ledger.entries import TaskStatus
from quire.memory.notes import memory_lines
from quire.memory.plugins import TaskMemoryPlugin
from quire.memory.tasks import MAX_TEXT, task_line, with_status
from quire.memory.user_tasks import UserTasks

_TASK_ACTIONS = ("add", "hand", "done", "drop")

_MEMORY_ACTIONS = ("seed", "handoff")


@command(
    "tasks [add TEXT | hand ID | done ID | drop ID]",
    anytime=True,
    words=_TASK_ACTIONS,
    keys=[KeyBinding("tasks.open", "alt+b", "Show the tasks")],
)
async def tasks(chat: ChatController, argument: str) -> None:
    """Show the model's tasks and yours. The model learns of one of yours when you hand it over."""
    action, rest = split_action(argument.strip(), "tasks", _TASK_ACTIONS)
    inbox = UserTasks(chat.root)
    if action and not rest:
        raise UsageError(f"Give {'its text' if action == 'add' else 'an id'}: /tasks {action} …")
    if action == "add":
        inbox.add(rest)
    elif action == "hand":
        task = inbox.find(rest)
        inbox.mark(task.id, "handed")
        prompt = f'Pick up my task {task.id} with tasks(action="pick"), and do it: {task.title}'
        return chat.submit(prompt, follow_up=True)
    elif action:
        _close_task(chat, inbox, rest.lower(), is_done=action == "done")
    return _show_tasks(chat, inbox)


def _close_task(chat: ChatController, inbox: UserTasks, name: str, *, is_done: bool) -> None:
    """Mark a task as done or dropped, both in the inbox and on the board."""
    journal = chat.journal
    status: TaskStatus = "completed" if is_done else "cancelled"
    on_board = [task for task in journal.view.board.tasks if name in (task.id, task.user_task)]
    for user_task in {task.user_task for task in on_board} if on_board else [inbox.find(name).id]:
        if user_task:
            inbox.mark(user_task, "done" if is_done else "dropped")
    for task in on_board:
        journal.record(with_status(journal.view.board, task.id, status, "by the user"))
        chat.session.tell(f"The user has marked task {task.id} as {status}.")


def _show_tasks(chat: ChatController, inbox: UserTasks) -> None:
    board = chat.journal.view.board
    on_board = [(t.id, t.status, ": ".join(filter(None, (t.title, t.note)))) for t in board.tasks]
    in_inbox = [(task.id, task.status, one_line(task.title, MAX_TEXT)) for task in inbox.open_tasks]
    tables = Table(board.title or "The model's tasks", on_board), Table("Your tasks", in_inbox)
    chat.show_tables(*tables, empty="There are no tasks. /tasks add TEXT notes one of yours.")


@gauge(rank=2, place=62)
def progress(chat: ChatController) -> StyledText | None:
    every = chat.journal.view.board.tasks
    left = sum(task.is_open for task in every)
    return StyledText(f"tasks {len(every) - left}/{len(every)}", "accent") if left else None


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
    from quire.memory.lessons import read_lessons, select_lessons

    notes = [line.split(": ", 1) for line in memory_lines(chat.journal.view.memory_bank)]
    paths = chat.services.paths
    lessons = select_lessons(paths, read_lessons(paths), chat.root)
    tables = Table("This session", notes), Table("Lessons", [[e.id, e.lesson] for e in lessons])
    chat.show_tables(*tables, empty="Nothing is remembered yet.")


def _seed_memory(chat: ChatController) -> None:
    from quire.memory.handoffs import newest_handoff

    path, handoff = newest_handoff(chat.root)
    journal = chat.journal
    if (board := handoff.add_to_board(journal.view.board)) is not journal.view.board:
        journal.record(board)
    notes = journal.record(handoff.add_to_memory(journal.view.memory_bank))
    lines = memory_lines(notes, chat.session.model.window // 4)
    lines += (task_line(task) for task in board.tasks if task.is_open or task.status == "blocked")
    chat.session.tell("\n".join(["An earlier session left these notes and tasks:", *lines]))
    chat.notify(f"Took {format_count(len(lines), 'note')} from {path.name}.")
