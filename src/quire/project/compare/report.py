"""The result of a comparison, which is also its JSON, and the text that tells it."""

from quire.core.records import Record
from quire.core.text import format_count, format_list, format_size, one_line
from quire.project.compare.outputs import OutputFinding
from quire.project.compare.speedup import Speedup

_MAX_LISTED = 12


class SideResult(Record, frozen=True, omit_defaults=False):
    """One side's mean time, its largest process, and where its runs disagreed with each other."""

    seconds: float | None = None
    peak_memory_bytes: int | None = None
    differs_from_itself: tuple[OutputFinding, ...] = ()


class ComparisonReport(Record, frozen=True, omit_defaults=False):
    """What a comparison found. With an `error`, the outputs are not known to match."""

    outputs_match: bool
    speedup: Speedup | None
    ref: str
    commit: str
    command: str
    build: tuple[str, ...]
    pairs: int = 0
    base: SideResult = SideResult()
    working_tree: SideResult = SideResult()
    outputs: tuple[OutputFinding, ...] = ()
    caveats: tuple[str, ...] = ()
    """What weakens the result, and so goes wherever the result does."""
    notes: tuple[str, ...] = ()
    error: str | None = None

    @property
    def summary(self) -> str:
        """The whole result in a line."""
        parts = [self.verdict]
        if self.speedup:
            parts += [self._speed, f"peak memory {self._memory}"]
        return f"{'; '.join(parts)}; base {self._base_name}"

    @property
    def verdict(self) -> str:
        """Whether the outputs match, or else the first reason why not."""
        if self.error:
            return one_line(self.error.partition("\n")[0], 300).rstrip(".")
        for name, side in self._sides:
            if side.differs_from_itself:
                return f"{name} differs from itself: {_brief(side.differs_from_itself[0])}"
        if differing := [each for each in self.outputs if not each.matches]:
            return f"outputs differ: {_brief(differing[0])}"
        compared = [each for each in self.outputs if each.is_compared]
        notable = [each for each in compared if not each.detail.endswith("equal.")]
        names = format_list([each.path for each in compared], 3)
        return f"outputs match ({_brief(notable[0]) if notable else names})"

    @property
    def text(self) -> str:
        lines = [f"Base: {self._base_name}", *(f"Build: {each}" for each in self.build)]
        if self.error:
            lines.append(self.error)
        else:
            lines.append("Outputs match." if self.outputs_match else "Outputs DIFFER.")
        lines += _listed(self.outputs)
        for name, side in self._sides:
            if side.differs_from_itself:
                lines.append(
                    f"{name.capitalize()} differs from itself between runs. Fix its seed or its "
                    "race, give a tolerance, or leave out what varies with --output or --ignore."
                )
                lines += _listed(side.differs_from_itself)
        if self.speedup:
            times = f"{self.base.seconds:.3f} s -> {self.working_tree.seconds:.3f} s"
            lines.append(f"Speed: {self._speed}")
            lines.append(f"Time: {times}, in {format_count(self.pairs, 'pair')} of runs")
            lines.append(f"Peak memory: {self._memory}")
        return "\n".join([*lines, *(f"Note: {note}" for note in (*self.caveats, *self.notes))])

    @property
    def _sides(self) -> list[tuple[str, SideResult]]:
        return [("the base", self.base), ("the working tree", self.working_tree)]

    @property
    def _base_name(self) -> str:
        short = self.commit[:7]
        return short if self.commit.startswith(self.ref) else f"{self.ref} ({short})"

    @property
    def _speed(self) -> str:
        found = self.speedup
        assert found
        if found.low is None or found.high is None:
            return f"not known ({found.estimate:.2f}x in one pair of runs, with no interval)"
        numbers = (
            f"speed-up {found.estimate:.2f}x, 95% interval {found.low:.3f} to {found.high:.3f}"
        )
        if not found.is_measurable:
            return f"no measurable change ({numbers})"
        return f"{'faster' if found.estimate > 1 else 'slower'} ({numbers})"

    @property
    def _memory(self) -> str:
        peaks = (side.peak_memory_bytes for _, side in self._sides)
        return " -> ".join(format_size(peak) if peak else "unknown" for peak in peaks)


def _brief(finding: OutputFinding) -> str:
    return one_line(f"{finding.path}: {finding.detail}", 300).rstrip(".")


def _listed(findings: tuple[OutputFinding, ...]) -> list[str]:
    lines = []
    for each in sorted(findings, key=lambda each: each.matches)[:_MAX_LISTED]:
        lines.append(f"  {each.path}: {each.detail}")
        if each.not_compared:
            starts = format_list([f"`{start}`" for start in each.not_compared], 8)
            lines.append(f"    Left out as timings, or ignored: {starts}")
    more = len(findings) - _MAX_LISTED
    return [*lines, f"  And {more} more."] if more > 0 else lines
