"""Source languages, and the tree-sitter grammar for each. A grammar is loaded when first used."""

import re
from functools import cache
from importlib import import_module
from pathlib import Path, PurePath
from time import thread_time
from typing import TYPE_CHECKING

from quire.core.text import KB

if TYPE_CHECKING:
    from tree_sitter import Language, Tree

_SUFFIXES = {
    "bash": ".sh .bash .sbatch .slurm",
    "c": ".c",
    # A .h file may hold either language, and the C++ grammar reads nearly all of C.
    "cpp": ".h .C .H .cc .cpp .cxx .c++ .hh .hpp .hxx",
    "cuda": ".cu .cuh",
    # The grammar is for free form, which .f and .for are not.
    "fortran": ".f90 .f95 .f03 .f08 .f18",
    "go": ".go",
    "java": ".java",
    "javascript": ".js .mjs .cjs .jsx",
    "julia": ".jl",
    "python": ".py .pyi",
    "rust": ".rs",
    "tsx": ".tsx",
    "typescript": ".ts .mts .cts",
}
GRAMMARS = {suffix: grammar for grammar, each in _SUFFIXES.items() for suffix in each.split()}


def grammar_for(path: PurePath) -> str | None:
    """Name the grammar for a file, if there is one."""
    return GRAMMARS.get(path.suffix) or GRAMMARS.get(path.suffix.lower())


@cache
def load_language(grammar: str) -> "Language":
    from tree_sitter import Language

    if grammar in ("typescript", "tsx"):
        return Language(getattr(import_module("tree_sitter_typescript"), f"language_{grammar}")())
    return Language(import_module(f"tree_sitter_{grammar}").language())


def parse(grammar: str, source: bytes, seconds: float = 1.0) -> "Tree":
    """Parse, or raise `TimeoutError`: recovery from many errors can take quadratic time.

    Take a node's text from `source`, by its `start_byte` and `end_byte`.
    """
    from tree_sitter import Parser

    parser = Parser(load_language(grammar))
    deadline = thread_time() + seconds

    def read(offset: int, _: object) -> bytes:
        return source[offset : offset + KB] if thread_time() < deadline else b""

    tree = parser.parse(read)
    if thread_time() >= deadline:
        raise TimeoutError(f"The {grammar} grammar needed more than {seconds} s.")
    return tree


FIXED_SUFFIXES = (".f", ".for", ".f77", ".ftn")
INCLUDED_SUFFIXES = (".inc", ".fi", ".fh")
LANGUAGES = {
    "bash": "Shell",
    "c": "C",
    "cpp": "C++",
    "cuda": "CUDA",
    "fortran": "Fortran",
    "go": "Go",
    "java": "Java",
    "javascript": "JavaScript",
    "julia": "Julia",
    "python": "Python",
    "rust": "Rust",
    "tsx": "TypeScript",
    "typescript": "TypeScript",
}
_INDEX_ONLY_GRAMMARS = {
    **dict.fromkeys((*FIXED_SUFFIXES, *INCLUDED_SUFFIXES, ".fpp"), "fortran"),
    **dict.fromkeys((".inl", ".ipp", ".tpp", ".tcc"), "cpp"),
    ".hip": "cuda",
}
UNREAD_SUFFIXES = frozenset(
    ".pyx .pxd .pxi .pyf .i .swg .fypp .cuf .cl .m .mm .r .ipynb .kt .scala .vue .svelte".split()  # noqa: SIM905
)
"""Languages that the index does not read, and whose code may use names from those that it does."""
_INC_PATTERNS = {
    "fortran": rb"""(?imx) ^[ \t]* (?:
        (?: integer | real | double[ ]precision | complex | logical | character | type | dimension
          | external | use | call | subroutine ) (?: [ ]*[*(,:] | [ ]+\w+[ ]*(?:[(,!]|\r?$) )
        | (?:common|namelist)[ ]*/ | parameter[ ]*\( | implicit[ ]none | end[ ]?(?:do|if[ ]*!) )
        (?! .*[;{]\r?$ )""",
    "cpp": rb"(?m)^[ \t]*#[ \t]*(?:define|if|ifn?def|include)\b|\);\r?$",
}
"""What tells the language of a `.inc` file, which may also be for Make, an assembler or prose."""


def compiled_language(path: PurePath) -> str | None:
    """Return `c`, `cpp` or `fortran` for a file that a compiler can be asked about."""
    grammar = "fortran" if path.suffix.lower() in FIXED_SUFFIXES else grammar_for(path)
    return grammar if grammar in ("c", "cpp", "fortran") else None


def index_grammar_for(path: PurePath) -> str | None:
    """Return the grammar that indexes a file. The index reads more suffixes than syntax checks."""
    return grammar_for(path) or _INDEX_ONLY_GRAMMARS.get(path.suffix.lower())


def is_unread_source(path: PurePath) -> bool:
    """Tell whether a file is in a language that the index lacks, or is a template like `a.c.in`."""
    is_template = path.suffix == ".in" and index_grammar_for(path.with_suffix("")) is not None
    return is_template or path.suffix.lower() in UNREAD_SUFFIXES


def detect_grammar(path: Path, start: bytes) -> str | None:
    """Return the grammar that indexes a file, using its `start` for scripts and `.inc` files."""
    if path.suffix.lower() == ".inc":
        return next(
            (grammar for grammar, pattern in _INC_PATTERNS.items() if re.search(pattern, start)),
            None,
        )
    if found := re.match(rb"#![^\n]*\b(python[\d.]*|(?:ba|da|k)?sh)\b", start):
        return index_grammar_for(path) or ("python" if b"python" in found[1] else "bash")
    return index_grammar_for(path)
