"""A session's memory: a status, and notes of knowledge and of what has worked or failed."""

from typing import Literal

from msgspec.structs import replace

from quire.core.text import one_line
from quire.ledger.entries import MemorySet

MAX_TEXT = 1_200

NoteKind = Literal["knowledge", "procedural"]
_MAX_NOTES: dict[NoteKind, int] = {"knowledge": 20, "procedural": 30}


def with_note(memory: MemorySet, kind: NoteKind, text: str, name: str | None = None) -> MemorySet:
    """Return the memory with a note added, or put in place of `name`. The oldest makes room."""
    entries = dict(getattr(memory, kind))
    text = one_line(text, MAX_TEXT)
    made = memory.made
    if not text or text in entries.values():
        return memory
    if entries.pop(name, None) is None:
        name = f"tm-{kind[0]}-{(made := made + 1)}"
    kept = dict([*entries.items(), (name, text)][-_MAX_NOTES[kind] :])
    return replace(memory, made=made, **{kind: kept})


def without_note(memory: MemorySet, name: str | None) -> MemorySet:
    return replace(
        memory,
        knowledge={key: text for key, text in memory.knowledge.items() if key != name},
        procedural={key: text for key, text in memory.procedural.items() if key != name},
    )


def memory_lines(memory: MemorySet, room: int = 100_000) -> list[str]:
    """List the memory within `room` characters. The status and the newest notes come first."""
    lines = [f"status: {memory.status}"] if memory.status else []
    entries = (*reversed(memory.knowledge.items()), *reversed(memory.procedural.items()))
    for line in (f"{name}: {text}" for name, text in entries):
        if (room := room - len(line)) >= 0:
            lines.append(line)
    return lines
