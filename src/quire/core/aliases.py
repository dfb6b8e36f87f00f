"""Putting a call into Quire's names, when a model uses those that it learned elsewhere.

What has no exact counterpart is left in the call, so that the gate refuses it and says why.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import replace

from quire.core import alias_table as table
from quire.core.alias_table import folded
from quire.core.messages import AssistantMessage, ToolCall
from quire.core.rerouting import rerouted, shell_line
from quire.core.schema import converted
from quire.core.text import did_you_mean

Arguments = dict[str, Any]

_MOST_SECONDS = 3600  # a `timeout` above this, in no known unit, is in milliseconds
_ANY_DEPTH = 99


def in_own_names(reply: AssistantMessage, tools: Mapping[str, Collection[str]]) -> AssistantMessage:
    """Translate every call. `tools` gives the names of each tool's parameters."""
    blocks = (_translated(b, tools) if isinstance(b, ToolCall) else b for b in reply.content)
    return replace(reply, content=tuple(blocks))


def tool_name(given: str, arguments: Arguments, tools: Collection[str]) -> str:
    """Return the tool that is meant, or failing that the name without its markup."""
    if given in tools:
        return given
    name = _without_markup(given)
    if name in tools:
        return name
    word = folded(name.removeprefix(table.REPOSITORY))
    meant = [rerouted(name, arguments, tools)[0]]
    meant += [tool for tool in tools if folded(tool) == word]
    meant += table.known_as(name)
    if word in table.EDITORS:
        meant.append(table.EDITOR_COMMANDS.get(str(arguments.get("command")), name))
    return next((tool for tool in meant if tool in tools), name)


def no_such_tool(name: str, offered: Collection[str]) -> str:
    """Tell a model that it has no tool of this name, and what to use."""
    advice = [words for tool, words in table.ADVICE.get(name, {}).items() if tool in offered]
    return f"There is no tool `{name}`. {' '.join(advice) or did_you_mean(name, offered)}"


def _without_markup(name: str) -> str:
    """Mend `functions.read:0` and `read<|channel|>commentary`."""
    bare = name.partition("<|")[0].strip().removeprefix("functions.")
    return re.sub(r":\d+$", "", bare) or name


def _translated(call: ToolCall, tools: Mapping[str, Collection[str]]) -> ToolCall:
    called = call.name if call.name in tools else _without_markup(call.name)
    # A user's own `apply_patch` gets its arguments as they came.
    usable = [t for t in tools if t != "apply_patch" or set(tools[t]) == {"patch", "cwd"}]
    name, given = rerouted(called, call.arguments, usable)
    name = tool_name(name, given, tools)
    if name not in tools:
        return replace(call, name=name)
    real, known = tools[name], table.TOOLS.get(name)
    arguments = _renamed(given, real, known.parameters if known else {})
    offset = converted(call.arguments.get("offset"), "integer")
    if (called, name) == ("read_file", "read") and isinstance(offset, int):
        arguments["offset"] = offset + 1  # Gemini CLI counts lines from 0
    if known:
        draft = _Rewrite(called, arguments, real)
        draft.drop_extras(known)
        draft.mend()
    return replace(call, name=name, arguments=arguments)


def _renamed(arguments: Arguments, real: Collection[str], others: Mapping[str, str]) -> Arguments:
    """Two names for one parameter are merged only if their values agree."""
    meanings = {word: key for key in real for word in others.get(key, "").split()}
    meanings |= {folded(key): key for key in real}
    renamed: Arguments = {}
    for given, value in arguments.items():
        key = given if given in real else meanings.get(folded(given), given)
        is_free = renamed.get(key, arguments.get(key, value)) == value
        renamed[key if is_free else given] = value
    return renamed


class _Rewrite:
    """Arguments that are being reshaped, in place, for the tool that was `called`."""

    def __init__(self, called: str, arguments: Arguments, real: Collection[str]) -> None:
        self._called, self._arguments, self._real = called, arguments, real
        self._foreign = {folded(key): key for key in arguments if key not in real}

    def drop_extras(self, known: table.Aliases) -> None:
        self._drop(*table.REMARKS.split(), *known.remarks.split())
        if folded(self._called) in table.EDITORS:
            self._drop("command")
        for word, usual in known.usual.items():
            if converted(self._get(word), "integer") == usual:
                self._drop(word)

    def mend(self) -> None:
        for (key, theirs), ours in table.CHOICES.items():
            if self._arguments.get(key) == theirs:
                self._arguments[key] = ours
        if "offset" in self._real and "limit" in self._real:
            self._mend_lines()
        if "edits" in self._real:
            self._mend_edits()
        if "command" in self._real and "command" in self._arguments:
            self._arguments["command"] = shell_line(self._arguments["command"])
        if self._lacks("depth") and converted(self._get("recursive"), "boolean") is True:
            self._arguments["depth"] = _ANY_DEPTH
            self._drop("recursive")
        if self._lacks("timeout_ms"):
            self._mend_timeout()

    def _mend_lines(self) -> None:
        arguments = self._arguments
        first, last = converted(arguments.get("offset", 1), "integer"), self._get("endline")
        last = self._get("lineend") if last is None else last
        if not isinstance(first, int):
            return
        if first == 0:
            first = arguments["offset"] = 1
        match converted(self._get("viewrange"), "array"):
            case [int(start), int(end)] if self._lacks("offset") and self._lacks("limit"):
                first, last = start, end
                arguments["offset"] = first
        last = converted(last, "integer")
        if isinstance(last, int) and self._lacks("limit") and (last >= first or last == -1):
            arguments |= {"limit": last - first + 1} if last >= first else {}
            self._drop("endline", "lineend", "viewrange")

    def _mend_edits(self) -> None:
        arguments = self._arguments
        if "edits" in arguments:
            edits = converted(arguments["edits"], "array")
            if all(isinstance(each, dict) for each in edits):
                arguments["edits"] = [_replacement(each) for each in edits]
        elif blocks := _search_and_replace(self._get("diff")):
            arguments["edits"] = blocks
            self._drop("diff")
        else:
            words = " ".join(("oldtext newtext", *table.PASSAGES.values())).split()
            if pair := {key: arguments[key] for w, key in self._foreign.items() if w in words}:
                # These editors, and only these, delete a passage when no new text is given.
                implied = {"newText": ""} if folded(self._called) in table.EDITORS else {}
                arguments["edits"] = [implied | _replacement(pair)]
                self._drop(*words)

    def _mend_timeout(self) -> None:
        for word in ("timeoutseconds", "timeout"):
            amount = converted(self._get(word), "number")
            if isinstance(amount, int | float) and 0 < amount < 1e12:
                likely = 1000 if amount <= _MOST_SECONDS else 1
                unit = table.MILLISECONDS_PER_TIMEOUT.get(self._called, likely)
                self._arguments["timeout_ms"] = round(
                    amount * (unit if word == "timeout" else 1000)
                )
                self._drop(word)
                return

    def _lacks(self, key: str) -> bool:
        return key in self._real and self._arguments.get(key) is None

    def _get(self, word: str) -> Any:
        return self._arguments[self._foreign[word]] if word in self._foreign else None

    def _drop(self, *words: str) -> None:
        for word in words:
            if word in self._foreign:
                del self._arguments[self._foreign.pop(word)]


def _replacement(edit: Arguments) -> Arguments:
    renamed = _renamed(edit, table.EDIT_FIELDS, table.EDIT_FIELDS)
    _Rewrite("edit", renamed, table.EDIT_FIELDS).drop_extras(table.TOOLS["edit"])
    return renamed


def _search_and_replace(diff: Any) -> list[Arguments]:
    """Read Cline's blocks, or return nothing unless the text is wholly made of them."""
    if not isinstance(diff, str):
        return []
    parts = re.split(r"(?m)^(?:[-<]{3,} (SEARCH)|(={7})|[+>]{3,} (REPLACE))$\n?", diff)
    texts = parts[::4]
    marks = [mark for index, mark in enumerate(parts) if index % 4 and mark]
    if marks != ["SEARCH", "=======", "REPLACE"] * (len(marks) // 3) or "".join(texts[::3]).strip():
        return []
    pairs = zip(texts[1::3], texts[2::3], strict=True)
    return [{"oldText": old, "newText": new} for old, new in pairs]
