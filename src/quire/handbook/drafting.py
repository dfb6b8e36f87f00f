"""Drafting and refreshing handbooks, from the index and by workers, and removing derived files."""

import re
import shutil
from collections.abc import Iterator
from difflib import unified_diff
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from quire.core.errors import QuireError, UsageError
from quire.core.events import Notice
from quire.core.records import Record, new_id
from quire.core.text import MB, counted, well_formed
from quire.dispatch.contracts import parsed
from quire.dispatch.dispatcher import Dispatcher
from quire.dispatch.recipes import ResultContract
from quire.dispatch.request import WorkerTask
from quire.dispatch.results import HandbookReport
from quire.handbook import facts
from quire.handbook.files import NAMES, handbook_in, read_page
from quire.handbook.survey import index_of, run_workers
from quire.project.index.lookups import summary_of
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.workspace.files import real, replace_content
from quire.workspace.own_folder import own_folder

Adoption = Literal["none", "project", "global"]

_OTHER_AGENTS_FILES = (
    *NAMES[1:], "GEMINI.md", "CONVENTIONS.md", ".claude/CLAUDE.md", ".cursorrules",
    ".cursor/rules/*.md*", ".windsurfrules", ".clinerules", ".github/copilot-instructions.md",
)  # fmt: skip
_GLOBAL_FILES = (".claude/CLAUDE.md", ".codex/AGENTS.md", ".gemini/GEMINI.md")
_TASK = "Draft this project's handbook. Do not repeat what the briefing says."


class HandbookDraft(Record, frozen=True):
    """A handbook's text before and after a change. Line ends and invalid UTF-8 are preserved."""

    path: Path
    before: str
    after: str
    is_crlf: bool = False

    @property
    def diff(self) -> str:
        sides = self.before.splitlines(), self.after.splitlines()
        return well_formed(
            "\n".join(unified_diff(*sides, self.path.name, self.path.name, lineterm=""))
        )

    def apply(self) -> None:
        """Write the new text, unless the file has changed since it was read."""
        if _read_draft(self.path).before != self.before:
            raise QuireError(f"{self.path} has changed meanwhile, and is left as it is.")
        text = self.after.replace("\n", "\r\n") if self.is_crlf else self.after
        replace_content(real(self.path), text.encode(errors="surrogateescape"))

    def put_aside(self, root: Path, text: str, label: str) -> Path:
        """Save a text among the project's proposals, and return its path."""
        path = own_folder(root, "proposals", is_ignored=True) / f"{label}-{new_id(4)}.md"
        path.write_bytes(text.encode(errors="surrogateescape"))
        return path


async def drafted(
    dispatcher: Dispatcher, route: WorkerTask | None, adopt: Adoption, *, rewrite: bool
) -> HandbookDraft:
    """Draft the handbook, with no model if `route` is None. Only `rewrite` drops existing text."""
    root = dispatcher.host.root
    draft = _open_handbook(root, NAMES[:1] if adopt != "none" else NAMES)
    if (used := handbook_in(root, any_case=True)) and used.is_override:
        dispatcher.host.emit(Notice("warning", f"{used.path.name} hides {draft.path.name}."))
    text = "" if rewrite else draft.before
    async with index_of(dispatcher) as index:
        generated = facts.generate_facts(root, index, text)
    report = await _ask_worker(dispatcher, route, generated) if route else None
    if not text.strip():
        text = (
            f"# {report.project_name}\n\n{report.identity}" if report else facts.draft_opening(root)
        )
    missing = (each for each in _sections(report) if not facts.has_section(text, each[0]))
    for title, body in (*missing, *_imported_sections(root, adopt, text)):
        if body.strip():
            text = facts.append_section(text, well_formed(f"## {title}\n\n{body.strip()}"))
    return replace(draft, after=facts.with_facts(text, generated))


async def refreshed(dispatcher: Dispatcher) -> str:
    """Bring the index and the handbook's facts up to date, and say what was done."""
    draft = _open_handbook(root := dispatcher.host.root, NAMES)
    async with index_of(dispatcher) as index:
        summary = f"The index has {counted(summary_of(index).files, 'file')}."
        generated = facts.generate_facts(root, index, draft.before)
    name = draft.path.name
    state = facts.facts_state(draft.before)
    if state is None:
        return f"{summary} No handbook has facts of Quire's. `quire context init` adds them."
    if state == "edited":
        return f"{summary} You have edited the facts in {name}, so they are left as they are."
    if (after := facts.with_facts(draft.before, generated)) == draft.before:
        return f"{summary} {name} is up to date."
    replace(draft, after=after).apply()
    return f"{summary} The facts in {name} are renewed."


def derived(paths: Paths, root: Path, *, with_handbook: bool) -> list[Path]:
    """List what a reset would remove. An override is never among it, nor a replaced handbook."""
    folder = root / PROJECT_FOLDER
    own = [folder / "handoffs", *sorted(folder.glob("proposals/proposed-*"))]
    own = [path for path in own if real(path) == path]
    every = (
        paths.index_of(root),
        *own,
        *([_open_handbook(root, NAMES).path] if with_handbook else ()),
    )
    return list(filter(Path.exists, every))


def remove(found: list[Path]) -> None:
    for path in found:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _open_handbook(root: Path, names: tuple[str, ...]) -> HandbookDraft:
    """Open the handbook that is in use, which is the one to change: a new one would hide it."""
    spellings = {path.name.lower(): path for path in root.iterdir() if path.is_file()}
    found = (
        root / name if (root / name).is_file() else spellings.get(name.lower()) for name in names
    )
    blank_last = sorted(filter(None, found), key=lambda p: not getattr(read_page(p), "text", ""))
    path = next(iter(blank_last), root / NAMES[0])
    if not real(path).is_relative_to(root) or real(path).suffix.lower() != ".md":
        raise UsageError(f"{path} is a link to {real(path)}. Change that by hand.")
    return _read_draft(path)


def _read_draft(path: Path) -> HandbookDraft:
    text = path.read_bytes().decode(errors="surrogateescape") if path.exists() else ""
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8. Save it so, and try again.")
    is_crlf = text.count("\n") == text.count("\r\n") > 0
    text = text.replace("\r\n", "\n") if is_crlf else text
    return HandbookDraft(path, text, text, is_crlf)


async def _ask_worker(
    dispatcher: Dispatcher, route: WorkerTask, generated: str
) -> HandbookReport | None:
    """Have a worker write the handbook's prose. If it cannot, warn and return None."""
    worker_task = replace(route, task=_TASK, agent="context-bootstrap", briefing=generated[:12_000])
    try:
        (answer,) = await run_workers(dispatcher, [worker_task])
    except UsageError as error:
        if route.target:
            raise
        answer = str(error)
    if isinstance(answer, str):
        dispatcher.host.emit(Notice("warning", f"The draft is from the tree alone. {answer}"))
        return None
    handbook: HandbookReport = parsed(ResultContract("context-handbook"), answer.answer)
    return handbook


def _sections(report: HandbookReport | None) -> Iterator[tuple[str, str]]:
    if report:
        yield "Conventions", "\n".join(f"- {each}" for each in report.conventions)
        rules = enumerate(report.invariants, start=1)
        yield "Hard invariants", "\n".join(f"{number}. {each}" for number, each in rules)
        yield from ((each.title, each.body) for each in report.sections)


def _imported_sections(root: Path, adopt: Adoption, handbook: str) -> Iterator[tuple[str, str]]:
    """Yield the sections to import from other agents' files, without what is there already."""
    own = (path for pattern in _OTHER_AGENTS_FILES for path in sorted(root.glob(pattern)))
    found = [(str(p.relative_to(root)), p) for p in own if real(p) == p and adopt != "none"]
    found += [(f"~/{name}", Path.home() / name) for name in _GLOBAL_FILES if adopt == "global"]
    for name, path in ((name, path) for name, path in found if path.is_file()):
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = re.sub(r"(?s)<!-- quire:facts.*?quire:end -->", "", file.read(MB)).strip()
        if facts.has_section(handbook, title := f"Imported from {name}"):
            text = "\n".join(line for line in text.split("\n") if line not in handbook)
        if text not in handbook:
            yield title, text
