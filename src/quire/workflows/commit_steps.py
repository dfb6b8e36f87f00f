"""The steps that commit. A command makes the commit, and receipts then decide its trailers."""

from collections.abc import Callable

from msgspec.structs import replace

from quire.core.errors import QuireError
from quire.core.events import Notice
from quire.core.text import listed
from quire.receipts.commits.committer import Committer
from quire.receipts.commits.repository import Repository
from quire.workflows.briefs import commit_message
from quire.workflows.changes import being_written, changes_by_task
from quire.workflows.code_steps import CodeRecord, CodeStep
from quire.workflows.context import WorkflowContext
from quire.workflows.contract import allows
from quire.workflows.graph import WorkflowTask
from quire.workflows.log import State, TaskEnded
from quire.workflows.registry import MESSAGE, RegisteredCommand
from quire.workspace.git import head_commit


async def warn_of_uncommitted(run: WorkflowContext) -> None:
    """Tell the user beforehand what their own work will mean for the run's commits."""
    host, tasks = run.dispatcher.host, run.prepared.graph.tasks.values()
    commands = {task.work.command for task in tasks if task.work.kind == "code"}
    if not (committing := [c for c in commands if MESSAGE in run.prepared.command(c).argv]):
        return
    repository = await Repository.around(host.runner, host.root)
    committer = Committer(host.paths, repository, host.authority().settings.attribution)
    if pending := sorted(await committer.staged() | await committer.unstaged()):
        risk = "The project's own commit command may take it"
        if all(map(run.prepared.is_built_in, committing)):
            risk = "A file that a step changes is committed whole"
        told = (
            f"You have uncommitted work in {listed(pending, 5)}. {risk}, and a commit that leaves "
            "some out gets no Tested-by or Reviewed-by."
        )
        host.emit(Notice("warning", told))


async def commit_step(
    run: WorkflowContext,
    task: WorkflowTask,
    command: RegisteredCommand,
    report: Callable[[CodeRecord], object],
) -> TaskEnded:
    """The built-in command takes only what the run has changed, and leaves the user's own work."""
    host = run.dispatcher.host
    repository = await Repository.around(host.runner, host.root)
    committer = Committer(host.paths, repository, host.authority().settings.attribution)
    message = commit_message(task, run.progress, run.begun.fleet, run.id)
    argv = tuple(message if word == MESSAGE else word for word in command.argv)
    pending = await committer.staged() | await committer.unstaged()
    own = {path for _, made in await changes_by_task(run.store, run.progress) for path in made}
    if run.prepared.is_built_in(task.work.command):
        within, bounds = host.root.relative_to(repository.top), task.work.writes
        pending = {
            p for p in own if str(within / p) in pending and (not bounds or allows(bounds, p))
        }
        pending -= being_written(host.root, pending)
        argv += tuple(sorted(pending))
    if not pending and own and run.progress.is_resumed:
        reason = "the run's changes are already committed, with no trailers if that was cut short"
        return TaskEnded(task.id, "succeeded", reason=reason)
    if not pending:
        state: State = "succeeded" if task.step.allow_empty else "failed"
        return TaskEnded(task.id, state, reason="there is nothing to commit")
    before = head_commit(host.root)
    ended = await CodeStep(run, task, replace(command, argv=argv), report).perform()
    if ended.state == "failed" or head_commit(host.root) == before:
        return ended
    ended = replace(ended, state="succeeded")  # even if it was stopped in a hook afterwards
    try:
        done = await committer.adopt()
    except QuireError as error:
        host.emit(Notice("warning", str(error)))
        return ended
    for warning in done.warnings:
        host.emit(Notice("warning", warning))
    return replace(ended, output=done.report, reason=done.report)
