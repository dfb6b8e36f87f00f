"""One run of a worker, whose ledger the orchestrator keeps, judges and seals."""

import asyncio
import re
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, get_args

from msgspec.structs import replace

from quire.agent.receipt_writer import opening_entry
from quire.core.commands import Answer
from quire.core.effects import Autonomy
from quire.core.errors import QuireError
from quire.core.events import ApprovalRequested, Notice, TurnStatus, WorkerChanged
from quire.core.model import ModelInfo
from quire.core.records import new_id, now
from quire.core.text import format_list
from quire.core.work import LOCAL, RunJudgement, TreeInterval, WorkerRun, WorkOrder
from quire.dispatch import protocol
from quire.dispatch.board import Board
from quire.dispatch.connection import NodeConnection, WorkerConnection
from quire.dispatch.context import DispatchContext
from quire.dispatch.contracts import Conformance, RunObserver, judge_answer
from quire.dispatch.nodes import is_node_failure
from quire.ledger import entries
from quire.ledger.store import SessionStore
from quire.ledger.writer import Ledger
from quire.models.keys import require_key
from quire.settings.paths import Paths
from quire.settings.schema import Fleet, Node
from quire.workspace.jobs import describe_exit
from quire.workspace.undo.history import close_killed_turn
from quire.workspace.undo.moves import RollbackResult, roll_back_session
from quire.workspace.undo.sources import present_tree
from quire.workspace.undo.store import UndoStore

_MAX_STREAMED = 2_000
_ORCHESTRATOR_ENTRIES = (
    entries.TurnOpened,
    entries.RunJudged,
    entries.Branched,
    entries.WorkerRunStarted,
    entries.WorkerRunEnded,
)
_STOP_CODES = {
    "worker_tool_call_cap_exhausted": r"has used its \d+ calls|tools are closed",
    "loop_guard_tools_disabled_exhausted": r"kept repeating",
    "budget_exhausted": r"its ceiling is",
    "worker_final_output_missing": "",
}
"""The code of a run that its loop stopped, with a pattern for the reason that the loop gave."""
_MODEL_QUEUED = "each may be waiting for the other"
"""From the error of a served model. A retry would queue behind that model's job."""
_STATUSES: dict[str, TurnStatus] = {"succeeded": "completed", "canceled": "cancelled"}
_RETRIED_OUTCOMES = ("failed", "timed_out", "stalled", "spawn_failed")


class Conclusion(NamedTuple):
    """How a run is judged, the worker's last entry, and its checks, by the project's trees."""

    settlement: RunJudgement
    closed: entries.TurnClosed | None
    checks: tuple[entries.WorkerCheck, ...]


class Attempt:
    """One run of a worker process.

    Making one opens its run, so from then on it gets a receipt whatever happens.
    """

    def __init__(
        self,
        context: DispatchContext,
        spec: protocol.Spec,
        order: WorkOrder,
        board: Board | None,
        previous: str | None,
        node: Node | None,
    ) -> None:
        self._context = context
        self._board = board
        self._answer = ""
        self._streamed = ""
        self._approvals: set[asyncio.Task[None]] = set()
        self._started = time.monotonic()
        self.observer = RunObserver(Path(spec.root))
        self._ledger = Ledger(
            SessionStore(context.paths.sessions).create(Path(spec.root), for_worker=True)
        )
        own = self._ledger.path.with_name("own")
        self._spec = replace(spec, session=self._ledger.header.id, folder=str(own))
        self.link = self._make_link(node)
        route = spec.settings.orchestrator
        model = ModelInfo(route.target or "", route.model or "", 0, 0)
        root = Path(self._ledger.header.cwd)
        opened = self._ledger.append(opening_entry(root, model, spec.settings, previous, order))
        context.receipt_writer.open(self._ledger, opened)
        self.run = WorkerRun(opened.run, order, f"{model.target}/{model.name}")

    async def complete(self, seconds: float | None) -> WorkerRun:
        """Run the worker for at most `seconds`, judge it, and seal its receipt."""
        link = self.link
        run_id = self.run.id
        order = self.run.commission
        contract = self._spec.recipe.result_contract
        with ExitStack() as stack:
            stack.enter_context(closing(self._ledger))
            stack.callback(shutil.rmtree, self._spec.folder, ignore_errors=True)
            if self._board:
                stack.callback(
                    self._board.subscribe(lambda new: link.send(protocol.BoardUpdate(tuple(new))))
                )
            self._context.record(entries.WorkerRunStarted(run_id, order.agent))
            self._publish()
            since = now()
            before = await self._reviewed_tree()
            status = await self._run_worker(seconds)
            for task in self._approvals:
                task.cancel()
            settlement, closed, checks = await self._conclude(status)
            after = await self._reviewed_tree()
            settlement = replace(
                settlement,
                contract=contract.kind,
                attestation=link.attestation,
                slurm_job=link.job,
                reviewed=TreeInterval(since, before, after) if before and after else None,
                ledger_contribution=self._board.contribution(run_id) if self._board else None,
            )
            self._append(entries.RunJudged(settlement))
            self._append(closing_entry(settlement, closed))
            await self._context.receipt_writer.seal(run_id)
        digest = self._context.receipt_writer.digest(run_id)
        self.run = replace(self.run, settlement=settlement, digest=digest)
        usage = self.observer.usage
        self._context.record(
            entries.WorkerRunEnded(
                run_id, order.agent, order.origin, usage, checks, is_internal=order.is_internal
            )
        )
        self._publish()
        return self.run

    def restrict(self, present: protocol.Spec) -> None:
        """Send the worker the autonomy and the new protections of the spec that it would get now.

        Its autonomy never rises above the level at which it was started.
        """
        spec = self._spec
        levels = spec.settings.autonomy, present.settings.autonomy
        added = tuple(each for each in present.protected if each not in spec.protected)
        self._spec = replace(spec, protected=spec.protected + added)
        level = min(levels, key=get_args(Autonomy).index)
        scope = spec.fetch_scope if present.fetch_scope.is_open else present.fetch_scope
        self.link.send(protocol.Restrict(level, scope, added))

    async def roll_back(self) -> RollbackResult:
        """Take back the changes of a worker that was lost with its node."""
        return await roll_back_session(self._store, self.session)

    @property
    def session(self) -> str:
        return self._spec.session

    @property
    def _store(self) -> UndoStore:
        limits = self._spec.settings.undo
        return UndoStore(self._context.paths, self.observer.root, self._context.runner, limits)

    def _make_link(self, node: Node | None) -> WorkerConnection:
        context, spec = self._context, self._spec
        if not node:
            return WorkerConnection(spec, self._on_frame, context.prestarted.take)
        sent, fleet = _spec_for_node(spec, context.paths), spec.settings.fleet
        return NodeConnection(
            sent, self._on_frame, node, fleet=fleet, paths=context.paths, runner=context.runner
        )

    async def _run_worker(self, seconds: float | None) -> int | None:
        return await self.link.run(seconds)

    async def _conclude(self, status: int | None) -> Conclusion:
        """Judge a worker that has ended, after closing the log of its changes in case it died."""
        observer = self.observer
        with suppress(QuireError, OSError):
            if await close_killed_turn(self._store, self._spec.session):
                # A reviewer only builds and checks, which it may do again.
                observer.may_have_changed = self.run.commission.role != "reviewer"
        judge = partial(judge_answer, self._spec.recipe.result_contract, self._answer, observer)
        settlement = judge_run(self.link, status, observer, judge)
        return Conclusion(settlement, observer.closed, observer.worker_checks(self.run.id))

    async def _reviewed_tree(self) -> str | None:
        """Return the project's tree if this is a review, whose verdict holds only for that."""
        with suppress(QuireError, OSError):
            if self.run.commission.role == "reviewer":
                return await present_tree(self._store)
        return None

    def _on_frame(self, frame: protocol.Output | protocol.Post | protocol.Placed) -> None:
        match frame:
            case protocol.Recorded(entry=entry) if not isinstance(entry, _ORCHESTRATOR_ENTRIES):
                self.observer.advance(entry)
                if not isinstance(entry, entries.TurnClosed):
                    self._append(entry)
                if isinstance(entry, entries.ModelSet):
                    self.run = replace(self.run, route=f"{entry.model.target}/{entry.model.name}")
                elif entries.usage_in(entry) or isinstance(entry, entries.ToolReturned):
                    self._publish()
            case protocol.Placed():
                self._publish()
            case protocol.ReplyDelta():
                self._streamed = frame.text and (self._streamed + frame.text)[-_MAX_STREAMED:]
                self.run = replace(self.run, answer=self._streamed or self.observer.last_text)
            case protocol.Answered():
                self._answer = frame.text
            case protocol.Escalated():
                self._approvals.add(asyncio.create_task(self._decide_approval(frame.request)))
            case protocol.Post() if self._board:
                refusal = self._board.post(
                    self.run.id, self.run.commission.agent, self._spec.root, frame.body
                )
                self.link.send(protocol.PostAnswered(refusal))

    def _append(self, entry: entries.KnownEntry) -> None:
        try:
            self._ledger.copy(entry)
        except QuireError as error:
            self.link.stop("failed", str(error), grace=0)

    def _publish(self) -> None:
        observer = self.observer
        self.run = replace(
            self.run,
            answer=self._answer or observer.last_text,
            tools=tuple(observer.tools),
            usage=observer.usage,
            context=observer.context,
            seconds=time.monotonic() - self._started,
            is_queued=self.link.is_queued,
        )
        self._context.emit(WorkerChanged(self.run))

    async def _decide_approval(self, request: ApprovalRequested) -> None:
        """Deny a call that needs approval, fail the run, or ask the user, as the settings say."""
        workers = self._spec.settings.workers
        answer = None
        fallback = workers.on_permission
        if workers.on_permission == "escalate" or self._spec.recipe.source == "acp":
            who = f"the worker {self.run.commission.agent} (run {self.run.id})"
            answer = await self._ask_user(replace(request, id=new_id(), asked_by=who, grants=()))
            fallback = workers.escalation.fallback
        if answer is None and fallback == "fail":
            why = f"`{request.call.summary}` needs approval: {request.reason}"
            return self.link.stop("denied_by_policy", why)
        answer = answer or Answer(request.id, False, "Nobody is here to approve it.")
        return self.link.send(protocol.Decision(request.id, answer.allow, answer.reason))

    async def _ask_user(self, request: ApprovalRequested) -> Answer | None:
        settings = self._spec.settings
        recipe = self._spec.recipe
        agent = settings.delegation.named(recipe.id) if recipe.source == "acp" else None
        limit = (agent and agent.permission_timeout_ms) or settings.workers.escalation.timeout_ms
        try:
            async with asyncio.timeout(limit / 1000):
                return await self._context.ask_approval(request)
        except TimeoutError:
            self._context.emit(Notice("warning", f"Nobody answered {request.asked_by} in time."))
            return None


def _spec_for_node(spec: protocol.Spec, paths: Paths) -> protocol.Spec:
    """Add the key, since a node lacks this environment, and remove the fleet.

    A worker on a node places no work on other nodes. It knows only the one that serves its model.
    """
    settings = spec.settings
    key = spec.api_key
    serving = ""
    for target in (each for each in settings.targets if each.id == settings.orchestrator.target):
        serving = target.serve.node.strip().lower() if target.serve else ""
        with suppress(QuireError):  # the worker will say what is wrong
            key = require_key(target, paths, key)
    fleet = Fleet([node for node in settings.fleet.nodes if node.id.lower() == serving])
    return replace(spec, api_key=key, settings=replace(settings, fleet=fleet))


def judge_run(
    link: WorkerConnection,
    status: int | None,
    observer: RunObserver,
    judge: Callable[[], Conformance],
) -> RunJudgement:
    """Decide how a run ended, from what the orchestrator saw and not what the worker says."""
    closed = observer.closed
    if link.cause and not (closed and closed.status == "completed"):
        return RunJudgement(link.cause[0], detail=link.cause[1])
    if link.refusal and observer.tools:  # so it had started, and met a fault such as a full disk
        return RunJudgement("failed", detail=f"the worker could not go on: {link.refusal}")
    if link.refusal:
        code = "vram_capacity_fit_failure" if "will-not-fit" in link.refusal else "bad_setup"
        return RunJudgement("spawn_failed", code, link.refusal)
    if closed is None or closed.status == "cancelled":
        how = f"the worker ended early ({describe_exit(status or 0)}) {link.stderr_tail}".strip()
        return RunJudgement("failed" if link.attestation else "spawn_failed", detail=how)
    if closed.status != "completed":
        reason = closed.reason or ""
        if _MODEL_QUEUED in reason:
            return RunJudgement("failed", "model_queued", reason)
        stops = (code for code, pattern in _STOP_CODES.items() if re.search(pattern, reason))
        return RunJudgement("failed", next(stops) if closed.status == "stopped" else None, reason)
    judged = judge()
    if judged.fault:
        failed = RunJudgement("failed", "result_contract_exhausted", judged.fault)
        return replace(failed, conformance="fail", quality=judged.quality)
    denials = _describe_denials(observer)
    return RunJudgement("succeeded", detail=denials, conformance="pass", quality=judged.quality)


def _describe_denials(observer: RunObserver) -> str | None:
    """Say which of a run's calls were denied, since its answer may not."""
    if not (denied := observer.denials):
        return None
    how_many = f"{len(denied)} of its {len(observer.tools)} calls did not run, being denied"
    if len(denied) == len(observer.tools):
        how_many = "It did nothing, as every call was denied"
    return f"{how_many}: {format_list(list(dict.fromkeys(denied)), 2)}."


def closing_entry(settlement: RunJudgement, own: entries.TurnClosed | None) -> entries.TurnClosed:
    """Return the worker's own last entry, if it gave one, with the orchestrator's verdict."""
    status: TurnStatus = _STATUSES.get(settlement.outcome, "failed")
    return replace(own or entries.TurnClosed(status), status=status, reason=settlement.detail)


def was_lost(run: WorkerRun) -> bool:
    """Tell whether a run ended through its node, so that it may begin again from its start."""
    end = run.settlement
    return bool(end and run.node != LOCAL and (is_node_failure(end) or end.outcome == "preempted"))


def may_be_retried(settlement: RunJudgement, observer: RunObserver) -> bool:
    """Tell whether a run failed in a way that a retry may cure, and changed no file."""
    is_final = settlement.code or observer.may_have_changed
    return settlement.outcome in _RETRIED_OUTCOMES and not is_final


def is_target_failure(settlement: RunJudgement | None, target: str | None) -> bool:
    """Tell whether a run's error names the target, other than for a bad request."""
    pattern = rf"`{re.escape(target or '')}`(?! answered (400|413|422))"
    return bool(settlement and not settlement.code and re.search(pattern, settlement.detail or ""))
