"""Giving a dispatcher what it needs, from a session or from the command line."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from quire.agent.receipt_writer import ReceiptWriter
from quire.core.commands import Answer
from quire.core.errors import QuireError
from quire.core.events import ApprovalRequested, Listener
from quire.core.process import Launch
from quire.core.text import one_line
from quire.dispatch.channel import PrestartedWorker
from quire.dispatch.context import DispatchContext, ParentPermissions
from quire.dispatch.dispatcher import Dispatcher
from quire.dispatch.nodes.roster import NodePool
from quire.models.keys import every_key
from quire.session.builder import SessionBuilder
from quire.session.config_reloader import ConfigReloader
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.settings.schema import Role, Settings
from quire.workspace.capture import OutputCapture
from quire.workspace.jobs import ending
from quire.workspace.processes import Processes


def session_dispatcher(
    parts: SessionBuilder,
    config_source: ConfigReloader,
    receipt_writer: ReceiptWriter,
    prestarted: PrestartedWorker,
) -> Dispatcher:
    journal, tool_env = parts.journal, parts.tool_env

    def authority() -> ParentPermissions:
        settings, roots = config_source.latest.configuration.settings, tool_env.write_roots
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
        return await parts.inbox.approval(request) if parts.inbox.attended else None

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
        is_yardstick = path in tool_env.contract.reference_files
        return is_outside or is_own or is_yardstick or policy.refusal(path, "write") is not None

    host = DispatchContext(
        *(parts.paths, tool_env.root, tool_env.runner, prestarted),
        *(NodePool(parts.paths, tool_env.root), receipt_writer, parts.events),
        authority=authority,
        approval=approval,
        set_up=set_up,
        is_guarded=is_guarded,
        redact=tool_env.redact,
        has_sandbox=has_sandbox,
        record=journal.record,
        tell=parts.inbox.post,
        covering=parts.finish.job,
        changing=tool_env.watching,
    )
    return Dispatcher(host)


@asynccontextmanager
async def open_dispatcher(
    paths: Paths, root: Path, settings: Settings, api_key: str | None, emit: Listener
) -> AsyncIterator[Dispatcher]:
    """Yield a dispatcher for single runs, with no session and nobody to ask."""
    authority = ParentPermissions(settings, settings.orchestrator, api_key)
    receipt_writer = ReceiptWriter(paths, emit, lambda: every_key(settings.targets, paths, api_key))
    async with aclosing(Processes(root)) as runner:
        prestarted, roster = PrestartedWorker(runner, root), NodePool(paths, root)
        host = DispatchContext(
            paths, root, runner, prestarted, roster, receipt_writer, emit, lambda: authority
        )
        async with aclosing(Dispatcher(host)) as dispatcher:
            yield dispatcher
