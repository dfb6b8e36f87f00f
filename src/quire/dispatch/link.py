"""One worker process, from its start to its end, as the orchestrator sees it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing

from quire.core.errors import explain
from quire.core.text import one_line
from quire.core.version import VERSION
from quire.core.work import Attestation, WorkerOutcome
from quire.dispatch import protocol
from quire.dispatch.channel import ProcessChannel
from quire.workspace.capture import OutputCapture

STALL_SECONDS = 15
GRACE_SECONDS = 5

Hearer = Callable[[protocol.Output | protocol.Post | protocol.Placed], None]


class WorkerConnection:
    """`hear` gets all that an admitted worker says. `cause` is why it was ended from outside.

    No clock runs while it `is_queued`. It `was_deserted` if the orchestrator was long suspended.
    """

    def __init__(
        self, opening: protocol.Opening, hear: Hearer, connect: Callable[[], ProcessChannel]
    ) -> None:
        self.attestation: Attestation | None = None
        self.cause: tuple[WorkerOutcome, str] | None = None
        self.refusal: str | None = None
        self.slurm_job: str | None = None
        self.is_queued = self.was_deserted = False
        self._noise = 0
        self.errors = OutputCapture()
        self._opening, self._hear, self._connect = opening, hear, connect
        self._first_line = protocol.line_of(opening)
        self._unsent = [self._first_line]
        self._channel: ProcessChannel | None = None
        self._stall_seconds: float = STALL_SECONDS
        self._heard_at = time.monotonic()
        self._kill_at = float("inf")

    @property
    def last_words(self) -> str:
        """What came before the attestation, such as a login banner, is left out."""
        lines = self.errors.text[self._noise :].splitlines()
        return one_line(" ".join(list(filter(str.strip, lines))[-2:]), 400)

    def send(self, order: protocol.Order) -> None:
        self._unsent.append(protocol.line_of(order))
        self._flush()

    def stop(self, outcome: WorkerOutcome, why: str, grace: float = GRACE_SECONDS) -> None:
        """Ask the worker to end, and kill it with all that it started if it does not."""
        self.cause = self.cause or (outcome, why)
        self._kill_at = min(self._kill_at, time.monotonic() + (0 if self.is_queued else grace))
        self.send(protocol.Stop())

    async def run(self, seconds: float | None) -> int | None:
        """Return the exit status, or None if the process was killed or could not be started."""
        self._channel = channel = self._connect()
        channel.out = protocol.FrameReader(protocol.Output, self._output)
        channel.err = protocol.FrameReader(
            protocol.Control, self._control, self.errors, protocol.CONTROL
        )
        self._heard_at, status = time.monotonic(), None
        self._flush()
        async with aclosing(channel):
            try:
                await self._watch(channel.running, seconds)
                status = channel.running.result() if channel.running.done() else None
            except OSError as error:
                self.cause = "spawn_failed", explain(error)
            finally:
                self._channel = None
                await self._see_off(status)
        return status

    async def _see_off(self, status: int | None) -> None:
        """See to what closing the channel will not end. On this machine, there is nothing."""

    @property
    def _patience(self) -> float:
        return self._stall_seconds if self.attestation else protocol.START_SECONDS

    async def _watch(self, running: asyncio.Task[int], seconds: float | None) -> None:
        started = looked = time.monotonic()
        while not running.done() and looked < self._kill_at:
            await asyncio.wait([running], timeout=0.2)
            now = time.monotonic()
            if self.is_queued:
                started = self._heard_at = now
            elif now - looked > GRACE_SECONDS:  # it is the orchestrator that was not running
                self._heard_at = now
            self.was_deserted |= now - looked > self._stall_seconds - 2 * protocol.HEARTBEAT_SECONDS
            looked = now
            if now - self._heard_at > self._patience:
                self.stop("stalled", f"the worker was silent for {self._patience:g} s", grace=0)
            elif seconds and now - started > seconds and not self.cause:
                self.stop("timed_out", f"it was stopped after {seconds:g} s")

    def _flush(self) -> None:
        while self._channel and self._unsent and not self.is_queued:
            self._channel.write(self._unsent.pop(0))

    def _output(self, frame: protocol.Output) -> None:
        if self.attestation:
            self._hear(frame)

    def _control(self, frame: protocol.Control) -> None:
        self._heard_at = time.monotonic()
        if isinstance(frame, protocol.Announce) and not (self.attestation or self.cause):
            self._admit(frame.attestation)
        elif isinstance(frame, protocol.CannotStart):
            self.refusal = one_line(frame.reason, 1_000)
        elif isinstance(frame, protocol.Post) and self.attestation:
            self._hear(frame)

    def _admit(self, said: Attestation) -> None:
        opening = self._opening
        agrees = {
            f"version of Quire, {one_line(said.quire_version, 40)}": said.quire_version == VERSION,
            "protocol": said.protocol_version == protocol.VERSION,
            "spec": said.spec_digest == protocol.digest_of(self._first_line),
        }
        if isinstance(opening, protocol.Spec):
            route = opening.settings.orchestrator
            agrees |= {
                "target": said.target_id == route.target,
                "model": route.model in (None, said.wire_model_id) or route.target == "embedded",
                "tools": set(said.tools) <= set(opening.recipe.tools),
            }
        if wrong := [name for name, holds in agrees.items() if not holds]:
            self.stop("spawn_failed", f"the worker attested another {wrong[0]}", grace=0)
        else:
            self.attestation, self._noise = said, len(self.errors.text)
            self.send(protocol.Admit())
