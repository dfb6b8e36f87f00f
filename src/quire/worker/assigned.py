"""What a worker with a task has, whether the agent is Quire's or another program."""

from contextlib import AsyncExitStack, aclosing, closing
from pathlib import Path
from typing import TypeVar

from quire.agent.journal import Broadcast, Journal
from quire.agent.services import SessionServices
from quire.agent.tool_environment import ToolEnvironment
from quire.core.commands import Answer
from quire.core.events import ApprovalRequested, Event, Retracted, StepStarted, TextDelta
from quire.dispatch import protocol
from quire.dispatch.lazy import runner_on_node
from quire.dispatch.observer import RunObserver
from quire.ledger.entries import Granted, Known
from quire.ledger.store import SessionStore
from quire.ledger.writer import Ledger
from quire.session.opening import add_extensions
from quire.settings.paths import Paths
from quire.worker.service import Service, output
from quire.workspace.processes import Processes

_E = TypeVar("_E", bound=Known)


class _Reporting(Journal):
    """Sends each entry to the orchestrator, whose copy is the one that is kept and signed."""

    def __init__(self, ledger: Ledger, emit: Broadcast, observer: RunObserver) -> None:
        super().__init__(ledger, emit)
        self._observer = observer

    def record(self, entry: _E) -> _E:
        saved = super().record(entry)
        self._observer.advance(saved)
        output(protocol.Recorded(saved))
        return saved


class AssignedWork(Service):
    def __init__(self, spec: protocol.Spec, digest: str) -> None:
        super().__init__(digest)
        self.spec, self.observer = spec, RunObserver(Path(spec.root))
        self.services: SessionServices

    def obey(self, order: protocol.Order) -> None:
        if isinstance(order, protocol.Decision):
            self.services.inbox.deliver(Answer(order.request, order.allow, order.reason))

    async def assemble(self, stack: AsyncExitStack) -> SessionServices:
        spec, paths, events = self.spec, Paths.from_environment(), Broadcast()
        root = Path(spec.root)
        events.listeners.append(_pass_on)
        runner = await stack.enter_async_context(aclosing(Processes(root)))
        own = SessionStore(Path(spec.folder)).create(root, name=spec.session)
        journal = _Reporting(stack.enter_context(closing(Ledger(own))), events, self.observer)
        roots = None if spec.write_roots is None else list(map(Path, spec.write_roots))
        tool_env = ToolEnvironment(
            *(root, paths, spec.settings, journal, runner, spec.api_key, roots),
            covered=spec.covered,
            project=Path(spec.project),
            on_node=runner_on_node,
        )
        self.services = SessionServices(paths, journal, tool_env, events, attended=True)
        add_extensions(self.services, finds_skills="context" in spec.recipe.tools)
        return self.services

    def inherit(self) -> None:
        """Record the parent's grants and protections."""
        if self.spec.grants:
            self.services.journal.record(Granted(self.spec.grants))
        for protection in self.spec.protected:
            self.services.journal.record(protection)


def _pass_on(event: Event) -> None:
    match event:
        case ApprovalRequested():
            output(protocol.Escalated(event))
        case TextDelta() if event.text:
            output(protocol.Wrote(event.text))
        case Retracted() | StepStarted():
            output(protocol.Wrote())
