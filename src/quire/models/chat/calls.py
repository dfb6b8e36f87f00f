"""Joining the streamed pieces of tool calls, however the server labels them.

Servers get the index, the id or both wrong. So the pieces are grouped by each label in turn, and
then by neither, and the first grouping in which every call is whole is taken.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

from msgspec import Struct

from quire.core.messages import ToolCall
from quire.models.encoding import LENIENT_JSON, as_arguments, unique_call_id

Arguments = dict[str, Any]


class Function(Struct):
    """The name and arguments in a piece of a call."""

    name: str | None = None
    arguments: Any = None


class CallDelta(Struct):
    """One streamed piece of a tool call."""

    index: int | None = None
    id: str | None = None
    function: Function | None = None
    extra_content: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return (self.function and self.function.name) or ""

    @property
    def text(self) -> str:
        """This piece of the arguments. Some servers give an object in place of its text."""
        arguments = self.function.arguments if self.function else None
        return (arguments or "") if isinstance(arguments, str | None) else json.dumps(arguments)


class _PartialCall(Struct):
    """The pieces that are taken to be one call."""

    index: int | None
    name: str = ""
    ids: dict[str, None] = {}
    texts: list[str] = []
    extra: dict[str, Any] | None = None
    arguments: Arguments = {}
    """What the texts say, once the reply has ended."""

    def add(self, piece: CallDelta) -> None:
        if piece.name.startswith(self.name):
            self.name = piece.name
        else:
            self.name += piece.name
        if piece.id:
            self.ids[piece.id] = None
        if piece.text:
            self.texts.append(piece.text)
        self.extra = piece.extra_content or self.extra

    def ends_before(self, piece: CallDelta, tools: Collection[str]) -> bool:
        """Return whether a piece begins another call. Only one with a name can."""
        if not (piece.name and self.name):
            return False
        if piece.name != self.name:
            return not self._has_part_of_name(piece, tools)
        may_begin = piece.text.lstrip()[:1] in ("", "{", '"')
        may_be_whole = "".join(self.texts[-3:]).rstrip().endswith(("}", '"'))
        return may_begin and may_be_whole and _join_arguments(self.texts) is not None

    def is_repeated_by(self, later: "_PartialCall") -> bool:
        """Return whether two whole calls are one: a placeholder and the call, or a repetition."""
        if self.name != later.name:
            return False
        if len(self.ids) == 1:  # a call with several ids shows that they mean nothing
            is_labelled_alike = not later.ids or self.ids.keys() <= later.ids.keys()
        else:
            is_streamed = self.index is not None or len(self.texts) > 1 or len(self.ids) > 1
            is_labelled_alike = self.index == later.index and is_streamed
        if not is_labelled_alike:
            return False
        return not later.texts or self.arguments in ({}, later.arguments)

    def _has_part_of_name(self, piece: CallDelta, tools: Collection[str]) -> bool:
        if any(tool.startswith(self.name + piece.name) for tool in tools):
            return True
        if self.name in tools:
            return piece.name.startswith(self.name) and not self.texts and piece.id in self.ids
        return not self.texts and (piece.name.startswith(self.name) or piece.name not in tools)


def join_calls(pieces: Sequence[CallDelta], tools: Collection[str]) -> list[ToolCall] | None:
    """Return the calls of a finished reply, or None if one of them is not whole.

    The names of the `tools` tell the rest of a name from the name of the next call.
    """
    readable = None
    for labels in _groupings(pieces):
        calls = _finish_calls(_group_pieces(pieces, labels, tools))
        if calls is not None and all(not tools or call.name in tools for call in calls):
            return calls
        readable = readable or calls
    return readable


def _groupings(pieces: Sequence[CallDelta]) -> Iterator[Sequence[object]]:
    """Yield a label for each piece, in each of the ways to group them, the likeliest first."""
    indexes = [piece.index for piece in pieces]
    ids = [piece.id or None for piece in pieces]
    runs = [given for given, _ in groupby(filter(None, ids))]
    ids_alternate = len(runs) > len(set(runs))
    yield from (ids, indexes) if ids_alternate and len(set(indexes)) == 1 else (indexes, ids)
    yield [None] * len(pieces)


def _group_pieces(
    pieces: Sequence[CallDelta], labels: Sequence[object], tools: Collection[str]
) -> list[_PartialCall]:
    """Group pieces by label. One that has none goes with the piece before it."""
    partials: list[_PartialCall] = []
    latest: dict[object, _PartialCall] = {}
    label = None
    for piece, given in zip(pieces, labels, strict=True):
        label = label if given is None else given
        if label not in latest or latest[label].ends_before(piece, tools):
            latest[label] = _PartialCall(piece.index)
            partials.append(latest[label])
        latest[label].add(piece)
    return [partial for partial in partials if partial.name or partial.texts]


def _finish_calls(partials: Sequence[_PartialCall]) -> list[ToolCall] | None:
    kept: list[_PartialCall] = []
    for partial in partials:
        if not partial.name or (arguments := _join_arguments(partial.texts)) is None:
            return None
        partial.arguments = arguments
        earlier = [each for each in kept if each.is_repeated_by(partial)]
        if earlier := [each for each in earlier if each.index == partial.index] or earlier:
            first = earlier[-1]
            if partial.texts:
                first.texts = partial.texts
                first.arguments = arguments
            first.extra = partial.extra or first.extra
        else:
            kept.append(partial)
    calls: list[ToolCall] = []
    for partial in kept:
        call_id = unique_call_id(next(iter(partial.ids), None), [call.id for call in calls])
        opaque = {"extra_content": partial.extra} if partial.extra else None
        calls.append(ToolCall(call_id, partial.name, partial.arguments, opaque))
    return calls


def _join_arguments(texts: Sequence[str]) -> Arguments | None:
    """Read arguments whose pieces each add to the text so far, or else may each repeat it."""
    if (arguments := _parse_last_version("".join(texts))) is not None:
        return arguments
    so_far = ""
    for text in texts:
        so_far = text if so_far == "{}" or text.startswith(so_far) else so_far + text
    return _parse_last_version(so_far)


def _parse_last_version(text: str) -> Arguments | None:
    """Read JSON objects in a row, each of which holds all of the one before or is empty."""
    versions: list[Arguments] = []
    while text := text.lstrip():
        try:
            value, end = LENIENT_JSON.raw_decode(text)
            version = as_arguments(value)
        except (ValueError, RecursionError):
            return None
        if version:
            versions.append(version)
        text = text[end:]
    if not all(earlier.items() <= later.items() for earlier, later in pairwise(versions)):
        return None
    return versions[-1] if versions else {}
