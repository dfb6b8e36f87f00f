"""One step's work, through as many attempts as it is allowed."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from quire.core.records import new_id
from quire.core.work import Commission, WorkerRun
from quire.fleet import protocol
from quire.fleet.attempt import Attempt
from quire.fleet.board import Board
from quire.fleet.host import Host
from quire.fleet.plan import Step
from quire.fleet.settling import blames_target, may_be_retried

_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 60


class Assignment:
    def __init__(self, step: Step) -> None:
        self.id, self.step = new_id(), step
        self._attempts: list[Attempt] = []
        self._guidance: list[str] = []
        self._cancelled = asyncio.Event()
        self.is_over = False
        self.failed_targets: set[str] = set()

    @property
    def runs(self) -> list[WorkerRun]:
        return [attempt.run for attempt in self._attempts]

    @property
    def last(self) -> WorkerRun | None:
        return self._attempts[-1].run if self._attempts else None

    def guide(self, text: str) -> None:
        """Give the worker words before its next step. Any later attempt gets them too."""
        self._guidance.append(text)
        for attempt in self._attempts[-1:]:
            attempt.link.send(protocol.Guide(text))

    def cancel(self) -> None:
        self._cancelled.set()
        for attempt in self._attempts[-1:]:
            attempt.link.stop("canceled", "it was cancelled")

    async def carry_out(
        self,
        host: Host,
        spec: Callable[[], protocol.Spec],
        commission: Commission,
        board: Board | None,
        changed: Callable[[], None],
    ) -> None:
        limit = self.step.errand.timeout_ms
        while not self._cancelled.is_set():
            number, given, previous = len(self._attempts), spec(), self.last
            asked = replace(commission, attempt=number)
            attempt = Attempt(host, given, asked, board, previous.id if previous else None)
            self._attempts.append(attempt)
            for text in self._guidance:
                attempt.link.send(protocol.Guide(text))
            changed()
            settlement = (await attempt.complete(limit and limit / 1000)).settlement
            if blames_target(settlement, (way := self.step.way).route.target):
                self.failed_targets.add(way.route.target or "")
                if way.spares:
                    spare = replace(way, route=way.spares[0], spares=way.spares[1:])
                    self.step = replace(self.step, way=spare)
            is_last = number >= given.settings.workers.max_retries
            if is_last or not (settlement and may_be_retried(settlement, attempt.witness)):
                return
            with suppress(TimeoutError):
                wait = min(_FIRST_WAIT_SECONDS * 2**number, _LONGEST_WAIT_SECONDS)
                await asyncio.wait_for(self._cancelled.wait(), wait)
