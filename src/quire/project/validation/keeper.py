"""A project's validation contract as it stood when the turn began."""

from pathlib import Path

from quire.core.errors import ToolError, UsageError
from quire.project.validation.contract import ValidationContract, find_contract, load_contract
from quire.settings.paths import Paths
from quire.settings.trust import is_trusted
from quire.workspace.files import resolve

VALIDATION = "validation"
"""The name of the check that executes the contract."""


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

    def read(self) -> None:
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
            self.read()
        if self._contract is None:
            raise ToolError(self.fault or "The project has no validation.yaml.")
        return self._contract
