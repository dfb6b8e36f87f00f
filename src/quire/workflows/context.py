"""What the parts of one run of a contract share."""

from collections.abc import Callable

from quire.core.records import Record
from quire.dispatch.runner import PlanRunner
from quire.workflows.contract import WorkflowTask
from quire.workflows.log import Line
from quire.workflows.prepared import PreparedWorkflow
from quire.workflows.progress import WorkflowProgress
from quire.workspace.undo.recorder import ChangeRecorder
from quire.workspace.undo.spans import Span
from quire.workspace.undo.store import UndoStore


class WorkflowContext(Record, frozen=True):
    """The state and the services of one run of a contract."""

    runner: PlanRunner[WorkflowTask]
    prepared: PreparedWorkflow
    body: str
    """The agents' task."""
    progress: WorkflowProgress
    record: Callable[[Line], None]
    """Appends a line to the log, and applies it to `progress`."""
    store: UndoStore
    recorder: ChangeRecorder
    span: Span
    """The parent of every task's changes, so that the whole run is undone as one turn."""
