"""Finding log files and reading their bytes, compressed or not."""

import os
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from quire.core.errors import QuireError, describe_error
from quire.core.text import MB, format_size

MAX_LOG_BYTES = 512 * MB

_LOG_SUFFIXES = (".json", ".jsonl")
_COMPRESSED_SUFFIXES = (".zst", ".gz", ".xz", ".bz2")
# Files that lie beside the ledger in a session folder of Clio Coder.
_SIDE_FILES = ("meta.json", "tree.json", "context-snapshots.jsonl", "prompt-manifest.jsonl")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_UNSUPPORTED_MAGIC = (b"\x1f\x8b", b"\xfd7zXZ", b"BZh")


class UnreadableLogError(QuireError):
    """A file that is not a session log that can be replayed."""


def log_files(paths: Iterable[Path]) -> list[Path]:
    """Return the files named, and the JSON files under the folders named, each once.

    A folder that yields nothing, or that cannot be listed, is returned itself, to be reported.
    """
    found = [each for path in paths for each in sorted(_files_under(path)) or [path]]
    by_real_path = {Path(os.path.realpath(path)): path for path in found}
    # For a moment, Codex has a rollout both ways.
    return [
        path
        for real_path, path in by_real_path.items()
        if not (
            real_path.suffix in _COMPRESSED_SUFFIXES and real_path.with_suffix("") in by_real_path
        )
    ]


def read_log_bytes(path: Path) -> tuple[bytes, bool]:
    """Return a log's content and whether it was compressed, or raise `UnreadableLogError`."""
    try:
        if path.is_dir():
            next(path.iterdir(), None)  # to learn whether it can be listed
            raise UnreadableLogError(f"{path} is a folder with no .json, .jsonl or .jsonl.zst log.")
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe would block
            raise UnreadableLogError(f"{path} is not a regular file.")
        with path.open("rb") as file:
            is_compressed = file.read(len(_ZSTD_MAGIC)) == _ZSTD_MAGIC
            file.seek(0)
            data = _decompress(file, path) if is_compressed else file.read(MAX_LOG_BYTES + 1)
    except OSError as error:
        raise UnreadableLogError(f"{describe_error(error)}.") from None
    if data.startswith(_UNSUPPORTED_MAGIC):
        raise UnreadableLogError(f"{path} is compressed, and not with zstd. Unpack it first.")
    if len(data) > MAX_LOG_BYTES:
        raise UnreadableLogError(f"{path} is over {format_size(MAX_LOG_BYTES)}.")
    return data, is_compressed


def _files_under(root: Path) -> Iterator[Path]:
    if not os.path.isdir(root):  # noqa: PTH112, since Path.is_dir raises where it may not look
        return
    errors: list[OSError] = []
    for folder, _, names in os.walk(root, onerror=errors.append):
        for path in (Path(folder, name) for name in names if name not in _SIDE_FILES):
            unpacked = path.with_suffix("") if path.suffix.lower() in _COMPRESSED_SUFFIXES else path
            if unpacked.suffix.lower() in _LOG_SUFFIXES:
                yield path
    yield from (Path(error.filename) for error in errors)


def _decompress(file: IO[bytes], path: Path) -> bytes:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    try:
        with zstd.open(file) as unpacked:
            return unpacked.read(MAX_LOG_BYTES + 1)
    except (zstd.ZstdError, EOFError) as error:
        raise UnreadableLogError(f"{path} is damaged and cannot be unpacked ({error}).") from None
