"""One session's workers: planning, starting, finding and collecting them."""

import asyncio
import time
from functools import partial

from msgspec.structs import replace

from quire.core.errors import UsageError
from quire.core.events import Notice
from quire.core.work import Origin, WorkerRun
from quire.dispatch.assignment import Assignment
from quire.dispatch.batch import Batch
from quire.dispatch.context import DispatchContext
from quire.dispatch.plan import AgentStep, Plan, compile_dispatch
from quire.dispatch.recipes import Recipes
from quire.dispatch.records import BatchRecord, batch_path, latest_batches, load_batch
from quire.dispatch.request import DispatchRequest, WorkerTask
from quire.dispatch.routing import choose_route
from quire.storage.owners import is_alive


class Dispatcher:
    """Plans and starts a session's batches, and finds them again."""

    def __init__(self, context: DispatchContext) -> None:
        self.context = context
        self.batches: dict[str, Batch] = {}
        self._cooldown_until: dict[str, float] = {}
        self._warned: set[str] = set()
        self._detaching = asyncio.Event()

    @property
    def runs(self) -> list[WorkerRun]:
        """The latest attempt of each assignment, oldest first."""
        return [each.last for each in self.assignments if each.last]

    def recipes(self) -> Recipes:
        delegates = self.context.permissions().settings.delegation.agents
        return Recipes(
            self.context.paths, self.context.root, self.context.tools, self._warn, delegates
        )

    def plan(self, request: DispatchRequest) -> Plan[AgentStep]:
        """Compile a request, with a ceiling on what it may spend.

        Priced work may spend what the session has left, and detached work half of that.
        """
        permissions = self.context.permissions()
        on_cooldown = [
            name for name, until in self._cooldown_until.items() if until > time.monotonic()
        ]
        route = partial(
            choose_route,
            self.context,
            max_cost_usd=request.max_cost_usd,
            failover=request.failover,
            on_cooldown=on_cooldown,
        )
        plan = compile_dispatch(request, self.recipes(), route)
        limits = [request.max_cost_usd] if request.max_cost_usd is not None else []
        if ceiling := permissions.settings.budget.session_ceiling_usd:
            left = ceiling - permissions.spent_usd - self._reserved_usd
            limits.append(left / 2 if request.detach else left)
        if not (limits and any(step.route.is_priced for step in plan.steps)):
            return plan
        if (most := min(limit or 0 for limit in limits)) <= 0:
            raise UsageError("The budget is spent or reserved. Raise budget.sessionCeilingUsd.")
        return replace(plan, ceiling_usd=most)

    def start(self, plan: Plan[AgentStep], origin: Origin, *, detached: bool = False) -> Batch:
        for step in plan.steps:
            self._warn(
                *(f"{why} `{step.recipe.id}` uses {step.route}." for why in step.route.skipped)
            )
        batch = Batch(self.context, plan, origin)
        self.batches[batch.id] = batch
        batch.is_detached = detached
        batch.task.add_done_callback(lambda _: self._cool_down_failed_targets(batch))
        return batch

    def start_for_user(self, worker_task: WorkerTask) -> Batch:
        """Start one worker that the user asked for."""
        plan = self.plan(DispatchRequest((worker_task,)))
        if not (plan.steps[0].recipe.is_for_users or worker_task.agent == "auto"):
            raise UsageError(
                f"Only the model starts `{worker_task.agent}`. Ask for it in words, as in "
                f'"Have the {worker_task.agent} …". `quire agents` lists those that you can start.'
            )
        return self.start(plan, "user")

    async def wait_or_detach(self, batch: Batch) -> None:
        """Wait for a batch, unless it is sent to the background. Cancelling the wait cancels it."""
        try:
            await self.wait(batch)
        except asyncio.CancelledError:
            batch.cancel()
            await asyncio.wait([batch.task])
            raise
        batch.is_detached = not batch.task.done()

    async def wait_for_end(self, batch: Batch) -> None:
        """Wait for a batch that is not the model's. Cancelling the wait cancels it."""
        try:
            await asyncio.wait([batch.task])
        finally:
            if not batch.is_over:
                batch.cancel()
                await asyncio.wait([batch.task])

    async def wait(self, batch: Batch, seconds: float | None = None) -> None:
        """Wait for a batch on the model's behalf, so that it is not also told of the end."""
        self._detaching.clear()
        batch.is_awaited = True
        ends = [batch.task, asyncio.create_task(self._detaching.wait())]
        try:
            await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            batch.is_awaited = False
            ends[1].cancel()

    def detach(self) -> bool:
        """Let the model go on without the batch that it waits for, if there is one."""
        self._detaching.set()
        return any(batch.is_awaited for batch in self.batches.values())

    def pass_on_limits(self) -> None:
        """Hold the running workers to the session's present autonomy and protections."""
        for assignment in self.assignments:
            assignment.pass_on_limits()

    def records(self) -> list[BatchRecord]:
        """Return the model's latest batches in this project, from any session, oldest first."""
        stored = {
            record.id: record for record in latest_batches(self.context.paths, self.context.root)
        }
        every = stored | {name: batch.record for name, batch in self.batches.items()}
        return [record for record in every.values() if record.origin == "agent"]

    def collect(self, name: str) -> tuple[BatchRecord, bool]:
        """Return a batch and whether it is complete. If it is, its ledger is closed."""
        if batch := self.batches.get(name.strip().lower()):
            batch.is_collected = batch.is_over
            if batch.board and batch.is_over:
                batch.board.is_closed = True
            return batch.record, batch.is_over
        record = load_batch(self.context.paths, self.context.root, name)
        is_running = is_alive(record.owner, batch_path(self.context.paths, record.id))
        return record, record.is_over or not is_running

    def find(self, name: str) -> Assignment:
        """Return the assignment of this id, or of a run whose id starts so."""
        start = name.strip().lower()
        found = [
            each
            for each in self.assignments
            if start and (each.id == start or any(run.id.startswith(start) for run in each.runs))
        ]
        if len(found) != 1:
            raise UsageError(
                f"`{name}` {'fits several' if found else 'names none'} of this session's workers."
            )
        return found[0]

    async def aclose(self) -> None:
        for batch in self.batches.values():
            if not batch.is_over:
                self._warn(
                    f"The session has ended, so the workers of batch {batch.id} are stopped."
                )
                batch.cancel()
        await asyncio.gather(*(batch.task for batch in self.batches.values()))

    @property
    def assignments(self) -> list[Assignment]:
        return [each for batch in self.batches.values() for each in batch.assignments.values()]

    @property
    def _reserved_usd(self) -> float:
        running = (batch for batch in self.batches.values() if not batch.is_over)
        return sum(max(0, (batch.plan.ceiling_usd or 0) - batch.spent_usd) for batch in running)

    def _cool_down_failed_targets(self, batch: Batch) -> None:
        """Put the targets that failed on cooldown, unless a retry on one succeeded."""
        seconds = self.context.permissions().settings.workers.resilience_cooldown_ms / 1000
        for each in batch.assignments.values():
            recovered = (
                {each.step.route.target} if each.last and each.last.state == "succeeded" else set()
            )
            for target in each.failed_targets - recovered:
                self._cooldown_until[target] = time.monotonic() + seconds

    def _warn(self, *warnings: str) -> None:
        """Show each of these warnings, unless it was shown before."""
        for warning in (warning for warning in warnings if warning not in self._warned):
            self._warned.add(warning)
            self.context.emit(Notice("warning", warning))
