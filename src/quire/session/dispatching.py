"""Giving a crew what it needs, from a session or from the command line."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from quire.agent.receipt_writer import Notary
from quire.core.commands import Answer
from quire.core.errors import QuireError
from quire.core.events import ApprovalRequested, Listener
from quire.core.process import Launch
from quire.core.text import one_line
from quire.dispatch.channel import Standby
from quire.dispatch.context import Authority, Host
from quire.dispatch.dispatcher import Crew
from quire.dispatch.nodes.roster import Roster
from quire.models.keys import every_key
from quire.session.builder import Parts
from quire.session.config_reloader import LiveSetups
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.settings.schema import Role, Settings
from quire.workspace.capture import Capture
from quire.workspace.jobs import ending
from quire.workspace.processes import Processes


def session_crew(parts: Parts, setups: LiveSetups, notary: Notary, standby: Standby) -> Crew:
    journal, workbench = parts.journal, parts.workbench

    def authority() -> Authority:
        settings, roots = setups.latest.configuration.settings, workbench.write_roots
        return Authority(
            settings=settings,
            route=Role(*setups.latest.route, settings.orchestrator.thinking_level),
            api_key=setups.api_key,
            key_target=setups.latest.model.info.target,
            grants=tuple(journal.view.grants | workbench.rulebook.grants),
            protected=tuple(journal.view.protected.values()),
            write_roots=None if roots is None else tuple(map(str, roots)),
            spent_usd=journal.spent.cost_usd or 0,
            session=journal.ledger.header.id,
            run=journal.view.last_run,
        )

    async def approval(request: ApprovalRequested) -> Answer | None:
        return await parts.inbox.approval(request) if parts.inbox.attended else None

    async def set_up(command: str, folder: Path) -> None:
        output, runner = Capture(), await workbench.confined_to(folder)
        if status := await runner.run(Launch(("bash", "-c", command), folder), output):
            said = one_line(workbench.struck(output.text)[-600:], 600) or "it printed nothing."
            raise QuireError(f"the set-up failed ({ending(status)}): {said}")

    async def has_sandbox() -> bool:
        await workbench.sandbox.choose()
        return workbench.sandbox.backend is not None

    def is_guarded(path: Path) -> bool:
        roots = workbench.write_roots
        policy = workbench.rulebook.paths.protecting(workbench.protected_from(()))
        is_outside = roots is not None and not any(map(path.is_relative_to, roots))
        is_own = path.is_relative_to(workbench.root / PROJECT_FOLDER)
        is_yardstick = path in workbench.contract.yardsticks
        return is_outside or is_own or is_yardstick or policy.refusal(path, "write") is not None

    host = Host(
        *(parts.paths, workbench.root, workbench.runner, standby),
        *(Roster(parts.paths, workbench.root), notary, parts.events),
        authority=authority,
        approval=approval,
        set_up=set_up,
        is_guarded=is_guarded,
        struck=workbench.struck,
        has_sandbox=has_sandbox,
        record=journal.record,
        tell=parts.inbox.post,
        covering=parts.finish.job,
        changing=workbench.watching,
    )
    return Crew(host)


@asynccontextmanager
async def open_crew(
    paths: Paths, root: Path, settings: Settings, api_key: str | None, emit: Listener
) -> AsyncIterator[Crew]:
    """Yield a crew for single runs, with no session and nobody to ask."""
    authority = Authority(settings, settings.orchestrator, api_key)
    notary = Notary(paths, emit, lambda: every_key(settings.targets, paths, api_key))
    async with aclosing(Processes(root)) as runner:
        standby, roster = Standby(runner, root), Roster(paths, root)
        host = Host(paths, root, runner, standby, roster, notary, emit, lambda: authority)
        async with aclosing(Crew(host)) as crew:
            yield crew
