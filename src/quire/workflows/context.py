"""What the parts of one run of a contract share."""

import asyncio
from collections.abc import Callable

from quire.core.records import Record, new_id
from quire.core.work import Role, WorkOrder
from quire.dispatch.dispatcher import Dispatcher
from quire.dispatch.reservation import Reservation
from quire.workflows.graph import WorkflowTask
from quire.workflows.log import Line, RunBegun
from quire.workflows.prepared import PreparedWorkflow
from quire.workflows.progress import WorkflowProgress
from quire.workspace.snapshots.recorder import ChangeRecorder
from quire.workspace.snapshots.store import SnapshotStore


class WorkflowContext(Record, frozen=True):
    """`body` is the agents' task. The `recorder` watches all of it, so it is undone as one turn."""

    id: str
    begun: RunBegun
    body: str
    prepared: PreparedWorkflow
    progress: WorkflowProgress
    record: Callable[[Line], None]
    dispatcher: Dispatcher
    slots: Reservation
    store: SnapshotStore
    recorder: ChangeRecorder
    stopping: asyncio.Event

    def commission(self, task: WorkflowTask, agent: str, role: Role, text: str) -> WorkOrder:
        inputs = self.progress.inputs(task)
        return WorkOrder(
            agent=agent,
            role=role,
            origin="user",
            task=text,
            assignment=new_id(),
            batch=self.id,
            topology="fleet",
            plan=self.begun.plan,
            step=task.id,
            attempt=0,
            parent_session=None,
            parent_run=None,
            briefing=None,
            subjects={each.run: each.digest for each in inputs if each.run and each.digest},
        )
