"""The errors that a change brought into a file. An uncertain error is not reported."""

import json
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from quire.core.text import KB, byte_length, escape_controls, one_line
from quire.core.tool import RunnerSource
from quire.project.compilers.faults import Fault, line_at, on_changed_lines
from quire.project.languages import compiled_language, grammar_for, parse

if TYPE_CHECKING:
    from tree_sitter import Node

_MACRO_FAULT = "a macro"
"""The description of a fault that a macro nearby may explain."""

_PREPROCESSED = frozenset({"c", "cpp", "cuda", "fortran"})
_DIRECTIVE = re.compile(r"[ \t]*#[ \t]*(\w*)[ \t]*(0\b)?")
_MACRO_NAME = re.compile(r"\b(?!NULL\b)(?:[A-Z][A-Z0-9]{2,}\b|[A-Z][A-Za-z0-9]*_\w|_[_A-Z]|va_arg)")
_DEFINED = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", re.MULTILINE)


def _probable_errors(grammar: str, text: str) -> list[tuple[int, str]]:
    """Return the line and a description of each place that tree-sitter cannot parse."""
    lines = text.split("\n")
    if grammar in _PREPROCESSED:
        lines = list(_first_branches(lines))
    source = ("\n".join(lines) + "\n").encode(errors="replace")
    defined = set(_DEFINED.findall(text))
    errors: dict[int, str] = {}
    for node in _error_nodes(parse(grammar, source).root_node):
        first, last = (min(row, len(lines) - 1) for row, _ in (node.start_point, node.end_point))
        if first + 1 in errors:
            continue
        nearby = "\n".join(lines[max(first - 1, 0) : last + 1])
        if grammar in _PREPROCESSED and (
            _MACRO_NAME.search(nearby) or not defined.isdisjoint(re.findall(r"\w+", nearby))
        ):
            errors[first + 1] = _MACRO_FAULT
        elif node.is_missing:
            errors[first + 1] = f"probably a missing `{node.type}`"
        else:
            errors[first + 1] = f"probably an error at or after `{one_line(lines[first], 60)}`"
    return list(errors.items())


def _error_nodes(root: "Node") -> Iterator["Node"]:
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if inner := [child for child in node.children if child.has_error]:
            waiting += reversed(inner)
        elif node.has_error:
            yield node


def _first_branches(lines: list[str]) -> Iterator[str]:
    """Blank out directives and all but one branch of each #if, as branches may share a brace."""
    branches: list[str] = []
    continued = False
    for line in lines:
        directive = None if continued else _DIRECTIVE.match(line)
        word = directive[1] if directive else ""
        if directive and word.startswith("if"):
            branches.append("waiting" if directive[2] else "taken")
        elif branches and word.startswith("el"):
            branches[-1] = "taken" if branches[-1] == "waiting" else "done"
        elif branches and word == "endif":
            branches.pop()
        hidden = bool(directive) or continued
        continued = hidden and line.endswith("\\")
        # A comment that opens in a directive goes on after it.
        if hidden and not continued and line.rfind("/*") > line.rfind("*/"):
            line = "/*"
            hidden = False
        yield "" if hidden or any(branch != "taken" for branch in branches) else line


MAX_SIZE = 256 * KB
_MAX_ERRORS = 3

_NEWER_PYTHON = re.compile(
    r"""\s*(?:type \w+.*=|(?:async )?(?:def|class) \w+\[|except\*? [\w.]+,|lazy (?:import|from) )"""
    r"""|.*\b(?:t|rt|tr)["']"""
)
_NESTED_F_STRING = re.compile(r"""\b(?:f|rf|fr)(["'])(?:(?!\1).){0,200}\{[^}]{0,200}(?:\1|\\|$)""")
_JSON_WITH_COMMENTS = re.compile(
    r"(?:[jt]sconfig[^/]*|\.vscode/[^/]*|devcontainer|eslintrc)\.json$"
)


async def new_errors(
    root: Path,
    path: Path,
    before: str,
    after: str,
    runner_for: RunnerSource | None,
    hidden: Callable[[Path], bool],
) -> list[str]:
    """Describe up to three errors that a saved change brought in, by the best means at hand."""
    if not compiled_language(path):
        errors = new_syntax_errors(path, before, after)
        if errors or path.suffix != ".py" or max(len(before), len(after)) > MAX_SIZE:
            return errors
        from quire.project.compilers.python import new_python_faults

        return _describe(new_python_faults(path.name, _plain(before), _plain(after)))
    from quire.project.compilers.command import SourceFile
    from quire.project.compilers.compiler import new_compiler_faults
    from quire.project.compilers.fixed_form import new_overlong_lines

    before, after = _plain(before), _plain(after)
    source = SourceFile(root, path, before, after)
    cut: list[Fault] = []
    if compiled_language(path) == "fortran" and source.is_fixed_form and source.last_column:
        cut = new_overlong_lines(before, after, source.last_column)
    faults = await new_compiler_faults(source, runner_for, hidden) if runner_for else None
    return _describe([*cut, *(_parser_faults(path, before, after) if faults is None else faults)])


def new_syntax_errors(path: Path, before: str, after: str) -> list[str]:
    """Describe up to three errors that `after` has and `before` had not. Nothing is executed."""
    return _describe(_parser_faults(path, before, after))


def _parser_faults(path: Path, before: str, after: str) -> list[Fault]:
    if max(byte_length(before), byte_length(after)) > MAX_SIZE:
        return []
    before, after = _plain(before), _plain(after)
    try:
        errors = _errors(path, after)
        old = _errors(path, before) if errors else []
    except (ValueError, RecursionError, MemoryError, TimeoutError):
        return []  # Another encoding, or too much for the parser: nothing is known.
    if _count_macro_faults(errors) > _count_macro_faults(old):
        return []  # A new macro has confused the parser, so its other findings are unreliable.
    return on_changed_lines(errors, old, before, after) if old else errors


def _plain(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def _describe(faults: list[Fault]) -> list[str]:
    return [escape_controls(f"Line {n}: {one_line(why, 160)}") for n, why in faults[:_MAX_ERRORS]]


def _errors(path: Path, text: str) -> list[tuple[int, str]]:
    if exact := _EXACT_PARSERS.get(path.suffix):
        return [] if _JSON_WITH_COMMENTS.search(str(path)) else exact(text)
    grammar = grammar_for(path)
    return _probable_errors(grammar, text) if grammar else []


def _python_errors(text: str) -> list[tuple[int, str]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            # Given the name of a real file, the compiler would quote that file and not the text.
            compile(text, "<edit>", "exec", dont_inherit=True)
    except SyntaxError as error:
        number = error.lineno or 1
        line = line_at(text, number)
        # The project may well run on a later Python than Quire does.
        if _NEWER_PYTHON.match(line) or (
            sys.version_info < (3, 12) and _NESTED_F_STRING.search(line)
        ):
            return []
        return [(number, f"{error.msg} (Python 3.{sys.version_info.minor})")]
    return []


def _json_errors(text: str) -> list[tuple[int, str]]:
    try:
        json.loads(text.rstrip() or "null")
    except json.JSONDecodeError as error:
        rest = text[error.pos :]
        one_value_a_line = error.msg == "Extra data" and error.colno == 1 and rest[0] in "{["
        if not (one_value_a_line or rest.startswith(("//", "/*"))):
            return [(error.lineno, error.msg.removesuffix(" at"))]
    return []


def _toml_errors(text: str) -> list[tuple[int, str]]:
    import tomllib

    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        message, _, place = str(error).rpartition(" (at ")
        found = re.match(r"line (\d+)", place)
        return [(int(found[1]) if found else text.rstrip().count("\n") + 1, message)]
    return []


_EXACT_PARSERS = {
    ".py": _python_errors,
    ".pyi": _python_errors,
    ".json": _json_errors,
    ".toml": _toml_errors,
}


def _count_macro_faults(errors: list[tuple[int, str]]) -> int:
    return sum(message == _MACRO_FAULT for _, message in errors)
