"""Having workers write the wiki. They can only look, and Quire saves what they answer."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from quire.agent.safety_rules import SafetyRules
from quire.core.errors import UsageError
from quire.core.records import Record
from quire.core.text import listed
from quire.dispatch.dispatcher import Dispatcher
from quire.dispatch.request import WorkerTask
from quire.handbook.survey import answers_to, index_of
from quire.handbook.wiki import Wiki, planned, sources_by_folder
from quire.project.index.store import IndexStore

_TASK = (
    "Answer with the wiki page for {0}, in Markdown. Begin with one sentence on what that part is "
    "for. Then give its main pieces, how they work together, and what must hold."
)
_BRIEFING = 12_000


class PageState(Record, frozen=True):
    page: str
    state: str
    fault: str | None = None


async def write_wiki(
    dispatcher: Dispatcher, route: WorkerTask, depth: str | None, due: Sequence[str]
) -> list[PageState]:
    """Write the pages whose state is `due`, and return how each stands."""
    host = dispatcher.host
    wiki, sandbox = Wiki(host.root), host.authority().settings.sandbox
    hidden = SafetyRules(host.root, host.paths, sandbox, host.emit).paths.hidden
    async with index_of(dispatcher) as index:
        asked = "SELECT path, lines FROM files WHERE lines > 0 AND role != 'test' ORDER BY -lines"
        lines = {p: count for p, count in index.rows(asked) if not hidden(Path(host.root, p))}
        folders = (wiki.meta.folders if depth is None else []) or planned(lines, depth or "auto")
        if not (parts := sources_by_folder(list(lines), folders)):
            raise UsageError(f"{host.root} has no source files to write of.")
        sources = {folder: wiki.digest_of(paths) for folder, paths in parts.items()}
        worker_tasks = {
            folder: _worker_task(route, folder, paths, index)
            for folder, paths in parts.items()
            if wiki.state(folder, sources[folder]) in due
        }
    faults = {}
    answers = await answers_to(dispatcher, list(worker_tasks.values())) if worker_tasks else []
    for folder, answer in zip(worker_tasks, answers, strict=True):
        if isinstance(answer, str):
            faults[folder] = answer
        elif wiki.state(folder, sources[folder]) in due:
            wiki.write(folder, parts[folder], sources[folder], answer.answer)
    if due:
        wiki.save(folders, list(parts))
    return [PageState(wiki.name_of(f), wiki.state(f, sources[f]), faults.get(f)) for f in parts]


def _worker_task(route: WorkerTask, folder: str, paths: list[str], index: IndexStore) -> WorkerTask:
    asked = """SELECT name FROM symbols JOIN files ON id = file
        WHERE path = ? AND kind IN ('func', 'class', 'module', 'trait', 'iface') ORDER BY line"""
    rows = (f"{p}: {listed([n for (n,) in index.rows(asked, p)], 8)}" for p in paths[:100])
    briefing = "\n".join(["Its files, the largest first:", *rows])[:_BRIEFING]
    task = _TASK.format(f"the folder {folder}/" if folder else "the top of the project")
    return replace(
        route, task=task, agent="wiki-writer", briefing=briefing, tool_profile="minimal-local"
    )
