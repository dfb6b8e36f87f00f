"""Calls that stand for another tool's: a patch sent to the shell, and gpt-oss's built-in tools."""

import re
import shlex
import warnings
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from quire.core import alias_table as table
from quire.core.alias_table import folded
from quire.core.patches import BEGIN, END
from quire.core.schema import converted

Arguments = dict[str, Any]
Call = tuple[str, Arguments]

_TAKE_PATCHES = ("bash", "edit", "apply_patch")
_PATCHER = "apply_?patch"
_CD = r"""(?:cd\s+(?P<folder>'[^']*'|"[^"$`]*"|[^\s;&|$`'"]+)\s*&&\s*)?"""
_OPENER = r"""<<-?\s*(?P<quote>['"]?)\\?(?P<tag>\w+)(?P=quote)"""
_HERE_DOCUMENT = rf"(?s){_OPENER}[ \t]*(?:\|\s*{_PATCHER}[ \t]*)?\r?\n(?P<body>.*)"
_REGEX_SIGNS = r"(?<!\|)\|(?![|=])|\.[*+]|\\[\w(.\[]|\A\^|\$\Z"


def rerouted(name: str, arguments: Arguments, tools: Collection[str]) -> Call:
    """Return the call that is meant, if one of `tools` can make it, or else the same call."""
    if name in tools and name not in _TAKE_PATCHES:
        return name, arguments
    meant = _built_in(name, arguments)
    for call in (_patch_in(*(meant or (name, arguments))), meant):
        if call and call[0] in tools:
            return call
    return name, arguments


def shell_line(command: Any) -> Any:
    """Return a list of words as one command line, and anything else as it is."""
    if isinstance(command, str) and command.startswith('["'):
        words = converted(command, "array")
        command = words if all(isinstance(word, str | int) for word in words) else command
    match command:
        case ["bash" | "/bin/bash" | "sh" | "/bin/sh", "-c" | "-lc", str(line)] | [str(line)]:
            return line
        case [_, *_] if all(isinstance(word, str | int) for word in command):
            return shlex.join(map(str, command))
    return command


def _built_in(name: str, arguments: Arguments) -> Call | None:
    if folded(name) == "python":
        return _python(arguments)
    if name == "browser.open":
        address = str(arguments.get("id") or arguments.get("url"))
        if re.match("https?://", address):
            return "web_fetch", {"url": address} | (
                {"format": "raw"} if arguments.get("view_source") else {}
            )
    if not name.startswith(table.REPOSITORY):
        return None
    action = name.removeprefix(table.REPOSITORY)
    if arguments.get("path") in ("", "/"):
        arguments = arguments | {"path": "."}
    if action == "print_tree":
        return "ls", {"depth": 2} | arguments
    if action in ("search", "find") and isinstance(query := arguments.get("query"), str):
        return "grep", arguments if _is_regex(query) else {"literal": True} | arguments
    return next(((tool, arguments) for tool in table.known_as(name)), None)


def _is_regex(query: str) -> bool:
    """Tell a pattern from code that is to be found as it stands, such as `solve(a[0]`."""
    with (
        suppress(re.error, RecursionError, OverflowError),
        warnings.catch_warnings(action="ignore"),
    ):
        return bool(re.search(_REGEX_SIGNS, query) and re.compile(query))
    return False


def _python(arguments: Arguments) -> Call | None:
    key = next((key for key in arguments if folded(key) in table.CODE.split()), None)
    if key is None or not isinstance(code := arguments[key], str):
        return None
    if cell := re.match(r"\s*(?:%%bash[ \t]*\n|!(?=.*\s*\Z))", code):
        command = code[cell.end() :]
    else:
        code = _showing_last_value(code).rstrip("\n")
        tag = "PYTHON"
        while tag in code:
            tag += "_"
        command = f"python3 - <<'{tag}'\n{code}\n{tag}"
    return "bash", {"command": command} | {k: v for k, v in arguments.items() if k != key}


def _showing_last_value(code: str) -> str:
    """Print the value of a last expression, as the notebook that the model expects would."""
    import ast

    with (
        suppress(SyntaxError, ValueError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        for last in ast.parse(code).body[-1:]:
            source = ast.get_source_segment(code, last) or ""
            if (
                isinstance(last, ast.Expr)
                and last.col_offset == 0
                and not source.startswith("print(")
            ):
                above = re.findall(r"[^\r\n]*(?:\r\n?|\n)", code)[: last.lineno - 1]
                return f"{''.join(above)}import sys; sys.displayhook(({source}))"
    return code


def _patch_in(name: str, arguments: Arguments) -> Call | None:
    """Find a patch among the arguments of the shell, of `edit` or of `apply_patch` itself."""
    tool = next(iter(table.known_as(name)), None)
    if tool not in _TAKE_PATCHES:
        return None
    others = table.TOOLS["apply_patch"].parameters
    keys = [key for key in arguments if folded(key) in f"patch {others['patch']}".split()]
    options = converted(arguments.get("options"), "object")
    every = arguments | options if isinstance(options, dict) else arguments
    given = {folded(key): value for key, value in every.items()}
    folder = next((given[w] for w in f"cwd {others['cwd']}".split() if given.get(w)), "")
    line = shell_line(arguments[keys[0]]) if len(keys) == 1 else None
    if not isinstance(line, str) or BEGIN not in line:
        return None
    cat = rf"cat\s*(?={_OPENER}\s*\|\s*{_PATCHER}\b)"
    if start := re.match(rf"\s*{_CD}(?:{_PATCHER}\s*(?=[<'\"$*])|{cat})", line):
        line = line[start.end() :]
        if start["folder"]:
            inner = start["folder"].strip("'\"")
            folder = inner if not folder or inner.startswith(("/", "~")) else f"{folder}/{inner}"
    elif tool == "bash" or (tool == "edit" and not line.lstrip().startswith(BEGIN)):
        return None
    return "apply_patch", {"patch": _unquoted(line)} | ({"cwd": folder} if folder else {})


def _unquoted(text: str) -> str:
    """Take a patch out of a shell's quotes and here-document. What follows it stays."""
    if text.startswith(("'", '"')):
        with suppress(ValueError):
            text = "\n".join(shlex.split(text))
    if not (document := re.match(_HERE_DOCUMENT, text.strip())):
        return text
    closer = rf"(?m)^({re.escape(END)}\s*)^[ \t]*{document['tag']}\s*\Z"
    return re.sub(closer, r"\1", document["body"])
