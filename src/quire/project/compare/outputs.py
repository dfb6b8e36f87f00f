"""Comparing the outputs of two runs, each with the reader that suits it."""

import re
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from quire.core.records import Record
from quire.core.text import KB, MB, format_count, format_size
from quire.project.compare.plan import STDOUT, ComparisonPlan
from quire.project.compare.shell import Measurement
from quire.project.compare.text import TextComparison
from quire.project.validation.contract import Artifact, Tolerances, ValidationContract
from quire.project.validation.outputs import ArtifactFinding, compare_outputs

_ARRAY_SUFFIXES = (".npy", ".h5", ".hdf5", ".nc", ".nc4")
_NOT_TEXT = re.compile(rb"[\0-\x06\x10-\x1a]")
_WORST = re.compile(r"worst at (.*?) \((?:absolute|relative) error (\S+) > 0\)")


class RunOutputs(Record, frozen=True):
    """A run that succeeded, with the `files` that it left, by name. They are all in `folder`."""

    measured: Measurement
    folder: Path
    files: dict[str, Path]


class OutputFinding(Record, frozen=True, omit_defaults=False):
    """The verdict on one output. `detail` has the worst difference, and where it is."""

    path: str
    matches: bool
    detail: str
    is_compared: bool = True
    """False if it held nothing to compare."""
    not_compared: tuple[str, ...] = ()
    """How the lines begin that hold timings, or that were ignored."""


def compare_runs(
    plan: ComparisonPlan,
    old: RunOutputs,
    new: RunOutputs,
    repeats: tuple[RunOutputs | None, RunOutputs | None],
) -> list[OutputFinding]:
    """Compare every output of either run. `repeats` are other runs of each one's code."""
    return [
        _compare_output(plan, name, old, new, repeats) for name in sorted(old.files | new.files)
    ]


def differences_between_repeats(
    plan: ComparisonPlan, first: RunOutputs, later: RunOutputs
) -> list[OutputFinding]:
    """Return the outputs in which two runs of the same code differ."""
    both = first.files.keys() & later.files.keys()
    same = {n for n in both if _first_difference(first.files[n], later.files[n]) is None}
    names = sorted((first.files | later.files).keys() - same)
    found = (_compare_output(plan, name, first, later, (later, None)) for name in names)
    return [
        replace(each, detail=each.detail.replace("the base", "the first run"))
        for each in found
        if not each.matches
    ]


def _compare_output(
    plan: ComparisonPlan,
    name: str,
    old: RunOutputs,
    new: RunOutputs,
    repeats: tuple[RunOutputs | None, RunOutputs | None],
) -> OutputFinding:
    shown = "standard output" if name == STDOUT else name
    if name not in new.files:
        return OutputFinding(shown, False, "It is missing, and the base wrote it.")
    if name not in old.files:
        return OutputFinding(shown, False, "It is new: the base did not write it.")
    paths = old.files[name], new.files[name]
    if not any(path.stat().st_size for path in paths):
        return OutputFinding(shown, True, "It is empty.", is_compared=False)
    given = Tolerances(plan.request.relative, plan.request.absolute)
    declared = plan.artifacts.get(name)
    artifact = declared or Artifact(name, allow_nan=True)
    if artifact.numerical_tolerances == Tolerances():
        artifact = replace(artifact, numerical_tolerances=given)
    is_array = name.lower().endswith(_ARRAY_SUFFIXES)
    if not (is_array or artifact.format) and any(map(_is_binary, paths)):
        return _compare_bytes(shown, *paths)
    if declared or is_array:
        found = _compare_with_reader(artifact, new.folder, *paths)
        is_same = not (declared or found.matches) and _first_difference(*paths) is None
        return _compare_bytes(shown, *paths) if is_same else found
    text = TextComparison(artifact, plan.request.ignore, plan.redact)
    again = [run.files.get(name) if run else None for run in repeats]
    text.compare(paths, (old.measured, new.measured), again)
    return _text_finding(shown, text)


def _text_finding(name: str, text: TextComparison) -> OutputFinding:
    skipped = text.skipped
    if faults := text.judged.faults:
        # Only the numbers that differ were counted there.
        detail = re.sub(
            r"(out of tolerance: \d+ of )\d+", rf"\g<1>{text.numbers}", " ".join(faults)
        )
        return OutputFinding(name, False, _in_terms_of_base(detail), not_compared=skipped)
    if not text.numbers and (skipped or not text.lines):
        return OutputFinding(name, True, "It holds no result.", False, skipped)
    what = format_count(text.numbers, "number")
    if not text.numbers:
        what = f"{format_count(text.lines, 'line')} without a number"
    detail = _describe_match(what, " ".join(text.exact.faults))
    nan = " Both sides hold NaN." if text.has_nan else ""
    return OutputFinding(name, True, detail + nan, not_compared=skipped)


def _compare_with_reader(artifact: Artifact, folder: Path, old: Path, new: Path) -> OutputFinding:
    def check(tolerances: Tolerances) -> ArtifactFinding:
        path = str(new.relative_to(folder))
        asked = replace(artifact, path=path, reference=str(old), numerical_tolerances=tolerances)
        contract = ValidationContract(artifacts=(asked,))
        return compare_outputs(contract, folder, lambda _: False)[0]

    found = check(artifact.numerical_tolerances)
    if not found.passed:
        detail = _in_terms_of_base(found.text.replace(f" {old}", ""))
        return OutputFinding(artifact.path, False, detail)
    is_exact = artifact.numerical_tolerances == Tolerances() or _first_difference(old, new) is None
    first, *rest = found.text.split("\n")
    what = re.split(" equal to | within tolerance of ", first)[0]
    detail = _describe_match(what, "" if is_exact else check(Tolerances(relative=0.0)).text)
    return OutputFinding(artifact.path, True, _in_terms_of_base(" ".join([detail, *rest])))


def _describe_match(what: str, exact_faults: str) -> str:
    """Describe a match, given what a comparison with no tolerance found."""
    if not (worst := max(_WORST.findall(exact_faults), key=lambda w: float(w[1]), default=None)):
        return f"{what}, all equal."
    place = _in_terms_of_base(worst[0])
    return f"{what} within tolerance, worst at {place} (relative error {worst[1]})."


def _in_terms_of_base(text: str) -> str:
    return " ".join(re.sub(r"(?i)\b(the) reference\b", r"\1 base", text).split("\n"))


def _compare_bytes(name: str, old: Path, new: Path) -> OutputFinding:
    if (offset := _first_difference(old, new)) is None:
        return OutputFinding(name, True, f"{format_size(new.stat().st_size)}, all bytes equal.")
    advice = "For a tolerance, write text, NumPy, HDF5 or NetCDF."
    return OutputFinding(name, False, f"The bytes differ, first at offset {offset}. {advice}")


def _first_difference(one: Path, other: Path) -> int | None:
    with one.open("rb") as left, other.open("rb") as right:
        for offset in count(0, MB):
            blocks = left.read(MB), right.read(MB)
            if blocks[0] != blocks[1]:
                pairs = enumerate(zip(*blocks, strict=False))
                return offset + next((at for at, (a, b) in pairs if a != b), min(map(len, blocks)))
            if not blocks[0]:
                break
    return None


def _is_binary(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_NOT_TEXT.search(file.read(64 * KB)))
