"""Extensions, which are folders of skills, prompts and hooks, and the copying that installs one."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from quire.core.errors import UsageError
from quire.core.records import Record, new_id, to_json
from quire.core.schema import SchemaError, convert_strictly, convert_user_input
from quire.core.text import MB, format_size
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.settings.schema import Section
from quire.storage.documents import read_mapping
from quire.storage.saving import file_lock, save_atomically

MAX_FILES = 2_000
MAX_BYTES = 50 * MB

FORMAT_VERSION = 1

Scope = Literal["user", "project"]

_MANIFESTS = [
    f"{n}-extension.{s}" for n in ("quire", "clio-coder") for s in ("yaml", "yml", "json")
]


def list_plain_files(folder: Path) -> list[Path]:
    """List a folder's files, relative to it, without `.git` or links, which lead anywhere."""
    found = []
    size = 0
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = sorted(set(subfolders) - {".git", "__pycache__"})
        for path in (Path(parent, name) for name in sorted(names)):
            if path.is_file() and not path.is_symlink():
                found.append(path.relative_to(folder))
                size += path.stat().st_size
        if len(found) > MAX_FILES or size > MAX_BYTES:
            raise UsageError(f"{folder} has over {MAX_FILES:,} files or {format_size(MAX_BYTES)}.")
    return found


def copy_folder(source: Path, target: Path, *, force: bool) -> None:
    """Install a copy of a folder. What was there is replaced only once the copy is whole."""
    if not target.is_symlink() and source.resolve().is_relative_to(target.resolve()):
        raise UsageError(f"{source} is installed already, where it stands.")
    if os.path.lexists(target) and not force:
        raise UsageError(f"{target} is there already. --force replaces it.")
    draft = target.with_name(f".{new_id()}")
    try:
        for name in list_plain_files(source):
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, draft / name)
        target.unlink() if target.is_symlink() else shutil.rmtree(target, ignore_errors=True)
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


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


def scope_folder(paths: Paths, root: Path, scope: Scope) -> Path:
    """Return the folder that holds the user's or the project's resources."""
    return paths.config if scope == "user" else root / PROJECT_FOLDER


def read_manifest(folder: Path) -> ExtensionManifest:
    if not (path := next(filter(Path.is_file, (folder / name for name in _MANIFESTS)), None)):
        raise UsageError(f"{folder} has no {_MANIFESTS[0]}.")
    values = read_mapping(path, newest=None)
    try:
        manifest = convert_user_input(values, ExtensionManifest)
    except SchemaError as error:
        raise UsageError(f"{path}: {error}") from None
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,63}", manifest.id):
        raise UsageError(f"{path}: `id` must be up to 64 small letters, digits, dots and hyphens.")
    for part in map(PurePosixPath, (manifest.resources.prompts, manifest.resources.skills)):
        if part.is_absolute() or ".." in part.parts:
            raise UsageError(f"{path}: `resources` must name folders within the extension.")
    return manifest


def find_extensions(folder: Path) -> list[Path]:
    """Return the folders, down to three levels, that have a manifest."""
    found = (p for depth in range(4) for n in _MANIFESTS for p in folder.glob("*/" * depth + n))
    return sorted({path.parent for path in found})


def list_installed(paths: Paths, root: Path, warn: Callable[[str], object]) -> Iterator[Extension]:
    """Yield the installed extensions, the user's and then the project's."""
    scope: Scope
    for scope in ("user", "project"):
        parent = scope_folder(paths, root, scope) / "extensions"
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
    with file_lock(path := parent / "state.json"):
        disabled = _read_disabled(parent) - {name} | (set() if enabled else {name})
        save_atomically(path, to_json({"version": FORMAT_VERSION, "disabled": sorted(disabled)}))


def remove(extension: Extension) -> None:
    set_enabled(extension, enabled=True)
    folder = extension.folder
    folder.unlink() if folder.is_symlink() else shutil.rmtree(folder)


def _read_disabled(parent: Path) -> set[str]:
    if not (path := parent / "state.json").exists():
        return set()
    try:
        state = read_mapping(path, newest=FORMAT_VERSION)
        return set(convert_strictly(state.get("disabled", []), list[str]))
    except SchemaError as error:
        raise UsageError(f"{path}: {error}") from None
