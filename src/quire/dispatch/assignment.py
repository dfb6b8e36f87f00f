"""One step's work, through as many attempts as it is allowed."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial

from msgspec.structs import astuple, replace

from quire.core.errors import QuireError, UsageError
from quire.core.events import Notice
from quire.core.records import new_id
from quire.core.work import Reroute, RunJudgement, WorkerRun, WorkOrder
from quire.dispatch import protocol
from quire.dispatch.attempt import Attempt
from quire.dispatch.board import Board
from quire.dispatch.context import DispatchContext
from quire.dispatch.nodes import blames_node, node_named, placement_of
from quire.dispatch.plan import PlanStep
from quire.dispatch.reservation import Reservation
from quire.dispatch.scheduler import unless
from quire.dispatch.settling import blames_target, may_be_retried, was_lost
from quire.settings.schema import Node

_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 60


class Assignment:
    def __init__(self, step: PlanStep, on_cancel: Callable[[], object] = bool) -> None:
        self.id, self.step, self._on_cancel = new_id(), step, on_cancel
        self._attempts: list[Attempt] = []
        self._guidance: list[str] = []
        self._cancelled = asyncio.Event()
        self._failed_nodes: set[str] = set()
        self._hop: Reroute | None = None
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

    def left_of(self, share: float | None) -> float | None:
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

    async def carry_out(
        self,
        host: DispatchContext,
        slots: Reservation,
        spec: Callable[[], protocol.Spec],
        commission: WorkOrder,
        board: Board | None = None,
        changed: Callable[[], object] = bool,
    ) -> None:
        """Raise `QuireError` only if not even a first attempt can be made."""
        limit = self.step.worker_task.timeout_ms
        while not self._cancelled.is_set():
            async with AsyncExitStack() as stack:
                try:
                    node = await self._placed(host, slots, stack)
                except QuireError as error:
                    return self._give_up(host, error)
                commission = self._renewed(commission, node)
                given, previous = spec(), self.last.id if self.last else None
                self._attempts.append(
                    attempt := Attempt(host, given, commission, board, previous, node)
                )
                for text in self._guidance:
                    attempt.link.send(protocol.Guide(text))
                if self._cancelled.is_set():
                    self.cancel()
                changed()
                run = await attempt.complete(limit and limit / 1000)
            assert run.settlement
            self._learn(host, run.node, run.settlement)
            is_last = commission.attempt >= given.settings.workers.max_retries
            if is_last or not (was_lost(run) or may_be_retried(run.settlement, attempt.observer)):
                break
            if was_lost(run) and not self._cancelled.is_set():
                await self._take_back(host, attempt)
            with suppress(TimeoutError):
                wait = min(_FIRST_WAIT_SECONDS * 2**commission.attempt, _LONGEST_WAIT_SECONDS)
                await asyncio.wait_for(self._cancelled.wait(), wait)
        return None

    async def _placed(
        self, host: DispatchContext, slots: Reservation, stack: AsyncExitStack
    ) -> Node | None:
        fleet = host.authority().settings.fleet
        place = partial(host.roster.place, fleet, self.step.way.node_candidates, self._failed_nodes)
        leasing = stack.enter_async_context(slots.lease(self.id, place))
        return node_named(fleet, await unless(self._cancelled, leasing))

    async def _take_back(self, host: DispatchContext, lost: Attempt) -> None:
        run, taken = lost.run, await lost.take_back()
        why = run.settlement and run.settlement.detail
        self._hop = hop = Reroute(len(self._attempts), run.node, "", why or "", *astuple(taken))
        if hop.files:
            host.emit(Notice("warning", f"Run {run.id} was lost on {run.node}. {hop.files}"))
        if hop.left:
            self._guidance.append(f"An earlier attempt at this was cut short. {hop.files}")

    def _renewed(self, commission: WorkOrder, node: Node | None) -> WorkOrder:
        place, hops = placement_of(node), commission.reroutes
        if self._hop:
            hops, self._hop = (*hops, replace(self._hop, to_node=place.id)), None
        return replace(commission, attempt=len(self._attempts), node=place, reroutes=hops)

    def _give_up(self, host: DispatchContext, error: QuireError) -> None:
        if self._cancelled.is_set():
            return
        if not self.last:
            raise error
        host.emit(Notice("warning", f"Run {self.last.id} is not tried again. {error}"))

    def _learn(self, host: DispatchContext, node: str, end: RunJudgement) -> None:
        """A later attempt changes only the part that was at fault."""
        host.roster.note(node, end)
        if blames_node(end):
            self._failed_nodes.add(node)
        elif blames_target(end, (way := self.step.way).route.target):
            self.failed_targets.add(way.route.target or "")
            if way.spares:
                spare = replace(way, route=way.spares[0], spares=way.spares[1:])
                self.step = replace(self.step, way=spare)
