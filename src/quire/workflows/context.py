"""What the parts of one run of a contract share."""

import asyncio
from collections.abc import Callable

from quire.core.records import Record, new_id
from quire.core.work import Commission, Role
from quire.dispatch.dispatcher import Dispatcher
from quire.dispatch.reservation import Reservation
from quire.workflows.graph import Task
from quire.workflows.log import Begun, Line
from quire.workflows.prepared import Prepared
from quire.workflows.progress import Progress
from quire.workspace.snapshots.recorder import Recorder
from quire.workspace.snapshots.store import Store


class Run(Record, frozen=True):
    """`body` is the agents' task. The `recorder` watches all of it, so it is undone as one turn."""

    id: str
    begun: Begun
    body: str
    prepared: Prepared
    progress: Progress
    record: Callable[[Line], None]
    dispatcher: Dispatcher
    slots: Reservation
    store: Store
    recorder: Recorder
    stopping: asyncio.Event

    def commission(self, task: Task, agent: str, role: Role, text: str) -> Commission:
        inputs = self.progress.inputs(task)
        return Commission(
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
