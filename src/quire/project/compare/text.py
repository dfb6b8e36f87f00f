"""Comparing text that no contract describes, such as a log. All counts, but for its timings."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, repeat, zip_longest
from pathlib import Path

import numpy as np

from quire.core.text import one_line
from quire.project.compare.shell import Measurement
from quire.project.compare.timings import TextLine, parse_number, split_line, timing_places
from quire.project.validation.contract import Artifact, Tolerances
from quire.project.validation.tolerances import FaultCounter

_BLOCK = 2**14
_MAX_SKIPPED = 20
_FLOAT_WIDTH = 20  # a longer number may differ in digits that a float lacks
_FIRST_NUMBER = re.compile(r"\s*+[=:]?\s*+(?<![\w.])[-+]?\d")
_NAN = re.compile(r"(?i)\bnan\b")
_HEADING_GAP = re.compile(r"[,;|\t]")
_WORD_GAP = re.compile(r"([\s,;=]+)")
_MAY_BE_TIMING = re.compile(r"(?i)[a-cf-zµμ:]|\d{10}")

Line = tuple[int, str]


class TextComparison:
    """The differences of one run's text from another's: words exactly, numbers by tolerance."""

    def __init__(
        self, artifact: Artifact, ignored: Sequence[str], redact: Callable[[str], str]
    ) -> None:
        self.numbers = 0
        self.lines = 0
        self.has_nan = False
        self._skipped: dict[str, str] = {}
        self.judged = FaultCounter(artifact)
        self.exact = FaultCounter(Artifact(artifact.path, numerical_tolerances=Tolerances(0.0)))
        self._redact = redact
        self._is_exact = artifact.numerical_tolerances == Tolerances()
        self._ignored = [re.compile(pattern) for pattern in ignored]
        self._headings: list[str] = []
        self._columns = 0
        self._pending: list[tuple[float, float, str, str, int]] = []

    @property
    def skipped(self) -> tuple[str, ...]:
        """How the first lines begin in which something was not compared."""
        return tuple(self._skipped.values())

    def compare(
        self, paths: Sequence[Path], runs: Sequence[Measurement], repeats: Sequence[Path | None]
    ) -> None:
        """Compare the second path with the first. `repeats` are from other runs of each's code."""
        again = (chain(self._lines(path) if path else (), repeat(None)) for path in repeats)
        pairs = zip_longest(*map(self._lines, paths))
        for (old, new), *others in zip(pairs, *again, strict=False):
            if old and new:
                self._compare_line(old[1], new, runs, others)
            else:
                number, text = old or new
                kind = "lines that are missing" if old else "lines that were added"
                self.judged.record(kind, f"line {number}: `{self._shown(text)}`")
        self._flush()

    def _lines(self, path: Path) -> Iterator[Line]:
        with path.open(encoding="utf-8-sig", errors="backslashreplace") as file:
            for number, line in enumerate(file, 1):
                if any(pattern.search(line) for pattern in self._ignored):
                    self._skip(line)
                elif text := line.strip():
                    yield number, text

    def _compare_line(
        self, expected: str, line: Line, runs: Sequence[Measurement], repeats: list[Line | None]
    ) -> None:
        if expected.startswith("#") and repeats[0] and repeats[0][1] != expected:
            self._skip(expected)
            expected, actual = _without_varying_words(expected, line[1], repeats[0][1])
            line, repeats = (line[0], actual), [(0, expected), None]
        old, new = split_line(expected), split_line(line[1])
        varied = [
            set(_differing(own, split_line(other[1]))) if other and other[1] != text else set()
            for own, text, other in zip((old, new), (expected, line[1]), repeats, strict=True)
        ]
        self._follow_table(expected, len(old.numbers))
        self.lines += 1
        self.has_nan = self.has_nan or bool(_NAN.search(expected))
        where = f"line {line[0]}"
        if old.texts != new.texts:
            return self._record_words(where, expected, line[1])
        timings: set[int] = set()
        if any(varied) or self._headings or _MAY_BE_TIMING.search(expected):
            repeated = set(range(len(old.numbers))) - varied[0] if repeats[0] else set()
            both = (old, runs[0]), (new, runs[1])
            timings = timing_places(both, varied[0] | varied[1], repeated, self._headings)
        if timings:
            self._skip(expected)
        for at in sorted(set(range(len(old.numbers))) - timings):
            self.numbers += 1
            if (old.numbers[at], old.units[at]) != (new.numbers[at], new.units[at]):
                self._compare_number(old, new, at, where, (expected, line[1]))
        return None

    def _follow_table(self, line: str, numbers: int) -> None:
        """Keep a table's headings for as long as its rows are as wide as the first."""
        if not numbers:
            self._headings, self._columns = _headings(line), 0
        elif self._columns not in (0, numbers):
            self._headings = []
        self._columns = numbers

    def _compare_number(
        self, old: TextLine, new: TextLine, at: int, where: str, lines: tuple[str, str]
    ) -> None:
        words = old.numbers[at], new.numbers[at]
        expected, actual = map(parse_number, words)
        # In `-0,75` and `1,05`, the sign and the zero of a whole number matter.
        may_be_part = "," in old.texts[at : at + 2] and "." not in "".join(words)
        is_rounded = self._is_exact and actual == expected and min(map(len, words)) > _FLOAT_WIDTH
        is_text = may_be_part or is_rounded or old.units[at] != new.units[at]
        if actual is None or expected is None or is_text:
            return self._record_words(where, *lines)
        self._pending.append((actual, expected, where, lines[0], at))
        return self._flush() if len(self._pending) >= _BLOCK else None

    def _record_words(self, where: str, expected: str, actual: str) -> None:
        both = f"`{self._shown(actual)}` where the reference has `{self._shown(expected)}`"
        self.judged.record("lines that differ", f"{where}: {both}")

    def _skip(self, line: str) -> None:
        start = _FIRST_NUMBER.split(line)[0]
        if start not in self._skipped and len(self._skipped) < _MAX_SKIPPED:
            self._skipped[start] = one_line(
                _FIRST_NUMBER.split(self._redact(line))[0] or self._shown(line), 40
            )

    def _shown(self, line: str) -> str:
        return one_line(self._redact(line), 80)

    def _position(self, where: str, line: str, at: int) -> str:
        label = split_line(line).texts[at].strip(" ,;:=|([") if self._redact(line) == line else ""
        return f"{where}, `{one_line(label, 40)}`" if label else f"{where}, number {at + 1}"

    def _flush(self) -> None:
        block = np.array(self._pending, dtype=object).reshape(-1, 5)
        for counter in (self.judged, self.exact):
            counter.add(block[:, 0], block[:, 1], lambda at: self._position(*block[at, 2:]))
        self._pending.clear()


def _headings(line: str) -> list[str]:
    """Return the columns that a line names. A lone phrase is no table's heading."""
    names = _HEADING_GAP.split(line) if _HEADING_GAP.search(line) else line.lstrip("#").split()
    return names if len(names) > 1 and not line.endswith((":", ".")) else []


def _without_varying_words(expected: str, actual: str, again: str) -> tuple[str, str]:
    """Blank the words of two lines in which the first differs from its repeat, `again`."""
    old, new, repeated = map(_WORD_GAP.split, (expected, actual, again))
    if len(old) == len(new) == len(repeated):
        for at in range(0, len(old), 2):
            if old[at] != repeated[at]:
                old[at] = new[at] = "_"
    return "".join(old), "".join(new)


def _differing(one: TextLine, other: TextLine) -> Iterator[int]:
    if len(one.numbers) == len(other.numbers):
        yield from (at for at, word in enumerate(one.numbers) if word != other.numbers[at])
