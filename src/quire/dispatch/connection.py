"""The orchestrator's connection to one worker process, on this machine or on a node."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from pathlib import Path

from quire.core.errors import QuireError, describe_error
from quire.core.process import Runner, Sink
from quire.core.text import one_line
from quire.core.version import VERSION
from quire.core.work import Attestation, WorkerOutcome
from quire.dispatch import protocol
from quire.dispatch.channel import ProcessChannel
from quire.dispatch.site_limits import room_for_job
from quire.dispatch.slots import noting_job
from quire.dispatch.transports import WorkerExit, open_transport
from quire.dispatch.workdir import worker_script
from quire.settings.paths import Paths
from quire.settings.schema import Fleet, Node
from quire.workspace import reaper
from quire.workspace.capture import OutputCapture
from quire.workspace.jobs import describe_exit

STALL_SECONDS = 15
GRACE_SECONDS = 5
_REAP_SECONDS = reaper.GRACE_SECONDS + 1
"""The time within which a dead worker's commands are killed."""

FrameHandler = Callable[[protocol.Output | protocol.Post | protocol.Placed], None]


class WorkerConnection:
    """Admits one worker, passes on its frames, and stops it if it stalls or takes too long."""

    def __init__(
        self,
        opening: protocol.Opening,
        on_frame: FrameHandler,
        connect: Callable[[], ProcessChannel],
    ) -> None:
        self.attestation: Attestation | None = None
        self.cause: tuple[WorkerOutcome, str] | None = None
        """Why the worker was ended from outside."""
        self.refusal: str | None = None
        """Why the worker said that it cannot start."""
        self.job: str | None = None
        self.is_queued = False
        """Whether it waits in a scheduler's queue, where no time limit runs."""
        self.stderr = OutputCapture()
        self.opening = opening
        """It may be replaced until `run`."""
        self._on_frame = on_frame
        self._connect = connect
        self._first_line = b""
        self._unsent: list[bytes] = []
        self._channel: ProcessChannel | None = None
        self._banner_length = 0
        self._stall_seconds: float = STALL_SECONDS
        self._heard_at = time.monotonic()
        self._kill_at = float("inf")
        self._was_suspended = False
        self._attested_at = 0.0

    @property
    def stderr_tail(self) -> str:
        """The end of standard error, without any login banner from before the attestation."""
        lines = self._own_errors(self.stderr.text[self._banner_length :]).splitlines()
        return one_line(" ".join(list(filter(str.strip, lines))[-2:]), 400)

    def _own_errors(self, stderr: str) -> str:
        return stderr

    def send(self, order: protocol.Order) -> None:
        self._unsent.append(protocol.encode_frame(order))
        self._flush()

    def stop(self, outcome: WorkerOutcome, why: str, grace: float = GRACE_SECONDS) -> None:
        """Ask the worker to end, and kill it with all that it started if it does not."""
        self.cause = self.cause or (outcome, why)
        self._kill_at = min(self._kill_at, time.monotonic() + (0 if self.is_queued else grace))
        self.send(protocol.Stop())

    async def run(self, seconds: float | None) -> int | None:
        """Run the worker for at most `seconds`, and return its exit status.

        The status is None if the process was killed or could not be started.
        """
        self._first_line = protocol.encode_frame(self.opening)
        self._unsent.insert(0, self._first_line)
        self._channel = channel = self._connect()
        channel.out = self._output_sink()
        channel.err = protocol.FrameReader(
            protocol.Control, self._on_control, self.stderr, protocol.CONTROL
        )
        self._heard_at = time.monotonic()
        status = None
        self._flush()
        async with aclosing(channel):
            try:
                await self._watch(channel.running, seconds)
                status = channel.running.result() if channel.running.done() else None
            except OSError as error:
                self.cause = "spawn_failed", describe_error(error)
            finally:
                self._channel = None
                await self._clean_up(status)
        return status

    def _output_sink(self) -> Sink:
        return protocol.FrameReader(protocol.Output, self._on_output)

    async def _clean_up(self, status: int | None) -> None:
        """End whatever closing the channel will not. On this machine there is nothing."""

    @property
    def _silence_limit(self) -> float:
        return self._stall_seconds if self.attestation else protocol.START_SECONDS

    async def _watch(self, running: asyncio.Task[int], seconds: float | None) -> None:
        started = polled = time.monotonic()
        wall_time = time.time()  # the monotonic clock stands still while a laptop sleeps
        while not running.done() and polled < self._kill_at:
            await asyncio.wait([running], timeout=0.2)
            now = time.monotonic()
            earlier, wall_time = wall_time, time.time()
            gap = max(now - polled, wall_time - earlier)
            if self.is_queued:
                started = self._heard_at = now
            elif gap > GRACE_SECONDS:  # it is the orchestrator that was not running
                self._heard_at = now
            self._was_suspended |= gap > self._stall_seconds - 2 * protocol.HEARTBEAT_SECONDS
            polled = now
            if now - self._heard_at > self._silence_limit:
                self.stop(
                    "stalled", f"the worker was silent for {self._silence_limit:g} s", grace=0
                )
            elif seconds and now - started > seconds and not self.cause:
                self.stop("timed_out", f"it was stopped after {seconds:g} s")

    def _flush(self) -> None:
        while self._channel and self._unsent and not self.is_queued:
            self._channel.write(self._unsent.pop(0))

    def _on_output(self, frame: protocol.Output) -> None:
        if self.attestation:
            self._on_frame(frame)

    def _on_control(self, frame: protocol.Control) -> None:
        self._heard_at = time.monotonic()
        if isinstance(frame, protocol.Announce) and not (self.attestation or self.cause):
            self._admit(frame.attestation)
        elif isinstance(frame, protocol.CannotStart):
            self.refusal = one_line(frame.reason, 1_000)
        elif isinstance(frame, protocol.Post) and self.attestation:
            self._on_frame(frame)

    def _admit(self, attestation: Attestation) -> None:
        """Let the worker begin if its attestation matches what was asked, and else stop it."""
        opening = self.opening
        version = attestation.quire_version
        matches = {
            f"version of Quire, {one_line(version, 40)}": version == VERSION,
            "protocol": attestation.protocol_version == protocol.VERSION,
            "spec": attestation.spec_digest == protocol.digest_of(self._first_line),
        }
        if isinstance(opening, protocol.Spec):
            route = opening.settings.orchestrator
            matches |= {
                "target": attestation.target_id == route.target,
                "model": route.model in (None, attestation.wire_model_id)
                or route.target == "embedded",
                "tools": set(attestation.tools) <= set(opening.recipe.tools),
            }
        if wrong := [name for name, holds in matches.items() if not holds]:
            self.stop("spawn_failed", f"the worker attested another {wrong[0]}", grace=0)
        else:
            self.attestation = attestation
            self._attested_at = time.time()
            self._banner_length = len(self.stderr.text)
            self.send(protocol.Admit())


class NodeConnection(WorkerConnection):
    """A connection to a worker on a node, which can be out of reach and yet alive.

    The worker lives on a lease: each heartbeat is answered with permission to go on for a while
    from when it was sent. So the orchestrator knows by when a worker that it no longer answers is
    dead, and `run` does not return while the worker or one of its commands may still be writing.
    """

    def __init__(
        self,
        opening: protocol.Opening,
        on_frame: FrameHandler,
        node: Node,
        *,
        fleet: Fleet,
        paths: Paths,
        runner: Runner,
    ) -> None:
        """Raise `UsageError` if the node has no usable transport."""
        self.transport = open_transport(node, Path(opening.root), runner)
        launch = self.transport.launch(worker_script(node, paths))
        super().__init__(opening, on_frame, partial(ProcessChannel, runner, launch))
        self._paths = paths
        self.is_queued = self.transport.scheduler is not None
        self._stall_seconds = fleet.silence_ms / 1000

    async def run(self, seconds: float | None) -> int | None:
        name = self.transport.job_name
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(room_for_job(self.transport, name))
            except QuireError as error:
                self.refusal = str(error)
                return None
            await stack.enter_async_context(noting_job(self._paths, self.transport.node.id, name))
            return await super().run(seconds)

    def _own_errors(self, stderr: str) -> str:
        return self.transport.script_errors(stderr)

    def _on_control(self, frame: protocol.Control) -> None:
        if isinstance(frame, protocol.Announce | protocol.Heartbeat):
            is_starting = isinstance(frame, protocol.Heartbeat) and not self.attestation
            lease = protocol.START_SECONDS if is_starting else self._stall_seconds
            self._renew(frame.at, lease)
        elif isinstance(frame, protocol.Placed) and self.is_queued:
            self.is_queued = False
            self.job = self.transport.find_job(frame, self.stderr.text)
            self._flush()
            self._on_frame(frame)
        super()._on_control(frame)

    def _renew(self, at: float, lease: float) -> None:
        self.send(protocol.Renew(at + lease))

    async def _clean_up(self, status: int | None) -> None:
        lease_end = self._heard_at + self._stall_seconds
        stderr = self.stderr.text
        self.job = self.job or self.transport.find_job(None, stderr)
        if self.refusal and self.refusal.endswith(":"):  # its details have only now all arrived
            self.refusal += f" {self.stderr_tail}"
        explained = self.transport.explain_exit(stderr)
        if status == protocol.DONE and not explained:
            return
        if not (self.cause or self.refusal or status is None):
            self.cause = explained or self._infer_cause(status)
        group = self.attestation.process_group_id if self.attestation else None
        age = time.time() - self._attested_at if self.attestation else 0
        is_dead = await self.transport.cancel(WorkerExit(status, stderr, group, self.job, age))
        if self.attestation:
            lease_left = 0 if is_dead else max(0, lease_end - time.monotonic())
            await asyncio.sleep(lease_left + _REAP_SECONDS)

    def _infer_cause(self, status: int) -> tuple[WorkerOutcome, str]:
        """Return why a worker ended when neither it nor its transport has said."""
        if self._was_suspended and self.attestation:
            return "preempted", "its lease ran out while Quire was suspended"
        is_cut_off = self.transport.is_disconnect(status)
        how = "the connection failed" if is_cut_off else f"it ended ({describe_exit(status)})"
        outcome: WorkerOutcome = "stalled" if self.attestation else "spawn_failed"
        return outcome, f"{how}: {self.stderr_tail}".rstrip(": ")


class RelayConnection(NodeConnection):
    """A connection to a worker in a node's copy, which also carries requests and images.

    On a slow line a heartbeat may wait behind those. So any output counts as a sign of life, and
    a lease runs from the time that the worker's clock must show by now.
    """

    _clock_lead = float("-inf")

    def _renew(self, at: float, lease: float) -> None:
        now = time.monotonic()
        self._clock_lead = max(self._clock_lead, at - now)
        super()._renew(now + self._clock_lead, lease)

    def _output_sink(self) -> Sink:
        read = super()._output_sink()

        def on_output(chunk: bytes) -> None:
            now = time.monotonic()
            if self.attestation and now - self._heard_at > protocol.HEARTBEAT_SECONDS:
                self._heard_at = now
                self._renew(now + self._clock_lead, self._stall_seconds)
            read(chunk)

        return on_output
