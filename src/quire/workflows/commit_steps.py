"""The steps that commit. A command makes the commit, and receipts then decide its trailers."""

from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from quire.core.errors import QuireError
from quire.core.events import Notice
from quire.core.schema import MisfitError
from quire.core.text import listed, printable
from quire.dispatch.contracts import parsed
from quire.dispatch.recipes import ResultContract
from quire.receipts.commits.committer import Committer
from quire.receipts.commits.repository import Repository
from quire.workflows.changes import being_written, changes_by_task
from quire.workflows.code_steps import CodeRecord, CodeStep
from quire.workflows.context import WorkflowContext
from quire.workflows.contract import WorkflowTask, allows
from quire.workflows.log import State, TaskEnded
from quire.workflows.progress import WorkflowProgress
from quire.workflows.registry import MESSAGE, RegisteredCommand
from quire.workspace.git import head_commit


async def warn_of_uncommitted(run: WorkflowContext) -> None:
    """Tell the user beforehand what their own work will mean for the run's commits."""
    context, tasks = run.runner.context, run.prepared.contract.tasks.values()
    commands = {task.work.command for task in tasks if task.work.kind == "code"}
    if not (committing := [c for c in commands if MESSAGE in run.prepared.command(c).argv]):
        return
    repository = await Repository.around(context.runner, context.root)
    committer = Committer(context.paths, repository, context.authority().settings.attribution)
    if pending := sorted(await committer.staged() | await committer.unstaged()):
        risk = "The project's own commit command may take it"
        if all(map(run.prepared.is_built_in, committing)):
            risk = "A file that a step changes is committed whole"
        told = (
            f"You have uncommitted work in {listed(pending, 5)}. {risk}, and a commit that leaves "
            "some out gets no Tested-by or Reviewed-by."
        )
        context.emit(Notice("warning", told))


async def commit_step(
    run: WorkflowContext,
    task: WorkflowTask,
    command: RegisteredCommand,
    report: Callable[[CodeRecord], object],
) -> TaskEnded:
    """The built-in command takes only what the run has changed, and leaves the user's own work."""
    context = run.runner.context
    repository = await Repository.around(context.runner, context.root)
    committer = Committer(context.paths, repository, context.authority().settings.attribution)
    message = _commit_message(task, run.progress, run.prepared.contract.name, run.runner.id)
    argv = tuple(message if word == MESSAGE else word for word in command.argv)
    pending = await committer.staged() | await committer.unstaged()
    own = {path for _, made in await changes_by_task(run.store, run.progress) for path in made}
    if run.prepared.is_built_in(task.work.command):
        within, bounds = context.root.relative_to(repository.top), task.work.writes
        pending = {
            p for p in own if str(within / p) in pending and (not bounds or allows(bounds, p))
        }
        pending -= being_written(context.root, pending)
        argv += tuple(sorted(pending))
    if not pending and own and run.progress.is_resumed:
        reason = "the run's changes are already committed, with no trailers if that was cut short"
        return TaskEnded(task.id, "succeeded", reason=reason)
    if not pending:
        state: State = "succeeded" if task.step.allow_empty else "failed"
        return TaskEnded(task.id, state, reason="there is nothing to commit")
    before = head_commit(context.root)
    ended = await CodeStep(run, task, replace(command, argv=argv), report).perform()
    if ended.state == "failed" or head_commit(context.root) == before:
        return ended
    ended = replace(ended, state="succeeded")  # even if it was stopped in a hook afterwards
    try:
        done = await committer.adopt()
    except QuireError as error:
        context.emit(Notice("warning", str(error)))
        return ended
    for warning in done.warnings:
        context.emit(Notice("warning", warning))
    return replace(ended, output=done.report, reason=done.report)


def _commit_message(
    task: WorkflowTask, progress: WorkflowProgress, fleet: str, root_id: str
) -> str:
    reports = []
    for ended in (ended for name in task.step.commit_from for ended in progress.ran(name)):
        with suppress(MisfitError):
            reports.append(parsed(ResultContract("mutation-report"), ended.output))
    offers = [report.commit_message.strip() for report in reports]
    offers += (f"quire({root_id}): {r.summary.strip()}" for r in reports if r.summary.strip())
    return printable(next(filter(None, offers), f"quire({root_id}): {fleet} {task.id}"))
