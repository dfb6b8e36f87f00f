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
    """Where a value is written. The entries of a list are keyed by their positions."""

    start: int
    end: int
    anchor: str | None = None
    is_flow: bool = False
    entries: "dict[str | int, _Entry]" = field(default_factory=dict)


@dataclass
class _Entry:
    """`start` is that of the key or the dash."""

    start: int
    value: _Node


def spliced(text: str, wanted: dict[str, Any], read: Callable[[str], Any]) -> str | None:
    """Return the text changed until `read` gives `wanted`, or None if that is out of reach.

    It is read again after each edit, so what an edit reaches through an anchor is put back.
    """
    for _ in range(_MAX_EDITS):
        if _same(held := read(text), wanted):
            return text
        text = _Editor(text if text.endswith("\n") or not text else text + "\n").edit(held, wanted)
    return None


class _Editor:
    """Each method returns the text after one edit."""

    def __init__(self, text: str) -> None:
        self._text = text

    def edit(self, held: dict[str, Any], wanted: dict[str, Any]) -> str:
        stream = YAML(typ="safe", pure=True).parse(self._text)
        first = next((event for event in stream if isinstance(event, events.NodeEvent)), None)
        root = self._node(first, stream) if first else _Node(0, 0)
        if root.entries:
            return self._within(root, held, wanted)
        return self._put(root.start, root.end, "") + _block(wanted, 0)

    def _within(self, node: _Node, held: Any, wanted: Any) -> str:
        key: str | int
        if isinstance(wanted, dict):
            key = next(k for k in wanted | held if not _same(held.get(k), wanted.get(k)))
            if key not in node.entries:  # no value hides one that comes through `<<`
                return self._added(node, {key: wanted.get(key)})
            old, is_gone = held.get(key), key not in wanted
        elif len(wanted) > len(held):
            return self._added(node, [wanted[len(held)]])
        else:
            key = next(i for i, was in enumerate(held) if not _same([was], wanted[i : i + 1]))
            old, is_gone = held[key], len(wanted) < len(held)
        entry = node.entries[key]
        if not is_gone and entry.value.entries and type(old) is type(wanted[key]):
            return self._within(entry.value, old, wanted[key])
        is_block = isinstance(key, str) and entry.value.entries and not entry.value.is_flow
        if is_gone or is_block:  # a block that becomes something else is written anew
            return self._without(node, entry)
        return self._replaced(node, entry, wanted[key])

    def _added(self, node: _Node, entry: Any) -> str:
        last = [*node.entries.values()][-1]
        if node.is_flow:
            return self._put(last.value.end, last.value.end, f", {_inline(entry)[1:-1]}")
        at, column = self._next_line(last.value.end), self._column(last.start)
        while re.match(rf" {{{column + 1},}}#", self._text[at:]):  # it belongs to the last entry
            at = self._next_line(at + 1)
        return self._put(at, at, _block(entry, column))

    def _without(self, node: _Node, entry: _Entry) -> str:
        line = entry.start - self._column(entry.start)
        if not (node.is_flow or self._text[line : entry.start].strip()):
            end = self._next_line(entry.value.end)
            remark = "" if entry.value.entries else self._text[entry.value.end : end].lstrip()
            return self._put(line, end, remark and self._text[line : entry.start] + remark)
        others = node.entries.values()
        if after := next((other for other in others if other.start > entry.start), None):
            return self._put(entry.start, after.start, "")
        ends = [other.value.end for other in others if other.start < entry.start]
        return self._put(max(ends, default=entry.start), entry.value.end, "")

    def _replaced(self, node: _Node, entry: _Entry, value: Any) -> str:
        old = entry.value
        if (
            value
            and isinstance(value, dict | list)
            and not (node.is_flow or old.anchor or old.entries)
        ):
            start, end = len(self._text[: old.start].rstrip()), self._next_line(old.end)
            below = _block(value, self._column(entry.start) + 2)
            return self._put(start, end, self._text[old.end : end] + below)
        gap = " " if self._text[old.start - 1] == ":" else ""
        anchor = f"&{old.anchor} " if old.anchor else ""
        return self._put(old.start, old.end, gap + anchor + _inline(value))

    def _node(self, first: Any, stream: Iterator[Any]) -> _Node:
        anchor = None if isinstance(first, events.AliasEvent) else first.anchor
        start = first.start_mark.index
        if not isinstance(first, events.CollectionStartEvent):
            # A block scalar ends after its blank lines, and an empty one starts after comments.
            written = self._text[start : first.end_mark.index].rstrip()
            return _Node(start, start + len(written), anchor)
        node = _Node(start, start, anchor, bool(first.flow_style))
        while not isinstance(event := next(stream), events.CollectionEndEvent):
            inner = self._node(event, stream)
            if isinstance(first, events.MappingStartEvent):
                value = self._node(next(stream), stream)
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

    def _put(self, start: int, end: int, text: str) -> str:
        return self._text[:start] + text + self._text[end:]

    def _column(self, index: int) -> int:
        return index - self._text.rfind("\n", 0, index) - 1

    def _next_line(self, index: int) -> int:
        return self._text.index("\n", index) + 1


def _same(one: Any, other: Any) -> bool:
    """An empty section is the same as none."""
    return bool(_filled(one) == _filled(other))


def _filled(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: v for k in value if (v := _filled(value[k])) is not None} or None
    return [*map(_filled, value)] or None if isinstance(value, list) else value


def _inline(value: Any) -> str:
    return _dumped({"k": value}, is_flow=True).removeprefix("{k:").removesuffix("}\n").strip()


def _block(value: Any, column: int) -> str:
    lines = _dumped(value, is_flow=False).splitlines(keepends=True)
    margin = 2 if isinstance(value, list) else 0
    return "".join(" " * column + line[margin:] for line in lines)


def _dumped(value: Any, *, is_flow: bool) -> str:
    yaml, written = YAML(), io.StringIO()
    yaml.default_flow_style, yaml.width = is_flow, 10_000
    yaml.indent(sequence=4, offset=2)
    yaml.dump(value, written)
    return written.getvalue()
