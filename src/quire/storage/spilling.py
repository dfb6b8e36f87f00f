"""A dictionary whose memory stays bounded, because its older items move to disk."""

import threading
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from quire.storage.scratch_table import ScratchTable

BATCH = 200

_K = TypeVar("_K", str, int)
_V = TypeVar("_V")


class SpillingDict(Mapping[_K, _V]):
    """A mapping that keeps its newest items in memory and, while it `spills`, the rest on disk.

    An assignment moves one batch at most, so a large dictionary can be taken over at once. If the
    disk fills, all is held in memory from then on. Other threads may read it meanwhile.
    """

    def __init__(self, in_memory: dict[_K, _V] | None = None, *, spills: bool = True) -> None:
        self.spills = spills
        self._in_memory: dict[_K, _V] = {} if in_memory is None else in_memory
        self._table: ScratchTable[_K, _V] | None = None
        self._spilled_count = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        with self._lock:
            return self._spilled_count + len(self._in_memory)

    def __iter__(self) -> Iterator[_K]:
        return (key for key, _ in self.oldest_first())

    def __contains__(self, key: Any) -> bool:
        with self._lock:
            return key in self._in_memory or bool(self._table and self._table.find(key))

    def __getitem__(self, key: _K) -> _V:
        with self._lock:
            if self._table and key not in self._in_memory and (found := self._table.find(key)):
                return found[1]
            return self._in_memory[key]

    def __setitem__(self, key: _K, value: _V) -> None:
        with self._lock:
            if self._table and (found := self._table.find(key)):
                self._spill(found[0], {key: value})
                return
            self._in_memory[key] = value
            if self.spills and len(self._in_memory) > BATCH:
                self._spill(self._spilled_count, dict(islice(self._in_memory.items(), BATCH)))

    def oldest_first(self) -> Iterator[tuple[_K, _V]]:
        """Yield the items that exist now, in order. It is much quicker than `items`."""
        table, spilled_count, in_memory = self._snapshot()
        if table:
            for start in range(0, spilled_count, BATCH):
                yield from table.read(start, BATCH)
        yield from in_memory.items()

    def newest_first(self) -> Iterator[tuple[_K, _V]]:
        table, spilled_count, in_memory = self._snapshot()
        yield from reversed(in_memory.items())
        if table:
            for start in reversed(range(0, spilled_count, BATCH)):
                yield from reversed(table.read(start, BATCH))

    def _snapshot(self) -> "tuple[ScratchTable[_K, _V] | None, int, dict[_K, _V]]":
        with self._lock:
            return self._table, self._spilled_count, self._in_memory.copy()

    def _spill(self, position: int, items: dict[_K, _V]) -> None:
        from quire.storage.scratch_table import ScratchTable

        self._table = self._table or ScratchTable()
        if self._table.write(position, items):
            self._spilled_count = max(self._spilled_count, position + len(items))
            for key in items:
                self._in_memory.pop(key, None)
        else:
            older = self._table.read(0, self._spilled_count) if self._spilled_count else []
            self._in_memory = dict(older) | self._in_memory | items
            self._table = None
            self._spilled_count = 0
            self.spills = False
