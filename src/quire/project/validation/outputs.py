"""Checks of the files that a contract declares, with one finding for each."""

import stat
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from quire.core.errors import ToolError
from quire.core.records import Record
from quire.core.text import did_you_mean, format_count, one_line
from quire.project.validation.comparison import (
    OutputScan,
    attribute_faults,
    dimension_faults,
    scan_arrays,
    scan_table,
)
from quire.project.validation.contract import Artifact, Tolerances, ValidationContract
from quire.project.validation.files import DataFile
from quire.project.validation.tolerances import Difference
from quire.workspace.files import resolve

MAX_FAULTS = 12

_FORMATS = {
    **dict.fromkeys(("text", "txt", "csv", "tsv"), "text"),
    **dict.fromkeys(("npy", "numpy"), "npy"),
    **dict.fromkeys(("hdf5", "h5"), "hdf5"),
    **dict.fromkeys(("netcdf", "netcdf4", "nc", "nc4"), "netcdf"),
}
_READ_LOCK = threading.Lock()  # the NetCDF library is not thread-safe


class ArtifactFinding(Record, frozen=True):
    """The verdict on one artifact. `text` says what was checked, or gives a fault on each line.

    `worst` is the largest difference between numbers, whether or not it is within tolerance.
    """

    path: str
    passed: bool
    text: str
    worst: Difference | None = None


def compare_outputs(
    contract: ValidationContract, root: Path, hidden: Callable[[Path], bool]
) -> list[ArtifactFinding]:
    """Check every artifact. A file whose resolved path is `hidden` is never opened."""
    findings = []
    for artifact in contract.artifacts:
        try:
            with _READ_LOCK:
                findings.append(_check_artifact(artifact, root.resolve(), hidden))
        except ToolError as error:
            findings.append(ArtifactFinding(artifact.path, False, str(error)))
    return findings


def _check_artifact(
    artifact: Artifact, root: Path, hidden: Callable[[Path], bool]
) -> ArtifactFinding:
    path = resolve(root, artifact.path)
    if not path.is_relative_to(root):
        raise ToolError("The output leads outside the project, so it was not read.")
    kind = _reader_name(artifact)
    is_delimited = (artifact.format or "").lower() in ("csv", "tsv")
    suffix = ".csv" if is_delimited else Path(artifact.path).suffix
    output = replace(_data_file(path, kind, "output", hidden), suffix=suffix)
    if not kind:
        return ArtifactFinding(artifact.path, True, "It exists. Its content was not checked.")
    reference = None
    if artifact.reference:
        role = f"reference {artifact.reference}"
        reference = _data_file(resolve(root, artifact.reference), kind, role, hidden)
        reference = replace(reference, suffix=suffix)
        if reference.path.samefile(path):
            raise ToolError(f"The {role} is the output itself. Keep a separate copy.")
    with ExitStack() as stack:
        if kind == "text":
            scan = scan_table(artifact, output, reference)
        else:
            scan = scan_arrays(artifact, output, reference, stack)
        with output.reading():
            faults = list(attribute_faults(artifact, scan.contents))
    faults += [*dimension_faults(artifact, scan.contents), *scan.faults]
    return _verdict(artifact, scan, faults)


def _reader_name(artifact: Artifact) -> str:
    """Name the reader, or return "" for a file that has none and need only exist."""
    name = artifact.format or Path(artifact.path).suffix.lstrip(".")
    kind = _FORMATS.get(name.lower(), "")
    bare = Artifact(artifact.path, artifact.format, preserve=artifact.preserve)
    if not kind and artifact != bare:
        if artifact.format:
            advice = did_you_mean(name, _FORMATS.values())
            raise ToolError(f"The format `{name}` cannot be read, so nothing was checked. {advice}")
        kind = "text"
    if kind == "text" and artifact.variables:
        raise ToolError("A text table has no variables to choose from. Remove `variables`.")
    return kind


def _data_file(path: Path, kind: str, role: str, hidden: Callable[[Path], bool]) -> DataFile:
    if hidden(path):
        raise ToolError(f"The {role} is a secret file, so it was not read.")
    try:
        status = path.stat()
    except FileNotFoundError:
        raise ToolError(f"The {role} does not exist.") from None
    except OSError as error:
        raise ToolError(f"The {role} cannot be read: {error.strerror}.") from None
    if not stat.S_ISREG(status.st_mode):
        raise ToolError(f"The {role} is not a regular file. Name a file.")
    if not status.st_size:
        raise ToolError(f"The {role} is empty.")
    return DataFile(path, kind, role)


def _verdict(artifact: Artifact, scan: OutputScan, faults: list[str]) -> ArtifactFinding:
    if not artifact.reference and artifact.numerical_tolerances != Tolerances():
        faults = ["The tolerances were not checked: add a `reference` to compare with.", *faults]
    if artifact.reference and not scan.numbers and not faults:
        faults = ["Nothing was compared: the files hold no finite numbers."]
    lines = [one_line(fault, 400) for fault in faults[:MAX_FAULTS]] or [_summary(artifact, scan)]
    if len(faults) > MAX_FAULTS:
        lines.append(f"And {len(faults) - MAX_FAULTS} more.")
    if artifact.reference and (names := [name for name in scan.skipped if name]):
        lines.append(one_line(f"Not numeric or not in the reference: {', '.join(names)}.", 400))
    return ArtifactFinding(artifact.path, not faults, "\n".join(lines), scan.worst)


def _summary(artifact: Artifact, scan: OutputScan) -> str:
    numbers = format_count(scan.numbers, "finite number")
    if not artifact.reference:
        return f"It is as declared, with {numbers}. There is no reference to compare them with."
    how = "equal to" if artifact.numerical_tolerances == Tolerances() else "within tolerance of"
    return f"{numbers} {how} {artifact.reference}."
