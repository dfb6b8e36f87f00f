"""Preparation of source text for the grammars: comments, fixed form and the C preprocessor.

Each step keeps the lines where they are.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import PurePath

from quire.project.languages import FIXED_SUFFIXES, INCLUDED_SUFFIXES

_FORTRAN_COMMENT = re.compile(r"""("[^"\n]*"|'[^'\n]*')|![^\n]*""")
_FREE_FORM = re.compile(r"(?im)^(?:[abe-z]| {1,4}[a-z]|contains\s*$)|^[^c*!\n][^!\n]{0,70}& *$")
_CARD = re.compile(r"(?m)^(?: {6}|\t)")
_CONTINUATION_MARK = re.compile(r" {5}[^\s0]|\t[1-9]")
_FORTRAN_DECLARATION = re.compile(
    r"""(?ix) \s* (?:\d+\s+)?
    (?! \w+ \s* (?:\([^=]*\))? \s* [=%] )
    (?: end \s* (?: $ | subroutine | function | (?:sub)?module | program | type | interface | enum
                  | procedure | block\s*data )
      | (?: contains | (?:sub)?module | program | block\s*data | (?:abstract\s+)? interface | enum
          | enumerator | entry | (?:type|class) (?!\s+(?:is|default)\b) | subroutine | function
          | recursive | (?:im)?pure | elemental | integer | real | double\s*\w+ | complex | logical
          | character ) \b )"""
)


def fortran_code(path: PurePath, text: str) -> str:
    """Return Fortran of either form as free form without comments, line for line.

    A `.f` file that plainly is in free form is read as that. An included file may have either.
    """
    suffix = path.suffix.lower()
    may_be_fixed = suffix in FIXED_SUFFIXES or (suffix in INCLUDED_SUFFIXES and _CARD.search(text))
    if may_be_fixed and not _FREE_FORM.search(text):
        return _from_fixed_form(text)
    return _strip_fortran_comments(text)


def fortran_declarations(code: str) -> str:
    """Drop executable statements, whose old dialects the grammar cannot read."""
    lines = code.split("\n")
    statement = None
    for number, line in enumerate(lines):
        if statement is not None and line.strip():
            lines[statement] += line.lstrip()[1:] if line.lstrip()[0] == "&" else f" {line}"
            lines[number] = ""
            number = statement
        if line.strip():
            text = lines[number].rstrip()
            lines[number] = text.removesuffix("&")
            statement = number if text[-1] == "&" else None
    kept = (filter(_FORTRAN_DECLARATION.match, line.split(";")) for line in lines)
    return "\n".join(";".join(statements) for statements in kept)


def _strip_fortran_comments(text: str) -> str:
    return _FORTRAN_COMMENT.sub(r"\1", text) if "!" in text else text


def _from_fixed_form(text: str) -> str:
    lines = text.split("\n")
    statement = 0
    was_full = False
    for number, line in enumerate(lines):
        if line[:1] in "cCdD*!":
            lines[number] = ""
            continue
        # Columns from 73 on may number the cards.
        is_numbered = 72 < len(line) <= 80 and re.fullmatch(r"\w{2,8} *", line[72:])
        card = line[:72] if is_numbered else line
        mark = _CONTINUATION_MARK.match(card)
        own = _strip_fortran_comments(card[mark.end() if mark else 0 :]).rstrip()
        if mark and number:
            lines[statement] += ("" if was_full else " ") + own
            lines[number] = ""
        else:
            lines[number] = own
            statement = number if own else statement
        was_full = len(card.rstrip()) == 72
    return "\n".join(lines)


_DOUBLE = r'"(?:[^"\\\n]|\\.)*+"'
_SINGLE = r"'(?:[^'\\\n]|\\.)*+'"
_CHARACTER = r"'(?:[^'\\\n]|\\.[^'\n]{0,8})'"
_SLASHES = r"//[^\n]*|/\*.*?(?:\*/|\Z)"
_TRIPLE = r'"""(?:[^"\\]++|\\.|"(?!""))*+"""'
_TRIPLES = _TRIPLE + "|" + _TRIPLE.replace('"', "'")
_FORMATTED = rf"(?:(?<=[fFtT])|(?<=[fFtT][rR]))(?:{_TRIPLES})"
# In Julia, only its place tells a long string that is a value from a docstring.
_JULIA_VALUE = (
    rf"(?:(?<=[=(,*])|(?<=[=,*] )|(?<=return )){_TRIPLE}|{_TRIPLE}(?=\s*(?:[),]|end\b|else))"
)
# A slash that follows an operand divides.
_REGEX = (
    r"(?:(?<![\w)\]<])(?<![\w)\]/] )|(?<=return ))"
    r"/(?![/*>])(?:[^/\\\n\[]|\\.|\[(?:[^\]\\\n]|\\.)*+\])++/(?![/*])"
)
_TEMPLATE = r"`(?:\$\{(?:[^`{}]|`[^`]*+`)*+\}|[^`\\]|\\.)*+`"
_RUST_STRING = r'(?<=r)(?:"[^"]*"|#".*?"#|##+".*?"##+)|"(?:[^"\\]|\\.)*+"'
_C = rf'(?<=\bR)"\w*\(.*?\)\w*"|{_DOUBLE}|{_CHARACTER}', _SLASHES
_SCRIPT = rf"{_DOUBLE}|{_SINGLE}|{_TEMPLATE}|{_REGEX}|\\.", _SLASHES
_COMMENT_SYNTAX = {
    "python": (rf"{_FORMATTED}|(?!\"{{3}}|'{{3}})(?:{_DOUBLE}|{_SINGLE})", rf"#[^\n]*|{_TRIPLES}"),
    "julia": (rf'{_JULIA_VALUE}|(?!"""){_DOUBLE}|{_CHARACTER}', rf"#=.*?=#|#[^\n]*|{_TRIPLE}"),
    "bash": (rf"{_DOUBLE}|'[^'\n]*'", r"#(?<![^\s;]#)[^\n]*"),
    "go": (rf"{_C[0]}|`[^`]*`", _SLASHES),
    "java": (rf"{_TRIPLE}|{_C[0]}", _SLASHES),
    "rust": (rf"{_RUST_STRING}|{_CHARACTER}", _SLASHES),
    **dict.fromkeys(("javascript", "typescript", "tsx"), _SCRIPT),
}
"""For each grammar, the literals in which no comment starts, and the comments and docstrings."""


def strip_comments(path: PurePath, grammar: str, text: str) -> str:
    """Return source text without its comments and docstrings, line for line."""
    if grammar == "fortran":
        return fortran_code(path, text)
    pairs = _comment_pattern(grammar).findall(text)
    return "".join(
        code + (newlines_of(comment) or (" " if comment else "")) for code, comment in pairs
    )


def newlines_of(text: str) -> str:
    return "\n" * text.count("\n")


@cache
def _comment_pattern(grammar: str) -> re.Pattern[str]:
    kept, dropped = _COMMENT_SYNTAX.get(grammar, _C)
    code = rf"""[^"'`/#\\]++|{kept}|(?!{dropped})."""
    return re.compile(rf"((?:{code})*+)({dropped}|\Z)", re.DOTALL)


_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)((?:[^\n\\]|\\.)*+)", re.MULTILINE | re.DOTALL)
_LITERAL = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.[^'\n]{0,8})'""", re.DOTALL)
_BRACE = re.compile(r"[{}]")
_OPENS_A_BODY = re.compile(
    r"(?:\)(?:\s*(?:const|noexcept|override|final|[A-Z_][A-Z_\d]++))*+|=)\s*\Z"
)
_PARENTHESES = r"\((?:[^();{}]|\((?:[^();{}]|\([^();{}]*+\))*+\))*+\)"
_OLD_PARAMETERS = re.compile(r"(?<=\w\))(?:\s*+\w[^;{}()]*+;)++(?=\s*\{)")
_INITIALISERS = re.compile(r"(?<=\))\s*:(?!:)[^;{}]*\)(?=\s*\{)")
_MACRO_NAME = r"\b(?:_*[A-Z][A-Z\d_]{2,}|__\w+__|__forceinline)\b"
_MACRO_USE = rf"{_MACRO_NAME}(?:[ \t]*{_PARENTHESES})?+"
_MACROS = (
    # One that two more words follow, as in `EXPORT int f()` and `class EXPORT A {`.
    rf"{_MACRO_USE}(?=\s+(?!operator\b)(?:~|[A-Za-z_]\w*+\s*+[\w:<*&{{~]))",
    # One on a line of its own, that is neither the type of what follows nor an enumerator.
    rf"^[ \t]*{_MACRO_USE}[ \t]*$(?!\s*(?:[*&{{,=:(]|(?![A-Z_\d]+\b)\w+\s*[(;=]|\}}\s*\w*;))",
    # One that is a statement.
    rf"^[ \t]*{_MACRO_NAME}{_PARENTHESES}(?:\s*->\w+{_PARENTHESES})*;",
    # One after the parameters.
    rf"(?:(?<=\))|(?<=\)\sconst))\s+{_MACRO_USE}(?=\s*[{{;])",
)
_MACRO = re.compile("|".join(_MACROS), re.MULTILINE)
_QUALIFIER = (
    r"(?:static|extern|inline|const|volatile|constexpr|virtual|friend|explicit|typedef|typename"
    r"|struct|class|enum|union|thread_local|constinit|consteval|mutable|register|_[A-Z][a-z_]+)\b"
)
_FUNCTION = r"(?=\s*+(?!(?:throw|noexcept|requires|operator|[A-Z_\d]++)\b|__)\w++\s*+\()"
# As in `API(char *) f(`, and in `int CDECL f(`.
_WRAPPED_TYPE = re.compile(
    rf"(?m)^[ \t]*+(?:{_QUALIFIER}[ \t]++)*+"
    rf"(?=_*[A-Z])(?=\w*[A-Z]{{3}})\w++\([\w \t*]++\){_FUNCTION}"
)
_CONVENTION = re.compile(rf"\b(?!{_QUALIFIER})(\w++[\s*&]++){_MACRO_NAME}{_FUNCTION}")


@dataclass
class _Conditional:
    is_shown: bool
    is_done: bool = False
    text: str = ""


def macros_of(code: str) -> Iterator[tuple[str, int]]:
    """Yield the name and the offset of each `#define`."""
    for found in re.finditer(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)", code):
        yield found[1], found.start(1)


def without_directives(code: str) -> str:
    """Keep each branch of an `#if`, unless one leaves open what the next would open again."""
    pieces = list[str]()
    open_ifs = list[_Conditional]()
    at = 0
    for found in _DIRECTIVE.finditer(code):
        text = code[at : found.start()]
        word = found[1]
        at = found.end()
        is_shown = all(each.is_shown for each in open_ifs)
        pieces += text if is_shown else newlines_of(text), newlines_of(found[0])
        if open_ifs and is_shown:
            open_ifs[-1].text += text
        if word.startswith("if"):
            open_ifs.append(_Conditional(found[2].strip() != "0"))
        elif open_ifs and word.startswith("el"):
            last = open_ifs[-1]
            last.is_done |= not _is_self_contained(last.text)
            last.is_shown = not last.is_done
        elif open_ifs and word == "endif":
            inner = open_ifs.pop().text
            for outer in open_ifs[-1:]:
                outer.text += inner
    return "".join([*pieces, code[at:]])


def c_declarations(code: str) -> str:
    """Drop decorating macros, and bodies, which hold most macros and nothing to index."""
    bare = without_directives(_LITERAL.sub(_empty_literal, code))
    bare = _INITIALISERS.sub(_blank_out, _without_bodies(_OLD_PARAMETERS.sub(_blank_out, bare)))
    bare = re.sub(r"=(\s*)\{(\s*)\}", r"=\g<1>0\2", bare)
    bare = _WRAPPED_TYPE.sub(lambda found: f"int {newlines_of(found[0])}", bare)
    return _CONVENTION.sub(r"\1", _MACRO.sub(_blank_out, bare))


def _blank_out(found: re.Match[str]) -> str:
    return newlines_of(found[0]) or " "


def _empty_literal(literal: re.Match[str]) -> str:
    text = literal[0]
    return text if text == '"C"' else '""' + "\\\n" * text.count("\n") if text[0] == '"' else "0"


def _is_self_contained(text: str) -> bool:
    is_balanced = text.count("{") == text.count("}") and text.count("(") == text.count(")")
    is_heading = re.search(r"\w[\s*]+\w+\s*\([^;{}]*\)\s*\Z", text[-300:])
    return is_balanced and not is_heading


def _without_bodies(code: str) -> str:
    pieces = list[str]()
    kept_from = 0
    opened_at = 0
    depth = 0
    for brace in _BRACE.finditer(code):
        at = brace.start()
        if depth:
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                pieces += code[kept_from : opened_at + 1], newlines_of(code[opened_at:at])
                kept_from = at
        elif brace[0] == "{" and _OPENS_A_BODY.search(code, max(0, at - 120), at):
            opened_at = at
            depth = 1
    return "".join([*pieces, code[kept_from:]])
