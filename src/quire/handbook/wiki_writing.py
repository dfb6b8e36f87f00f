"""Generation of the wiki by workers. They can only read, and Quire saves what they answer."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from quire.agent.safety_rules import SafetyRules
from quire.core.errors import UsageError
from quire.core.records import Record
from quire.core.text import format_list
from quire.dispatch.dispatcher import Dispatcher
from quire.dispatch.request import WorkerTask
from quire.handbook.drafting import open_index, run_workers
from quire.handbook.wiki import Wiki, plan_folders, sources_by_folder
from quire.project.index.store import IndexStore

_TASK = (
    "Answer with the wiki page for {0}, in Markdown. Begin with one sentence on what that part is "
    "for. Then give its main pieces, how they work together, and what must hold."
)
_MAX_BRIEFING = 12_000


class PageState(Record, frozen=True):
    """How a page stands after a run, and the `fault` if its worker failed."""

    page: str
    state: str
    fault: str | None = None


async def write_wiki(
    dispatcher: Dispatcher, route: WorkerTask, depth: str | None, due: Sequence[str]
) -> list[PageState]:
    """Write the pages whose state is `due`, and return how each stands."""
    context = dispatcher.context
    wiki = Wiki(context.root)
    sandbox = context.permissions().settings.sandbox
    is_hidden = SafetyRules(context.root, context.paths, sandbox, context.emit).paths.is_hidden
    async with open_index(dispatcher) as index:
        query = "SELECT path, lines FROM files WHERE lines > 0 AND role != 'test' ORDER BY -lines"
        lines = {p: count for p, count in index.rows(query) if not is_hidden(Path(context.root, p))}
        saved_plan = wiki.meta.folders if depth is None else []
        folders = saved_plan or plan_folders(lines, depth or "auto")
        if not (parts := sources_by_folder(list(lines), folders)):
            raise UsageError(f"{context.root} has no source files to write of.")
        sources = {folder: wiki.hash_sources(paths) for folder, paths in parts.items()}
        worker_tasks = {
            folder: _worker_task(route, folder, paths, index)
            for folder, paths in parts.items()
            if wiki.state(folder, sources[folder]) in due
        }
    faults = {}
    answers = await run_workers(dispatcher, list(worker_tasks.values())) if worker_tasks else []
    for folder, answer in zip(worker_tasks, answers, strict=True):
        if isinstance(answer, str):
            faults[folder] = answer
        elif wiki.state(folder, sources[folder]) in due:
            wiki.write(folder, parts[folder], sources[folder], answer.answer)
    if due:
        wiki.save(folders, list(parts))
    return [PageState(wiki.page_path(f), wiki.state(f, sources[f]), faults.get(f)) for f in parts]


def _worker_task(route: WorkerTask, folder: str, paths: list[str], index: IndexStore) -> WorkerTask:
    query = """SELECT name FROM symbols JOIN files ON id = file
        WHERE path = ? AND kind IN ('func', 'class', 'module', 'trait', 'iface') ORDER BY line"""
    rows = (f"{p}: {format_list([n for (n,) in index.rows(query, p)], 8)}" for p in paths[:100])
    briefing = "\n".join(["Its files, the largest first:", *rows])[:_MAX_BRIEFING]
    task = _TASK.format(f"the folder {folder}/" if folder else "the top of the project")
    return replace(
        route, task=task, agent="wiki-writer", briefing=briefing, tool_profile="minimal-local"
    )
