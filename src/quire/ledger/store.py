"""The sessions on disk: creating, finding and forking them."""

from collections.abc import Iterable
from pathlib import Path

from quire.core.errors import UsageError
from quire.core.records import Record, new_id, now, to_json
from quire.core.version import VERSION
from quire.ledger.entries import FORMAT_VERSION, Header
from quire.ledger.reader import LedgerReader
from quire.settings.project_ids import ProjectRegistry
from quire.settings.project_root import first_seen, project_folders

LEDGER_NAME = "current.jsonl"
WORKERS_FOLDER = "workers"


class SessionStore(Record, frozen=True):
    """The folder of all sessions, with ledgers at `<project id>/<session id>/current.jsonl`."""

    folder: Path

    @property
    def _state(self) -> Path:
        return self.folder.parent

    def create(self, project: Path, *, for_worker: bool = False, name: str = "") -> Path:
        """Start an empty session and return the path of its ledger.

        Workers' sessions are kept apart, so that no project lists or continues one.
        """
        header = Header(FORMAT_VERSION, name or new_id(), now(), str(project), VERSION)
        group = WORKERS_FOLDER if for_worker else ProjectRegistry(self._state).id_of(project)
        return self._write(self.folder / group, header, ())

    def fork(self, source: LedgerReader, entry: str | None = None) -> Path:
        """Copy the branch that ends at `entry`, by default the active one, to a new session."""
        ids = source.lineage(entry)
        old = source.header
        last = ids[-1] if ids else None
        header = Header(FORMAT_VERSION, new_id(), now(), old.cwd, VERSION, old.id, last)
        return self._write(source.path.parent.parent, header, source.lines(ids))

    def ledgers(self, project: Path | None = None) -> list[Path]:
        """Return the ledgers of one project, or of all, with the last written first."""
        groups = ["*"] if project is None else self._groups(project)
        found = (path for group in groups for path in self.folder.glob(f"{group}/*/{LEDGER_NAME}"))
        return sorted(found, key=lambda path: path.stat().st_mtime_ns, reverse=True)

    def is_in_project(self, ledger: Path, project: Path) -> bool:
        return ledger.parent.parent.name in self._groups(project)

    def folder_of(self, ledger: Path, started_in: str) -> Path:
        """Return the present place of the folder that a session was `started_in`."""
        record = ProjectRegistry(self._state).get(ledger.parent.parent.name)
        return record.place.folder if record else Path(started_in)

    def newest(self, project: Path, start: Path | None = None) -> Path:
        """Return the ledger last written to, passing over any that has only its header.

        Of those from when subfolders were projects, the ones of the folder `start` come first.
        """
        own = ProjectRegistry(self._state).id_of(start or project)
        since = first_seen(self._state, project)

        def is_of_another_folder(path: Path) -> bool:
            return path.parent.parent.name != own and path.stat().st_mtime < since

        for path in sorted(self.ledgers(project), key=is_of_another_folder):
            with path.open("rb") as file:
                if file.readline() and file.read(1):
                    return path
        raise UsageError(f"There is no session in {project} yet. Start one with `quire`.")

    def find(self, name: str) -> Path:
        """Return the ledger whose session id is or starts with `name`."""
        prefix = name.strip().lower()
        found = [path for path in self.ledgers() if prefix and path.parent.name.startswith(prefix)]
        if len(found) == 1:
            return found[0]
        if found:
            ids = ", ".join(path.parent.name for path in found[:8])
            raise UsageError(f"`{name}` fits several sessions: {ids}. Give more of the id.")
        raise UsageError(f"There is no session `{name}`. `quire session list --all` lists them.")

    def _groups(self, project: Path) -> list[str]:
        """Return the names of the folders that hold a project's sessions."""
        return list(map(ProjectRegistry(self._state).id_of, project_folders(self._state, project)))

    def _write(self, project_folder: Path, header: Header, lines: Iterable[bytes]) -> Path:
        """Write a new ledger atomically, so that it never exists without its header."""
        folder = project_folder / header.id
        folder.mkdir(mode=0o700, parents=True)
        draft = folder / "draft"
        with draft.open("wb") as file:
            file.write(to_json(header) + b"\n")
            file.writelines(line + b"\n" for line in lines)
        return draft.rename(folder / LEDGER_NAME)
