"""An index of results by path, which finds those that later calls have made redundant."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from quire.context.access import LISTING_TOOLS, FileView, PathAccess, absolute_path
from quire.context.units import Unit
from quire.core.records import to_json
from quire.ledger.entries import EvictionReason

_GREP_PATH = re.compile(r"(.+?)(?::\d+:|-\d+- |: \d+$|$)")
_NOT_A_PATH = re.compile(r"\[|Found \d|No \w+")


class PathIndex:
    """Index of the results in view. A `*_by` method returns the later result that applies.

    With `deep`, it also sees through shell commands and compares content fingerprints.
    """

    def __init__(self, units: Sequence[Unit], *, deep: bool) -> None:
        self._deep = deep
        self.results = [unit for unit in units if unit.outcome in ("ok", "error")]
        self._position = {unit: position for position, unit in enumerate(self.results)}
        self.by_path: defaultdict[str, list[Unit]] = defaultdict(list)
        for unit in self.results:
            for path in self.access(unit).paths:
                self.by_path[path].append(unit)

    def access(self, unit: Unit) -> PathAccess:
        return unit.access if self._deep else unit.tool_access

    def first_reason(self, unit: Unit) -> tuple[EvictionReason, Unit | None] | None:
        """Return the first reason why a result is redundant, and the result that made it so."""
        if by := self.mutated_by(unit):
            return "stale_after_mutation", by
        if by := self.superseded_by(unit):
            return "superseded_read", by
        if by := self.resolved_by(unit):
            return "failure_resolved", by
        return ("listing_consumed", None) if self.is_consumed(unit) else None

    def mutated_by(self, unit: Unit) -> Unit | None:
        for view in self.access(unit).views if unit.outcome == "ok" else ():
            later = list(self._successes_after(unit, self.by_path[view.path]))
            writer = next((u for u in later if view.path in self.access(u).writes), None)
            hashed = [u for u in later if view.path in u.hashes]
            if self._deep and hashed and view.path in unit.hashes:
                if hashed[-1].hashes[view.path] != unit.hashes[view.path]:
                    return writer or hashed[-1]  # changed, perhaps by something unseen
                if hashed[-1] is later[-1]:
                    continue  # changed back
            if writer:
                return writer
        return None

    def superseded_by(self, unit: Unit) -> Unit | None:
        if unit.outcome != "ok":
            return None
        if self._deep and (duplicate := self._last_with_body[unit.message.text]) is not unit:
            return duplicate
        access = self.access(unit)
        if access.mixed or (_tool_name(unit) in LISTING_TOOLS and not self._deep):
            return None
        covering = [self._covering(unit, view) for view in access.views]
        return covering[0] if covering and all(covering) else None

    def resolved_by(self, unit: Unit) -> Unit | None:
        if unit.outcome != "error":
            return None
        file_tools = ("read", "grep", "find")
        paths = self.access(unit).paths if _tool_name(unit) in file_tools else []
        reaching = (u for path in paths for u in self.by_path[path] if _tool_name(u) in file_tools)
        return next(
            self._successes_after(unit, [*self._by_call[_signature(unit)], *reaching]), None
        )

    def is_consumed(self, unit: Unit) -> bool:
        """Tell whether every path in a listing was read afterwards."""
        if (
            _tool_name(unit) not in LISTING_TOOLS
            or unit.outcome != "ok"
            or not self.access(unit).views
        ):
            return False
        lines = (line for line in unit.message.text.split("\n") if not _NOT_A_PATH.match(line))
        names = {m[1] for m in map(_GREP_PATH.match, lines) if m}
        folder = self.access(unit).views[0].path if _tool_name(unit) == "ls" else unit.root
        return bool(names) and all(self._was_read(unit, absolute_path(folder, n)) for n in names)

    def _was_read(self, unit: Unit, path: str) -> bool:
        later = self._successes_after(unit, self.by_path.get(path, ()))
        return any(_tool_name(u) not in LISTING_TOOLS and self.access(u).views for u in later)

    def _covering(self, unit: Unit, view: FileView) -> Unit | None:
        for later in self._successes_after(unit, self.by_path[view.path]):
            # A shell read that was cut shows less than it asked for.
            cut = _tool_name(later) == "bash" and later.observation.get("truncated")
            if not cut and any(other.covers(view) for other in self.access(later).views):
                return later
        return None

    def _successes_after(self, unit: Unit, others: Sequence[Unit]) -> Iterator[Unit]:
        """Yield those of `others` that came after `unit` and succeeded."""
        return (u for u in others if self._position[u] > self._position[unit] and u.outcome == "ok")

    @cached_property
    def _by_call(self) -> dict[bytes, list[Unit]]:
        calls = defaultdict(list)
        for unit in self.results:
            calls[_signature(unit)].append(unit)
        return calls

    @cached_property
    def _last_with_body(self) -> dict[str, Unit]:
        return {unit.message.text: unit for unit in self.results}


def _tool_name(unit: Unit) -> str:
    return unit.call.name if unit.call else ""


def _signature(unit: Unit) -> bytes:
    return to_json((_tool_name(unit), unit.call and unit.call.arguments))
