"""The validation contract: its schema, and its loading for a turn. Importing it loads no NumPy."""

import os
import shlex
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from quire.core.errors import ToolError, UsageError
from quire.core.records import Record
from quire.core.schema import SchemaError, convert_user_input
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.settings.schema import Count, Positive
from quire.settings.trust import is_trusted
from quire.storage.documents import read_mapping
from quire.workspace.files import resolve

VERSION = 1

Text = Annotated[str, Meta(pattern=r"\S")]
Bound = Annotated[float, Meta(ge=0, le=sys.float_info.max)]

VALIDATION_CHECK = "validation"
"""The name of the check that executes the contract."""

_THREADS_VARIABLE = "OPENBLAS_NUM_THREADS"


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
        contract = convert_user_input(values, ValidationContract)
    except SchemaError as error:
        raise UsageError(f"{path}: {error} Correct that key.") from None
    for number, artifact in enumerate(contract.artifacts):
        if os.path.normpath(artifact.path).split(os.sep)[0] in ("", os.pardir):  # noqa: PTH206
            raise UsageError(
                f"{path}: `artifacts[{number}].path` is `{artifact.path}`. Give a path that is "
                "relative to the project and stays inside it."
            )
    return contract


class PinnedContract:
    """A project's contract as the turn found it, so that an edit cannot loosen what judges it."""

    def __init__(self, root: Path, paths: Paths) -> None:
        self.root = root
        self._paths = paths
        self._contract: ValidationContract | None = None
        self.path: Path | None = None
        self.fault: str | None = None
        self.is_required = False
        """Whether there is a contract that asks for anything, even one that cannot run."""
        self.reference_files: frozenset[Path] = frozenset()
        """The contract's own file and its references."""

    @property
    def raises_rigor(self) -> bool:
        return self.path is not None or (self.root / "VALIDATION.md").exists()

    @property
    def is_runnable(self) -> bool:
        return self._contract is not None

    def reload(self) -> None:
        """Load the contract again. If it cannot be run, `fault` says why."""
        self.is_required = False
        self._contract = None
        self.fault = None
        self.reference_files = frozenset()
        self.path = find_contract(self.root)
        if self.path is None:
            return
        self.is_required = True
        try:
            contract = load_contract(self.path)
            named = [str(self.path), *filter(None, (a.reference for a in contract.artifacts))]
            reference_files = frozenset(filter(Path.exists, (resolve(self.root, n) for n in named)))
        except (UsageError, ToolError) as error:
            self.fault = str(error)
            return
        is_in_project_folder = self.path.parent != self.root
        if not (contract.validators or contract.artifacts):
            self.is_required = False
            self.fault = f"{self.path} checks nothing. Give it `validators` or `artifacts`."
        elif (
            contract.validators and is_in_project_folder and not is_trusted(self._paths, self.root)
        ):
            self.fault = f"{self.path} cannot run its validators until you run `quire trust`."
        else:
            self._contract = contract
            self.reference_files = reference_files

    def get(self) -> ValidationContract:
        """Return the contract. One that was missing or faulty may have been written since."""
        if self._contract is None:
            self.reload()
        if self._contract is None:
            raise ToolError(self.fault or "The project has no validation.yaml.")
        return self._contract


def load_numpy() -> None:
    """Import NumPy without a thread for each core, which a login node's limits may forbid.

    The variable is read only on loading. It is then removed, so that no command inherits it.
    """
    if _THREADS_VARIABLE not in os.environ:
        os.environ[_THREADS_VARIABLE] = "1"
        try:
            import_module("numpy")
        finally:
            del os.environ[_THREADS_VARIABLE]
