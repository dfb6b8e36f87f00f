"""The task board, of which each change makes a new copy, and the `tasks` tool that edits it."""

from collections.abc import Sequence

from msgspec.structs import replace

from quire.core.errors import ToolError
from quire.core.text import one_line
from quire.ledger.entries import BoardSet, BoardTask, TaskStatus

MAX_TASKS = 100
MAX_TEXT = 300


def with_tasks(board: BoardSet, titles: Sequence[str], user_task: str | None = None) -> BoardSet:
    """Return the board with new tasks at its end."""
    if not (titles := [one_line(title, MAX_TEXT) for title in titles if title.strip()]):
        raise ToolError("Give `tasks`, a list of short titles.")
    if len(board.tasks) + len(titles) > MAX_TASKS:
        raise ToolError(f"The board holds {MAX_TASKS} tasks. Plan anew, with fewer.")
    numbered = enumerate(titles, start=board.made + 1)
    new = (BoardTask(f"t{number}", title, user_task=user_task) for number, title in numbered)
    return BoardSet(board.title, (*board.tasks, *new), board.made + len(titles))


def with_status(board: BoardSet, name: str, status: TaskStatus, note: str = "") -> BoardSet:
    """Return the board with a task's status set. Starting one puts the active one back."""
    wanted = f"t{name.strip().lower().removeprefix('t')}"
    if all(task.id != wanted for task in board.tasks):
        raise ToolError(f"There is no task `{name}`.\n{board_text(board)}")

    def update(task: BoardTask) -> BoardTask:
        if task.id == wanted:
            return replace(task, status=status, note=one_line(note, MAX_TEXT))
        return replace(task, status="pending") if task.status == status == "active" else task

    return BoardSet(board.title, tuple(map(update, board.tasks)), board.made)


def task_line(task: BoardTask) -> str:
    return f"{task.id} [{task.status}] {task.title}" + (f": {task.note}" if task.note else "")


def board_text(board: BoardSet) -> str:
    return "\n".join(filter(None, (board.title, *map(task_line, board.tasks)))) or "No tasks."
