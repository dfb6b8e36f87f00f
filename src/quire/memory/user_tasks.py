"""The user's inbox of tasks, which outlasts sessions and is theirs to hand to the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from quire.core.errors import UsageError
from quire.core.records import Record, now, to_json
from quire.settings.paths import PROJECT_FOLDER
from quire.storage.reading import read_stored
from quire.storage.saving import file_lock, save_atomically

FORMAT_VERSION = 1

Status = Literal["open", "handed", "picked", "done", "dropped"]


class UserTask(Record, frozen=True):
    """A task in the user's inbox."""

    id: str
    title: str
    status: Status
    created_at: str
    updated_at: str
    note: str | None = None

    @property
    def is_open(self) -> bool:
        return self.status not in ("done", "dropped")


class _TasksFile(msgspec.Struct, rename="camel"):
    version: int
    next_id: int
    tasks: list[UserTask]


class UserTasks:
    """The inbox of one project, stored in `user-tasks.json`."""

    def __init__(self, root: Path) -> None:
        self._path = root / PROJECT_FOLDER / "user-tasks.json"

    @property
    def open_tasks(self) -> list[UserTask]:
        return [task for task in self._read().tasks if task.is_open]

    def add(self, title: str) -> UserTask:
        with self._editing() as file:
            task = UserTask(f"u{file.next_id}", title, "open", now(), now())
            file.tasks.append(task)
            file.next_id += 1
        return task

    def find(self, name: str) -> UserTask:
        wanted = f"u{name.strip().lower().removeprefix('u')}"
        for task in self.open_tasks:
            if task.id == wanted:
                return task
        raise UsageError(f"There is no open task `{name}` in the inbox.")

    def mark(self, name: str, status: Status) -> None:
        """Set a task's status. One that is done or dropped stays so."""
        with self._editing() as file:
            for index, task in enumerate(file.tasks):
                if task.id == name and task.is_open:
                    file.tasks[index] = replace(task, status=status, updated_at=now())

    @contextmanager
    def _editing(self) -> Iterator[_TasksFile]:
        self._path.parent.mkdir(exist_ok=True)
        with file_lock(self._path):
            yield (file := self._read())
            save_atomically(self._path, msgspec.json.format(to_json(file)) + b"\n")

    def _read(self) -> _TasksFile:
        if self._path.is_symlink():
            raise UsageError(f"{self._path} is a link. Remove it.")
        if not self._path.exists():
            return _TasksFile(FORMAT_VERSION, 1, [])
        remedy = "Mend or delete it"
        return read_stored(self._path, _TasksFile, newest=FORMAT_VERSION, remedy=remedy)
