"""Import of Clio Coder's files and of other agents' sessions.

The originals are only read, and none of Quire's files is replaced.
"""

import filecmp
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Literal

from quire.core.errors import QuireError, UsageError, error_sentence
from quire.core.messages import note
from quire.core.process import ignore
from quire.core.records import Record
from quire.core.text import format_list
from quire.extensions.packages import list_plain_files
from quire.ledger.entries import MessageEntry, TurnClosed
from quire.ledger.logs import read_log
from quire.ledger.store import LEDGER_NAME, SessionStore
from quire.ledger.trajectory import Trajectory
from quire.ledger.writer import Ledger
from quire.settings.layers import Configuration, read_settings
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.settings.report import effective_values

CLIO = "clio-coder"

ImportAction = Literal["copy", "present", "kept", "left"]

_COMMON_FILES = ("settings.yaml", "safety.yaml", "hooks.yaml", "profile.yaml")
_COMMON_FOLDERS = ("agents", "skills", "prompts", "extensions")
_USER_NAMES = {*_COMMON_FILES, *_COMMON_FOLDERS, "model-catalog.d", "skill-marketplace.json"}
_LOCAL_FILES = ("settings.local.yaml", "hooks.local.yaml", "validation.yaml", "validation.yml")
_PROJECT_NAMES = {
    *_COMMON_FILES,
    *_COMMON_FOLDERS,
    *_LOCAL_FILES,
    "fleets",
    "rules",
    "handoffs",
    "user-tasks.json",
}
_SKIP_REASONS = {
    "credentials.yaml": "Keys are not copied. Give each with `quire auth login`.",
    "receipts": "They have no signature that Quire could verify.",
    "memory": "A lesson must rest on a receipt of Quire's. See `quire memory propose`.",
    "codewiki.json": "Quire builds its own index.",
    "wiki": "`quire context wiki` writes a new one.",
}


def import_session(
    store: SessionStore, trajectory: Trajectory, project: Path, name: str = ""
) -> str:
    """Store a trajectory as a session and return its id. Imported work has no receipt."""
    notice = (
        f"The above is from another program's session in {trajectory.root}. Its tools were others, "
    )
    notice += "and files may have changed since, so read a file again before you rely on it."
    with closing(Ledger(store.create(project, name=name))) as ledger:
        for entry in (*trajectory.entries, MessageEntry(note(notice)), TurnClosed("completed")):
            ledger.append(entry)
        ledger.sync()
        return ledger.header.id


class ImportItem(Record, frozen=True):
    """One of Clio's files or sessions, and what the import does with it.

    The `fate` is `copy`; `present`, if Quire has it already; `kept`, if Quire has a different file
    of that name; or `left`, if it cannot be imported.
    """

    fate: ImportAction
    source: Path
    target: Path | None = None
    note: str = ""


PlannedImport = tuple[ImportItem, Callable[[], object]]
"""An item, and the function that copies it."""


def plan_clio_import(paths: Paths, root: Path) -> list[PlannedImport]:
    """List all that Clio has for this user and this project, each with what would copy it."""
    clio = Paths.from_environment(CLIO)
    project_folder = root / f".{CLIO}"
    plan = [
        *_plan_folder(clio.config, paths.config, _USER_NAMES),
        *_plan_folder(project_folder, root / PROJECT_FOLDER, _PROJECT_NAMES),
        *(_plan_session(paths, log) for log in sorted(clio.sessions.glob(f"*/*/{LEDGER_NAME}"))),
        *(
            _skip(path)
            for top in (clio.data, clio.state)
            for path in _children(top)
            if path != clio.sessions
        ),
    ]
    if not plan:
        raise UsageError(
            f"Neither {clio.config} nor {project_folder} has files. Set CLIO_CODER_HOME."
        )
    return plan


def _children(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() else []


def _skip(path: Path, why: str = "") -> PlannedImport:
    note = why or _SKIP_REASONS.get(path.name, "Quire has no equivalent.")
    return ImportItem("left", path, None, note), ignore


def _plan_folder(source: Path, target: Path, known: set[str]) -> Iterator[PlannedImport]:
    for path in _children(source):
        try:
            if path.name not in known:
                yield _skip(path)
            elif path.is_symlink() and source.name == f".{CLIO}":
                yield _skip(path, "It is a link, which a cloned project could aim anywhere.")
            elif path.is_dir():
                yield from (
                    _plan_file(path / n, target / path.name / n) for n in list_plain_files(path)
                )
                links = (each for each in path.rglob("*") if each.is_symlink())
                yield from (_skip(each, "It is a link. Make it again by hand.") for each in links)
            else:
                yield _plan_file(path, target / path.name, _check_settings(path))
        except (QuireError, OSError) as error:
            yield _skip(path, error_sentence(error))


def _check_settings(path: Path) -> str:
    """Return a note on a settings file's unused keys. Raise if Quire could not start with it."""
    if not path.name.startswith("settings."):
        return ""
    given = Configuration()
    given.add(read_settings(path), path.name)
    unused = [each.key for each in effective_values(given) if not each.used]
    return f"These keys have no effect: {format_list(unused, 40)}." if unused else ""


def _plan_file(source: Path, target: Path, note: str = "") -> PlannedImport:
    def copy() -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)

    if not os.path.lexists(target):
        return ImportItem("copy", source, target, note), copy
    if target.is_file() and filecmp.cmp(source, target, shallow=False):
        return ImportItem("present", source, target), ignore
    return ImportItem("kept", source, target, "Quire's own differs. Merge the two by hand."), ignore


def _plan_session(paths: Paths, log: Path) -> PlannedImport:
    """Plan the import of a session. Its id is derived from Clio's, so a second import skips it."""
    name = hashlib.sha256(os.fsencode(log.parent.name)).hexdigest()[:8]
    for present in paths.sessions.glob(f"*/{name}"):
        return ImportItem("present", log, present), ignore
    try:
        root = Path(read_log(log).root).resolve()
    except QuireError as error:
        return _skip(log, str(error))
    if not root.is_dir():
        return _skip(log, f"{root} is gone. `quire session import` takes it into another folder.")
    store = SessionStore(paths.sessions)
    item = ImportItem("copy", log, None, f"As session {name} of {root}.")
    return item, lambda: import_session(store, read_log(log), root, name)
