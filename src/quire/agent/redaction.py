"""The redactor through which all that a session's tools return must pass."""

from collections.abc import Collection
from pathlib import Path

from quire.agent.safety_rules import SafetyRules

HIDDEN_KEY = "[key hidden]"


class SessionRedactor:
    """Takes a session's secrets out of text."""

    def __init__(self, root: Path, keys: Collection[str], safety_rules: SafetyRules) -> None:
        self._root = root
        self._keys = keys
        self._safety_rules = safety_rules

    def __call__(self, text: str) -> str:
        for key in self._keys:
            text = text.replace(key, HIDDEN_KEY)
        return text

    def note_secret_files(self, paths: Collection[Path]) -> None:
        """Learn of the files that are hidden from a command which is about to run."""
