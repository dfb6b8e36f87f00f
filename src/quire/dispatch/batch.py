"""One plan in progress."""

import asyncio
import hashlib
from contextlib import AsyncExitStack, suppress

from quire.core.errors import QuireError, sentence_for
from quire.core.events import Notice
from quire.core.records import new_id
from quire.core.work import Origin, TextDigest, WorkerRun, WorkOrder
from quire.dispatch import protocol
from quire.dispatch.assignment import Assignment
from quire.dispatch.board import Board, rendered
from quire.dispatch.briefs import is_due, prompt_for
from quire.dispatch.conclusions import conclude
from quire.dispatch.contest import Competition, contest
from quire.dispatch.context import DispatchContext
from quire.dispatch.plan import Plan, PlanStep
from quire.dispatch.records import FORMAT_VERSION, BatchRecord, StepRecord, batch_path, save_batch
from quire.dispatch.reservation import Reservation
from quire.dispatch.scheduler import run_steps, unless
from quire.dispatch.specs import spec_for
from quire.storage.owners import keep_touching, this_process

SET_UP_MS = 1_800_000


class Batch:
    """Its task is never cancelled: `cancel` ends the workers, and each still gets its receipt."""

    def __init__(self, host: DispatchContext, plan: Plan, origin: Origin) -> None:
        self.id, self.plan, self.origin = new_id(), plan, origin
        self.assignments = {step.id: Assignment(step, self._give_up) for step in plan.steps}
        self.board = Board(self.id, self._save) if plan.width > 1 else None
        self.is_detached = self.is_awaited = self.is_over = self.is_collected = False
        self._cancelled = asyncio.Event()
        self._host, self._authority, self._digest = host, host.authority(), plan.digest
        is_queued, settings = (
            all(s.way.node_candidates.is_queued for s in plan.steps),
            self._authority.settings,
        )
        self._slots = Reservation(host.paths, settings, origin, plan.width, is_queued)
        self._contest: Competition | None = None
        self._conclusion, self._failed = "", False
        self.watched = asyncio.Event()
        """Set once what the workers change will be recorded."""
        self.task = asyncio.create_task(self._run())

    @property
    def record(self) -> BatchRecord:
        return BatchRecord(
            version=FORMAT_VERSION,
            id=self.id,
            project=str(self._host.root),
            topology=self.plan.topology,
            owner=this_process(),
            assignments=[
                StepRecord(each.id, name, each.step.recipe.id, each.runs, each.is_over)
                for name, each in self.assignments.items()
            ],
            is_over=self.is_over,
            board=self.board.entries if self.board else [],
            candidates=self._contest.edits if self._contest else {},
            conclusion=self._conclusion,
            failed=self._failed,
            origin=self.origin,
        )

    @property
    def spent_usd(self) -> float:
        """What its runs that have ended cost."""
        runs = (run for each in self.assignments.values() for run in each.runs if run.settlement)
        return sum(run.usage.cost_usd or 0 for run in runs)

    def cancel(self) -> None:
        for assignment in self.assignments.values():
            assignment.cancel()

    def _give_up(self) -> None:
        if all(each.is_cancelled for each in self.assignments.values()):
            self._cancelled.set()

    @property
    def _is_cancelled(self) -> bool:
        return self._cancelled.is_set()

    async def _run(self) -> None:
        heartbeat = asyncio.create_task(keep_touching(batch_path(self._host.paths, self.id)))
        try:
            async with AsyncExitStack() as stack:
                is_loose = bool(self.plan.setup) and not await self._host.has_sandbox()
                if self.origin == "agent" and (self.plan.works_in_project or is_loose):
                    await stack.enter_async_context(self._host.covering())
                self.watched.set()
                await unless(self._cancelled, stack.enter_async_context(self._slots.held()))
                if self.plan.topology == "compete":
                    self._contest = await stack.enter_async_context(contest(self._host, self.id))
                await run_steps(self.plan.steps, self._slots.width, self._perform)
            is_free = self._host.authority().settings.autonomy == "full-auto"
            applies = is_free and not self._is_cancelled
            self._conclusion, self._failed = await conclude(self._host, self.record, applies)
        except (QuireError, OSError) as error:
            cause = sentence_for(error)
            self._conclusion, self._failed = f"The dispatch broke off: {cause}", True
            if self._contest and self._contest.edits:
                self._conclusion += (
                    f" apply_winner can still take {', '.join(self._contest.edits)}."
                )
        finally:
            heartbeat.cancel()
            self.watched.set()
            self.is_over = True
            for assignment in self.assignments.values():
                assignment.is_over = True
            self._save()
        if self.is_detached and not (self._is_cancelled or self.is_awaited):
            self._host.tell(
                f'Batch {self.id} has ended. Use monitor(mode="collect", id="{self.id}").'
            )
        if self._conclusion and not self._is_cancelled:
            told = f"Batch {self.id}: {self._conclusion}"
            self._host.emit(Notice("warning" if self._failed else "info", told))

    async def _perform(self, step: PlanStep) -> None:
        assignment, host = self.assignments[step.id], self._host
        before = [self.assignments[name].last for name in step.after]
        if is_due(step, before) and not self._is_cancelled:
            contest, worktree = self._contest, None
            if contest and step.duty == "compete":
                worktree = await unless(
                    self._cancelled,
                    contest.enter(step.id, self.plan.setup),
                    (step.worker_task.timeout_ms or SET_UP_MS) / 1000,
                )

            def spec() -> protocol.Spec:
                data = dict(contest.exhibits) if contest and step.duty == "judge" else {}
                if self.board and self.board.entries:
                    data["What other workers have posted"] = rendered(self.board.entries)
                return spec_for(
                    *(
                        assignment.step,
                        host.authority(),
                        host.root,
                        worktree.path if worktree else host.root,
                    ),
                    prompt_for(step, before, data),
                    allowance=self._allowance(assignment),
                    has_board=self.board is not None,
                    may_run=worktree is None or bool(contest and contest.is_sandboxed),
                    covered=self.origin == "agent",
                )

            asked = self._commission(assignment, before)
            await assignment.carry_out(host, self._slots, spec, asked, self.board, self._save)
            if contest and worktree:
                succeeded = assignment.last is not None and assignment.last.state == "succeeded"
                await contest.leave(step.id, worktree, succeeded=succeeded)
        assignment.is_over = True
        self._save()
        await self._slots.narrow(sum(not each.is_over for each in self.assignments.values()))

    def _allowance(self, assignment: Assignment) -> float | None:
        """Each priced step has an equal share of the ceiling, for all of its attempts."""
        if self.plan.ceiling_usd is None or not assignment.step.way.is_priced:
            return None
        share = self.plan.ceiling_usd / sum(step.way.is_priced for step in self.plan.steps)
        return assignment.left_of(share)

    def _commission(self, assignment: Assignment, before: list[WorkerRun | None]) -> WorkOrder:
        step = assignment.step
        briefing = (step.worker_task.briefing or "").encode(errors="replace")
        return WorkOrder(
            agent=step.recipe.id,
            role=step.role,
            origin=self.origin,
            task=step.worker_task.task,
            assignment=assignment.id,
            batch=self.id,
            topology=self.plan.topology,
            plan=self._digest,
            step=step.id,
            attempt=0,
            parent_session=self._authority.session,
            parent_run=self._authority.run if self.origin == "agent" else None,
            briefing=TextDigest(len(briefing), hashlib.sha256(briefing).hexdigest())
            if briefing
            else None,
            subjects={run.id: run.digest for run in before if run and run.digest},
        )

    def _save(self) -> None:
        with suppress(OSError):  # then it can be collected only from this process
            save_batch(self._host.paths, self.record)
