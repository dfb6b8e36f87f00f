"""`quire fleet fetch`: the work that unfinished workers have left on nodes."""

from quire.cli.environment import env
from quire.cli.output import show, show_error
from quire.core.errors import UsageError
from quire.core.events import Event, Notice
from quire.core.text import format_table, one_line
from quire.dispatch.fetching import fetch_kept_work
from quire.dispatch.node_work import NodeWork, kept_work
from quire.session.dispatching import open_dispatcher
from quire.settings.layers import load_configuration


async def fetch_or_list(run: str | None, *, discard: bool) -> int:
    """Merge or drop the work of a run, or list the runs that have any. Return the exit status."""
    kept = kept_work(env.paths, env.root, show_error)
    if run is None and not discard:
        rows = [
            [each.run, each.order.node.id, each.sent.root, one_line(each.order.task, 60)]
            for each in kept
        ]
        show(format_table([["RUN", "NODE", "COPY", "TASK"], *rows]) if rows else "No work is kept.")
        return 0
    start = (run or "").strip().lower()
    found = [each for each in kept if start and each.run.startswith(start)]
    if len(found) != 1:
        raise UsageError("Name one run that has work on a node. `quire fleet fetch` lists them.")
    settings = load_configuration(env.paths, env.root).settings
    async with open_dispatcher(env.paths, env.root, settings, None, _report) as dispatcher:
        if discard:
            await NodeWork(dispatcher.context, found[0]).release()
            show(f"Dropped the changes of run {found[0].run}.")
            return 0
        result = await fetch_kept_work(dispatcher.context, found[0])
    show(result.text or f"Run {found[0].run} had changed nothing.")
    return int(bool(result.conflicts))


def _report(event: Event) -> None:
    if isinstance(event, Notice):
        show_error(event.text)
