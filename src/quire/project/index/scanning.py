"""The scanner: a child process that parses source files, so a hostile file kills only it.

Its input is a JSON list of paths. Its output has a line for each, in order.
"""

import re
import signal
import sys
import zlib
from functools import cache
from pathlib import Path

import msgspec

from quire.core.text import KB, MB, format_size
from quire.project.index.definitions import PARSE_SECONDS, find_definitions
from quire.project.index.imports import importable_names, imports_of
from quire.project.index.preprocessing import strip_comments
from quire.project.index.records import Role, ScannedFile, Symbol, words_in
from quire.project.languages import LANGUAGES, detect_grammar, is_unread_source
from quire.workspace.secrets.redactor import Redactor

MAX_BYTES = 2 * MB
MAX_SYMBOLS = 20_000

_MINIFIED_FROM = 400  # characters in the average line
_TEST_PATH = re.compile(
    r"(?i:(^|/)(tests?|testing|__tests__|testdata)/|(^|/)test_)|[._](test|spec)s?\.\w+$"
)
_ENTRY_POINT = re.compile(
    r"""(?im)^if __name__ *== *["']__main__|^[ \t]*program[ \t]+\w+[ \t]*(;|$)"""
)


def scan(path: str) -> ScannedFile:
    if is_unread_source(Path(path)):
        return ScannedFile(fault="in a language that the index does not read", is_skipped=True)
    with Path(path).open("rb") as file:
        start = file.read(16 * KB)
        if (grammar := detect_grammar(Path(path), start)) is None:
            return ScannedFile()
        data = start + file.read(MAX_BYTES)
    lines = data.count(b"\n")
    language = LANGUAGES[grammar]
    faults = {
        f"over {format_size(MAX_BYTES)}": len(data) > MAX_BYTES,
        "not UTF-8 text": b"\0" in data,
        "minified": len(data) > _MINIFIED_FROM * (lines + 10) or ".min." in Path(path).name,
    }
    for fault in (fault for fault, holds in faults.items() if holds):
        names = sorted(importable_names(path, grammar, ()))
        return ScannedFile(language, names=names, fault=fault, is_skipped=True)
    text = _redactor()(Path(path).read_text("utf-8-sig", "replace"))  # the index is stored
    code = strip_comments(Path(path), grammar, text)
    symbols, error = find_definitions(grammar, text, code)
    fault = f"not understood from line {error}" if error else ""
    return ScannedFile(
        language=language,
        lines=lines,
        role=_role(path, text, code, symbols),
        symbols=symbols[:MAX_SYMBOLS],
        imports=imports_of(path, grammar, code),
        names=sorted(importable_names(path, grammar, symbols)),
        words=" ".join(set(words_in(code.lower() if grammar == "fortran" else code))),
        code=zlib.compress(code.encode(), 1),
        fault=f"over {MAX_SYMBOLS:,} definitions" if symbols[MAX_SYMBOLS:] else fault,
    )


@cache
def _redactor() -> Redactor:
    return Redactor()


def _role(path: str, text: str, code: str, symbols: list[Symbol]) -> Role:
    if _TEST_PATH.search(path):
        return "test"
    has_main = any(each.name == "main" and each.kind in ("func", "method") for each in symbols)
    is_program = has_main and not path.endswith((".py", ".js", ".ts", ".jl"))
    starts = text.startswith("#!") or path.endswith("__main__.py") or _ENTRY_POINT.search(code)
    return "entry" if is_program or starts else "module"


def main() -> None:
    for path in msgspec.json.decode(sys.stdin.buffer.read(), type=list[str]):
        signal.setitimer(signal.ITIMER_PROF, 1.5 * PARSE_SECONDS)  # which kills
        try:
            found = scan(path)
        except TimeoutError:
            found = ScannedFile(fault="too slow to parse", is_skipped=True)
        except OSError as error:
            found = ScannedFile(fault=f"unreadable: {error.strerror}", is_skipped=True)
        except Exception as error:  # one file must not cost the whole index
            found = ScannedFile(fault=f"not understood: {type(error).__name__}", is_skipped=True)
        sys.stdout.buffer.write(msgspec.json.encode(found) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
