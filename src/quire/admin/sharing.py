"""Export and import of share archives. An exported archive holds no secret."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.extensions import archives
from quire.extensions.archives import ArchivedFile, ArchiveKind, ShareArchive
from quire.extensions.packages import Scope
from quire.models.keys import known_keys
from quire.settings.editing import edit_settings
from quire.settings.layers import Configuration, deep_merge, flatten, load_configuration
from quire.settings.paths import Paths
from quire.settings.schema import Settings
from quire.storage.documents import read_mapping
from quire.workspace.files import replace_content
from quire.workspace.secrets.redactor import Redactor


class IncomingFile(Record, frozen=True):
    """A file of an archive, with its destination. A `conflict` would replace different content."""

    file: ArchivedFile
    path: Path
    state: Literal["new", "same", "conflict"]


def collect_shareable(
    paths: Paths, root: Path, scopes: Sequence[Scope], kinds: Collection[ArchiveKind]
) -> tuple[list[ArchivedFile], list[ArchivedFile]]:
    """Return the files to share, and those held back for their name or for a key in them."""
    redactor = Redactor(known_keys(load_configuration(paths, root).settings.targets, paths, None))
    redactor.search_folder(root)
    safe: list[ArchivedFile] = []
    held: list[ArchivedFile] = []
    for scope in scopes:
        for file, is_private in archives.gather_files(paths, root, scope, kinds):
            has_key = bool(redactor.spans(file.data.decode(errors="replace")))
            (held if is_private or has_key else safe).append(file)
    return safe, held


def plan_archive_import(
    paths: Paths, root: Path, archive: ShareArchive, scope: Scope
) -> list[IncomingFile]:
    """Find where each file of an archive goes, or raise `UsageError` if one cannot be written.

    Of two files with one destination, the project's is taken.
    """
    found: dict[Path, IncomingFile] = {}
    for file in sorted(archive.files, key=lambda file: file.scope == "project"):
        path = archives.destination_path(paths, root, file, scope)
        if path.is_dir() or any(each.is_file() for each in path.parents):
            raise UsageError(f"Something is in the way of {path}. Nothing was written.")
        found[path] = IncomingFile(file, path, _compare_with_disk(file, path))
    for path in (path for path in found if not found.keys().isdisjoint(path.parents)):
        raise UsageError(f"A file would be in the way of {path}. Nothing was written.")
    return list(found.values())


def write_incoming(incoming: IncomingFile) -> None:
    """Write one file of an archive. Settings are merged, so that targets and comments stay."""
    incoming.path.parent.mkdir(parents=True, exist_ok=True)
    if incoming.file.type != "settings":
        replace_content(incoming.path, incoming.file.data)
        if incoming.file.data.startswith(b"#!"):
            incoming.path.chmod(0o755)
        return
    with edit_settings(incoming.path) as draft:
        draft.values |= deep_merge(draft.values, _checked_preferences(incoming.file))


def _checked_preferences(file: ArchivedFile) -> dict[str, Any]:
    values = archives.read_preferences(file)
    for key, value in values.items():
        Configuration().override({key: value}, "the archive")
    return values


def _compare_with_disk(file: ArchivedFile, path: Path) -> Literal["new", "same", "conflict"]:
    if file.type != "settings":
        return (
            "new" if not path.exists() else "same" if path.read_bytes() == file.data else "conflict"
        )
    present = {"autonomy": Settings().autonomy}  # so that changing the default is a conflict
    present |= flatten(read_mapping(path, newest=None)) if path.exists() else ()
    changes = {
        key for key, value in flatten(_checked_preferences(file)) if present.get(key) != value
    }
    return "conflict" if changes & present.keys() else "new" if changes else "same"
