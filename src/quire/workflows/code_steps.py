"""The steps of a contract that are a command. Each is sandboxed, and is a run with a receipt."""

import hashlib
import json
import os
import shlex
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing, closing
from pathlib import Path

from msgspec.structs import replace

from quire.agent.journal import Journal
from quire.agent.receipt_writer import opening_entry
from quire.agent.tool_environment import CallEnvironment, ToolEnvironment
from quire.agent.verification import VerificationTracker
from quire.core.effects import Runs
from quire.core.errors import QuireError, explain
from quire.core.messages import Text, ToolMessage
from quire.core.model import ModelInfo
from quire.core.process import Launch
from quire.core.records import Record, now
from quire.core.text import listed, one_line
from quire.core.tool import CheckEvidence, ToolResult
from quire.core.work import LOCAL, RunJudgement, WorkerOutcome
from quire.dispatch.assignment import unless_cancelled
from quire.dispatch.attempt import closing_entry
from quire.dispatch.lazy import runner_on_node
from quire.dispatch.link import NodeConnection
from quire.dispatch.nodes import NodeRunner, node_named, placement_of
from quire.ledger import entries
from quire.ledger.store import SessionStore
from quire.ledger.writer import Ledger
from quire.project.diagnosis import diagnose
from quire.project.empty_runs import ran_no_tests
from quire.workflows.context import WorkflowContext
from quire.workflows.contract import WorkflowTask
from quire.workflows.log import State, TaskAttempted, TaskEnded
from quire.workflows.prepared import is_test
from quire.workflows.registry import RegisteredCommand
from quire.workspace.capture import KEPT_AT_EACH_END, OutputCapture
from quire.workspace.jobs import ending

TIMED_OUT = 124
NOT_STARTED = 127
MAX_EXCERPT = 8_000

_PASSED = ("PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR", "AI_AGENT")


class CodeRecord(Record, frozen=True, omit_defaults=False):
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


class _End(Record, frozen=True):
    """Only a command that `has_verdict` says anything of the project."""

    status: int
    outcome: WorkerOutcome
    why: str | None = None
    has_verdict: bool = False


class CodeStep:
    def __init__(
        self,
        run: WorkflowContext,
        task: WorkflowTask,
        command: RegisteredCommand,
        report: Callable[[CodeRecord], object],
    ) -> None:
        self._run, self._task, self._command, self._report = run, task, command, report
        self._context, self._name = run.runner.context, task.work.command.lower()
        self._node, self._output = run.prepared.node_of(task, run.runner.context), OutputCapture()
        self._wording = f"{self._name}: {run.prepared.wording(self._name)}"
        self._effect = Runs(
            shlex.join(command.argv),
            str(self._context.root / command.cwd),
            routine=True,
            node=self._node,
        )

    async def perform(self) -> TaskEnded:
        context, settings = self._context, self._context.authority().settings
        asked = self._run.runner.work_order(
            self._task.id,
            self._name,
            "command",
            self._wording,
            self._run.progress.subjects(self._task),
        )
        asked = replace(asked, node=placement_of(node_named(settings.fleet, self._node or LOCAL)))
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(
                self._run.runner.slots.lease(asked.assignment, lambda _: LOCAL)
            )
            path = SessionStore(context.paths.sessions).create(context.root, for_worker=True)
            journal = Journal(stack.enter_context(closing(Ledger(path))), context.emit)
            entry = opening_entry(context.root, ModelInfo("", "", 0, 0), settings, None, asked)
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
                covered=True,
                on_node=runner_on_node,
            )
            await stack.enter_async_context(aclosing(tool_env))
            await tool_env.begin_turn(self._wording)
            end, report = await self._recorded(run_id, tool_env, journal)
        state: State = "succeeded" if end.outcome == "succeeded" else "failed"
        if state == "failed" and self._run.runner.cancelled.is_set():
            state = "canceled"
        elif state == "failed" and end.has_verdict and self._task.part == "check":
            state = "rejected"
        return TaskEnded(
            self._task.id,
            state,
            report,
            end.why or "",
            run_id,
            context.receipt_writer.digest(run_id),
        )

    async def _recorded(
        self, run_id: str, tool_env: ToolEnvironment, journal: Journal
    ) -> tuple[_End, str]:
        """Run it, and write the rest of its ledger."""
        verification = VerificationTracker(tool_env, journal)
        started_at = now()
        started = time.monotonic()
        async with tool_env.open_call([self._effect], unsandboxed=False) as place:
            end = await self._ended(place)
        output = tool_env.redact(self._output.text)
        end = replace(end, why=end.why and tool_env.redact(end.why))
        record = self._logged(run_id, end, output.encode(), started_at, started)
        passed, details = end.outcome == "succeeded", {"exitCode": end.status, "codeStep": record}
        report = _code_report(self._name, passed, end.status, output, record.artifact_paths[0])
        result = tool_env.annotate(ToolResult(report, details=details), place)
        journal.record(
            entries.ToolReturned(
                ToolMessage((Text(result.text),), run_id, self._name, not passed),
                "ok" if passed else "error",
                (self._effect,),
                details=dict(result.details),
                duration_ms=record.duration_ms,
            )
        )
        if end.has_verdict and is_test(self._name, self._command) and not ran_no_tests(output):
            await verification.add_check(
                CheckEvidence(
                    f"{self._name}: {self._effect.command}", passed, exit_code=end.status
                ),
                place.start,
            )
        link, review = _link_of(place), await verification.state()
        settlement = RunJudgement(end.outcome, None, end.why, "code-report", "pass")
        if link:
            settlement = replace(settlement, attestation=link.attestation, slurm_job=link.job)
        own = review.closing_entry("completed", None, await tool_env.end_turn())
        journal.record(entries.Settled(settlement))
        journal.record(closing_entry(settlement, own))
        self._report(record)
        return end, result.text

    async def _ended(self, place: CallEnvironment) -> _End:
        command = self._command
        launch = Launch(command.argv, Path(self._effect.path), command.timeout_ms / 1000, self._env)
        try:
            status = await unless_cancelled(
                self._run.runner.cancelled, place.runner.run(launch, self._output)
            )
        except TimeoutError:
            return _End(TIMED_OUT, "timed_out", f"stopped after {launch.timeout:g} s", True)
        except OSError as error:
            return _End(NOT_STARTED, "spawn_failed", explain(error))
        except QuireError as error:
            cause = link.cause if (link := _link_of(place)) else None
            outcome = (
                "canceled"
                if self._run.runner.cancelled.is_set()
                else cause[0]
                if cause
                else "failed"
            )
            return _End(NOT_STARTED, outcome, str(error))
        last = one_line(self._output.text.strip().rpartition("\n")[2], 200)
        if status and last.startswith(("bwrap: execvp", "bwrap: Can't chdir")):
            return _End(NOT_STARTED, "spawn_failed", last.split(maxsplit=2)[2])
        if not status and is_test(self._name, command) and ran_no_tests(self._output.text):
            return _End(status, "failed", "it ran no test", True)
        if status and (failed := diagnose(self._output.text).failed_tests):
            last = one_line(f"{listed(failed, 5)} failed", 400)
        why = ": ".join(filter(None, (ending(status), last))) if status else None
        return _End(status, "failed" if status else "succeeded", why, status != NOT_STARTED)

    @property
    def _env(self) -> dict[str, str | None]:
        """What `verify` would find keeps the environment that it would have there."""
        if self._run.prepared.is_built_in(self._name):
            return {}
        withheld = dict.fromkeys(os.environ.keys() - _PASSED)
        return withheld | {name: os.environ.get(name) for name in self._command.env}

    def _logged(self, run_id: str, end: _End, text: bytes, at: str, since: float) -> CodeRecord:
        command = self._command
        log = self._context.paths.code_steps / self._run.runner.id / f"{self._task.id}.{run_id}.log"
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


def _link_of(place: CallEnvironment) -> NodeConnection | None:
    return place.remote.link if isinstance(place.remote, NodeRunner) else None


def _code_report(command: str, passed: bool, status: int, output: str, log: str) -> str:
    """The end of the output comes last, as it is, for a model to read."""
    checks = [{"name": command, "passed": passed, "evidence": f"exit {status}"}]
    facts = {"passed": passed, "exitCode": status, "checks": checks, "artifactPaths": [log]}
    return f"{json.dumps(facts)}\n{output[-MAX_EXCERPT:]}"
