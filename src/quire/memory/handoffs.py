"""Handoff files, by which one session leaves its tasks and its memory to another."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from quire.core.errors import UsageError
from quire.core.records import Record, now
from quire.core.text import MB, one_line, repair_unicode
from quire.ledger.entries import BoardSet, MemorySet
from quire.memory.notes import MAX_TEXT, with_note
from quire.memory.tasks import task_line, with_status, with_tasks
from quire.settings.paths import PROJECT_FOLDER
from quire.storage.reading import parse_stored, read_text
from quire.workspace.files import create_quire_folder

FORMAT_VERSION = 1
FOLDER = "handoffs"

_BLOCK = re.compile(r"(?ms)^```(?:quire|clio)-task-memory[ \t]*\n(.*?)^```")


class _Note(Record, frozen=True):
    content: str
    id: str = ""


class Handoff(Record, frozen=True):
    """The tasks and notes that a session leaves, as stored in the JSON block of its file."""

    version: int
    status: str = ""
    tasks: list[str] = []
    knowledge: list[_Note] = []
    procedural: list[_Note] = []
    blocked: dict[str, str] = {}
    """What some of the tasks wait for."""

    def add_to_board(self, board: BoardSet) -> BoardSet:
        """Return the board with the handoff's tasks that it lacks."""
        known = {task.title for task in board.tasks}
        for title in (title for title in self.tasks if title not in known):
            board = with_tasks(board, [title])
            if title in self.blocked:
                board = with_status(board, board.tasks[-1].id, "blocked", self.blocked[title])
        return board

    def add_to_memory(self, memory: MemorySet) -> MemorySet:
        """Return the memory with the handoff's notes."""
        for entry in self.knowledge:
            memory = with_note(memory, "knowledge", entry.content)
        for entry in self.procedural:
            memory = with_note(memory, "procedural", entry.content)
        return replace(memory, status=memory.status or one_line(self.status, MAX_TEXT), usage=None)


def write_handoff(
    root: Path, session: str, board: BoardSet, memory: MemorySet, redact: Callable[[str], str]
) -> Path:
    """Write a session's handoff file, in place of its earlier one.

    An empty first one is refused, since it would hide another session's from `newest_handoff`.
    """
    knowledge = [_Note(redact(text), name) for name, text in memory.knowledge.items()]
    procedural = [_Note(redact(text), name) for name, text in memory.procedural.items()]
    unfinished = [redact(t.title) for t in board.tasks if t.is_open or t.status == "blocked"]
    blocked = {redact(t.title): redact(t.note) for t in board.tasks if t.status == "blocked"}
    status = redact(memory.status)
    handoff = Handoff(FORMAT_VERSION, status, unfinished, knowledge, procedural, blocked)
    path = create_quire_folder(root, FOLDER, is_ignored=True) / f"{session}.md"
    if handoff == Handoff(FORMAT_VERSION) and not path.exists():
        raise UsageError(
            "The model has no open task or memory to hand off. /export saves the rest."
        )
    data = msgspec.to_builtins(handoff)
    parts = [
        f"# Handoff from session {session}\n\nWritten at {now()}. `/memory seed` loads it.",
        redact("\n".join(f"- {task_line(task)}" for task in board.tasks)),
        f"```quire-task-memory\n{json.dumps(data, indent=2, ensure_ascii=False)}\n```\n",
    ]
    path.write_text(repair_unicode("\n\n".join(filter(None, parts))), "utf-8")
    return path


def newest_handoff(root: Path) -> tuple[Path, Handoff]:
    folder = root / PROJECT_FOLDER / FOLDER
    for path in sorted(filter(Path.is_file, folder.glob("*.md")), key=os.path.getmtime)[::-1]:
        if found := _BLOCK.search(read_text(path, MB)):
            block = found[1].encode()
            remedy = "Mend or delete it"
            return path, parse_stored(block, path, Handoff, newest=FORMAT_VERSION, remedy=remedy)
    raise UsageError(f"There is no handoff in {folder}. /memory handoff writes one.")
