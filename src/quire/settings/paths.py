"""The four folders that hold everything Quire stores."""

import os
import sys
from pathlib import Path

from quire.core.records import Record
from quire.settings.project_ids import REGISTRY_NAME, ProjectRegistry

PROJECT_FOLDER = ".quire"
WORKTREES = "worktrees"
SAVED = "saved"
OUTPUT_FOLDERS = frozenset({"artifacts", "exports", WORKTREES})
"""The parts of the project's folder that hold results and configure nothing."""
TRUST_EXEMPT = OUTPUT_FOLDERS | {"wiki", "handoffs", "proposals", SAVED, "user-tasks.json"}
"""The output folders, and what only Quire itself writes there. Trust does not cover them."""


class _Location:
    """A read-only attribute of `Paths`: a fixed path under one of its four folders."""

    def __init__(self, root: str, relative: str) -> None:
        self._folder = root
        self._relative = relative

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, paths: object, owner: type) -> Path:
        path = vars(paths)[self._name] = Path(getattr(paths, self._folder), self._relative)
        return path


class Paths(Record, frozen=True, dict=True):
    """The absolute locations of what Quire stores. No folder exists until it is written to."""

    config: Path
    data: Path
    state: Path
    cache: Path

    settings = _Location("config", "settings.yaml")
    credentials = _Location("config", "credentials.yaml")
    signing_key = _Location("config", "keys/signing.json")
    signers = _Location("config", "signers.json")
    start_cache = _Location("config", ".cache")
    evidence = _Location("data", "evidence")
    evals = _Location("data", "evals")
    lessons = _Location("data", "memory/records.json")
    node_install = _Location("data", "node-install")
    projects = _Location("state", REGISTRY_NAME)
    sessions = _Location("state", "sessions")
    blobs = _Location("state", "blobs")
    audit = _Location("state", "audit")
    running = _Location("state", "running")
    receipts = _Location("state", "receipts")
    commit_receipts = _Location("state", "commits")
    batches = _Location("state", "batches")
    batch_jobs = _Location("state", "batch-jobs")
    node_work = _Location("state", "node-work")
    served_models = _Location("state", "served-models")
    node_copies = _Location("state", "node-copies")
    admission = _Location("state", "dispatch-admission.json")
    preflights = _Location("state", "fleet-preflight.json")
    fleet_runs = _Location("state", "fleet-runs")
    code_steps = _Location("state", "code-steps")
    write_boundaries = _Location("state", "write-boundaries")
    snapshots = _Location("state", "snapshots")
    set_aside = _Location("state", "set-aside")
    run_index = _Location("state", "runs.jsonl")
    trace = _Location("state", "trace.sqlite")
    git_hooks = _Location("state", "git-hooks")
    interop = _Location("state", "interop.json")
    memory_steps = _Location("state", "memory/steps.jsonl")
    build_cache = _Location("cache", "build")
    models = _Location("cache", "models")

    @classmethod
    def from_environment(cls, program: str = "quire") -> "Paths":
        """Find the folders by `QUIRE_<ROOT>_DIR`, then `QUIRE_HOME`, then the platform's custom."""
        return cls(*(_find_root(program, name) for name in cls.__struct_fields__))

    @property
    def as_environment(self) -> dict[str, str]:
        """The variables that give another Quire these folders."""
        return {f"QUIRE_{n.upper()}_DIR": str(getattr(self, n)) for n in self.__struct_fields__}

    @property
    def roots(self) -> tuple[Path, ...]:
        return self.config, self.data, self.state, self.cache

    def id_of(self, project: Path) -> str:
        """Return the name under which a project's data is stored."""
        return ProjectRegistry(self.state).id_of(project)

    def project_with_id(self, project_id: str) -> Path | None:
        """Return where a project last was, if it has been recorded."""
        record = ProjectRegistry(self.state).get(project_id)
        return record.place.folder if record else None

    def snapshots_of(self, project: Path) -> Path:
        return self.snapshots / self.id_of(project)

    def index_of(self, project: Path) -> Path:
        return self.cache / "index" / f"{self.id_of(project)}.sqlite"

    def build_cache_of(self, project: Path) -> Path:
        return private_cache(self.build_cache, project)

    def history_of(self, project: Path) -> Path:
        return self.state / "history" / f"{self.id_of(project)}.jsonl"


def private_cache(build_cache: Path, project: Path) -> Path:
    """Return the folder in which only one project's commands keep their caches."""
    import hashlib

    return build_cache / hashlib.sha256(os.fsencode(project)).hexdigest()[:16]


def _find_root(program: str, name: str) -> Path:
    prefix = program.upper().replace("-", "_")
    if folder := os.environ.get(f"{prefix}_{name.upper()}_DIR"):
        return Path(folder).expanduser().absolute()
    if home := os.environ.get(f"{prefix}_HOME"):
        return Path(home, name).expanduser().absolute()

    import platformdirs

    root: Path = getattr(platformdirs, f"user_{name}_path")(program)
    # macOS has one folder for all but the cache.
    return root / name if sys.platform == "darwin" and name != "cache" else root
