"""The parts of a session, wired in the same way for a user's and for a worker's."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from quire.agent.authorizer import Warden
from quire.agent.broadcast import Broadcast
from quire.agent.gate import Gate
from quire.agent.inbox import Inbox
from quire.agent.journal import Journal
from quire.agent.plugin import Aide
from quire.agent.receipt_writer import Notary
from quire.agent.session import Session
from quire.agent.tool_environment import Workbench
from quire.agent.turn_config import Kit, Setup
from quire.agent.verification import Finish
from quire.core.errors import ToolError
from quire.core.tool import Tool
from quire.dispatch.dispatch_tool import dispatch_tool
from quire.dispatch.lazy import LazyCrew
from quire.dispatch.monitor_tool import THE_USERS, monitor_tool, steer_tool
from quire.extensions.hooks_plugin import Hooks
from quire.extensions.places import Places
from quire.extensions.skills_plugin import Librarian
from quire.ledger.store import SessionStore
from quire.session.config_reloader import LiveSetups
from quire.session.toolset import kit_for
from quire.settings.paths import PROJECT_FOLDER, WORKTREES, Paths
from quire.tools.code_nav import code_nav_tool
from quire.tools.context import context_tool
from quire.workspace.jobs import Jobs
from quire.workspace.processes import Processes


class Parts:
    def __init__(
        self,
        paths: Paths,
        journal: Journal,
        workbench: Workbench,
        events: Broadcast,
        *,
        attended: bool,
        skills: Sequence[Path] = (),
        finds_skills: bool = True,
    ) -> None:
        self.paths, self.journal, self.workbench, self.events = paths, journal, workbench, events
        self.inbox, self.finish = Inbox(events, attended=attended), Finish(workbench, journal)
        self.warden = Warden(journal, self.inbox, workbench, paths.audit)
        self._jobs = Jobs(self.finish, self.inbox.post, events)
        self.librarian = Librarian(paths, workbench.project, events, skills, only=not finds_skills)
        self.hooks = Hooks(lambda: self.librarian.places, journal, workbench)
        self._context = context_tool(self.librarian.load)
        self._code_nav = code_nav_tool(paths.index_of(workbench.root))

    def kit(self, setup: Setup, own: Sequence[Tool] = (), more: Sequence[Tool] = ()) -> Kit:
        """Unlike the caller's `own`, the `more` tools are left out for a small window."""
        return kit_for(
            setup,
            workbench=self.workbench,
            jobs=self._jobs,
            finish=self.finish,
            inbox=self.inbox,
            context=self._context,
            own=own,
            more=[self._code_nav, *more],
        )

    def session(
        self,
        setups: LiveSetups,
        equip: Callable[[Setup], Kit],
        notary: Notary | None = None,
        aides: Sequence[Aide] = (),
    ) -> Session:
        journal, inbox, workbench = self.journal, self.inbox, self.workbench
        warden, every = self.warden, (*aides, self.librarian, self.hooks)
        gate = Gate({}, journal, inbox, warden, workbench, self.finish, self.paths.blobs, every)
        store = SessionStore(self.paths.sessions)
        return Session(setups.latest, setups, equip, gate, self._jobs, store, self.events, notary)


def delegation_tools(parts: Parts, crew: LazyCrew) -> list[Tool]:
    waiting, receipt = parts.finish.waiting, partial(_receipt_text, parts.paths)
    return [dispatch_tool(crew, waiting), monitor_tool(crew, waiting, receipt), steer_tool(crew)]


async def clear_after_crashes(paths: Paths, workbench: Workbench) -> None:
    if any((workbench.root / PROJECT_FOLDER).glob(f"{WORKTREES}/*/owner")):
        from quire.dispatch.worktrees import clear_abandoned

        await clear_abandoned(paths, workbench.runner, workbench.root, workbench.store.limits)


def _receipt_text(paths: Paths, name: str) -> str:
    from quire.receipts.archive import RunArchive
    from quire.receipts.verifying import verify_file
    from quire.receipts.wording import receipt_rows

    verdict = verify_file(paths, RunArchive(paths).find(name))
    work = getattr(verdict.receipt, "worker", None)
    if work and work.commission.origin == "user":
        raise ToolError(THE_USERS)
    rows = receipt_rows(verdict.receipt) if verdict.receipt else []
    return "\n".join([*verdict.faults, *(f"{label}: {text}" for label, text in rows)])


def librarian_of(session: Session) -> Librarian:
    return next(aide for aide in session.insides.gate.aides if isinstance(aide, Librarian))


def mcp_tools(
    places: Places, given: Mapping[str, Mapping[str, Any]], runner: Processes, stack: AsyncExitStack
) -> list[Tool]:
    """There is no tool, and nothing is loaded, unless some server is declared."""
    if not (given or places.files("mcp.json")):
        return []
    from quire.extensions.mcp_config import given_servers, load_servers
    from quire.extensions.mcp_servers import Servers
    from quire.extensions.mcp_tool import mcp_tool

    servers = Servers(load_servers(places) | given_servers(given), places.root, runner.adopting)
    stack.push_async_callback(servers.aclose)
    return [mcp_tool(servers)] if servers.declared else []
