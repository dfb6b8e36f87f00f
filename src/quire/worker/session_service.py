"""The base of the workers that have a task, and so a session."""

import os
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing, closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from quire.agent.journal import Broadcast, Journal
from quire.agent.services import SessionServices
from quire.agent.tool_environment import ToolEnvironment
from quire.core.commands import Answer
from quire.core.errors import QuireError
from quire.core.events import ApprovalRequested, Event, Notice, Retracted, StepStarted, TextDelta
from quire.dispatch import protocol
from quire.dispatch.allocation import TRANSPORT_VARIABLE, Allocation
from quire.dispatch.contracts import RunObserver, judge_answer
from quire.dispatch.lazy import runner_on_node
from quire.ledger.entries import Granted, KnownEntry
from quire.ledger.store import SessionStore
from quire.ledger.writer import Ledger
from quire.session.opening import add_extensions
from quire.settings.paths import Paths
from quire.worker.remote_session import RemoteSession
from quire.worker.service import Service, send_output, write
from quire.workspace.processes import Processes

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
        self.allocation: Allocation | None = None
        self.remote = spec.remote and RemoteSession(spec, partial(write, sys.stdout.buffer))
        self.spec = self.remote.spec if self.remote else spec
        self.send = self.remote.send if self.remote else send_output
        self.observer = RunObserver(Path(self.spec.root))
        self.services: SessionServices
        self._autonomy = self.spec.settings.autonomy
        self._restrictions: list[protocol.Restrict] = []
        self._is_working = False

    def handle_order(self, order: protocol.Order) -> None:
        if isinstance(order, protocol.Decision):
            self.services.inbox.deliver(Answer(order.request, order.allow, order.reason))
        elif isinstance(order, protocol.Restrict):
            self._restrictions.append(self.remote.inward(order) if self.remote else order)
            self._obey_restrictions()

    def _obey_restrictions(self) -> None:
        """Apply those that have come, unless the run has yet to begin or is over."""
        while self._restrictions and self._is_working and not self.observer.closed:
            order = self._restrictions.pop(0)
            self.services.inherit_fetch_scope(order.fetch_scope)
            for protection in order.protected:
                self.services.journal.record(protection)
            if order.autonomy != self._autonomy:
                self._autonomy = order.autonomy
                self.services.impose_autonomy(order.autonomy)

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
            tool_env.job = job = await stack.enter_async_context(open_job(root, runner, scope))
            self.allocation = job.allocation if job else None
        self.services = SessionServices(paths, journal, tool_env, events, attended=True)
        self.services.inherit_fetch_scope(spec.fetch_scope)
        add_extensions(self.services, finds_skills="context" in spec.recipe.tools)
        return self.services

    def record_inherited(self) -> None:
        """Record the parent's grants and protections, and follow its restrictions from now on."""
        if self.spec.grants:
            self.services.journal.record(Granted(self.spec.grants))
        for protection in self.spec.protected:
            self.services.journal.record(protection)
        self._is_working = True
        self._obey_restrictions()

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
