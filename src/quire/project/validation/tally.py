"""Adding up, a block at a time, how the numbers of an output differ from their references."""

from collections.abc import Callable

import numpy as np

from quire.project.validation.contract import Artifact
from quire.project.validation.distance import Array, measures, widened

Place = Callable[[int], str]
"""Words the position of an element of a block, given its flat index."""


class FaultCounter:
    """The faults of one variable or table. It keeps counts and examples, never the data."""

    def __init__(self, artifact: Artifact) -> None:
        self.numbers = 0
        self._artifact = artifact
        self._faults: dict[str, tuple[int, str]] = {}
        self._outside = 0
        self._worst = ((0.0, 0.0), "")

    def add(self, actual: Array, expected: Array | None, place: Place) -> None:
        """Take in blocks of one shape. With no reference, only NaN and Inf are looked for."""
        ours, absent = _flat(actual)
        theirs, absent_there = (ours, absent) if expected is None else _flat(expected)
        self._mark("masked in the output only", absent & ~absent_there, place)
        self._mark("masked in the reference only", absent_there & ~absent, place)
        present = ~(absent | absent_there)
        with np.errstate(all="ignore"):
            wide, wide_there = widened(ours), widened(theirs)
            same = _alike(wide.real, wide_there.real) & _alike(wide.imag, wide_there.imag)
            suspect = present & ~same if self._artifact.allow_nan else present
            finite, finite_there = np.isfinite(wide), np.isfinite(wide_there)
            self._mark("NaN in the output", suspect & np.isnan(wide), place)
            self._mark("Inf in the output", suspect & ~finite & ~np.isnan(wide), place)
            self._mark("NaN or Inf in the reference only", suspect & finite & ~finite_there, place)
            usable = np.flatnonzero(present & finite & finite_there)
            self.numbers += len(usable)
            if expected is not None:
                self._compare(ours[usable], theirs[usable], lambda at: place(usable[at]))

    def note(self, fault: str, example: str, count: int = 1) -> None:
        """Count a kind of fault, and keep its first example."""
        before, first = self._faults.get(fault, (0, example))
        self._faults[fault] = (before + count, first)

    @property
    def faults(self) -> list[str]:
        """A sentence for each kind of fault that was seen."""
        found = [f"{kind}: {n}, first at {at}." for kind, (n, at) in self._faults.items()]
        if self._outside:
            share = f"{self._outside} of {self.numbers}"
            found.append(f"out of tolerance: {share}, worst at {self._worst[1]}.")
        return found

    def _mark(self, fault: str, where: Array, place: Place) -> None:
        if where.any():
            self.note(fault, place(int(where.argmax())), int(where.sum()))

    def _compare(self, actual: Array, expected: Array, place: Place) -> None:
        tolerances = self._artifact.numerical_tolerances
        every = measures(actual, expected, tolerances)
        outside = np.flatnonzero(np.all([each.errors > each.limit for each in every], axis=0))
        if not len(outside):
            return
        self._outside += len(outside)
        # The worst is the most times over its nearest tolerance. A tie goes to the larger error.
        excess = np.min([each.errors[outside] / each.limit for each in every], axis=0)
        tied = outside[excess == excess.max()]
        at = int(tied[every[0].errors[tied].argmax()])
        rank = (float(excess.max()), float(every[0].errors[at]))
        if rank > self._worst[0]:
            declared = every[1:] if tolerances.absolute is None and every[1:] else every
            errors = ", ".join(f"{m.name} {m.errors[at]:.6g} > {m.limit:g}" for m in declared)
            values = f"{actual[at]} where the reference has {expected[at]}"
            self._worst = (rank, f"{place(at)}: {values} ({errors})")


def _flat(block: Array) -> tuple[Array, Array]:
    """Return the values of a block, and which of them are masked."""
    return np.asarray(block).ravel(), np.ma.getmaskarray(block).ravel()


def _alike(ours: Array, theirs: Array) -> Array:
    return np.asarray((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)))
