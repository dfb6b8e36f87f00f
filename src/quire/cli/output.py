"""Terminal input and output. Text from users, models and tools cannot command the terminal."""

import os
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from stat import S_IFIFO, S_IFMT, S_IFSOCK
from typing import IO

import click

from quire.core.text import escape_controls, format_table, repair_unicode

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def show(text: str) -> None:
    """Print a result. A pipe or a file gets its control characters unchanged."""
    safe = escape_controls(text) if sys.stdout.isatty() else repair_unicode(text)
    _write_line(safe.encode(sys.stdout.encoding, "replace"))


def show_json(value: object) -> None:
    from quire.core.records import to_json

    _write_line(to_json(value))


def show_table(heading: Sequence[str], rows: Iterable[Sequence[str]], *, empty: str) -> None:
    """Print rows under a heading, or the text `empty` if there are none."""
    body = list(map(list, rows))
    show(format_table([list(heading), *body]) if body else empty)


def has_terminal() -> bool:
    """Tell whether both standard input and standard output are a terminal."""
    return all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout))


def is_pipe(stream: IO[str] | None) -> bool:
    """Tell whether a program, and not a person or a file, is at the other end."""
    return stream is not None and S_IFMT(os.fstat(stream.fileno()).st_mode) in (S_IFIFO, S_IFSOCK)


def confirm(shown: str, question: str) -> bool:
    """Print `shown` and ask for confirmation. Without a terminal, the answer is no."""
    if not has_terminal():
        return False
    show(shown)
    return click.confirm(question)


def show_error(text: str) -> None:
    """Print a warning or an error on standard error."""
    click.echo(f"quire: {escape_controls(text)}", err=True)


def show_errors(faults: Sequence[str]) -> None:
    for fault in faults:
        show_error(fault)


def local_time(at: str) -> str:
    """Format an ISO timestamp in the local time zone, to the minute."""
    return f"{datetime.fromisoformat(at).astimezone():%Y-%m-%d %H:%M}"


def _write_line(line: bytes) -> None:
    sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()
