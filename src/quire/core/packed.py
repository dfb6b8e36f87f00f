"""A list that can only grow and be read in order, and that is small in memory."""

import zlib
from collections.abc import Iterator
from typing import Generic, TypeVar

BATCH = 500

_T = TypeVar("_T")


class PackedList(Generic[_T]):
    """Each full batch is compressed, so a short list pays nothing. Items come back as copies."""

    def __init__(self) -> None:
        self._batches: list[bytes] = []
        self._newest: list[_T] = []

    def append(self, item: _T) -> None:
        if len(self._newest) == BATCH:
            import pickle  # only now, as it would add a tenth to the time for signing a short run

            self._batches.append(zlib.compress(pickle.dumps(self._newest), level=1))
            self._newest = []
        self._newest.append(item)

    def __iter__(self) -> Iterator[_T]:
        for batch in self._batches:
            import pickle

            yield from pickle.loads(zlib.decompress(batch))
        yield from self._newest
