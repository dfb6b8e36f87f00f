"""The index and the workers, for Quire's own use."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from quire.core.work import WorkerRun
from quire.dispatch.dispatcher import Crew
from quire.dispatch.request import Errand, Request
from quire.project.index.building import current_index
from quire.project.index.store import Store


def index_of(crew: Crew) -> AbstractAsyncContextManager[Store]:
    host = crew.host
    return current_index(host.paths.index_of(host.root), host.root, host.runner, host.emit)


async def answers_to(crew: Crew, errands: Sequence[Errand]) -> list[WorkerRun | str]:
    """Return, for each errand, its run if that succeeded and otherwise the reason."""
    batch = crew.start(crew.plan(Request(tuple(errands))), "user")
    await crew.see_through(batch)

    def result(run: WorkerRun | None) -> WorkerRun | str:
        if not (run and run.settlement):
            return batch.record.conclusion or "it was cancelled"
        return run if run.state == "succeeded" else run.settlement.detail or run.state

    return [result(each.last) for each in batch.assignments.values()]
