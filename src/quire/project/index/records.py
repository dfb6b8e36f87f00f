"""The records that the code index keeps for a file."""

import re
from typing import Literal

import msgspec

Role = Literal["module", "entry", "test"]


class Symbol(msgspec.Struct, frozen=True, array_like=True):
    """One definition, `within` a dotted owner. The kind `decl` is a function without its body."""

    name: str
    kind: str
    line: int
    last_line: int
    within: str
    signature: str


class Import(msgspec.Struct, frozen=True, array_like=True):
    """One import, with the names that it may mean in `wanted`, best first.

    A name is the end of a path, or all of one if it starts with a slash. One that starts with `/@`
    is of a Fortran module or routine. An import with no `text` is a guess, which may well fail.
    """

    text: str
    wanted: tuple[str, ...]


class ScannedFile(msgspec.Struct, frozen=True, array_like=True):
    """What the scanner found in a file. One with no `language` and no `fault` is not source.

    Others import it by one of its `names`. `words` are its identifiers, in lower case if Fortran.
    """

    language: str = ""
    lines: int = 0
    role: Role = "module"
    symbols: list[Symbol] = []
    imports: list[Import] = []
    names: list[str] = []
    words: str = ""
    code: bytes = b""
    """Its text without comments, compressed."""
    fault: str = ""
    is_skipped: bool = False


def words_in(code: str) -> list[str]:
    return re.findall(r"[^\W\d]\w*", code)
