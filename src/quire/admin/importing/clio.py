"""Moving in from Clio Coder. Its files are only read, and none of Quire's is replaced."""

import filecmp
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from quire.admin.importing.sessions import import_session
from quire.core.errors import QuireError, UsageError, sentence_for
from quire.core.process import ignore
from quire.core.records import Record
from quire.core.text import listed
from quire.extensions.copying import plain_files
from quire.ledger.logs import read_log
from quire.ledger.store import LEDGER_NAME, SessionStore
from quire.settings.layers import Configuration, read_settings
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.settings.report import effective_values

CLIO = "clio-coder"

Fate = Literal["copy", "present", "kept", "left"]

_SHARED = ("settings.yaml", "safety.yaml", "hooks.yaml", "profile.yaml")
_SHARED_FOLDERS = ("agents", "skills", "prompts", "extensions")
_USERS = {*_SHARED, *_SHARED_FOLDERS, "model-catalog.d", "skill-marketplace.json"}
_PROJECTS = {
    *(*_SHARED, *_SHARED_FOLDERS, "fleets", "rules", "handoffs", "user-tasks.json"),
    *("settings.local.yaml", "hooks.local.yaml", "validation.yaml", "validation.yml"),
}
_REASONS = {
    "credentials.yaml": "Keys are not copied. Give each with `quire auth login`.",
    "receipts": "They have no signature that Quire could verify.",
    "memory": "A lesson must rest on a receipt of Quire's. See `quire memory propose`.",
    "codewiki.json": "Quire builds its own index.",
    "wiki": "`quire context wiki` writes a new one.",
}


class ImportItem(Record, frozen=True):
    """Quire has a `present` item already. For a `kept` one, it has another of that name."""

    fate: Fate
    source: Path
    target: Path | None = None
    note: str = ""


Move = tuple[ImportItem, Callable[[], object]]


def planned(paths: Paths, root: Path) -> list[Move]:
    """List all that Clio has for this user and this project, each with what would copy it."""
    clio, own = Paths.from_environment(CLIO), root / f".{CLIO}"
    moves = [
        *_folder(clio.config, paths.config, _USERS),
        *_folder(own, root / PROJECT_FOLDER, _PROJECTS),
        *(_session(paths, log) for log in sorted(clio.sessions.glob(f"*/*/{LEDGER_NAME}"))),
        *(
            _left(path)
            for top in (clio.data, clio.state)
            for path in _in(top)
            if path != clio.sessions
        ),
    ]
    if not moves:
        raise UsageError(f"Neither {clio.config} nor {own} has files. Set CLIO_CODER_HOME.")
    return moves


def _in(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() else []


def _left(path: Path, why: str = "") -> Move:
    return ImportItem(
        "left", path, None, why or _REASONS.get(path.name, "Quire has no equivalent.")
    ), ignore


def _folder(source: Path, target: Path, known: set[str]) -> Iterator[Move]:
    for path in _in(source):
        try:
            if path.name not in known:
                yield _left(path)
            elif path.is_symlink() and source.name == f".{CLIO}":
                yield _left(path, "It is a link, which a cloned project could aim anywhere.")
            elif path.is_dir():
                yield from (_file(path / n, target / path.name / n) for n in plain_files(path))
                links = (each for each in path.rglob("*") if each.is_symlink())
                yield from (_left(each, "It is a link. Make it again by hand.") for each in links)
            else:
                yield _file(path, target / path.name, _inert_in(path))
        except (QuireError, OSError) as error:
            yield _left(path, sentence_for(error))


def _inert_in(path: Path) -> str:
    """Raise if it is a settings file that would stop Quire from starting."""
    if not path.name.startswith("settings."):
        return ""
    (given := Configuration()).add(read_settings(path), path.name)
    idle = [each.key for each in effective_values(given) if not each.used]
    return f"These keys have no effect: {listed(idle, 40)}." if idle else ""


def _file(source: Path, target: Path, note: str = "") -> Move:
    def copy() -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)

    if not os.path.lexists(target):
        return ImportItem("copy", source, target, note), copy
    if target.is_file() and filecmp.cmp(source, target, shallow=False):
        return ImportItem("present", source, target), ignore
    return ImportItem("kept", source, target, "Quire's own differs. Merge the two by hand."), ignore


def _session(paths: Paths, log: Path) -> Move:
    """Its id follows from Clio's, so a second import passes over it."""
    name = hashlib.sha256(os.fsencode(log.parent.name)).hexdigest()[:8]
    for present in paths.sessions.glob(f"*/{name}"):
        return ImportItem("present", log, present), ignore
    try:
        root = Path(read_log(log).root).resolve()
    except QuireError as error:
        return _left(log, str(error))
    if not root.is_dir():
        return _left(log, f"{root} is gone. `quire session import` takes it into another folder.")
    store = SessionStore(paths.sessions)
    item = ImportItem("copy", log, None, f"As session {name} of {root}.")
    return item, lambda: import_session(store, read_log(log), root, name)
