"""The index and the workers, for Quire's own use."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from quire.core.work import WorkerRun
from quire.dispatch.dispatcher import Dispatcher
from quire.dispatch.request import DispatchRequest, WorkerTask
from quire.project.index.building import current_index
from quire.project.index.store import IndexStore


def index_of(dispatcher: Dispatcher) -> AbstractAsyncContextManager[IndexStore]:
    """Open the code index of a dispatcher's project, brought up to date."""
    host = dispatcher.host
    return current_index(host.paths.index_of(host.root), host.root, host.runner, host.emit)


async def run_workers(
    dispatcher: Dispatcher, worker_tasks: Sequence[WorkerTask]
) -> list[WorkerRun | str]:
    """Run workers, and return for each task its run if that succeeded, or else the reason."""
    batch = dispatcher.start(dispatcher.plan(DispatchRequest(tuple(worker_tasks))), "user")
    await dispatcher.see_through(batch)

    def result(run: WorkerRun | None) -> WorkerRun | str:
        if not (run and run.settlement):
            return batch.record.conclusion or "it was cancelled"
        return run if run.state == "succeeded" else run.settlement.detail or run.state

    return [result(each.last) for each in batch.assignments.values()]
