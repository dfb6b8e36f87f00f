"""Wiring a dispatcher to a session, or to the command line."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from quire.agent.config import ConfigReloader
from quire.agent.receipt_writer import ReceiptWriter
from quire.agent.services import SessionServices
from quire.agent.toolset import ToolFactory
from quire.core.commands import Answer
from quire.core.effects import Runs
from quire.core.errors import QuireError
from quire.core.events import ApprovalRequested, Listener, warn_once
from quire.core.model import ModelInfo
from quire.core.process import Launch, ignore
from quire.core.text import one_line
from quire.core.tool import Tool
from quire.core.work import ParentSpan
from quire.dispatch.channel import PrestartedWorker
from quire.dispatch.context import DispatchContext, ParentPermissions
from quire.dispatch.dispatcher import Dispatcher
from quire.dispatch.nodes import NodePool
from quire.dispatch.protocol import RemoteSetup, Spec
from quire.extensions.entry_points import load_packaged_tools
from quire.models.keys import known_keys
from quire.session.toolset import built_in_tools, tool_capabilities
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.settings.project_ids import ProjectRegistry
from quire.settings.schema import ModelRole, Settings
from quire.workspace.capture import OutputCapture
from quire.workspace.jobs import describe_exit
from quire.workspace.processes import Processes


def session_dispatcher(
    services: SessionServices,
    config_source: ConfigReloader,
    prestarted: PrestartedWorker,
) -> Dispatcher:
    """Return a dispatcher whose workers act within a session's permissions and record."""
    assert services.receipt_writer
    journal = services.journal
    tool_env = services.tool_env

    def permissions() -> ParentPermissions:
        settings = config_source.latest.settings
        settings = replace(settings, autonomy=services.imposed_autonomy or settings.autonomy)
        roots = tool_env.write_roots
        return ParentPermissions(
            settings=settings,
            route=ModelRole(*config_source.latest.route, settings.orchestrator.thinking_level),
            api_key=config_source.api_key,
            key_target=config_source.latest.model.info.target,
            grants=tuple(tool_env.grants),
            protected=tuple(journal.view.protected.values()),
            write_roots=None if roots is None else tuple(map(str, roots)),
            spent_usd=journal.spent.cost_usd or 0,
            session=journal.ledger.header.id,
            run=journal.view.last_run,
        )

    async def ask_approval(request: ApprovalRequested) -> Answer | None:
        return await services.inbox.approval(request) if services.inbox.attended else None

    async def run_setup(command: str, folder: Path) -> None:
        output = OutputCapture()
        effects = [Runs(command, str(folder))]
        async with tool_env.open_call(effects, unsandboxed=False, write_roots=[folder]) as call_env:
            status = await call_env.runner.run(Launch(("bash", "-c", command), folder), output)
        if status:
            tail = one_line(tool_env.redact(output.text)[-600:], 600) or "it printed nothing."
            raise QuireError(f"the set-up failed ({describe_exit(status)}): {tail}")

    async def has_sandbox() -> bool:
        await tool_env.sandbox.choose_backend()
        return tool_env.sandbox.backend is not None

    def is_guarded(path: Path) -> bool:
        roots = tool_env.write_roots
        policy = tool_env.safety_rules.paths.with_protected(tool_env.protected_from(()))
        is_outside = roots is not None and not any(map(path.is_relative_to, roots))
        is_own = path.is_relative_to(tool_env.root / PROJECT_FOLDER)
        is_reference = path in tool_env.contract.reference_files
        return is_outside or is_own or is_reference or policy.refusal(path, "write") is not None

    @asynccontextmanager
    async def track_changes() -> AsyncIterator[ParentSpan]:
        async with tool_env.recorder.span() as span:
            yield span.as_parent

    context = DispatchContext(
        paths=services.paths,
        root=services.root,
        runner=tool_env.runner,
        prestarted=prestarted,
        pool=NodePool(services.paths, services.root),
        receipt_writer=services.receipt_writer,
        emit=services.events,
        tools=tool_capabilities(warn_once(services.events)),
        command_tools=_command_tools(),
        remote_setup=partial(_remote_setup, services.paths, warn_once(services.events)),
        permissions=permissions,
        ask_approval=ask_approval,
        run_setup=run_setup,
        is_guarded=is_guarded,
        fetch_scope=services.fetch_scope,
        redact=tool_env.redact,
        has_sandbox=has_sandbox,
        record=journal.record,
        notify_model=services.inbox.post,
        track_changes=track_changes,
        record_changes=lambda paths: tool_env.recorder.span(paths),
    )
    dispatcher = Dispatcher(context)
    journal.on_limits_changed = dispatcher.pass_on_limits
    return dispatcher


@asynccontextmanager
async def open_dispatcher(
    paths: Paths, root: Path, settings: Settings, api_key: str | None, emit: Listener
) -> AsyncIterator[Dispatcher]:
    """Yield a dispatcher for single runs, with no session and nobody to ask."""
    ProjectRegistry(paths.state).register(root)
    permissions = ParentPermissions(settings, settings.orchestrator, api_key)
    receipt_writer = ReceiptWriter(
        paths, emit, lambda: known_keys(settings.targets, paths, api_key)
    )
    async with aclosing(Processes(root)) as runner:
        context = DispatchContext(
            paths=paths,
            root=root,
            runner=runner,
            prestarted=PrestartedWorker(runner, root),
            pool=NodePool(paths, root),
            receipt_writer=receipt_writer,
            emit=emit,
            permissions=lambda: permissions,
            tools=tool_capabilities(warn_once(emit)),
            command_tools=_command_tools(),
            remote_setup=partial(_remote_setup, paths, warn_once(emit)),
        )
        async with aclosing(Dispatcher(context)) as dispatcher:
            yield dispatcher


def _remote_setup(
    paths: Paths, warn: Callable[[str], object], spec: Spec, model: ModelInfo
) -> RemoteSetup:
    from quire.session.remote_setup import remote_setup

    return remote_setup(paths, spec, model, warn)


def _command_tools() -> frozenset[str]:
    tools: list[Tool | ToolFactory] = [*load_packaged_tools(ignore), *built_in_tools().values()]
    return frozenset(tool.name for tool in tools if tool.kind == "execute")
