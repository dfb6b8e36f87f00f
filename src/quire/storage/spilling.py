"""A dictionary that can gain an item at every step, and take no more memory for it."""

import threading
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from quire.storage.scratch_table import ScratchTable

BATCH = 200

_K = TypeVar("_K", str, int)
_V = TypeVar("_V")


class SpillingDict(Mapping[_K, _V]):
    """Holds its newest items and, while it `spills`, moves the others to a temporary file.

    An assignment moves one batch at most, so a large dictionary can be taken over at once. If
    the disk fills, all is held in memory from then on. Other threads may read it meanwhile.
    """

    def __init__(self, held: dict[_K, _V] | None = None, *, spills: bool = True) -> None:
        self.spills = spills
        self._held: dict[_K, _V] = {} if held is None else held
        self._table: ScratchTable[_K, _V] | None = None
        self._spilt = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        with self._lock:
            return self._spilt + len(self._held)

    def __iter__(self) -> Iterator[_K]:
        return (key for key, _ in self.oldest_first())

    def __getitem__(self, key: _K) -> _V:
        with self._lock:
            if self._table and key not in self._held and (found := self._table.find(key)):
                return found[1]
            return self._held[key]

    def __setitem__(self, key: _K, value: _V) -> None:
        with self._lock:
            if self._table and (found := self._table.find(key)):
                self._spill(found[0], {key: value})
                return
            self._held[key] = value
            if self.spills and len(self._held) > BATCH:
                self._spill(self._spilt, dict(islice(self._held.items(), BATCH)))

    def oldest_first(self) -> Iterator[tuple[_K, _V]]:
        """Yield no key that is added meanwhile. It is much quicker than `items`."""
        with self._lock:
            table, spilt, held = self._table, self._spilt, self._held.copy()
        if table:
            for start in range(0, spilt, BATCH):
                yield from table.read(start, BATCH)
        yield from held.items()

    def newest_first(self) -> Iterator[tuple[_K, _V]]:
        with self._lock:
            table, spilt, held = self._table, self._spilt, self._held.copy()
        yield from reversed(held.items())
        if table:
            for start in reversed(range(0, spilt, BATCH)):
                yield from reversed(table.read(start, BATCH))

    def _spill(self, position: int, items: dict[_K, _V]) -> None:
        from quire.storage.scratch_table import ScratchTable

        self._table = self._table or ScratchTable()
        if self._table.write(position, items):
            self._spilt = max(self._spilt, position + len(items))
            for key in items:
                self._held.pop(key, None)
        else:
            older = self._table.read(0, self._spilt) if self._spilt else []
            self._held = dict(older) | self._held | items
            self._table, self._spilt, self.spills = None, 0, False
