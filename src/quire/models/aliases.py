"""Translating tool calls from the names and shapes of other agents into Quire's.

This covers calls meant for another tool too: a patch sent to the shell, and gpt-oss's built-in
tools. What has no exact counterpart is left in the call, so that the gate refuses it and says why.
"""

import re
import shlex
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from quire.core.messages import AssistantMessage, ToolCall
from quire.core.patches import BEGIN, END
from quire.core.schema import coerce
from quire.core.text import did_you_mean, fold_name
from quire.models import alias_table as table

Arguments = dict[str, Any]
Call = tuple[str, Arguments]

_PATCH_CARRIERS = ("bash", "edit", "apply_patch")
_PATCHER = "apply_?patch"
_CD = r"""(?:cd\s+(?P<folder>'[^']*'|"[^"$`]*"|[^\s;&|$`'"]+)\s*&&\s*)?"""
_OPENER = r"""<<-?\s*(?P<quote>['"]?)\\?(?P<tag>\w+)(?P=quote)"""
_HERE_DOCUMENT = rf"(?s){_OPENER}[ \t]*(?:\|\s*{_PATCHER}[ \t]*)?\r?\n(?P<body>.*)"
_REGEX_SIGNS = r"(?<!\|)\|(?![|=])|\.[*+]|\\[\w(.\[]|\A\^|\$\Z"

_MAX_SECONDS = 3600  # a `timeout` above this, in no known unit, is in milliseconds
_ANY_DEPTH = 99


def translate_calls(
    reply: AssistantMessage, tools: Mapping[str, Collection[str]]
) -> AssistantMessage:
    """Translate every call. `tools` gives the names of each tool's parameters."""
    blocks = (_translate_call(b, tools) if isinstance(b, ToolCall) else b for b in reply.content)
    return replace(reply, content=tuple(blocks))


def resolve_tool_name(given: str, arguments: Arguments, tools: Collection[str]) -> str:
    """Return the tool that is meant, or failing that the name without its markup."""
    if given in tools:
        return given
    name = _strip_markup(given)
    if name in tools:
        return name
    word = fold_name(name.removeprefix(table.REPO_BROWSER_PREFIX))
    candidates = [_reroute(name, arguments, tools)[0]]
    candidates += [tool for tool in tools if fold_name(tool) == word]
    candidates += table.tools_named(name)
    if word in table.EDITORS:
        candidates.append(table.EDITOR_COMMANDS.get(str(arguments.get("command")), name))
    return next((tool for tool in candidates if tool in tools), name)


def unknown_tool_message(name: str, offered: Collection[str]) -> str:
    """Tell a model that it has no tool of this name, and what to use."""
    advice = [words for tool, words in table.ADVICE.get(name, {}).items() if tool in offered]
    return f"There is no tool `{name}`. {' '.join(advice) or did_you_mean(name, offered)}"


def _strip_markup(name: str) -> str:
    """Strip chat-template markup, as in `functions.read:0` and `read<|channel|>commentary`."""
    bare = name.partition("<|")[0].strip().removeprefix("functions.")
    return re.sub(r":\d+$", "", bare) or name


def _translate_call(call: ToolCall, tools: Mapping[str, Collection[str]]) -> ToolCall:
    called = call.name if call.name in tools else _strip_markup(call.name)
    usable = set(tools)
    if set(tools.get("apply_patch", ())) != {"patch", "cwd"}:
        usable.discard("apply_patch")  # a user's own gets its arguments as they came
    name, given = _reroute(called, call.arguments, usable)
    name = resolve_tool_name(name, given, tools)
    if name not in tools:
        return replace(call, name=name)
    parameters = tools[name]
    aliases = table.TOOLS.get(name)
    arguments = _rename_keys(given, parameters, aliases.parameters if aliases else {})
    offset = coerce(call.arguments.get("offset"), "integer")
    if (called, name) == ("read_file", "read") and isinstance(offset, int):
        arguments["offset"] = offset + 1  # Gemini CLI counts lines from 0
    if aliases:
        rewriter = _ArgumentRewriter(called, arguments, parameters)
        rewriter.drop_extras(aliases)
        rewriter.convert()
    return replace(call, name=name, arguments=arguments)


def _rename_keys(
    arguments: Arguments, parameters: Collection[str], others: Mapping[str, str]
) -> Arguments:
    """Rename parameters. Two names for one parameter are merged only if their values agree."""
    if all(map(parameters.__contains__, arguments)):
        return dict(arguments)
    meanings = {word: key for key in parameters for word in others.get(key, "").split()}
    meanings |= {fold_name(key): key for key in parameters}
    renamed: Arguments = {}
    for given, value in arguments.items():
        key = given if given in parameters else meanings.get(fold_name(given), given)
        is_free = renamed.get(key, arguments.get(key, value)) == value
        renamed[key if is_free else given] = value
    return renamed


class _ArgumentRewriter:
    """Reshapes, in place, the arguments of a call that the model made under the name `called`."""

    def __init__(self, called: str, arguments: Arguments, parameters: Collection[str]) -> None:
        self._called = called
        self._arguments = arguments
        self._parameters = parameters
        self._foreign = {fold_name(key): key for key in arguments if key not in parameters}

    def drop_extras(self, aliases: table.Aliases) -> None:
        if not self._foreign:
            return
        self._drop(*table.IGNORED.split(), *aliases.ignored.split())
        if fold_name(self._called) in table.EDITORS:
            self._drop("command")
        for word, default in aliases.defaults.items():
            if coerce(self._get(word), "integer") == default:
                self._drop(word)

    def convert(self) -> None:
        for (key, theirs), ours in table.CHOICES.items():
            if self._arguments.get(key) == theirs:
                self._arguments[key] = ours
        if "offset" in self._parameters and "limit" in self._parameters:
            self._convert_line_range()
        if "edits" in self._parameters:
            self._convert_edits()
        if "command" in self._parameters and "command" in self._arguments:
            self._arguments["command"] = _join_command(self._arguments["command"])
        if self._is_missing("depth") and coerce(self._get("recursive"), "boolean") is True:
            self._arguments["depth"] = _ANY_DEPTH
            self._drop("recursive")
        if self._is_missing("timeout_ms"):
            self._convert_timeout()

    def _convert_line_range(self) -> None:
        arguments = self._arguments
        first = coerce(arguments.get("offset", 1), "integer")
        last = self._get("endline")
        last = self._get("lineend") if last is None else last
        if not isinstance(first, int):
            return
        if first == 0:
            first = arguments["offset"] = 1
        match coerce(self._get("viewrange"), "array"):
            case [int(start), int(end)] if self._is_missing("offset") and self._is_missing("limit"):
                first = start
                last = end
                arguments["offset"] = first
        last = coerce(last, "integer")
        if isinstance(last, int) and self._is_missing("limit") and (last >= first or last == -1):
            arguments |= {"limit": last - first + 1} if last >= first else {}
            self._drop("endline", "lineend", "viewrange")

    def _convert_edits(self) -> None:
        arguments = self._arguments
        if "edits" in arguments:
            edits = coerce(arguments["edits"], "array")
            if all(isinstance(each, dict) for each in edits):
                arguments["edits"] = [_translate_edit(each) for each in edits]
        elif blocks := _parse_search_replace(self._get("diff")):
            arguments["edits"] = blocks
            self._drop("diff")
        else:
            words = " ".join(("oldtext newtext", *table.EDIT_TEXTS.values())).split()
            if pair := {key: arguments[key] for w, key in self._foreign.items() if w in words}:
                # These editors, and only these, delete a passage when no new text is given.
                implied = {"newText": ""} if fold_name(self._called) in table.EDITORS else {}
                arguments["edits"] = [implied | _translate_edit(pair)]
                self._drop(*words)

    def _convert_timeout(self) -> None:
        for word in ("timeoutseconds", "timeout"):
            amount = coerce(self._get(word), "number")
            if isinstance(amount, int | float) and 0 < amount < 1e12:
                likely = 1000 if amount <= _MAX_SECONDS else 1
                unit = table.MILLISECONDS_PER_TIMEOUT.get(self._called, likely)
                scale = unit if word == "timeout" else 1000
                self._arguments["timeout_ms"] = round(amount * scale)
                self._drop(word)
                return

    def _is_missing(self, key: str) -> bool:
        return key in self._parameters and self._arguments.get(key) is None

    def _get(self, word: str) -> Any:
        return self._arguments[self._foreign[word]] if word in self._foreign else None

    def _drop(self, *words: str) -> None:
        for word in words:
            if word in self._foreign:
                del self._arguments[self._foreign.pop(word)]


def _translate_edit(edit: Arguments) -> Arguments:
    renamed = _rename_keys(edit, table.EDIT_FIELDS, table.EDIT_FIELDS)
    _ArgumentRewriter("edit", renamed, table.EDIT_FIELDS).drop_extras(table.TOOLS["edit"])
    return renamed


def _parse_search_replace(diff: Any) -> list[Arguments]:
    """Parse Cline's SEARCH/REPLACE blocks, or return none if the text holds anything else."""
    if not isinstance(diff, str):
        return []
    parts = re.split(r"(?m)^(?:[-<]{3,} (SEARCH)|(={7})|[+>]{3,} (REPLACE))$\n?", diff)
    texts = parts[::4]
    marks = [mark for index, mark in enumerate(parts) if index % 4 and mark]
    if marks != ["SEARCH", "=======", "REPLACE"] * (len(marks) // 3) or "".join(texts[::3]).strip():
        return []
    pairs = zip(texts[1::3], texts[2::3], strict=True)
    return [{"oldText": old, "newText": new} for old, new in pairs]


def _reroute(name: str, arguments: Arguments, tools: Collection[str]) -> Call:
    """Return the call that is meant, if one of `tools` can make it, or else the same call."""
    if name in tools and name not in _PATCH_CARRIERS:
        return name, arguments
    built_in = _translate_built_in(name, arguments)
    for call in (_find_patch(*(built_in or (name, arguments))), built_in):
        if call and call[0] in tools:
            return call
    return name, arguments


def _join_command(command: Any) -> Any:
    """Return a list of words as one command line, and anything else as it is."""
    if isinstance(command, str) and command.startswith('["'):
        words = coerce(command, "array")
        command = words if all(isinstance(word, str | int) for word in words) else command
    match command:
        case ["bash" | "/bin/bash" | "sh" | "/bin/sh", "-c" | "-lc", str(line)] | [str(line)]:
            return line
        case [_, *_] if all(isinstance(word, str | int) for word in command):
            return shlex.join(map(str, command))
    return command


def _translate_built_in(name: str, arguments: Arguments) -> Call | None:
    """Translate a call to one of gpt-oss's built-in tools."""
    if fold_name(name) == "python":
        return _translate_python(arguments)
    if name == "browser.open":
        address = str(arguments.get("id") or arguments.get("url"))
        if re.match("https?://", address):
            options = {"format": "raw"} if arguments.get("view_source") else {}
            return "web_fetch", {"url": address} | options
    if not name.startswith(table.REPO_BROWSER_PREFIX):
        return None
    action = name.removeprefix(table.REPO_BROWSER_PREFIX)
    if arguments.get("path") in ("", "/"):
        arguments = arguments | {"path": "."}
    if action == "print_tree":
        return "ls", {"depth": 2} | arguments
    if action in ("search", "find") and isinstance(query := arguments.get("query"), str):
        return "grep", arguments if _is_regex(query) else {"literal": True} | arguments
    return next(((tool, arguments) for tool in table.tools_named(name)), None)


def _is_regex(query: str) -> bool:
    """Tell a pattern from code that is to be found as it stands, such as `solve(a[0]`."""
    with (
        suppress(re.error, RecursionError, OverflowError),
        warnings.catch_warnings(action="ignore"),
    ):
        return bool(re.search(_REGEX_SIGNS, query) and re.compile(query))
    return False


def _translate_python(arguments: Arguments) -> Call | None:
    """Translate a notebook cell into a shell command."""
    names = table.PYTHON_PARAMETERS.split()
    key = next((key for key in arguments if fold_name(key) in names), None)
    if key is None or not isinstance(code := arguments[key], str):
        return None
    if cell := re.match(r"\s*(?:%%bash[ \t]*\n|!(?=.*\s*\Z))", code):
        command = code[cell.end() :]
    else:
        code = _print_last_value(code).rstrip("\n")
        tag = "PYTHON"
        while tag in code:
            tag += "_"
        command = f"python3 - <<'{tag}'\n{code}\n{tag}"
    return "bash", {"command": command} | {k: v for k, v in arguments.items() if k != key}


def _print_last_value(code: str) -> str:
    """Print the value of a last expression, as the notebook that the model expects would."""
    import ast

    with (
        suppress(SyntaxError, ValueError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        for last in ast.parse(code).body[-1:]:
            source = ast.get_source_segment(code, last) or ""
            is_expression = isinstance(last, ast.Expr) and last.col_offset == 0
            if is_expression and not source.startswith("print("):
                above = re.findall(r"[^\r\n]*(?:\r\n?|\n)", code)[: last.lineno - 1]
                return f"{''.join(above)}import sys; sys.displayhook(({source}))"
    return code


def _find_patch(name: str, arguments: Arguments) -> Call | None:
    """Find a patch among the arguments of the shell, of `edit` or of `apply_patch` itself."""
    tool = next(iter(table.tools_named(name)), None)
    if tool not in _PATCH_CARRIERS:
        return None
    others = table.TOOLS["apply_patch"].parameters
    keys = [key for key in arguments if fold_name(key) in f"patch {others['patch']}".split()]
    options = coerce(arguments.get("options"), "object")
    every = arguments | options if isinstance(options, dict) else arguments
    given = {fold_name(key): value for key, value in every.items()}
    folder = next((given[w] for w in f"cwd {others['cwd']}".split() if given.get(w)), "")
    line = _join_command(arguments[keys[0]]) if len(keys) == 1 else None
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
    return "apply_patch", {"patch": _unquote_patch(line)} | ({"cwd": folder} if folder else {})


def _unquote_patch(text: str) -> str:
    """Extract a patch from a shell's quotes and here-document, keeping what follows it."""
    if text.startswith(("'", '"')):
        with suppress(ValueError):
            text = "\n".join(shlex.split(text))
    if not (document := re.match(_HERE_DOCUMENT, text.strip())):
        return text
    closer = rf"(?m)^({re.escape(END)}\s*)^[ \t]*{document['tag']}\s*\Z"
    return re.sub(closer, r"\1", document["body"])
