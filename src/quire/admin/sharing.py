"""Making a share archive that has no secret in it, and taking one in."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.extensions import archives
from quire.extensions.archives import ArchivedFile, Kind, ShareArchive
from quire.extensions.packages import Scope
from quire.models.keys import every_key
from quire.receipts.redaction import Redactor
from quire.settings.editing import editing
from quire.settings.layers import Configuration, leaves, load_configuration, merged
from quire.settings.paths import Paths
from quire.settings.schema import Settings
from quire.storage.documents import read_mapping
from quire.workspace.files import replace_content


class IncomingFile(Record, frozen=True):
    """A `conflict` would replace something that is different."""

    file: ArchivedFile
    path: Path
    state: Literal["new", "same", "conflict"]


def shareable(
    paths: Paths, root: Path, scopes: Sequence[Scope], kinds: Collection[Kind]
) -> tuple[list[ArchivedFile], list[ArchivedFile]]:
    """Return the files to share, and those held back for their name or for a key in them."""
    redactor = Redactor(every_key(load_configuration(paths, root).settings.targets, paths, None))
    safe, held = list[ArchivedFile](), list[ArchivedFile]()
    for file, is_private in (
        f for each in scopes for f in archives.gathered(paths, root, each, kinds)
    ):
        has_key = redactor.finds_a_key(file.data.decode(errors="replace"))
        (held if is_private or has_key else safe).append(file)
    return safe, held


def arrivals(paths: Paths, root: Path, archive: ShareArchive, scope: Scope) -> list[IncomingFile]:
    """Raise `UsageError` if any file will not do. Of two for one place, the project's is taken."""
    found: dict[Path, IncomingFile] = {}
    for file in sorted(archive.files, key=lambda file: file.scope == "project"):
        path = archives.destination(paths, root, file, scope)
        if path.is_dir() or any(each.is_file() for each in path.parents):
            raise UsageError(f"Something is in the way of {path}. Nothing was written.")
        found[path] = IncomingFile(file, path, _state(file, path))
    for path in (path for path in found if not found.keys().isdisjoint(path.parents)):
        raise UsageError(f"A file would be in the way of {path}. Nothing was written.")
    return list(found.values())


def unpack(arrival: IncomingFile) -> None:
    """Preferences are merged, so that targets and comments stay."""
    arrival.path.parent.mkdir(parents=True, exist_ok=True)
    if arrival.file.type != "settings":
        replace_content(arrival.path, arrival.file.data)
        if arrival.file.data.startswith(b"#!"):
            arrival.path.chmod(0o755)
        return
    with editing(arrival.path) as draft:
        draft.values |= merged(draft.values, _preferences(arrival.file))


def _preferences(file: ArchivedFile) -> dict[str, Any]:
    values = archives.preferences_in(file)
    for key, value in values.items():
        Configuration().override({key: value}, "the archive")
    return values


def _state(file: ArchivedFile, path: Path) -> Literal["new", "same", "conflict"]:
    if file.type != "settings":
        return (
            "new" if not path.exists() else "same" if path.read_bytes() == file.data else "conflict"
        )
    present = {"autonomy": Settings().autonomy}  # a change from that is never made unasked
    present |= leaves(read_mapping(path, newest=None)) if path.exists() else ()
    changes = {key for key, value in leaves(_preferences(file)) if present.get(key) != value}
    return "conflict" if changes & present.keys() else "new" if changes else "same"
