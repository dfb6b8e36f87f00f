"""One step's work, through as many attempts as it is allowed."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import astuple, replace

from quire.core.errors import QuireError, UsageError
from quire.core.events import Notice
from quire.core.records import new_id
from quire.core.work import Reroute, RunJudgement, WorkerRun, WorkOrder
from quire.dispatch import protocol
from quire.dispatch.attempt import Attempt, blames_target, may_be_retried, was_lost
from quire.dispatch.board import Board
from quire.dispatch.context import DispatchContext
from quire.dispatch.nodes import blames_node, node_named, placement_of
from quire.dispatch.plan import AgentStep
from quire.dispatch.reservation import Reservation
from quire.settings.schema import Node

_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 60

_T = TypeVar("_T")


class Assignment:
    def __init__(self, step: AgentStep, on_cancel: Callable[[], object]) -> None:
        self.id, self.step, self._on_cancel = new_id(), step, on_cancel
        self._attempts: list[Attempt] = []
        self._guidance: list[str] = []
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
        """That of its latest attempt."""
        return self._attempts[-1].session

    @property
    def spent_usd(self) -> float:
        return sum(run.usage.cost_usd or 0 for run in self.runs)

    def remaining(self, share: float | None) -> float | None:
        """Return the ceiling of its next attempt. It is never nothing, which would mean none."""
        return None if share is None else max(share - self.spent_usd, 1e-9)

    def guide(self, text: str) -> None:
        """Give the worker words before its next step. Any later attempt gets them too."""
        if self.step.recipe.source == "acp":
            raise UsageError("Another agent cannot be steered. It can be cancelled.")
        self._guidance.append(text)
        for attempt in self._attempts[-1:]:
            attempt.link.send(protocol.Guide(text))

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
        """Raise `QuireError` only if not even a first attempt can be made."""
        limit = self.step.worker_task.timeout_ms
        while not self._cancelled.is_set():
            async with AsyncExitStack() as stack:
                try:
                    node = await self._lease_node(context, slots, stack)
                except QuireError as error:
                    return self._give_up(context, error)
                order = self._next_order(order, node)
                spec = make_spec()
                previous = self.last.id if self.last else None
                attempt = Attempt(context, spec, order, board, previous, node)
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

    async def _lease_node(
        self, context: DispatchContext, slots: Reservation, stack: AsyncExitStack
    ) -> Node | None:
        fleet = context.authority().settings.fleet
        place = partial(
            context.pool.place, fleet, self.step.route.node_candidates, self._failed_nodes
        )
        leasing = stack.enter_async_context(slots.lease(self.id, place))
        return node_named(fleet, await unless_cancelled(self._cancelled, leasing))

    async def _roll_back(self, context: DispatchContext, lost: Attempt) -> None:
        run, rollback = lost.run, await lost.roll_back()
        why = run.settlement and run.settlement.detail
        self._reroute = reroute = Reroute(
            len(self._attempts), run.node, "", why or "", *astuple(rollback)
        )
        if reroute.files:
            context.emit(Notice("warning", f"Run {run.id} was lost on {run.node}. {reroute.files}"))
        if reroute.left:
            self._guidance.append(f"An earlier attempt at this was cut short. {reroute.files}")

    def _next_order(self, order: WorkOrder, node: Node | None) -> WorkOrder:
        place, reroutes = placement_of(node), order.reroutes
        if self._reroute:
            reroutes, self._reroute = (*reroutes, replace(self._reroute, to_node=place.id)), None
        return replace(order, attempt=len(self._attempts), node=place, reroutes=reroutes)

    def _give_up(self, context: DispatchContext, error: QuireError) -> None:
        if self._cancelled.is_set():
            return
        if not self.last:
            raise error
        context.emit(Notice("warning", f"Run {self.last.id} is not tried again. {error}"))

    def _note_outcome(self, context: DispatchContext, node: str, end: RunJudgement) -> None:
        """A later attempt changes only the part that was at fault."""
        context.pool.note(node, end)
        if blames_node(end):
            self._failed_nodes.add(node)
        elif blames_target(end, (route := self.step.route).target):
            self.failed_targets.add(route.target or "")
            if spares := route.models[1:]:
                self.step = replace(self.step, route=replace(route, models=spares))


async def unless_cancelled(
    cancelled: asyncio.Event, work: Coroutine[Any, Any, _T], seconds: float | None = None
) -> _T:
    """Wait for something that is not a worker, and so has no other way to be stopped."""
    task = asyncio.create_task(work)
    stop = asyncio.create_task(cancelled.wait())
    await asyncio.wait([task, stop], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    stop.cancel()
    if task.cancel():
        await asyncio.wait([task])
        raise QuireError("it was cancelled." if cancelled.is_set() else "the set-up timed out.")
    return task.result()
