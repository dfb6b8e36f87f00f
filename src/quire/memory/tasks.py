"""The task board, of which each change makes a new copy, and the `tasks` tool that edits it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from quire.agent.services import SessionServices
from quire.agent.toolset import tool_factory
from quire.core.effects import UsesSession
from quire.core.errors import QuireError, ToolError
from quire.core.text import one_line
from quire.core.tool import Tool, ToolContext, ToolResult, tool
from quire.ledger.entries import BoardSet, BoardTask, TaskStatus

MAX_TASKS = 100
MAX_TEXT = 300

_STATUSES: dict[str, TaskStatus] = {
    "start": "active",
    "done": "completed",
    "block": "blocked",
    "drop": "cancelled",
}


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


@tool_factory(capability="orchestration", kind="think")
def tasks_tool(services: SessionServices) -> Tool:

    @tool(effects=lambda _: [UsesSession()])
    async def tasks(
        session: ToolContext,
        action: Literal["plan", "add", "start", "done", "block", "drop", "pick", "list"],
        tasks: tuple[str, ...] = (),
        id: str = "",  # noqa: A002
        note: str = "",
        *,
        title: str = "",
    ) -> ToolResult:
        """Keep a checklist for work of several steps. plan and add take `tasks`; the rest take an
        `id`, and done and block a `note`.

        `plan` replaces the board, under a `title`. `pick` takes up a task that the user has handed
        over, such as `u1`.
        """
        before = board = services.journal.view.board
        if action in ("done", "block") and not note.strip():
            raise ToolError("Give a `note`: what shows that it is done, or what it waits for.")
        try:
            if action == "plan":
                handed = tuple(task for task in board.tasks if task.user_task and task.is_open)
                board = with_tasks(BoardSet(one_line(title, MAX_TEXT), handed, board.made), tasks)
            elif action == "add":
                board = with_tasks(board, tasks or [title])
            elif action == "pick":
                board = _pick_user_task(board, session.root, id)
            elif action != "list":
                board = with_status(board, id, _STATUSES[action], note)
            _mark_done_in_inbox(set(board.tasks).difference(before.tasks), session.root)
        except QuireError as error:
            raise ToolError(str(error)) from None
        if board is not before:
            services.journal.record(board)
        return ToolResult(board_text(board))

    return tasks


def _pick_user_task(board: BoardSet, root: Path, name: str) -> BoardSet:
    """Return the board with a task that the user has handed over, and mark that as picked."""
    from quire.memory.user_tasks import UserTasks

    task = (inbox := UserTasks(root)).find(name)
    if task.status == "open":
        raise ToolError(f"The user has not handed over {task.id}.")
    if any(each.user_task == task.id and each.is_open for each in board.tasks):
        return board
    inbox.mark(task.id, "picked")
    return with_tasks(board, [task.title], task.id)


def _mark_done_in_inbox(changed: set[BoardTask], root: Path) -> None:
    from quire.memory.user_tasks import UserTasks

    for task in changed:
        if task.user_task and task.status == "completed":
            UserTasks(root).mark(task.user_task, "done")
