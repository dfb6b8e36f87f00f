"""Telling a run's inputs from old outputs that it reuses, by running it without them."""

import re
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, groupby
from pathlib import PurePath

from quire.core.text import format_list
from quire.project.compare.layout import is_source
from quire.project.compare.sides import ComparedSide, ComparisonError

MAX_TRIALS = 100


class OldOutputSearch:
    """The trials of one comparison. A file that a run makes again when it is absent is an output.

    Files are left out in groups, and a group without which the run fails is tried in halves.
    """

    def __init__(self, shared: Collection[str], *, has_outputs: bool, sees_reads: bool) -> None:
        """Search the `shared` files, which the base has from the working tree."""
        self._undecided: set[str] = set()
        self._candidates = {name for name in shared if not is_source(name)}
        self._has_outputs = has_outputs
        self._tries_unread = not (has_outputs and sees_reads)
        self._trials = 0

    async def find_more(self, base: ComparedSide, new: ComparedSide, seconds: float) -> set[str]:
        """Return old outputs that the first runs may have reused. `seconds` is for one trial."""
        self._candidates -= {*base.built, *new.built}
        groups = deque(self._groups(base, new))
        self._undecided = set()
        while groups and self._trials < MAX_TRIALS:
            side, names = groups.popleft()
            self._trials += 1
            self._undecided.update(names)
            with suppress(TimeoutError):
                remade = await side.remade_without(names, seconds)
                self._undecided.difference_update(names)
                if remade:
                    self._candidates -= remade
                    return remade
                if remade is None and len(names) > 1:
                    groups += ((side, part) for part in _parts_to_try(names))
                elif remade is None:
                    self._candidates.difference_update(names)
        self._undecided.update(name for _, names in groups for name in names)
        return set()

    def conclude(self) -> list[str]:
        """Return caveats. Raise `ComparisonError` if files are in doubt and no output is named."""
        if not (names := format_list(sorted(self._undecided), 5)):
            return []
        caveat = f"It cannot be told whether the command reuses an old output: {names}."
        if not self._has_outputs:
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


def _parts_to_try(names: list[str]) -> list[list[str]]:
    """Halve some files of which a run needs at least one, keeping each numbered series together.

    In one series the inputs come first, as an initial state does before its checkpoints. So
    only its later half is tried.
    """
    series = [list(each) for _, each in groupby(sorted(names, key=_unnumbered), _unnumbered)]
    if len(series) == 1:
        return [names[len(names) // 2 :]]
    half = len(series) // 2
    return [list(chain(*part)) for part in (series[:half], series[half:])]


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "#", name)


def _kind(name: str) -> tuple[PurePath, str]:
    return PurePath(name).parent, PurePath(name).suffix
