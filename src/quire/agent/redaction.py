"""The redactor through which all that a session's tools return must pass."""

from collections.abc import Collection, Sequence
from pathlib import Path

from quire.core.effects import Calls, Effect, Reads, Unknown, Writes
from quire.workspace.path_finder import MAX_FOLDERS
from quire.workspace.secrets.files import is_secret_file
from quire.workspace.secrets.markers import label_before
from quire.workspace.secrets.redactor import NEAR_FOLDERS, Redactor


class SessionRedactor(Redactor):
    """A redactor that follows the secret files under a session's `roots`."""

    def __init__(self, roots: Collection[Path], keys: Collection[str]) -> None:
        super().__init__(keys)
        self.labels: set[str] = set()
        """What has stood before a hidden value, such as `TOKEN=`."""
        self._roots = roots
        self._hidden: Collection[Path] = ()
        self._hidden_secret_files: list[str] = []
        self.refresh()

    def __call__(self, text: str) -> str:
        spans = self.spans(text)
        self.labels.update(label_before(text, start) for start, _ in spans)
        return self._replace(text, spans)

    def refresh(self, effects: Sequence[Effect] = ()) -> None:
        """Learn of secret files that have appeared or changed, for a call with these effects.

        An outside tool is not confined, so for its sake the whole project is searched.
        """
        is_unconfined = any(isinstance(effect, Calls | Unknown) for effect in effects)
        for root in self._roots:
            self.search_folder(root, MAX_FOLDERS if is_unconfined else NEAR_FOLDERS)

    def note_named_files(self, effects: Sequence[Effect]) -> None:
        """Learn from the files that a call names, since it may show only part of a secret."""
        self.read_files(str(each.path) for each in effects if isinstance(each, Reads | Writes))

    def note_secret_files(self, paths: Collection[Path]) -> None:
        """Learn of the files that are hidden from a command which is about to run."""
        if paths != self._hidden:
            self._hidden = paths
            self._hidden_secret_files = [str(path) for path in paths if is_secret_file(path.name)]
        self.read_files(self._hidden_secret_files)
