"""Giving a dispatcher what it needs, from a session or from the command line."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from quire.agent.config import ConfigReloader
from quire.agent.receipt_writer import ReceiptWriter
from quire.agent.services import SessionServices
from quire.core.commands import Answer
from quire.core.errors import QuireError
from quire.core.events import ApprovalRequested, Listener, warning_once
from quire.core.process import Launch
from quire.core.text import one_line
from quire.dispatch.channel import PrestartedWorker
from quire.dispatch.context import DispatchContext, ParentPermissions
from quire.dispatch.dispatcher import Dispatcher
from quire.dispatch.nodes import NodePool
from quire.models.keys import every_key
from quire.session.toolset import tool_capabilities
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.settings.schema import Role, Settings
from quire.workspace.capture import OutputCapture
from quire.workspace.jobs import ending
from quire.workspace.processes import Processes


def session_dispatcher(
    services: SessionServices,
    config_source: ConfigReloader,
    prestarted: PrestartedWorker,
) -> Dispatcher:
    """Return a dispatcher whose workers act within a session's permissions and record."""
    assert services.receipt_writer
    journal, tool_env = services.journal, services.tool_env

    def authority() -> ParentPermissions:
        settings, roots = config_source.latest.settings, tool_env.write_roots
        return ParentPermissions(
            settings=settings,
            route=Role(*config_source.latest.route, settings.orchestrator.thinking_level),
            api_key=config_source.api_key,
            key_target=config_source.latest.model.info.target,
            grants=tuple(journal.view.grants | tool_env.safety_rules.grants),
            protected=tuple(journal.view.protected.values()),
            write_roots=None if roots is None else tuple(map(str, roots)),
            spent_usd=journal.spent.cost_usd or 0,
            session=journal.ledger.header.id,
            run=journal.view.last_run,
        )

    async def approval(request: ApprovalRequested) -> Answer | None:
        return await services.inbox.approval(request) if services.inbox.attended else None

    async def set_up(command: str, folder: Path) -> None:
        output, runner = OutputCapture(), await tool_env.confined_to(folder)
        if status := await runner.run(Launch(("bash", "-c", command), folder), output):
            said = one_line(tool_env.redact(output.text)[-600:], 600) or "it printed nothing."
            raise QuireError(f"the set-up failed ({ending(status)}): {said}")

    async def has_sandbox() -> bool:
        await tool_env.sandbox.choose()
        return tool_env.sandbox.backend is not None

    def is_guarded(path: Path) -> bool:
        roots = tool_env.write_roots
        policy = tool_env.safety_rules.paths.protecting(tool_env.protected_from(()))
        is_outside = roots is not None and not any(map(path.is_relative_to, roots))
        is_own = path.is_relative_to(tool_env.root / PROJECT_FOLDER)
        is_reference = path in tool_env.contract.reference_files
        return is_outside or is_own or is_reference or policy.refusal(path, "write") is not None

    context = DispatchContext(
        paths=services.paths,
        root=services.root,
        runner=tool_env.runner,
        prestarted=prestarted,
        roster=NodePool(services.paths, services.root),
        receipt_writer=services.receipt_writer,
        emit=services.events,
        tools=tool_capabilities(warning_once(services.events)),
        authority=authority,
        approval=approval,
        set_up=set_up,
        is_guarded=is_guarded,
        redact=tool_env.redact,
        has_sandbox=has_sandbox,
        record=journal.record,
        tell=services.inbox.post,
        covering=services.verification.job,
        changing=tool_env.recording,
    )
    return Dispatcher(context)


@asynccontextmanager
async def open_dispatcher(
    paths: Paths, root: Path, settings: Settings, api_key: str | None, emit: Listener
) -> AsyncIterator[Dispatcher]:
    """Yield a dispatcher for single runs, with no session and nobody to ask."""
    authority = ParentPermissions(settings, settings.orchestrator, api_key)
    receipt_writer = ReceiptWriter(paths, emit, lambda: every_key(settings.targets, paths, api_key))
    async with aclosing(Processes(root)) as runner:
        prestarted, roster = PrestartedWorker(runner, root), NodePool(paths, root)
        context = DispatchContext(
            paths,
            root,
            runner,
            prestarted,
            roster,
            receipt_writer,
            emit,
            lambda: authority,
            tool_capabilities(warning_once(emit)),
        )
        async with aclosing(Dispatcher(context)) as dispatcher:
            yield dispatcher
