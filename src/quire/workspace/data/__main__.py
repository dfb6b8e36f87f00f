"""The child process that prints a file's description, within a limit on its memory."""

import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from quire.core.errors import ToolError
from quire.core.text import MB, clip_line, one_line, repair_unicode
from quire.workspace.data import FAILED, HAS_MORE, DataRequest

_MEMORY = 1_024 * MB
_LONGEST_LINE = 1 * MB


def _texts(path: Path, request: DataRequest) -> Iterator[str]:
    if request.format == "PDF":
        from quire.workspace.data.pdf import pdf_text

        return pdf_text(path, request.pages)
    from quire.workspace.data.arrays import describe_arrays

    return describe_arrays(path, request.format, request.variable)


def _print(line: str) -> int:
    size = sys.stdout.buffer.write(repair_unicode(clip_line(line, _LONGEST_LINE)).encode() + b"\n")
    sys.stdout.buffer.flush()
    return size


def main(path: Path, request: DataRequest) -> int:
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MEMORY)):
        with suppress(ValueError, OSError):  # a lower one is in force
            resource.setrlimit(limit, (most, most))
    room = request.room
    try:
        lines = (line for text in _texts(path, request) for line in text.splitlines())
        for count, line in enumerate(lines, start=1 - request.skip):
            size = _print(line if count > 0 else "")
            if count > request.lines or room < 0:
                return HAS_MORE
            room -= size if count > 0 else 0
    except ToolError as error:
        _print(one_line(str(error), 500))
    except ImportError as error:
        _print(
            f"Reading {request.format} needs {error.name}, which is not installed. Install "
            "Quire's `science` extra: `pip install '.[science]'` in its source folder."
        )
    except Exception as error:  # the readers raise a dozen types for a damaged file
        reason = one_line(str(error), 300).rstrip(".") or type(error).__name__
        _print(f"It cannot be read as {request.format}: {reason}. It may be damaged or unfinished.")
    else:
        return 0
    return FAILED


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), msgspec.json.decode(sys.argv[2], type=DataRequest)))
