"""Export of a session's active branch as Markdown, or as one self-contained HTML page."""

import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import Literal

from quire.core.errors import UsageError
from quire.core.text import escape_controls
from quire.ledger.entries import Header
from quire.ledger.reader import LedgerReader
from quire.ledger.store import SessionStore
from quire.receipts.redaction import configured_keys
from quire.reports.export.document import SIGNATURE, build_document
from quire.reports.export.markdown import render_markdown
from quire.reports.export.page import render_page
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.storage.saving import save_atomically
from quire.workspace.files import real_path, resolve_entry
from quire.workspace.secrets.redactor import Redactor

Format = Literal["html", "md"]

_EXPORTS = Path(PROJECT_FOLDER, "exports")


def export_session(
    ledger: LedgerReader, paths: Paths, destination: Path | None = None, form: Format | None = None
) -> Path:
    """Write the export to a private file and return its path, or raise `UsageError`.

    It is Markdown if its name ends in `.md` and HTML otherwise, unless `form` says which. In a
    folder, by default the project's `.quire/exports`, it is named after the session. Only an
    earlier export is ever overwritten.
    """
    project = SessionStore(paths.sessions).folder_of(ledger.path, ledger.header.cwd)
    path = _export_path(ledger.header, project, destination, form or "html")
    form = form or ("md" if path.suffix.lower() == ".md" else "html")
    _write_export(path, render_session(ledger, paths, form), project)
    return path


def render_session(
    ledger: LedgerReader, paths: Paths, form: Format, *, command_diffs: bool = True
) -> str:
    """Return the document, with secrets redacted and every control character spelled out."""
    redactor = Redactor(configured_keys(paths))
    redactor.search_folder(Path(ledger.header.cwd))
    document = build_document(ledger, paths, redactor, command_diffs=command_diffs)
    return escape_controls(
        render_markdown(document) if form == "md" else render_page(document, paths.blobs)
    )


def _export_path(header: Header, project: Path, destination: Path | None, suffix: str) -> Path:
    """Return the absolute path to export to."""
    name = re.sub(r"[^\w-]", "_", header.id) + f".{suffix}"  # the ledger may be someone else's
    if destination is not None:
        path = resolve_entry(Path.cwd(), str(destination))
        with suppress(OSError):  # which writing the file will report
            if path.is_dir():
                return path / name
        return path
    if not project.is_dir():
        raise UsageError(
            f"The session's project, {project}, is not here. Name another place for the export."
        )
    return project / _EXPORTS / name


def _write_export(path: Path, text: str, project: Path) -> None:
    """Save a file that only its owner can read, and have git ignore the exports folder."""
    try:
        if not _is_replaceable(path):
            raise UsageError(
                f"{path} exists and is not an earlier export, so it is unchanged. "
                "Choose another name, or remove it."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        if real_path(path.parent) == real_path(project) / _EXPORTS:
            with suppress(FileExistsError), path.with_name(".gitignore").open("x") as rules:
                rules.write("*\n")
        save_atomically(path, text.encode())
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Name another place for the export."
        ) from None


def _is_replaceable(path: Path) -> bool:
    """Tell whether the path is free or holds an earlier export.

    A link is never replaced: the agent may write to the exports folder, and could aim one anywhere.
    """
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            return False
    except FileNotFoundError:
        return True
    with path.open("rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE.encode()
