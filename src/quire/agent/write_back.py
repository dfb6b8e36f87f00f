"""Keeping the marker for a hidden value from being saved in place of that value."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from quire.agent.journal import Journal
from quire.agent.redaction import SessionRedactor
from quire.core.effects import Calls, Effect, Runs, Unknown, Writes
from quire.core.errors import ToolError
from quire.core.messages import UserMessage
from quire.core.records import map_strings
from quire.core.text import HIDDEN_KEY
from quire.ledger.entries import MessageEntry, ToolReturned
from quire.workspace.secrets.markers import marker_labels, restore_values
from quire.workspace.textfile import TextFile


def with_hidden_values(
    arguments: Any, effects: Sequence[Effect], redactor: SessionRedactor, journal: Journal
) -> Any:
    """Return a call's arguments with the values that its markers stand for, or raise `ToolError`.

    A value goes back only into the file that has it. What a command would do cannot be told.
    """
    if any(isinstance(effect, Runs | Calls | Unknown) for effect in effects):
        raise ToolError(
            f"Nothing was done: `{HIDDEN_KEY}` stands for a key or password that you were not "
            "shown, and this call could save it in place of the real one. Use edit to change a "
            "file, and grep to search for those words."
        )
    texts = [_text_of(Path(effect.path)) for effect in effects if isinstance(effect, Writes)]
    if not texts:
        return arguments
    original = "\n".join(texts)
    spans = redactor.spans(original)
    if len(texts) > 1 and spans:
        original = ""  # so that no marker is matched, and no value moves to another file
    shown = {*redactor.labels, *_earlier_labels(journal)}
    return map_strings(arguments, lambda new: restore_values(new, original, spans, shown))


def _earlier_labels(journal: Journal) -> Iterator[str]:
    """Yield the label of each marker that the model was shown before the session was resumed."""
    for entry in journal.ledger.branch_back(journal.resumed_at) if journal.resumed_at else ():
        match entry:
            case ToolReturned(message=message) | MessageEntry(message=UserMessage() as message):
                yield from marker_labels(message.text)


def _text_of(path: Path) -> str:
    with suppress(OSError, ToolError):  # it is new, or the tool will say what is wrong
        return TextFile.load(path).text
    return ""
