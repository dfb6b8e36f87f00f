"""Share archives: one JSON file of prompts, skills, extensions, a handbook and preferences."""

import hashlib
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from quire.core.errors import UsageError
from quire.core.records import Record, now, to_json
from quire.core.text import MB, format_size, one_line
from quire.core.version import VERSION
from quire.extensions.packages import Scope, list_plain_files, scope_folder
from quire.extensions.skills import INSTALL_RECORD
from quire.safety.paths import may_be_secret
from quire.settings.paths import Paths
from quire.storage.documents import parse_mapping, read_mapping
from quire.storage.reading import NewerFormatError, parse_json

FORMAT_VERSION = 1
MAX_BYTES = 100 * MB
PREFERENCES = (
    "autonomy",
    "scope",
    "budget",
    "theme",
    "terminal",
    "keybindings",
    "compaction",
    "retry",
)

ArchiveKind = Literal["project-context", "prompt", "skill", "settings", "extension"]

_FOLDERS: dict[ArchiveKind, str] = {
    "prompt": "prompts",
    "skill": "skills",
    "extension": "extensions",
}
_HANDBOOKS = ("AGENTS.md", "CLIO-CODER.md", "CLAUDE.md")


class ArchivedFile(Record, frozen=True, omit_defaults=False):
    """A file in an archive. `relative_path` is relative to the folder for its type."""

    type: ArchiveKind
    scope: Scope
    relative_path: str
    sha256: str
    size: int
    data: bytes
    encoding: Literal["base64"] = "base64"


class ArchiveManifest(Record, frozen=True, omit_defaults=False):
    """The origin of an archive. One written by Clio Coder has no `quire_version`."""

    quire_version: str | None = None
    created_at: str | None = None


class _ArchiveHeader(Record, frozen=True):
    kind: Literal["quire-share-archive", "clio-share-archive"]
    format_version: int


class ShareArchive(_ArchiveHeader, frozen=True):
    """A whole archive, as it is stored."""

    manifest: ArchiveManifest
    files: list[ArchivedFile]


def gather_files(
    paths: Paths, root: Path, scope: Scope, kinds: Collection[ArchiveKind]
) -> Iterator[tuple[ArchivedFile, bool]]:
    """Yield each file to export, and whether its name alone marks it as private."""
    home = scope_folder(paths, root, scope)
    for kind in kinds:
        if kind == "settings" and (home / "settings.yaml").is_file():
            given = _filter_preferences(read_mapping(home / "settings.yaml", newest=None))
            if given:
                yield _pack(kind, scope, "settings.yaml", to_json(given)), False
        folder = _folder_for(paths, root, kind, scope)
        names = list_plain_files(folder) if kind in _FOLDERS else []
        if kind == "project-context":
            handbooks = (folder / name for name in _HANDBOOKS)
            names = [Path(p.name) for p in handbooks if p.is_file() and not p.is_symlink()]
        for name in (
            name for name in names if name.name != INSTALL_RECORD and str(name) != "state.json"
        ):
            packed = _pack(kind, scope, str(name), (folder / name).read_bytes())
            yield packed, may_be_secret(name) or name.name.endswith("mcp.json")


def encode_archive(files: list[ArchivedFile]) -> bytes:
    manifest = ArchiveManifest(VERSION, now())
    return to_json(ShareArchive("quire-share-archive", FORMAT_VERSION, manifest, files)) + b"\n"


def read_archive(path: Path) -> ShareArchive:
    """Read an archive. It is refused unless every file is intact and stays within its folder."""
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path} is over {format_size(MAX_BYTES)}.")
    try:
        data = path.read_bytes()
        if parse_json(data, _ArchiveHeader).format_version > FORMAT_VERSION:
            raise NewerFormatError(path)
        archive: ShareArchive = parse_json(data, ShareArchive)
    except ValueError as error:
        raise UsageError(f"{path} is not a share archive: {error}.") from None
    for file in archive.files:
        name = PurePosixPath(file.relative_path)
        shown = one_line(file.relative_path, 100)
        is_inside = name.parts and not (name.is_absolute() or {"..", ".git"} & set(name.parts))
        is_known = file.type != "project-context" or file.relative_path in _HANDBOOKS
        if not (is_inside and is_known and file.relative_path.isprintable()):
            raise UsageError(f"{path} would write `{shown}`, which is outside its folder.")
        if hashlib.sha256(file.data).hexdigest() != file.sha256:
            raise UsageError(f"{path} is damaged: `{shown}` does not fit its hash.")
    return archive


def destination_path(paths: Paths, root: Path, file: ArchivedFile, scope: Scope) -> Path:
    """Return where a file is to be written. It is refused if a link leads it elsewhere."""
    name = "settings.yaml" if file.type == "settings" else file.relative_path
    path = _folder_for(paths, root, file.type, scope) / name
    if not path.resolve().is_relative_to(root if scope == "project" else paths.config.resolve()):
        raise UsageError(f"{path} leads outside its folder, through a link. Nothing was written.")
    return path


def read_preferences(file: ArchivedFile) -> dict[str, Any]:
    """Return the preferences in an archive's settings. Any other setting is never imported."""
    return _filter_preferences(parse_mapping(file.data, Path(file.relative_path), newest=None))


def _filter_preferences(values: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in values.items() if key.lower() in PREFERENCES}


def _folder_for(paths: Paths, root: Path, kind: ArchiveKind, scope: Scope) -> Path:
    if (kind, scope) == ("project-context", "project"):
        return root
    return scope_folder(paths, root, scope) / _FOLDERS.get(kind, "")


def _pack(kind: ArchiveKind, scope: Scope, name: str, data: bytes) -> ArchivedFile:
    return ArchivedFile(kind, scope, name, hashlib.sha256(data).hexdigest(), len(data), data)
