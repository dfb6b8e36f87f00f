"""Extensions: folders of skills, prompts and hooks, with a manifest."""

import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from quire.core.errors import UsageError
from quire.core.records import Record, to_json
from quire.core.schema import MisfitError, checked, validated
from quire.extensions.copying import copy_folder
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.settings.schema import Section
from quire.storage.documents import read_mapping
from quire.storage.saving import locked, save

FORMAT_VERSION = 1

Scope = Literal["user", "project"]

_MANIFESTS = [
    f"{n}-extension.{s}" for n in ("quire", "clio-coder") for s in ("yaml", "yml", "json")
]


class _Resources(Section, frozen=True):
    prompts: str = "prompts"
    skills: str = "skills"


class ExtensionManifest(Section, frozen=True):
    id: str
    version: str | float
    description: str
    manifest_version: Literal[1] = 1
    name: str = ""
    resources: _Resources = _Resources()
    compatibility: dict[str, Any] = {}


class Extension(Record, frozen=True):
    manifest: ExtensionManifest
    folder: Path
    scope: Scope
    is_enabled: bool


def home_of(paths: Paths, root: Path, scope: Scope) -> Path:
    return paths.config if scope == "user" else root / PROJECT_FOLDER


def read_manifest(folder: Path) -> ExtensionManifest:
    if not (path := next(filter(Path.is_file, (folder / name for name in _MANIFESTS)), None)):
        raise UsageError(f"{folder} has no {_MANIFESTS[0]}.")
    values = read_mapping(path, newest=None)
    try:
        manifest = checked(values, ExtensionManifest)
    except MisfitError as error:
        raise UsageError(f"{path}: {error}") from None
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,63}", manifest.id):
        raise UsageError(f"{path}: `id` must be up to 64 small letters, digits, dots and hyphens.")
    for part in map(PurePosixPath, (manifest.resources.prompts, manifest.resources.skills)):
        if part.is_absolute() or ".." in part.parts:
            raise UsageError(f"{path}: `resources` must name folders within the extension.")
    return manifest


def extensions_under(folder: Path) -> list[Path]:
    """Return the folders, down to three levels, that have a manifest."""
    found = (p for depth in range(4) for n in _MANIFESTS for p in folder.glob("*/" * depth + n))
    return sorted({path.parent for path in found})


def installed(paths: Paths, root: Path, warn: Callable[[str], object]) -> Iterator[Extension]:
    """The project's come last."""
    scope: Scope
    for scope in ("user", "project"):
        shelf = home_of(paths, root, scope) / "extensions"
        for folder in sorted(filter(Path.is_dir, shelf.glob("[!.]*"))) if shelf.is_dir() else ():
            try:
                manifest = read_manifest(folder)
                yield Extension(manifest, folder, scope, manifest.id not in _disabled(shelf))
            except UsageError as error:
                warn(f"Skipped an extension. {error}")


def install(source: Path, home: Path, *, force: bool) -> Path:
    target = home / "extensions" / read_manifest(source).id
    copy_folder(source, target, force=force)
    return target


def set_enabled(extension: Extension, *, enabled: bool) -> None:
    shelf, name = extension.folder.parent, extension.manifest.id
    with locked(path := shelf / "state.json"):
        disabled = _disabled(shelf) - {name} | (set() if enabled else {name})
        save(path, to_json({"version": FORMAT_VERSION, "disabled": sorted(disabled)}))


def remove(extension: Extension) -> None:
    set_enabled(extension, enabled=True)
    folder = extension.folder
    folder.unlink() if folder.is_symlink() else shutil.rmtree(folder)


def _disabled(shelf: Path) -> set[str]:
    if not (path := shelf / "state.json").exists():
        return set()
    try:
        return set(
            validated(read_mapping(path, newest=FORMAT_VERSION).get("disabled", []), list[str])
        )
    except MisfitError as error:
        raise UsageError(f"{path}: {error}") from None
