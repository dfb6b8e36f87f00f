"""A session's memory: one status, some knowledge, and what has worked or failed."""

from typing import Literal

from msgspec.structs import replace

from quire.core.text import one_line
from quire.ledger.entries import Remembered

MAX_TEXT = 1_200

Shelf = Literal["knowledge", "procedural"]
_MOST: dict[Shelf, int] = {"knowledge": 20, "procedural": 30}


def saved(bank: Remembered, shelf: Shelf, text: str, name: str | None = None) -> Remembered:
    """Add an entry, or replace that of this `name`. On a full shelf the oldest makes room."""
    entries, text, made = dict(getattr(bank, shelf)), one_line(text, MAX_TEXT), bank.made
    if not text or text in entries.values():
        return bank
    if entries.pop(name, None) is None:
        name = f"tm-{shelf[0]}-{(made := made + 1)}"
    kept = dict([*entries.items(), (name, text)][-_MOST[shelf] :])
    return replace(bank, made=made, **{shelf: kept})


def forgotten(bank: Remembered, name: str | None) -> Remembered:
    return replace(
        bank,
        knowledge={key: text for key, text in bank.knowledge.items() if key != name},
        procedural={key: text for key, text in bank.procedural.items() if key != name},
    )


def bank_lines(bank: Remembered, room: int = 100_000) -> list[str]:
    """Where they do not all fit, the status and the newest entries do."""
    lines = [f"status: {bank.status}"] if bank.status else []
    entries = (*reversed(bank.knowledge.items()), *reversed(bank.procedural.items()))
    for line in (f"{name}: {text}" for name, text in entries):
        if (room := room - len(line)) >= 0:
            lines.append(line)
    return lines
