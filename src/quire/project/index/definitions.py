"""The definitions in a file. A grammar's query finds each, and nesting gives their owners.

A query captures the `@name`, and the whole as its kind. Where two patterns take one name, the
earlier wins. `@body` and `@prototypes` have no name, and only say what lies within them.
"""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from tree_sitter import Node, Query, QueryCursor

from quire.core.records import Record
from quire.project.index.preprocessing import (
    c_declarations,
    fortran_declarations,
    macros_of,
    without_directives,
)
from quire.project.index.records import Symbol
from quire.project.languages import load_language, parse

PARSE_SECONDS = 3
_C_FAMILY = ("c", "cpp", "cuda")
_BODIES = ("func", "method", "macro", "body", "decl")
_OWNERS = ("class", "impl", "trait", "enum", "iface")
_VALUES = ("var", "const", "field")
_MAX_SIGNATURE = 160
_INNER_FIELDS = ("declarator", "name", "left", "type")
_WHOLE_NAMES = re.compile(
    r".*(identifier|_name|operator|operator_cast|name|word)|member_expression"
)


class _Capture(Record, frozen=True):
    """One match of a query: the `whole` definition, its name and any explicit owner."""

    start: int
    end: int
    pattern: int
    kind: str
    whole: Node
    name: Node | None
    owner: Node | None


class _Scope(Record, frozen=True):
    """A definition that encloses those before byte `end`."""

    end: int
    kind: str
    name: str


def find_definitions(grammar: str, text: str, code: str) -> tuple[list[Symbol], int | None]:
    """Return a file's symbols in order, and the first line that could not be parsed, if any.

    `code` is the `text` without comments. Raises `TimeoutError`.
    """
    if grammar in _C_FAMILY:
        text = c_declarations(code)
    elif grammar == "fortran":
        text = fortran_declarations(without_directives(code))
        if text.strip() and not re.search(r"(?i)\bend", text):
            text += "\nend"  # bare declarations, which another file includes
    source = f"{text}\n".encode()
    root = parse(grammar, source, PARSE_SECONDS).root_node
    lines = code.split("\n")
    symbols = list(_symbols(sorted(_captures(grammar, root), key=_source_order), source, lines))
    if grammar in (*_C_FAMILY, "fortran"):
        line = at = 0
        for name, offset in macros_of(code):
            line = line + code.count("\n", at, offset)
            at = offset
            symbols.append(Symbol(name, "macro", line + 1, line + 1, "", _signature(lines, line)))
    return sorted(symbols, key=lambda symbol: symbol.line), _first_error(root)


def _source_order(found: _Capture) -> tuple[int, int, int]:
    return found.start, -found.end, found.pattern


def _captures(grammar: str, root: Node) -> Iterator[_Capture]:
    for pattern, captures in QueryCursor(_query(grammar)).matches(root):
        names = captures.pop("name", [None])
        owners = captures.pop("owner", [None])
        ((kind, (whole, *_)),) = ((k, v) for k, v in captures.items() if k[0] != "_")
        for name in names:
            yield _Capture(whole.start_byte, whole.end_byte, pattern, kind, whole, name, owners[0])


def _symbols(captures: list[_Capture], source: bytes, lines: list[str]) -> Iterator[Symbol]:
    enclosing: list[_Scope] = []
    seen: set[tuple[int, str]] = set()
    for found in captures:
        while enclosing and enclosing[-1].end <= found.start:
            enclosing.pop()
        kinds = [scope.kind for scope in enclosing]
        if found.name is None:
            enclosing.append(_Scope(found.end, found.kind, ""))
        elif found.kind not in _VALUES or set(kinds).isdisjoint(_BODIES):
            node, is_callable = _name_node(found.name)
            *owners, name = _name_parts(node, source)
            (row, _), (last, column) = node.start_point, found.whole.end_point
            kind = _kind(found.kind, kinds, is_callable=is_callable, is_qualified=bool(owners))
            if not name or kind == "field" or (row, name) in seen:
                continue
            seen.add((row, name))
            owners = _name_parts(_name_node(found.owner)[0], source) if found.owner else owners
            within = ".".join(filter(None, (*(scope.name for scope in enclosing), *owners)))
            if kind != "impl":
                yield Symbol(
                    name, kind, row + 1, last + bool(column), within, _signature(lines, row)
                )
            if found.kind not in _VALUES:
                enclosing.append(_Scope(found.end, kind, name))


def _kind(kind: str, enclosing: list[str], *, is_callable: bool, is_qualified: bool) -> str:
    if (kind in _VALUES and is_callable) or (kind == "func" and "prototypes" in enclosing):
        return "decl"
    is_member = bool(enclosing) and enclosing[-1] in _OWNERS
    return "method" if kind == "func" and (is_member or is_qualified) else kind


def _name_node(node: Node) -> tuple[Node, bool]:
    """Return the name within a declarator, a call or a type, and whether it is a function's."""
    is_callable = False
    while node.named_child_count and not _WHOLE_NAMES.fullmatch(node.type):
        if node.type == "field_expression":
            break
        is_callable = node.type == "function_declarator" or (
            is_callable and node.type == "parenthesized_declarator"
        )
        inner = filter(None, map(node.child_by_field_name, _INNER_FIELDS))
        node = next(inner, node.named_children[0])
    return node, is_callable


def _name_parts(node: Node, source: bytes) -> list[str]:
    """Split a qualified name, without its template arguments."""
    text = " ".join(source[node.start_byte : node.end_byte].decode(errors="replace").split())
    text = re.sub(r"(?<![^.])#(?=[\w$])", "", text)  # the mark of a private member in JavaScript
    if text.isidentifier():
        return [text]
    scope, is_operator, rest = text.partition("operator")
    if not is_operator or re.search(r"\w\Z", scope) or re.match(r"\w", rest):
        scope = text
        is_operator = ""
        rest = ""
    while (shorter := re.sub(r"(?<=\w) ?<[^<>]*>", "", scope)) != scope:
        scope = shorter
    *scopes, name = (part.strip() for part in re.split(r"::|(?<=\w)\.:?", scope))
    own = is_operator + re.sub(r"(?<=[\w*&]) ?\(.*", "", rest)
    return [*(each for each in scopes if each not in ("prototype", "this")), name + own]


def _signature(lines: list[str], row: int) -> str:
    text = ""
    for line in lines[row : row + 8]:
        text += " " + line[: 2 * _MAX_SIGNATURE].rstrip().rstrip("&\\")
        if text.count("(") <= text.count(")"):
            break
    return " ".join(text.split()).removesuffix("{").rstrip()[:_MAX_SIGNATURE]


def _first_error(node: Node) -> int | None:
    if not node.has_error:
        return None
    while inner := next((child for child in node.children if child.has_error), None):
        node = inner
    row, _ = node.start_point
    return row + 1


@cache
def _query(grammar: str) -> Query:
    return Query(load_language(grammar), _query_text(grammar))


def _query_text(grammar: str) -> str:
    text = (Path(__file__).with_name("queries") / f"{grammar}.scm").read_text()
    return re.sub(r"; inherits (\w+)", lambda found: _query_text(found[1]), text)
