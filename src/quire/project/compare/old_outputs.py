"""Telling a run's inputs from old outputs that it reuses, by running it without them."""

import re
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import PurePath

from quire.core.text import format_list
from quire.project.compare.layout import is_source
from quire.project.compare.sides import ComparedSide, ComparisonError

MAX_TRIALS = 100
_MAX_TRIALS_FOR_SERIES = 32


class OldOutputSearch:
    """The trials of one comparison. A file that a run makes again when it is absent is an output.

    Files are left out in groups, and a group without which the run fails is tried in halves.
    In a numbered series the inputs mostly come first, as an initial state does before its
    checkpoints. So its earlier half waits until all else is tried, and may stay untried.
    """

    def __init__(self, shared: Collection[str], *, has_outputs: bool, sees_reads: bool) -> None:
        """Search the `shared` files, which the base has from the working tree."""
        self._undecided: set[str] = set()
        self._early_halves: deque[tuple[ComparedSide, list[str]]] = deque()
        self._candidates = {name for name in shared if not is_source(name)}
        self._has_outputs = has_outputs
        self._tries_unread = not (has_outputs and sees_reads)
        self._trials = 0

    async def find_more(self, base: ComparedSide, new: ComparedSide, seconds: float) -> set[str]:
        """Return old outputs that the first runs may have reused. `seconds` is for one trial."""
        self._candidates -= {*base.built, *new.built}
        groups = deque(self._groups(base, new))
        self._undecided = set()
        self._early_halves.clear()
        while self._trials < (MAX_TRIALS if groups else _MAX_TRIALS_FOR_SERIES) and (
            pending := groups or self._early_halves
        ):
            side, names = pending.popleft()
            self._trials += 1
            self._undecided.update(names)
            with suppress(TimeoutError):
                remade = await side.remade_without(names, seconds)
                self._undecided.difference_update(names)
                if remade:
                    self._candidates -= remade
                    return remade
                if remade is None and len(names) > 1:
                    early, late = _halves(names)
                    is_series = _unnumbered(early[0]) == _unnumbered(late[0])
                    (self._early_halves if is_series else groups).append((side, early))
                    (pending if is_series else groups).append((side, late))
                elif remade is None:
                    self._candidates.difference_update(names)
        self._undecided.update(name for _, names in groups for name in names)
        return set()

    def conclude(self) -> list[str]:
        """Return caveats. Raise `ComparisonError` if files are in doubt and no output is named."""
        untried = [name for _, names in self._early_halves for name in names]
        if not (names := format_list(sorted(self._undecided or untried), 5)):
            return []
        caveat = f"It cannot be told whether the command reuses an old output: {names}."
        if self._undecided and not self._has_outputs:
            remedy = "Name what it writes with --output, which takes - for what it prints."
            raise ComparisonError(f"{caveat}\n{remedy}")
        return [caveat]

    def _groups(
        self, base: ComparedSide, new: ComparedSide
    ) -> Iterator[tuple[ComparedSide, list[str]]]:
        """Group what was read by folder and type. A run may also look whether a file exists.

        The base comes first, since the working tree may be unable to make the file.
        """
        for side, read in ((base, base.read), (new, new.read - base.read)):
            for _, names in groupby(sorted(sorted(self._candidates & read), key=_kind), _kind):
                yield side, list(names)
        for side in (base, new) if self._tries_unread else ():
            written = side.first.files if side.first else ()
            if unread := self._candidates.difference(side.read, written):
                yield side, sorted(unread)


def _halves(names: list[str]) -> tuple[list[str], list[str]]:
    """Split files between their numbered series, or else split the one series by its numbers."""
    ordered = sorted(names, key=lambda n: (_unnumbered(n), [*map(int, re.findall(r"\d+", n))]))
    series = [list(each) for _, each in groupby(ordered, _unnumbered)]
    half = sum(map(len, series[: len(series) // 2])) or len(names) // 2
    return ordered[:half], ordered[half:]


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "#", name)


def _kind(name: str) -> tuple[PurePath, str]:
    return PurePath(name).parent, PurePath(name).suffix
