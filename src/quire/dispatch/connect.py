"""Opening the model of any target, even one whose server is a job on a node."""

from contextlib import AbstractAsyncContextManager

from quire.core.events import Listener
from quire.core.model import Model
from quire.core.process import Runner
from quire.models.connect import connect_directly
from quire.models.route import ModelChoice, choose_target
from quire.settings.paths import Paths
from quire.settings.schema import Settings


def connect(
    settings: Settings,
    choice: ModelChoice,
    paths: Paths,
    runner: Runner,
    emit: Listener,
    worker_job: str = "",
) -> AbstractAsyncContextManager[Model]:
    """Open the chosen model for a block. `worker_job` names the job that will use it."""
    target = choose_target(settings, choice)
    if not target.serve:
        return connect_directly(settings, choice, target, paths, runner, emit)
    from quire.dispatch.serving.model import JobModel

    return JobModel(settings, choice, target, paths, runner, emit, worker_job).opened()
