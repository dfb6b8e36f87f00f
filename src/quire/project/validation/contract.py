"""The validation contract: its schema, and its loading for a turn. Importing it loads no NumPy."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.core.schema import MisfitError, checked
from quire.settings.paths import PROJECT_FOLDER
from quire.settings.schema import Count, Positive
from quire.storage.documents import read_mapping

VERSION = 1

Text = Annotated[str, Meta(pattern=r"\S")]
Bound = Annotated[float, Meta(ge=0, le=sys.float_info.max)]


class _Section(Record, frozen=True, rename=None):
    """A mapping in a contract, whose keys are in snake_case."""


class Tolerances(_Section, frozen=True):
    """The allowed errors. A value passes if it equals its reference or is within any one."""

    relative: Bound | None = None
    absolute: Bound | None = None
    ulp: Count | None = None


class Artifact(_Section, frozen=True):
    """A file that the work must produce, and what must be true of it."""

    path: Text
    format: Text | None = None
    reference: Text | None = None
    variables: tuple[Text, ...] = ()
    expected_dimensions: tuple[Count, ...] | dict[str, Count | tuple[Count, ...]] | None = None
    expected_attributes: dict[str, Any] = {}
    numerical_tolerances: Tolerances = Tolerances()
    allow_nan: bool = False
    preserve: bool = False


class ValidationRuntime(_Section, frozen=True):
    """Where the validators are meant to run. Only `modules` changes their commands."""

    kind: Literal["local", "slurm", "mpi", "other"] = "local"
    nodes: Positive | None = None
    ranks: Positive | None = None
    walltime: str | int | None = None
    modules: tuple[Text, ...] = ()


class ValidationContract(_Section, frozen=True):
    """What a project asks of a result before it is believed."""

    version: Positive = VERSION
    task: str = ""
    runtime: ValidationRuntime = ValidationRuntime()
    artifacts: tuple[Artifact, ...] = ()
    validators: tuple[Text, ...] = ()
    notes: str | tuple[str, ...] = ""

    @property
    def commands(self) -> list[str]:
        """The validators as shell commands, which stop if the modules cannot be loaded."""
        # With `&&`, the second half of a validator such as `a; b` would run regardless.
        load = f"module load {shlex.join(self.runtime.modules)} || exit; "
        return [load + command if self.runtime.modules else command for command in self.validators]


def find_contract(root: Path) -> Path | None:
    """Return the contract at the project's root, or else the one in its Quire folder."""
    folders = (root, root / PROJECT_FOLDER)
    names = ("validation.yaml", "validation.yml")
    return next(filter(Path.is_file, (folder / name for folder in folders for name in names)), None)


def load_contract(path: Path) -> ValidationContract:
    """Read a contract, or raise `UsageError` with the key that is at fault."""
    values = read_mapping(path, newest=VERSION)
    try:
        contract = checked(values, ValidationContract)
    except MisfitError as error:
        raise UsageError(f"{path}: {error} Correct that key.") from None
    for number, artifact in enumerate(contract.artifacts):
        if os.path.normpath(artifact.path).split(os.sep)[0] in ("", os.pardir):  # noqa: PTH206
            raise UsageError(
                f"{path}: `artifacts[{number}].path` is `{artifact.path}`. Give a path that is "
                "relative to the project and stays inside it."
            )
    return contract
