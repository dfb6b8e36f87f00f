"""The steps of a contract that run a command, in the sandbox and with a receipt, or commit."""

import hashlib
import json
import os
import shlex
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing, closing, nullcontext, suppress
from pathlib import Path

from msgspec.structs import replace

from quire.agent.journal import Journal
from quire.agent.receipt_writer import opening_entry
from quire.agent.remote_calls import NodeReport, has_own_copy
from quire.agent.tool_environment import CallEnvironment, ToolEnvironment
from quire.agent.verification import VerificationTracker
from quire.core.effects import Runs
from quire.core.errors import QuireError, describe_error
from quire.core.events import Notice
from quire.core.messages import Text, ToolMessage
from quire.core.model import ModelInfo
from quire.core.process import Launch
from quire.core.records import Record, now
from quire.core.schema import SchemaError
from quire.core.text import escape_controls, format_list, one_line
from quire.core.tool import CheckEvidence, ToolResult
from quire.core.work import LOCAL, RunJudgement, WorkerOutcome
from quire.dispatch.attempt import closing_entry
from quire.dispatch.cancelling import unless_cancelled
from quire.dispatch.connection import NodeConnection
from quire.dispatch.contracts import parse_answer
from quire.dispatch.lazy import runner_on_node
from quire.dispatch.node_runner import NodeRunner
from quire.dispatch.nodes import find_node, placement_of
from quire.dispatch.recipes import ResultContract
from quire.ledger import entries
from quire.ledger.store import SessionStore
from quire.ledger.writer import Ledger
from quire.project.diagnosis import diagnose
from quire.project.evidence.assessor import Assessment, EndedCommand
from quire.project.evidence.suites import Declaration
from quire.project.evidence.tallies import ran_nothing
from quire.receipts.commits.committer import Committer
from quire.receipts.commits.repository import Repository
from quire.workflows.boundaries import changes_by_task
from quire.workflows.context import WorkflowContext
from quire.workflows.contract import WorkflowTask, is_within_writes
from quire.workflows.log import State, TaskAttempted, TaskEnded
from quire.workflows.own_changes import OwnChanges
from quire.workflows.prepared import is_test
from quire.workflows.registry import MESSAGE, RegisteredCommand
from quire.workspace.capture import KEPT_AT_EACH_END, OutputCapture
from quire.workspace.files import real_path
from quire.workspace.git import common_folder, git_folder, head_commit
from quire.workspace.interception.probe import interception_fault
from quire.workspace.jobs import describe_exit
from quire.workspace.undo.changes import Changes, PathChange
from quire.workspace.undo.coverage import Coverage

TIMED_OUT = 124
NOT_STARTED = 127
MAX_EXCERPT = 8_000

_PASSED_VARIABLES = ("PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR", "AI_AGENT")

_COMMIT_ROWS = """\
set -e
cd "$(git rev-parse --show-toplevel)"
for head in MERGE_HEAD CHERRY_PICK_HEAD; do
  if git rev-parse -q --verify $head; then echo "Finish the merge or cherry-pick first"; exit 1; fi
done
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
index=$(git rev-parse --git-path index)
export GIT_INDEX_FILE="$scratch/index"
if git rev-parse -q --verify HEAD >/dev/null; then
  cp -p "$index" "$scratch/index"
  git read-tree --reset HEAD
fi
printf '%s\\0' "$@" | git update-index -z --index-info
git commit --quiet --no-gpg-sign -m "$0"
"""
"""The built-in commit of parts of files. The rows of a `PartialCommit` follow the message."""


class CodeRecord(Record, frozen=True, omit_defaults=False):
    """The facts of one command's run, as its ledger and `--json` give them."""

    version: int
    run_id: str
    step_id: str
    command_id: str
    argv: tuple[str, ...]
    cwd: str
    env_names: tuple[str, ...]
    timeout_ms: int
    node: str
    started_at: str
    ended_at: str
    duration_ms: int
    exit_code: int
    timed_out: bool
    output_bytes: int
    output_truncated: bool
    output_digest: str
    artifact_paths: tuple[str, ...]


class _CommandEnd(Record, frozen=True):
    """How a command ended. Only one that `has_verdict` says anything of the project."""

    status: int
    outcome: WorkerOutcome
    why: str | None = None
    has_verdict: bool = False


class CodeStep:
    """One run of a registered command, with a ledger and a receipt of its own."""

    def __init__(
        self,
        run: WorkflowContext,
        task: WorkflowTask,
        command: RegisteredCommand,
        report: Callable[[CodeRecord], object],
    ) -> None:
        self._run = run
        self._runner = run.runner
        self._task = task
        self._report = report
        self._context = run.runner.context
        self._name = task.work.command.lower()
        self._node = run.prepared.node_of(task, run.runner.context)
        if self._name == "test" and has_own_copy(self._context.permissions().settings, self._node):
            command = run.prepared.command(self._name, in_copy=True)
        self._command = command
        self._output = OutputCapture()
        self._label = f"{self._name}: {run.prepared.command_text(self._name)}"
        self._effect = Runs(
            shlex.join(command.argv),
            str(self._context.root / command.cwd),
            routine=True,
            node=self._node,
        )

    async def perform(self) -> TaskEnded:
        context = self._context
        settings = self._context.permissions().settings
        subjects = self._run.progress.subjects(self._task)
        order = self._runner.work_order(self._task.id, self._name, "command", self._label, subjects)
        order = replace(order, node=placement_of(find_node(settings.fleet, self._node or LOCAL)))
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(
                self._runner.slots.lease(order.assignment, lambda _: LOCAL)
            )
            path = SessionStore(context.paths.sessions).create(context.root, for_worker=True)
            journal = Journal(stack.enter_context(closing(Ledger(path))), context.emit)
            entry = opening_entry(context.root, ModelInfo("", "", 0, 0), settings, None, order)
            context.receipt_writer.open(journal.ledger, journal.record(entry))
            run_id = entry.run
            stack.push_async_callback(context.receipt_writer.seal, run_id)
            self._run.record(TaskAttempted(self._task.id, run_id, journal.ledger.header.id))
            tool_env = ToolEnvironment(
                context.root,
                context.paths,
                settings,
                journal,
                context.runner,
                parent=self._run.span.as_parent,
                on_node=runner_on_node,
            )
            await stack.enter_async_context(aclosing(tool_env))
            await tool_env.begin_turn(self._label)
            end, report = await self._run_and_record(run_id, tool_env, journal)
        state: State = "succeeded" if end.outcome == "succeeded" else "failed"
        if state == "failed" and self._runner.cancelled.is_set():
            state = "canceled"
        elif state == "failed" and end.has_verdict and self._task.part == "check":
            state = "rejected"
        digest = context.receipt_writer.digest(run_id)
        return TaskEnded(self._task.id, state, report, end.why or "", run_id, digest)

    async def _run_and_record(
        self, run_id: str, tool_env: ToolEnvironment, journal: Journal
    ) -> tuple[_CommandEnd, str]:
        """Run the command, write the rest of its ledger, and return its end and report."""
        verification = VerificationTracker(tool_env, journal)
        started_at = now()
        started = time.monotonic()
        async with tool_env.open_call([self._effect], unsandboxed=False) as call_env:
            if is_test(self._name, self._command):
                await verification.begin_check()
            remote = call_env.remote
            async with remote.one_job() if remote else nullcontext():
                started_ns = time.time_ns()
                end = await self._execute(call_env)
                output = tool_env.redact(self._output.text)
                try:
                    found = await self._assess(verification, call_env, end, output, started_ns)
                except QuireError as error:  # the node was lost just then
                    end, found = _CommandEnd(end.status, "failed", str(error)), None
        back = remote.report if remote else NodeReport()
        output += f"\n{back.text}\n" * bool(back.text and end.has_verdict)
        if end.outcome == "succeeded" and not back.is_complete:
            end = _CommandEnd(end.status, "failed", one_line(back.text, 600))
        end = replace(end, why=end.why and tool_env.redact(end.why))
        record = self._save_output(run_id, end, output.encode(), started_at, started)
        passed = end.outcome == "succeeded"
        details = {"exitCode": end.status, "codeStep": record}
        report = _code_report(self._name, passed, end.status, output, record.artifact_paths[0])
        result = tool_env.annotate(ToolResult(report, details=details), call_env)
        journal.record(
            entries.ToolReturned(
                ToolMessage((Text(result.text),), run_id, self._name, not passed),
                "ok" if passed else "error",
                (self._effect,),
                details=dict(result.details),
                duration_ms=record.duration_ms,
            )
        )
        if found and end.has_verdict:
            name = f"{self._name}: {self._effect.command}"
            evidence = CheckEvidence(name, found.passed, (), end.status, found.facts)
            await verification.add_checks([evidence], call_env.span)
        state = await verification.state()
        settlement = RunJudgement(end.outcome, None, end.why, "code-report", "pass")
        if link := _link_of(call_env):
            settlement = replace(settlement, attestation=link.attestation, slurm_job=link.job)
        own = state.closing_entry(
            "completed", None, await tool_env.end_turn(has_changed=bool(state.changed))
        )
        journal.record(entries.RunJudged(settlement))
        journal.record(closing_entry(settlement, own))
        self._report(record)
        return end, result.text

    async def _assess(
        self,
        verification: VerificationTracker,
        call_env: CallEnvironment,
        end: _CommandEnd,
        output: str,
        started: int,
    ) -> Assessment | None:
        if not (end.has_verdict and is_test(self._name, self._command)):
            return None
        folder = Path(self._effect.path)
        assessor = verification.assessor({self._name: Declaration(self._effect.command, folder)})
        status = end.status if end.outcome != "timed_out" else None
        run = EndedCommand(self._command.argv, folder, status, output, started, time.time_ns())
        if call_env.remote:
            return await call_env.remote.assess(assessor, run, self._name)
        return await assessor.assess(run, self._name)

    async def _execute(self, call_env: CallEnvironment) -> _CommandEnd:
        command = self._command
        launch = Launch(command.argv, Path(self._effect.path), command.timeout_ms / 1000, self._env)
        try:
            status = await unless_cancelled(
                self._runner.cancelled, call_env.runner.run(launch, self._output)
            )
        except TimeoutError:
            return _CommandEnd(TIMED_OUT, "timed_out", f"stopped after {launch.timeout:g} s", True)
        except OSError as error:
            return _CommandEnd(NOT_STARTED, "spawn_failed", describe_error(error))
        except QuireError as error:
            outcome: WorkerOutcome = "failed"
            if self._runner.cancelled.is_set():
                outcome = "canceled"
            elif (link := _link_of(call_env)) and link.cause:
                outcome = link.cause[0]
            return _CommandEnd(NOT_STARTED, outcome, str(error))
        last = one_line(self._output.text.strip().rpartition("\n")[2], 200)
        if status and last.startswith(("bwrap: execvp", "bwrap: Can't chdir")):
            return _CommandEnd(NOT_STARTED, "spawn_failed", last.split(maxsplit=2)[2])
        if not status and is_test(self._name, command) and ran_nothing(self._output.text):
            return _CommandEnd(status, "failed", "it ran no test", True)
        if status and (failed := diagnose(self._output.text).failed_tests):
            last = one_line(f"{format_list(failed, 5)} failed", 400)
        why = ": ".join(filter(None, (describe_exit(status), last))) if status else None
        return _CommandEnd(status, "failed" if status else "succeeded", why, status != NOT_STARTED)

    @property
    def _env(self) -> dict[str, str | None]:
        """The changes to the environment. A built-in command keeps what `verify` would give it."""
        if self._run.prepared.is_built_in(self._name):
            return {}
        withheld = dict.fromkeys(os.environ.keys() - _PASSED_VARIABLES)
        return withheld | {name: os.environ.get(name) for name in self._command.env}

    def _save_output(
        self, run_id: str, end: _CommandEnd, text: bytes, at: str, since: float
    ) -> CodeRecord:
        command = self._command
        log = self._context.paths.code_steps / self._runner.id / f"{self._task.id}.{run_id}.log"
        log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        log.write_bytes(text)
        return CodeRecord(
            version=1,
            run_id=run_id,
            step_id=self._task.id,
            command_id=self._name,
            argv=command.argv,
            cwd=self._effect.path,
            env_names=command.env,
            timeout_ms=command.timeout_ms,
            node=self._node or LOCAL,
            started_at=at,
            ended_at=now(),
            duration_ms=round(1000 * (time.monotonic() - since)),
            exit_code=end.status,
            timed_out=end.outcome == "timed_out",
            output_bytes=self._output.size,
            output_truncated=self._output.size > 2 * KEPT_AT_EACH_END,
            output_digest=hashlib.sha256(text).hexdigest(),
            artifact_paths=(str(log),),
        )


def _link_of(call_env: CallEnvironment) -> NodeConnection | None:
    return call_env.remote.link if isinstance(call_env.remote, NodeRunner) else None


def _code_report(command: str, passed: bool, status: int, output: str, log: str) -> str:
    """Return a command's result for later steps: JSON, then the end of its raw output."""
    checks = [{"name": command, "passed": passed, "evidence": f"exit {status}"}]
    facts = {"passed": passed, "exitCode": status, "checks": checks, "artifactPaths": [log]}
    return f"{json.dumps(facts)}\n{output[-MAX_EXCERPT:]}"


async def warn_of_uncommitted(run: WorkflowContext) -> None:
    """Tell the user beforehand what their own work will mean for the run's commits."""
    context = run.runner.context
    tasks = run.prepared.contract.tasks.values()
    commands = {task.work.command for task in tasks if task.work.kind == "code"}
    if not (committing := [c for c in commands if MESSAGE in run.prepared.command(c).argv]):
        return
    repository = await Repository.containing(context.runner, context.root)
    committer = Committer(context.paths, repository, context.permissions().settings.attribution)
    if pending := sorted(await committer.staged_paths() | await committer.unstaged_paths()):
        risk = "The project's own commit command may take it"
        if all(map(run.prepared.is_built_in, committing)):
            risk = "A commit step fails if the run changes the same lines"
        text = (
            f"You have uncommitted work in {format_list(pending, 5)}. "
            f"{risk}, and a commit that leaves "
            "some out gets no Tested-by or Reviewed-by."
        )
        context.emit(Notice("warning", text))


async def commit_step(
    run: WorkflowContext,
    task: WorkflowTask,
    command: RegisteredCommand,
    report: Callable[[CodeRecord], object],
) -> TaskEnded:
    """Run a command that commits, and then let receipts decide the commit's trailers.

    The built-in command takes only what the run has changed, and leaves the user's own work.
    """
    context = run.runner.context
    repository = await Repository.containing(context.runner, context.root)
    committer = Committer(context.paths, repository, context.permissions().settings.attribution)
    message = _commit_message(run, task)
    argv = tuple(message if word == MESSAGE else word for word in command.argv)
    pending = await committer.staged_paths() | await committer.unstaged_paths()
    by_task = await changes_by_task(run.store, run.progress)
    part = None
    if run.prepared.is_built_in(task.work.command):
        within = context.root.relative_to(repository.top)
        own = _left_to_commit(run, by_task).items()
        taken = {p: made for p, made in own if str(within / p) in pending and _covers(task, p)}
        try:
            part = await OwnChanges(run.store, repository).separate(taken)
        except QuireError as error:
            return TaskEnded(task.id, "failed", reason=str(error))
        pending = set(part.committed if part else taken)
        argv = (*(("sh", "-c", _COMMIT_ROWS, message) if part else argv), *sorted(pending))
    if not pending and any(made for _, made in by_task) and run.progress.is_resumed:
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
        recorded = await _recorded(run, repository)
        if part:
            await recorded.names("update-index", "-z", "--index-info", given=part.staged)
        attribution = context.permissions().settings.attribution
        done = await Committer(context.paths, recorded, attribution).adopt()
    except QuireError as error:
        context.emit(Notice("warning", str(error)))
        return ended
    for warning in done.warnings:
        context.emit(Notice("warning", warning))
    return replace(ended, output=done.report, reason=done.report)


def _covers(task: WorkflowTask, path: str) -> bool:
    return not task.work.writes or is_within_writes(task.work.writes, path)


def _left_to_commit(
    run: WorkflowContext, by_task: list[tuple[str, Changes]]
) -> dict[str, list[PathChange]]:
    """Return, in order, the run's changes to each file since a built-in commit last took it."""
    left: dict[str, list[PathChange]] = {}
    succeeded = run.progress.in_state("succeeded")
    for name, made in by_task:
        task = run.prepared.contract.tasks[name]
        is_commit = task.work.command.lower() == "commit" and run.prepared.is_built_in("commit")
        if is_commit and name in succeeded:
            left = {path: changes for path, changes in left.items() if not _covers(task, path)}
        for path, change in made.items():
            left.setdefault(path, []).append(change)
    return left


async def _recorded(run: WorkflowContext, repository: Repository) -> Repository:
    """Return the repository such that changes to it are the run's, and so undone with it."""
    context = run.runner.context
    if not await interception_fault(context.runner, context.root, has_set_up=False):
        git = git_folder(context.root)
        coverage = Coverage(run.store, granted=[real_path(common_folder(git))] if git else [])
        repository = replace(repository, runner=run.span.intercept(context.runner, coverage))
    return repository


def _commit_message(run: WorkflowContext, task: WorkflowTask) -> str:
    """Return the first message that the agents offered, or else a summary or a default."""
    reports = []
    for ended in (ended for name in task.step.commit_from for ended in run.progress.ran(name)):
        with suppress(SchemaError):
            reports.append(parse_answer(ResultContract("mutation-report"), ended.output))
    messages = [report.commit_message.strip() for report in reports]
    prefix = f"quire({run.runner.id}):"
    messages += (f"{prefix} {r.summary.strip()}" for r in reports if r.summary.strip())
    default = f"{prefix} {run.prepared.contract.name} {task.id}"
    return escape_controls(next(filter(None, messages), default))
