"""One agent step's work, through as many attempts as it is allowed."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial

from msgspec.structs import replace

from quire.core.errors import QuireError, UsageError
from quire.core.events import Notice
from quire.core.records import new_id
from quire.core.work import Reroute, RunJudgement, WorkerRun, WorkOrder
from quire.dispatch import protocol
from quire.dispatch.attempt import Attempt, is_target_failure, may_be_retried, was_lost
from quire.dispatch.board import Board
from quire.dispatch.cancelling import unless_cancelled
from quire.dispatch.context import DispatchContext
from quire.dispatch.nodes import find_node, is_node_failure, placement_of
from quire.dispatch.plan import AgentStep
from quire.dispatch.slots import Reservation
from quire.ledger.entries import Checked
from quire.settings.schema import Node

_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 60


class Assignment:
    """Places, runs and retries the worker of one step, and lets it be steered or cancelled."""

    def __init__(self, step: AgentStep, on_cancel: Callable[[], object]) -> None:
        self.id = new_id()
        self.step = step
        self._on_cancel = on_cancel
        self._attempts: list[Attempt] = []
        self._guidance: list[str] = []
        self._make_spec: Callable[[], protocol.Spec]
        self._cancelled = asyncio.Event()
        self._failed_nodes: set[str] = set()
        self._reroute: Reroute | None = None
        self.is_over = False
        self.failed_targets: set[str] = set()

    @property
    def runs(self) -> list[WorkerRun]:
        return [attempt.run for attempt in self._attempts]

    @property
    def last(self) -> WorkerRun | None:
        return self._attempts[-1].run if self._attempts else None

    @property
    def session(self) -> str:
        """The session of the latest attempt."""
        return self._attempts[-1].session

    @property
    def final_checks(self) -> list[Checked]:
        """Those of the latest attempt."""
        return self._attempts[-1].observer.final_checks if self._attempts else []

    @property
    def spent_usd(self) -> float:
        return sum(run.usage.cost_usd or 0 for run in self.runs)

    def remaining(self, share: float | None) -> float | None:
        """Return what is left of a share for the next attempt.

        The result is never zero, since a ceiling of zero means no ceiling.
        """
        return None if share is None else max(share - self.spent_usd, 1e-9)

    def guide(self, text: str) -> None:
        """Send the worker a message before its next step. Any later attempt gets it too."""
        if self.step.recipe.source == "acp":
            raise UsageError("Another agent cannot be steered. It can be cancelled.")
        self._guidance.append(text)
        for attempt in self._attempts[-1:]:
            attempt.link.send(protocol.Guide(text))

    def pass_on_limits(self) -> None:
        """Hold a running worker to the limits with which it would start now."""
        if self.last and not self.last.settlement:
            self._attempts[-1].restrict(self._make_spec())

    def cancel(self) -> None:
        self._cancelled.set()
        for attempt in self._attempts[-1:]:
            attempt.link.stop("canceled", "it was cancelled")
        self._on_cancel()

    @property
    def is_cancelled(self) -> bool:
        return self._cancelled.is_set()

    async def run(
        self,
        context: DispatchContext,
        slots: Reservation,
        make_spec: Callable[[], protocol.Spec],
        order: WorkOrder,
        board: Board | None,
        on_attempt: Callable[[], object],
    ) -> None:
        """Make attempts until one is final. Raise `QuireError` only if none can be made."""
        self._make_spec = make_spec
        limit = self.step.worker_task.timeout_ms
        while not self._cancelled.is_set():
            async with AsyncExitStack() as stack:
                try:
                    node = await self._lease_node(context, slots, stack)
                except QuireError as error:
                    return self._give_up(context, error)
                if node and node.workdir and order.role == "judge":
                    node = None  # the candidates' folders, which it may read, are only here
                order = self._next_order(order, node)
                spec = make_spec()
                attempt = self._next_attempt(context, spec, order, board, node)
                self._attempts.append(attempt)
                for text in self._guidance:
                    attempt.link.send(protocol.Guide(text))
                if self._cancelled.is_set():
                    self.cancel()
                on_attempt()
                run = await attempt.complete(limit and limit / 1000)
            assert run.settlement
            self._note_outcome(context, run.node, run.settlement)
            is_last = order.attempt >= spec.settings.workers.max_retries
            if is_last or not (was_lost(run) or may_be_retried(run.settlement, attempt.observer)):
                break
            if was_lost(run) and not self._cancelled.is_set():
                await self._roll_back(context, attempt)
            with suppress(TimeoutError):
                wait = min(_FIRST_WAIT_SECONDS * 2**order.attempt, _LONGEST_WAIT_SECONDS)
                await asyncio.wait_for(self._cancelled.wait(), wait)
        return None

    def _next_attempt(
        self,
        context: DispatchContext,
        spec: protocol.Spec,
        order: WorkOrder,
        board: Board | None,
        node: Node | None,
    ) -> Attempt:
        if not (node and node.workdir):
            return Attempt(context, spec, order, board, self.last.id if self.last else None, node)
        from quire.dispatch.remote_attempt import RemoteAttempt

        return RemoteAttempt(context, spec, order, board, node, self._attempts, self._cancelled)

    async def _lease_node(
        self, context: DispatchContext, slots: Reservation, stack: AsyncExitStack
    ) -> Node | None:
        fleet = context.permissions().settings.fleet
        place = partial(
            context.pool.place, fleet, self.step.route.node_candidates, self._failed_nodes
        )
        leasing = stack.enter_async_context(slots.lease(self.id, place))
        return find_node(fleet, await unless_cancelled(self._cancelled, leasing))

    async def _roll_back(self, context: DispatchContext, lost: Attempt) -> None:
        """Take back a lost attempt's changes, and prepare to tell the next attempt of them."""
        run = lost.run
        rollback = await lost.roll_back()
        self._reroute = reroute = Reroute(
            attempt=len(self._attempts),
            from_node=run.node,
            to_node="",
            reason=(run.settlement and run.settlement.detail) or "",
            restored=rollback.restored,
            left=rollback.left,
            kept=rollback.kept,
        )
        if reroute.file_summary:
            context.emit(
                Notice("warning", f"Run {run.id} was lost on {run.node}. {reroute.file_summary}")
            )
        if reroute.left:
            self._guidance.append(
                f"An earlier attempt at this was cut short. {reroute.file_summary}"
            )

    def _next_order(self, order: WorkOrder, node: Node | None) -> WorkOrder:
        place = placement_of(node)
        reroutes = order.reroutes
        if self._reroute:
            reroutes = (*reroutes, replace(self._reroute, to_node=place.id))
            self._reroute = None
        return replace(order, attempt=len(self._attempts), node=place, reroutes=reroutes)

    def _give_up(self, context: DispatchContext, error: QuireError) -> None:
        if self._cancelled.is_set():
            return
        if not self.last:
            raise error
        context.emit(Notice("warning", f"Run {self.last.id} is not tried again. {error}"))

    def _note_outcome(self, context: DispatchContext, node: str, end: RunJudgement) -> None:
        """Note whether the node or the target failed, so that a retry changes only that."""
        context.pool.record_outcome(node, end)
        if is_node_failure(end):
            self._failed_nodes.add(node)
        elif is_target_failure(end, (route := self.step.route).target):
            self.failed_targets.add(route.target or "")
            if spares := route.models[1:]:
                self.step = replace(self.step, route=replace(route, models=spares))
