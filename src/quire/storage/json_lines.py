"""Append-only logs with one JSON record on each line.

A crash or a full disk can leave the last line torn. The next append starts a new line, and
readers pass over what they cannot parse, so a torn line costs only itself.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from quire.storage.reading import parse_json


def append_line(path: Path, line: bytes) -> None:
    """Add a line to a log. A new log, and its folder, are private to the user."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_APPEND)
    except FileNotFoundError:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        write_line(descriptor, line)
    finally:
        os.close(descriptor)


def write_line(descriptor: int, line: bytes, whole_to: int = 0) -> int:
    """Add a line to a log that is open to read and append, and return the line's offset.

    It takes one write unless the disk fills, so the lines of several processes do not mix.
    `whole_to` is an offset at which a line is known to end.
    """
    end = os.lseek(descriptor, 0, os.SEEK_END)
    is_torn = end not in (0, whole_to) and os.pread(descriptor, 1, end - 1) != b"\n"
    separator = b"\n" if is_torn else b""
    unwritten = memoryview(separator + line + b"\n")
    while unwritten:
        unwritten = unwritten[os.write(descriptor, unwritten) :]
    return end + len(separator)


def parse_lines(
    lines: Iterable[bytes], kind: Any, decode: Callable[[bytes, Any], Any] = parse_json
) -> Iterator[Any]:
    """Yield the record on each line that holds one of this type or union of types."""
    for line in lines:
        with suppress(ValueError, RecursionError):
            yield decode(line, kind)


def read_records(path: Path, kind: Any, *, last_bytes: int | None = None) -> Iterator[Any]:
    """Yield the records of a log, or of its last bytes, oldest first."""
    with path.open("rb") as file:
        if last_bytes is not None:
            file.seek(max(0, os.fstat(file.fileno()).st_size - last_bytes))
        yield from parse_lines(file, kind)
