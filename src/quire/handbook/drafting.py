"""Drafting and refreshing handbooks, from the index and by workers, and removing derived files.

A handbook's facts are the marked part that is generated from the tree, and can be renewed.
"""

import hashlib
import re
import shlex
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from difflib import unified_diff
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from quire.core.errors import QuireError, UsageError
from quire.core.events import Notice
from quire.core.records import Record, new_id
from quire.core.text import KB, MB, format_count, format_list, one_line, repair_unicode
from quire.core.work import WorkerRun
from quire.dispatch.contracts import HandbookReport, parse_answer
from quire.dispatch.dispatcher import Dispatcher
from quire.dispatch.recipes import ResultContract
from quire.dispatch.request import DispatchRequest, WorkerTask
from quire.handbook.files import NAMES, find_handbook, read_page
from quire.project.checks import discover_checks
from quire.project.index.building import current_index
from quire.project.index.lookups import summarize_index
from quire.project.index.store import IndexStore
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.storage.reading import read_text
from quire.workspace.files import create_quire_folder, real_path, replace_content

_BLOCK = re.compile(r"(?ms)^<!-- quire:facts (\w+) [^\n]*-->\r?\n(.*?)^<!-- quire:end -->")
_MAX_FOLDERS = 15
_STYLE_FILES = (
    ".clang-format", ".clang-tidy", ".editorconfig", ".pre-commit-config.yaml", "ruff.toml",
    ".ruff.toml", ".flake8", ".fprettify.rc", ".JuliaFormatter.toml", "rustfmt.toml",
    ".prettierrc", "CONTRIBUTING.md", "CONTRIBUTING.rst",
)  # fmt: skip

Adoption = Literal["none", "project", "global"]

_OTHER_AGENTS_FILES = (
    *NAMES[1:], "GEMINI.md", "CONVENTIONS.md", ".claude/CLAUDE.md", ".cursorrules",
    ".cursor/rules/*.md*", ".windsurfrules", ".clinerules", ".github/copilot-instructions.md",
)  # fmt: skip
_GLOBAL_FILES = (".claude/CLAUDE.md", ".codex/AGENTS.md", ".gemini/GEMINI.md")
_TASK = "Draft this project's handbook. Do not repeat what the briefing says."


def open_index(dispatcher: Dispatcher) -> AbstractAsyncContextManager[IndexStore]:
    """Open the code index of a dispatcher's project, brought up to date."""
    host = dispatcher.context
    return current_index(host.paths.index_of(host.root), host.root, host.runner, host.emit)


async def run_workers(
    dispatcher: Dispatcher, worker_tasks: Sequence[WorkerTask]
) -> list[WorkerRun | str]:
    """Run workers, and return for each task its run if that succeeded, or else the reason."""
    plan = dispatcher.plan(DispatchRequest(tuple(worker_tasks)))
    batch = dispatcher.start(replace(plan, is_internal=True), "user")
    await dispatcher.wait_for_end(batch)

    def result(run: WorkerRun | None) -> WorkerRun | str:
        if not (run and run.settlement):
            return batch.record.conclusion or "it was cancelled"
        return run if run.state == "succeeded" else run.settlement.detail or run.state

    return [result(each.last) for each in batch.assignments.values()]


def draft_opening(root: Path) -> str:
    """Return a title, and the first paragraph of prose in the README."""
    for readme in sorted(root.glob("[Rr][Ee][Aa][Dd][Mm][Ee]*")):
        with suppress(OSError):
            paragraphs = (each.strip() for each in re.split(r"\n\s*\n", read_text(readme, 16 * KB)))
            prose = (each for each in paragraphs if re.match(r"\**\w[^\n]{30}", each))
            if not readme.is_symlink() and (first := next(prose, None)):
                return f"# {root.name}\n\n{one_line(first, 400)}"
    return f"# {root.name}"


def generate_facts(root: Path, index: IndexStore, handbook: str) -> str:
    """Generate the facts, without any subject on which the user has a section of their own."""
    user_text = _BLOCK.sub("", handbook)
    entries = index.rows("SELECT path FROM files WHERE role = 'entry' ORDER BY length(path), path")
    styles = [f"`{name}`" for name in _STYLE_FILES if (root / name).is_file()]
    sections = {
        "Checks": [
            f"- {check.name}: `{' && '.join(map(shlex.join, check.commands))}`"
            for check in discover_checks(root)
        ],
        "Layout": list(_describe_layout(index)),
        "Programs": [format_list([f"`{path}`" for (path,) in entries], 8)] if entries else [],
        "Style": [f"Follow {', '.join(styles)}."] if styles else [],
    }
    due = {title: rows for title, rows in sections.items() if not has_section(user_text, title)}
    return "\n".join("\n".join([f"## {title}\n", *rows, ""]) for title, rows in due.items() if rows)


def has_section(handbook: str, title: str) -> bool:
    return bool(re.search(rf"(?im)^#+ +{re.escape(title)}\s*$", handbook))


def append_section(handbook: str, part: str) -> str:
    """Add a part after a blank line, and take nothing away."""
    gap = "" if handbook.endswith("\n\n") else "\n" if handbook.endswith("\n") else "\n\n"
    return f"{handbook}{gap}{part}\n"


def with_facts(handbook: str, facts: str) -> str:
    """Return the handbook with the facts added or renewed, unless the user has edited them."""
    mark = f"<!-- quire:facts {_digest(facts)} (`quire context refresh` renews this part) -->"
    block = f"{mark}\n{facts}<!-- quire:end -->"
    if (found := _BLOCK.search(handbook)) is None:
        return append_section(handbook, block)
    is_unedited = facts_state(handbook) == "generated"
    return handbook[: found.start()] + block + handbook[found.end() :] if is_unedited else handbook


def facts_state(handbook: str) -> str | None:
    """Return `generated` or `edited` for a handbook's facts, or None if it has none."""
    found = _BLOCK.search(handbook)
    return found and ("generated" if found[1] == _digest(found[2]) else "edited")


def _digest(text: str) -> str:
    return hashlib.sha256("".join(text.split()).encode(errors="replace")).hexdigest()[:8]


def _describe_layout(index: IndexStore) -> Iterator[str]:
    """Describe the largest folders. One that holds most of the project is split into its parts."""
    files = index.rows("SELECT path, language, lines, role FROM files WHERE lines > 0")
    tops = Counter[str]()
    for path, _, lines, _ in files:
        tops[path.partition("/")[0]] += lines
    folders: defaultdict[str, Counter[str]] = defaultdict(Counter)
    with_code: set[str] = set()
    for path, language, lines, role in files:
        parts = path.split("/")[:-1]
        depth = 2 if parts and tops[parts[0]] > tops.total() / 2 else 1
        folders[folder := "/".join(parts[:depth]) or "."][language] += lines
        if role != "test":
            with_code.add(folder)
    largest = sorted(folders, key=lambda folder: -folders[folder].total())[:_MAX_FOLDERS]
    for folder in sorted(largest):
        languages = ", ".join(name for name, _ in folders[folder].most_common(3))
        about = f"about {float(f'{folders[folder].total():.1g}'):,.0f} lines of {languages}"
        yield f"- `{folder}/`: {'' if folder in with_code else 'tests, '}{about}"


class HandbookDraft(Record, frozen=True):
    """A handbook's text before and after a change. Line ends and invalid UTF-8 are preserved."""

    path: Path
    before: str
    after: str
    is_crlf: bool = False

    @property
    def diff(self) -> str:
        sides = self.before.splitlines(), self.after.splitlines()
        lines = unified_diff(*sides, self.path.name, self.path.name, lineterm="")
        return repair_unicode("\n".join(lines))

    def apply(self) -> None:
        """Write the new text, unless the file has changed since it was read."""
        if _read_draft(self.path).before != self.before:
            raise QuireError(f"{self.path} has changed meanwhile, and is left as it is.")
        text = self.after.replace("\n", "\r\n") if self.is_crlf else self.after
        replace_content(real_path(self.path), text.encode(errors="surrogateescape"))

    def save_proposal(self, root: Path, text: str, label: str) -> Path:
        """Save a text among the project's proposals, and return its path."""
        path = create_quire_folder(root, "proposals", is_ignored=True) / f"{label}-{new_id(4)}.md"
        path.write_bytes(text.encode(errors="surrogateescape"))
        return path


async def draft_handbook(
    dispatcher: Dispatcher, route: WorkerTask | None, adopt: Adoption, *, rewrite: bool
) -> HandbookDraft:
    """Draft the handbook, with no model if `route` is None. Only `rewrite` drops existing text."""
    root = dispatcher.context.root
    draft = _open_handbook(root, NAMES[:1] if adopt != "none" else NAMES)
    if (used := find_handbook(root, any_case=True)) and used.is_override:
        dispatcher.context.emit(Notice("warning", f"{used.path.name} hides {draft.path.name}."))
    text = "" if rewrite else draft.before
    async with open_index(dispatcher) as index:
        generated = generate_facts(root, index, text)
    report = await _ask_worker(dispatcher, route, generated) if route else None
    if not text.strip():
        text = f"# {report.project_name}\n\n{report.identity}" if report else draft_opening(root)
    missing = (each for each in _sections(report) if not has_section(text, each[0]))
    for title, body in (*missing, *_imported_sections(root, adopt, text)):
        if body.strip():
            text = append_section(text, repair_unicode(f"## {title}\n\n{body.strip()}"))
    return replace(draft, after=with_facts(text, generated))


async def refresh_handbook(dispatcher: Dispatcher) -> str:
    """Bring the index and the handbook's facts up to date, and say what was done."""
    draft = _open_handbook(root := dispatcher.context.root, NAMES)
    async with open_index(dispatcher) as index:
        summary = f"The index has {format_count(summarize_index(index).files, 'file')}."
        generated = generate_facts(root, index, draft.before)
    name = draft.path.name
    state = facts_state(draft.before)
    if state is None:
        return f"{summary} No handbook has facts of Quire's. `quire context init` adds them."
    if state == "edited":
        return f"{summary} You have edited the facts in {name}, so they are left as they are."
    if (after := with_facts(draft.before, generated)) == draft.before:
        return f"{summary} {name} is up to date."
    replace(draft, after=after).apply()
    return f"{summary} The facts in {name} are renewed."


def list_derived_files(paths: Paths, root: Path, *, with_handbook: bool) -> list[Path]:
    """List what a reset would remove. An override is never among it, nor a replaced handbook."""
    folder = root / PROJECT_FOLDER
    own = [folder / "handoffs", *sorted(folder.glob("proposals/proposed-*"))]
    own = [path for path in own if real_path(path) == path]
    handbook = [_open_handbook(root, NAMES).path] if with_handbook else []
    every = (paths.index_of(root), *own, *handbook)
    return list(filter(Path.exists, every))


def remove_files(found: list[Path]) -> None:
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
    if not real_path(path).is_relative_to(root) or real_path(path).suffix.lower() != ".md":
        raise UsageError(f"{path} is a link to {real_path(path)}. Change that by hand.")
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
        dispatcher.context.emit(Notice("warning", f"The draft is from the tree alone. {answer}"))
        return None
    handbook: HandbookReport = parse_answer(ResultContract("context-handbook"), answer.answer)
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
    found = [(str(p.relative_to(root)), p) for p in own if real_path(p) == p and adopt != "none"]
    found += [(f"~/{name}", Path.home() / name) for name in _GLOBAL_FILES if adopt == "global"]
    for name, path in ((name, path) for name, path in found if path.is_file()):
        text = re.sub(r"(?s)<!-- quire:facts.*?quire:end -->", "", read_text(path, MB)).strip()
        if has_section(handbook, title := f"Imported from {name}"):
            text = "\n".join(line for line in text.split("\n") if line not in handbook)
        if text not in handbook:
            yield title, text
