"""The plugin that tells the model where the user started, and that the project has moved."""

from collections.abc import Iterable
from pathlib import Path

from quire.agent.journal import Journal
from quire.agent.plugin import Plugin
from quire.core.messages import UserMessage
from quire.core.text import repair_unicode

_STARTED = "The user started Quire in"


def describe_start(root: Path, start: Path) -> str:
    """Return the words that tell a model which folder of the project the user is in."""
    if start == root:
        return f"{_STARTED} the project's root."
    name = repair_unicode(str(start.relative_to(root)))
    return (
        f"{_STARTED} the subfolder {name}/, so a file that they name may be there. Your own paths "
        "and commands start from the project's root."
    )


class LocationPlugin(Plugin):
    """Plugin that gives both as notes, so that the fixed prompt is the same from any subfolder."""

    def __init__(self, journal: Journal, root: Path, start: Path) -> None:
        self._journal = journal
        self._start_note = describe_start(root, start)
        self._root_note = describe_start(root, root)

    async def begin_turn(self, task: str) -> Iterable[str]:
        view = self._journal.view
        notes = []
        if view.previous_root:
            notes.append(
                f"The project's root is now {view.root}, and paths are relative to that. It was "
                f"{view.previous_root}, so do not reuse earlier paths as they are."
            )
        told = (m.text for m in reversed(view.messages) if isinstance(m, UserMessage))
        latest = next((text for text in told if _STARTED in text), self._root_note)
        return notes if self._start_note in latest else [*notes, self._start_note]

    def pinned_notes(self) -> Iterable[str]:
        return [self._start_note] if self._start_note != self._root_note else []
