"""Extensions, which are folders of skills, prompts and hooks, and the copying that installs one."""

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
    """The contents of an extension's `quire-extension.yaml`."""

    id: str
    version: str | float
    description: str
    manifest_version: Literal[1] = 1
    name: str = ""
    resources: _Resources = _Resources()
    compatibility: dict[str, Any] = {}


class Extension(Record, frozen=True):
    """An installed extension."""

    manifest: ExtensionManifest
    folder: Path
    scope: Scope
    is_enabled: bool


def home_of(paths: Paths, root: Path, scope: Scope) -> Path:
    """Return the folder that holds the user's or the project's resources."""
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
    """Yield the installed extensions, the user's and then the project's."""
    scope: Scope
    for scope in ("user", "project"):
        parent = home_of(paths, root, scope) / "extensions"
        for folder in sorted(filter(Path.is_dir, parent.glob("[!.]*"))) if parent.is_dir() else ():
            try:
                manifest = read_manifest(folder)
                yield Extension(manifest, folder, scope, manifest.id not in _read_disabled(parent))
            except UsageError as error:
                warn(f"Skipped an extension. {error}")


def install(source: Path, home: Path, *, force: bool) -> Path:
    target = home / "extensions" / read_manifest(source).id
    copy_folder(source, target, force=force)
    return target


def set_enabled(extension: Extension, *, enabled: bool) -> None:
    parent = extension.folder.parent
    name = extension.manifest.id
    with locked(path := parent / "state.json"):
        disabled = _read_disabled(parent) - {name} | (set() if enabled else {name})
        save(path, to_json({"version": FORMAT_VERSION, "disabled": sorted(disabled)}))


def remove(extension: Extension) -> None:
    set_enabled(extension, enabled=True)
    folder = extension.folder
    folder.unlink() if folder.is_symlink() else shutil.rmtree(folder)


def _read_disabled(parent: Path) -> set[str]:
    if not (path := parent / "state.json").exists():
        return set()
    try:
        state = read_mapping(path, newest=FORMAT_VERSION)
        return set(validated(state.get("disabled", []), list[str]))
    except MisfitError as error:
        raise UsageError(f"{path}: {error}") from None
