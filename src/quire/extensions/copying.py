"""Installing a folder that came from elsewhere."""

import os
import shutil
from pathlib import Path

from quire.core.errors import UsageError
from quire.core.records import new_id
from quire.core.text import MB, size_label

MAX_FILES = 2_000
MAX_BYTES = 50 * MB


def plain_files(folder: Path) -> list[Path]:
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
            raise UsageError(f"{folder} has over {MAX_FILES:,} files or {size_label(MAX_BYTES)}.")
    return found


def copy_folder(source: Path, target: Path, *, force: bool) -> None:
    """Install a copy of a folder. What was there is replaced only once the copy is whole."""
    if not target.is_symlink() and source.resolve().is_relative_to(target.resolve()):
        raise UsageError(f"{source} is installed already, where it stands.")
    if os.path.lexists(target) and not force:
        raise UsageError(f"{target} is there already. --force replaces it.")
    draft = target.with_name(f".{new_id()}")
    try:
        for name in plain_files(source):
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, draft / name)
        target.unlink() if target.is_symlink() else shutil.rmtree(target, ignore_errors=True)
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
