"""The parts of a session, wired in the same way for a user's and for a worker's."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from quire.agent.authorizer import Authorizer
from quire.agent.broadcast import Broadcast
from quire.agent.gate import Gate
from quire.agent.inbox import Inbox
from quire.agent.journal import Journal
from quire.agent.plugin import Plugin
from quire.agent.receipt_writer import ReceiptWriter
from quire.agent.session import Session
from quire.agent.tool_environment import ToolEnvironment
from quire.agent.turn_config import Toolset, TurnConfig
from quire.agent.verification import VerificationTracker
from quire.core.errors import ToolError
from quire.core.tool import Tool
from quire.dispatch.dispatch_tool import dispatch_tool
from quire.dispatch.lazy import LazyDispatcher
from quire.dispatch.monitor_tool import THE_USERS, monitor_tool, steer_tool
from quire.extensions.hooks_plugin import HooksPlugin
from quire.extensions.places import ResourceFolders
from quire.extensions.skills_plugin import SkillsPlugin
from quire.ledger.store import SessionStore
from quire.session.config_reloader import ConfigReloader
from quire.session.toolset import toolset_for
from quire.settings.paths import PROJECT_FOLDER, WORKTREES, Paths
from quire.tools.code_nav import code_nav_tool
from quire.tools.context import context_tool
from quire.workspace.jobs import Jobs
from quire.workspace.processes import Processes


class SessionBuilder:
    """Wires the parts of a session, for a user's and a worker's alike."""

    def __init__(
        self,
        paths: Paths,
        journal: Journal,
        tool_env: ToolEnvironment,
        events: Broadcast,
        *,
        attended: bool,
        skills: Sequence[Path] = (),
        finds_skills: bool = True,
    ) -> None:
        self.paths, self.journal, self.tool_env, self.events = paths, journal, tool_env, events
        self.inbox, self.finish = (
            Inbox(events, attended=attended),
            VerificationTracker(tool_env, journal),
        )
        self.authorizer = Authorizer(journal, self.inbox, tool_env, paths.audit)
        self._jobs = Jobs(self.finish, self.inbox.post, events)
        self.skills_plugin = SkillsPlugin(
            paths, tool_env.project, events, skills, only=not finds_skills
        )
        self.hooks = HooksPlugin(lambda: self.skills_plugin.places, journal, tool_env)
        self._context = context_tool(self.skills_plugin.load)
        self._code_nav = code_nav_tool(paths.index_of(tool_env.root))

    def toolset(
        self, setup: TurnConfig, own: Sequence[Tool] = (), more: Sequence[Tool] = ()
    ) -> Toolset:
        """Unlike the caller's `own`, the `more` tools are left out for a small window."""
        return toolset_for(
            setup,
            tool_env=self.tool_env,
            jobs=self._jobs,
            finish=self.finish,
            inbox=self.inbox,
            context=self._context,
            own=own,
            more=[self._code_nav, *more],
        )

    def session(
        self,
        config_source: ConfigReloader,
        build_toolset: Callable[[TurnConfig], Toolset],
        receipt_writer: ReceiptWriter | None = None,
        plugins: Sequence[Plugin] = (),
    ) -> Session:
        journal, inbox, tool_env = self.journal, self.inbox, self.tool_env
        authorizer, every = self.authorizer, (*plugins, self.skills_plugin, self.hooks)
        gate = Gate({}, journal, inbox, authorizer, tool_env, self.finish, self.paths.blobs, every)
        store = SessionStore(self.paths.sessions)
        return Session(
            config_source.latest,
            config_source,
            build_toolset,
            gate,
            self._jobs,
            store,
            self.events,
            receipt_writer,
        )


def delegation_tools(parts: SessionBuilder, dispatcher: LazyDispatcher) -> list[Tool]:
    waiting, receipt = parts.finish.waiting, partial(_receipt_text, parts.paths)
    return [
        dispatch_tool(dispatcher, waiting),
        monitor_tool(dispatcher, waiting, receipt),
        steer_tool(dispatcher),
    ]


async def clear_after_crashes(paths: Paths, tool_env: ToolEnvironment) -> None:
    if any((tool_env.root / PROJECT_FOLDER).glob(f"{WORKTREES}/*/owner")):
        from quire.dispatch.worktrees import clear_abandoned

        await clear_abandoned(paths, tool_env.runner, tool_env.root, tool_env.store.limits)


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


def skills_plugin_of(session: Session) -> SkillsPlugin:
    return next(
        plugin for plugin in session.services.gate.plugins if isinstance(plugin, SkillsPlugin)
    )


def mcp_tools(
    places: ResourceFolders,
    given: Mapping[str, Mapping[str, Any]],
    runner: Processes,
    stack: AsyncExitStack,
) -> list[Tool]:
    """There is no tool, and nothing is loaded, unless some server is declared."""
    if not (given or places.files("mcp.json")):
        return []
    from quire.extensions.mcp_config import given_servers, load_servers
    from quire.extensions.mcp_servers import McpServers
    from quire.extensions.mcp_tool import mcp_tool

    servers = McpServers(load_servers(places) | given_servers(given), places.root, runner.adopting)
    stack.push_async_callback(servers.aclose)
    return [mcp_tool(servers)] if servers.declared else []
