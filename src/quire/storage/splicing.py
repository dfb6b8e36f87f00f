"""Editing the values of a YAML text in place, with its comments and layout kept."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML, events

_MAX_EDITS = 200


@dataclass
class _Node:
    """The place of a value in the text. The entries of a list are keyed by their positions."""

    start: int
    end: int
    anchor: str | None = None
    is_flow: bool = False
    entries: "dict[str | int, _Entry]" = field(default_factory=dict)


@dataclass
class _Entry:
    """An item of a mapping or a list. `start` is the offset of its key or its dash."""

    start: int
    value: _Node


def splice_yaml(text: str, wanted: dict[str, Any], read: Callable[[str], Any]) -> str | None:
    """Edit the text until `read` gives `wanted`, and return it, or None if that cannot be done.

    It is read again after each edit, so what an edit reaches through an anchor is put back.
    """
    for _ in range(_MAX_EDITS):
        if _is_same(current := read(text), wanted):
            return text
        editor = _Editor(text if text.endswith("\n") or not text else text + "\n")
        text = editor.edit(current, wanted)
    return None


class _Editor:
    """Makes one edit to a YAML text. Each editing method returns the new text."""

    def __init__(self, text: str) -> None:
        self._text = text

    def edit(self, current: dict[str, Any], wanted: dict[str, Any]) -> str:
        stream = YAML(typ="safe", pure=True).parse(self._text)
        first = next((event for event in stream if isinstance(event, events.NodeEvent)), None)
        root = self._parse_node(first, stream) if first else _Node(0, 0)
        if root.entries:
            return self._edit_within(root, current, wanted)
        return self._splice(root.start, root.end, "") + _dump_block(wanted, 0)

    def _edit_within(self, node: _Node, current: Any, wanted: Any) -> str:
        key: str | int
        if isinstance(wanted, dict):
            key = next(k for k in wanted | current if not _is_same(current.get(k), wanted.get(k)))
            if key not in node.entries:  # no value hides one that comes through `<<`
                return self._add(node, {key: wanted.get(key)})
            old = current.get(key)
            is_gone = key not in wanted
        elif len(wanted) > len(current):
            return self._add(node, [wanted[len(current)]])
        else:
            key = next(i for i, was in enumerate(current) if not _is_same([was], wanted[i : i + 1]))
            old = current[key]
            is_gone = len(wanted) < len(current)
        entry = node.entries[key]
        if not is_gone and entry.value.entries and type(old) is type(wanted[key]):
            return self._edit_within(entry.value, old, wanted[key])
        is_block = isinstance(key, str) and entry.value.entries and not entry.value.is_flow
        if is_gone or is_block:  # a block that becomes something else is written anew
            return self._remove(node, entry)
        return self._replace(node, entry, wanted[key])

    def _add(self, node: _Node, entry: Any) -> str:
        last = [*node.entries.values()][-1]
        if node.is_flow:
            return self._splice(last.value.end, last.value.end, f", {_dump_inline(entry)[1:-1]}")
        at = self._next_line(last.value.end)
        column = self._column(last.start)
        while re.match(rf" {{{column + 1},}}#", self._text[at:]):  # it belongs to the last entry
            at = self._next_line(at + 1)
        return self._splice(at, at, _dump_block(entry, column))

    def _remove(self, node: _Node, entry: _Entry) -> str:
        line = entry.start - self._column(entry.start)
        if not (node.is_flow or self._text[line : entry.start].strip()):
            end = self._next_line(entry.value.end)
            comment = "" if entry.value.entries else self._text[entry.value.end : end].lstrip()
            return self._splice(line, end, comment and self._text[line : entry.start] + comment)
        others = node.entries.values()
        if after := next((other for other in others if other.start > entry.start), None):
            return self._splice(entry.start, after.start, "")
        ends = [other.value.end for other in others if other.start < entry.start]
        return self._splice(max(ends, default=entry.start), entry.value.end, "")

    def _replace(self, node: _Node, entry: _Entry, value: Any) -> str:
        old = entry.value
        is_collection = value and isinstance(value, dict | list)
        if is_collection and not (node.is_flow or old.anchor or old.entries):
            start = len(self._text[: old.start].rstrip())
            end = self._next_line(old.end)
            below = _dump_block(value, self._column(entry.start) + 2)
            return self._splice(start, end, self._text[old.end : end] + below)
        gap = " " if self._text[old.start - 1] == ":" else ""
        anchor = f"&{old.anchor} " if old.anchor else ""
        return self._splice(old.start, old.end, gap + anchor + _dump_inline(value))

    def _parse_node(self, first: Any, stream: Iterator[Any]) -> _Node:
        anchor = None if isinstance(first, events.AliasEvent) else first.anchor
        start = first.start_mark.index
        if not isinstance(first, events.CollectionStartEvent):
            # A block scalar ends after its blank lines, and an empty one starts after comments.
            written = self._text[start : first.end_mark.index].rstrip()
            return _Node(start, start + len(written), anchor)
        node = _Node(start, start, anchor, bool(first.flow_style))
        while not isinstance(event := next(stream), events.CollectionEndEvent):
            inner = self._parse_node(event, stream)
            if isinstance(first, events.MappingStartEvent):
                value = self._parse_node(next(stream), stream)
                if value.start == value.end:
                    value.start = value.end = self._text.find(":", inner.end) + 1
                node.entries[getattr(event, "value", "")] = _Entry(inner.start, value)
            else:
                value = inner
                dash = inner.start if node.is_flow else self._text.rindex("-", 0, inner.start)
                node.entries[len(node.entries)] = _Entry(dash, value)
            node.end = value.end
        if node.is_flow and first.end_mark.index == start:  # as in `[a: 1]`, which cannot grow
            return _Node(start, node.end)
        node.end = event.end_mark.index if node.is_flow else node.end
        return node

    def _splice(self, start: int, end: int, text: str) -> str:
        return self._text[:start] + text + self._text[end:]

    def _column(self, index: int) -> int:
        return index - self._text.rfind("\n", 0, index) - 1

    def _next_line(self, index: int) -> int:
        return self._text.index("\n", index) + 1


def _is_same(one: Any, other: Any) -> bool:
    """Tell whether two values are equal, counting an empty section as none."""
    return bool(_drop_empty(one) == _drop_empty(other))


def _drop_empty(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: v for k in value if (v := _drop_empty(value[k])) is not None} or None
    return [*map(_drop_empty, value)] or None if isinstance(value, list) else value


def _dump_inline(value: Any) -> str:
    return _dump({"k": value}, is_flow=True).removeprefix("{k:").removesuffix("}\n").strip()


def _dump_block(value: Any, column: int) -> str:
    lines = _dump(value, is_flow=False).splitlines(keepends=True)
    margin = 2 if isinstance(value, list) else 0
    return "".join(" " * column + line[margin:] for line in lines)


def _dump(value: Any, *, is_flow: bool) -> str:
    yaml = YAML()
    written = io.StringIO()
    yaml.default_flow_style = is_flow
    yaml.width = 10_000
    yaml.indent(sequence=4, offset=2)
    yaml.dump(value, written)
    return written.getvalue()
