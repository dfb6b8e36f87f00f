"""One dispatch in progress: what its steps are told, and what it comes to."""

import asyncio
from contextlib import AsyncExitStack, suppress

from quire.core.errors import QuireError, error_sentence
from quire.core.events import Notice
from quire.core.records import new_id
from quire.core.work import Origin, ParentSpan, WorkerRun
from quire.dispatch.board import Board, render_board
from quire.dispatch.briefs import is_due, prompt_for, verdict_of
from quire.dispatch.cancelling import unless_cancelled
from quire.dispatch.compete import Competition, conclude_competition, open_competition
from quire.dispatch.context import DispatchContext
from quire.dispatch.plan import AgentStep, Plan
from quire.dispatch.records import FORMAT_VERSION, BatchRecord, StepRecord, batch_path, save_batch
from quire.dispatch.runner import PlanRunner
from quire.storage.owners import keep_touching, this_process

SETUP_TIMEOUT_MS = 1_800_000


class Batch:
    """A dispatch, which starts to run in its own `task` as soon as it is made."""

    def __init__(self, context: DispatchContext, plan: Plan[AgentStep], origin: Origin) -> None:
        self.id = new_id()
        self.plan = plan
        self.origin = origin
        self._context = context
        self._runner = PlanRunner(context, plan, origin, self.id)
        self.assignments = {step.id: self._runner.assign(step) for step in plan.steps}
        self.board = Board(self.id, self._save) if plan.width > 1 else None
        self.is_detached = self.is_awaited = self.is_over = self.is_collected = False
        self._competition: Competition | None = None
        self._steps_left = len(plan.steps)
        self._priced_steps = sum(step.route.is_priced for step in plan.steps)
        self._conclusion = ""
        self._failed = False
        self._parent: ParentSpan | None = None
        self.tracking_started = asyncio.Event()
        """Set once what the workers change will be recorded."""
        self.task = asyncio.create_task(self._run())

    @property
    def record(self) -> BatchRecord:
        return BatchRecord(
            version=FORMAT_VERSION,
            id=self.id,
            project=str(self._context.root),
            topology=self.plan.topology,
            owner=this_process(),
            assignments=[
                StepRecord(each.id, name, each.step.recipe.id, each.runs, each.is_over)
                for name, each in self.assignments.items()
            ],
            is_over=self.is_over,
            board=self.board.entries if self.board else [],
            candidates=self._competition.edits if self._competition else {},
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
        self._runner.cancel()

    async def _run(self) -> None:
        heartbeat = asyncio.create_task(keep_touching(batch_path(self._context.paths, self.id)))
        try:
            await self._run_steps()
            self._conclusion, self._failed = await self._conclude()
        except (QuireError, OSError) as error:
            self._conclusion = f"The dispatch broke off: {error_sentence(error)}"
            self._failed = True
            if candidates := self.record.candidates:
                self._conclusion += f" apply_winner can still take {', '.join(candidates)}."
        finally:
            heartbeat.cancel()
            self.tracking_started.set()
            self.is_over = True
            for assignment in self.assignments.values():
                assignment.is_over = True
            self._save()
        if self._runner.cancelled.is_set() and not self._runner.is_interrupted:
            return
        if self.is_detached and not self.is_awaited:
            how = "was cancelled by the user" if self._runner.is_interrupted else "has ended"
            news = f'Batch {self.id} {how}. Use monitor(mode="collect", id="{self.id}").'
            self._context.notify_model(news)
        if self._conclusion:
            text = f"Batch {self.id}: {self._conclusion}"
            self._context.emit(Notice("warning" if self._failed else "info", text))

    async def _run_steps(self) -> None:
        context = self._context
        async with AsyncExitStack() as stack:
            if self.origin == "agent" and self.plan.works_in_project:
                self._parent = await stack.enter_async_context(context.track_changes())
            self.tracking_started.set()
            await stack.enter_async_context(self._runner.hold_slots())
            if self.plan.topology == "compete":
                self._competition = await stack.enter_async_context(
                    open_competition(context, self.id)
                )
            await self._runner.run(self._perform)

    async def _perform(self, step: AgentStep) -> None:
        before = [self.assignments[name].last for name in step.after]
        if is_due(step, before) and not self._runner.cancelled.is_set():
            await self._run_worker(step, before)
        self.assignments[step.id].is_over = True
        self._save()
        self._steps_left -= 1
        await self._runner.slots.narrow(self._steps_left)

    async def _run_worker(self, step: AgentStep, before: list[WorkerRun | None]) -> None:
        assignment = self.assignments[step.id]
        competition = self._competition
        worktree = None
        if competition and step.kind == "compete":
            worktree = await unless_cancelled(
                self._runner.cancelled,
                competition.add_candidate(step.id, self.plan.setup),
                (step.worker_task.timeout_ms or SETUP_TIMEOUT_MS) / 1000,
            )

        def prompt() -> str:
            data = (
                dict(sorted(competition.for_judge.items()))
                if competition and step.kind == "judge"
                else {}
            )
            if self.board and self.board.entries:
                data["What other workers have posted"] = render_board(self.board.entries)
            return prompt_for(step, before, data)

        await self._runner.run_agent(
            assignment,
            prompt=prompt,
            subjects={run.id: run.digest for run in before if run and run.digest},
            share_usd=self._share_usd(step),
            parent=self._parent,
            on_attempt=self._save,
            board=self.board,
            worktree=worktree.path if worktree else None,
            may_run_commands=not (competition and worktree) or competition.is_sandboxed,
        )
        if competition and worktree:
            await competition.collect(step.id, worktree, assignment.last, assignment.final_checks)

    def _share_usd(self, step: AgentStep) -> float | None:
        """Return what a step may spend. The priced steps share the ceiling equally."""
        if self.plan.ceiling_usd is None or not step.route.is_priced:
            return None
        return self.plan.ceiling_usd / self._priced_steps

    async def _conclude(self) -> tuple[str, bool]:
        """Return a closing sentence, if the topology has one, and whether it means failure."""
        if self.plan.topology == "review":
            return _conclude_review([each.last for each in self.assignments.values() if each.last])
        if self.plan.topology == "compete":
            is_full_auto = self._context.permissions().settings.autonomy == "full-auto"
            apply = is_full_auto and not self._runner.cancelled.is_set()
            return await conclude_competition(self._context, self.record, apply=apply)
        return "", False

    def _save(self) -> None:
        with suppress(OSError):  # then it can be collected only from this process
            save_batch(self._context.paths, self.record)


def _conclude_review(runs: list[WorkerRun]) -> tuple[str, bool]:
    if not (runs and runs[-1].commission.role == "reviewer"):
        return "The builder did not succeed, so its work was not reviewed.", True
    verdict = verdict_of(runs[-1])
    if verdict and verdict.verdict == "pass":
        return f"The review passed in cycle {len(runs) // 2}.", False
    how = "still fails" if verdict else "gave no usable verdict"
    return f"The review is exhausted: it {how}. The work is left as it is, for the user.", True
