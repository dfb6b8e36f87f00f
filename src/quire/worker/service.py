"""The bases of worker processes: the handshake, the heartbeat and orders from the parent."""

import asyncio
import os
import signal
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from quire.agent.journal import Broadcast, Journal
from quire.agent.services import SessionServices
from quire.agent.tool_environment import ToolEnvironment
from quire.core.commands import Answer
from quire.core.errors import QuireError
from quire.core.events import ApprovalRequested, Event, Notice, Retracted, StepStarted, TextDelta
from quire.core.version import VERSION
from quire.core.work import Attestation
from quire.dispatch import protocol
from quire.dispatch.allocation import TRANSPORT_VARIABLE
from quire.dispatch.contracts import RunObserver, judge_answer
from quire.dispatch.lazy import runner_on_node
from quire.ledger.entries import Granted, KnownEntry
from quire.ledger.store import SessionStore
from quire.ledger.writer import Ledger
from quire.session.opening import add_extensions
from quire.settings.paths import Paths
from quire.worker.remote_session import RemoteSession
from quire.workspace.processes import Processes


class Service(ABC):
    """A worker process, which does its `work` while it sends heartbeats and takes orders."""

    def __init__(self, digest: str) -> None:
        self._digest = digest
        self._admitted = asyncio.Event()

    @abstractmethod
    async def work(self) -> None: ...

    def handle_order(self, order: protocol.Order) -> None:  # noqa: B027
        """Handle an order that only this kind of worker knows."""

    async def run(self, orders: asyncio.StreamReader) -> None:
        working = asyncio.create_task(self.work())
        reading = asyncio.create_task(self._read_orders(orders, working))
        heartbeats = asyncio.create_task(_send_heartbeats())
        await asyncio.wait([working])
        reading.cancel()
        heartbeats.cancel()
        if not working.cancelled():
            working.result()

    async def attest(self, **more: Any) -> None:
        """Send this worker's attestation, and wait until the orchestrator accepts it."""
        attestation = Attestation(
            protocol_version=protocol.VERSION,
            pid=os.getpid(),
            process_group_id=os.getpgrp(),
            host=os.uname().nodename,
            spec_digest=self._digest,
            cpus=os.cpu_count(),
            quire_version=VERSION,
            **more,
        )
        send_control(protocol.Announce(attestation, time.monotonic()))
        await self._admitted.wait()

    async def _read_orders(self, orders: asyncio.StreamReader, working: asyncio.Task[None]) -> None:
        def on_order(order: protocol.Order) -> None:
            match order:
                case protocol.Renew():
                    set_lease_timer(order.until - time.monotonic())
                case protocol.Admit():
                    self._admitted.set()
                case protocol.Stop() if not working.cancelling():
                    working.cancel()
                case _:
                    self.handle_order(order)

        reader = protocol.FrameReader(protocol.Order, on_order)
        while chunk := await orders.read(1 << 16):
            reader(chunk)
        on_order(protocol.Stop())


def set_lease_timer(seconds: float) -> None:
    """Have the kernel kill this process after `seconds`, so that even a hung one dies.

    Its reaper then ends its commands.
    """
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-3))


def send_output(frame: protocol.Output) -> None:
    write(sys.stdout.buffer, protocol.encode_frame(frame))


def send_control(frame: protocol.Control) -> None:
    write(sys.stderr.buffer, protocol.CONTROL + protocol.encode_frame(frame))


def write(stream: BinaryIO, line: bytes) -> None:
    with suppress(OSError):  # the orchestrator has gone, and the input is about to close
        stream.write(line)
        stream.flush()


async def _send_heartbeats() -> None:
    while True:
        await asyncio.sleep(protocol.HEARTBEAT_SECONDS)
        send_control(protocol.Heartbeat(time.monotonic()))


_E = TypeVar("_E", bound=KnownEntry)


class _ReportingJournal(Journal):
    """A journal that sends each entry to the orchestrator, whose copy is signed."""

    def __init__(
        self,
        ledger: Ledger,
        emit: Broadcast,
        observer: RunObserver,
        send: Callable[[protocol.Output], None],
    ) -> None:
        super().__init__(ledger, emit)
        self._observer = observer
        self._send = send

    def record(self, entry: _E) -> _E:
        saved = super().record(entry)
        self._observer.advance(saved)
        self._send(protocol.Recorded(saved))
        return saved


class SessionService(Service):
    """The base of workers with a task, whether the agent is Quire or another program."""

    def __init__(self, spec: protocol.Spec, digest: str) -> None:
        super().__init__(digest)
        self.remote = spec.remote and RemoteSession(spec, partial(write, sys.stdout.buffer))
        self.spec = self.remote.spec if self.remote else spec
        self.send = self.remote.send if self.remote else send_output
        self.observer = RunObserver(Path(self.spec.root))
        self.services: SessionServices

    def handle_order(self, order: protocol.Order) -> None:
        if isinstance(order, protocol.Decision):
            self.services.inbox.deliver(Answer(order.request, order.allow, order.reason))

    async def open_services(self, stack: AsyncExitStack) -> SessionServices:
        spec = self.spec
        paths = self.remote.paths if self.remote else Paths.from_environment()
        if self.remote:
            await stack.enter_async_context(self.remote.set_up())
        events = Broadcast()
        root = Path(spec.root)
        events.listeners.append(self._forward_event)
        runner = await stack.enter_async_context(aclosing(Processes(root)))
        own = SessionStore(Path(spec.folder)).create(root, name=spec.session)
        journal = _ReportingJournal(
            stack.enter_context(closing(Ledger(own))), events, self.observer, self.send
        )
        roots = None if spec.write_roots is None else list(map(Path, spec.write_roots))
        tool_env = ToolEnvironment(
            root,
            paths,
            spec.settings,
            journal,
            runner,
            api_key=spec.api_key,
            write_roots=roots,
            parent=spec.parent,
            project=Path(spec.project),
            on_node=runner_on_node,
        )
        if TRANSPORT_VARIABLE in os.environ:
            from quire.worker.steps.broker import WorkerScope, open_job

            undo = spec.settings.undo
            scope = WorkerScope(
                paths, tool_env.project, undo, spec.session, lambda: tool_env.span.as_parent
            )
            tool_env.job = await stack.enter_async_context(open_job(root, runner, scope))
        self.services = SessionServices(paths, journal, tool_env, events, attended=True)
        add_extensions(self.services, finds_skills="context" in spec.recipe.tools)
        return self.services

    def record_inherited(self) -> None:
        """Record the parent's grants and protections."""
        if self.spec.grants:
            self.services.journal.record(Granted(self.spec.grants))
        for protection in self.spec.protected:
            self.services.journal.record(protection)

    async def send_answer(self, answer: str) -> None:
        """Send the answer of a run that has closed, and what only a node's copy can tell of it."""
        self.send(protocol.Answered(answer))
        if not self.remote:
            return
        from quire.dispatch.source_files import files_by_content

        observer = self.observer
        judged = judge_answer(self.spec.recipe.result_contract, answer, observer)
        reports = self.remote.reports(observer.written_by_tools)
        files = None
        if observer.final_checks and observer.closed and observer.closed.tree:
            with suppress(QuireError, OSError):  # then its checks will not count
                files = await files_by_content(self.services.tool_env.store, observer.closed.tree)
        self.send(protocol.Appraised(judged.fault, judged.quality, files, reports))

    def _forward_event(self, event: Event) -> None:
        match event:
            case ApprovalRequested():
                self.send(protocol.Escalated(event))
            case TextDelta() if event.text:
                self.send(protocol.ReplyDelta(event.text))
            case Retracted() | StepStarted():
                self.send(protocol.ReplyDelta())
            case Notice(level="warning", topic=None) if self.remote:
                self.send(protocol.Warned(event.text))
