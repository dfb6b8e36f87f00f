"""`open_session`, which every front end and the Python API go through."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quire.agent.config import ConfigReloader
from quire.agent.journal import Broadcast, Journal
from quire.agent.location import LocationPlugin
from quire.agent.receipt_writer import ReceiptWriter
from quire.agent.services import SessionServices
from quire.agent.session import Session
from quire.agent.tool_environment import ToolEnvironment
from quire.core.effects import Autonomy, Grant
from quire.core.errors import UsageError
from quire.core.events import Listener, Notice, warn_once
from quire.core.model import Model, ThinkingLevel
from quire.core.text import as_list, repair_unicode
from quire.core.tool import Tool
from quire.dispatch.batch_jobs.plugin import BatchJobsPlugin
from quire.dispatch.channel import PrestartedWorker
from quire.dispatch.connect import connect
from quire.dispatch.lazy import LazyDispatcher, ScoutAdvice, runner_on_node
from quire.extensions.entry_points import load_packaged_tools
from quire.extensions.hooks_plugin import HooksPlugin
from quire.extensions.resources import ResourceFolders
from quire.extensions.skills import read_skill
from quire.extensions.skills_plugin import SkillsPlugin
from quire.handbook.plugin import HandbookPlugin
from quire.ledger.entries import Granted
from quire.ledger.store import SessionStore
from quire.ledger.writer import Ledger
from quire.memory.plugins import LessonsPlugin, TaskMemoryPlugin, TaskReminder
from quire.models.route import ModelChoice
from quire.session.added_folders import existing_folders
from quire.session.toolset import build_toolset
from quire.settings.layers import load_configuration
from quire.settings.paths import PROJECT_FOLDER, WORKTREES, Paths
from quire.settings.project_ids import ProjectRegistry
from quire.settings.project_root import enter_project
from quire.workspace.files import resolve
from quire.workspace.processes import Processes

if TYPE_CHECKING:
    from quire.dispatch.dispatcher import Dispatcher


@asynccontextmanager
async def open_session(
    project: str | Path = ".",
    *,
    model: Model | str | None = None,
    target: str | None = None,
    autonomy: Autonomy | None = None,
    tools: Iterable[Tool] = (),
    resume: str | bool = False,
    attended: bool = False,
    on_event: Listener | None = None,
    thinking: ThinkingLevel | None = None,
    window: int | None = None,
    sampling: Mapping[str, float] | None = None,
    kv_cache: str | None = None,
    api_key: str | None = None,
    write_roots: Iterable[str | Path] | None = None,
    add_dirs: Iterable[str | Path] = (),
    context_files: bool = True,
    skills: Iterable[str | Path] = (),
    find_skills: bool = True,
    mcp_servers: Mapping[str, Mapping[str, Any]] | None = None,
) -> AsyncIterator[Session]:
    """Open a session in a project. Leaving the block stops all that it started.

    `project` is the project's root or any folder in it, and `write_roots` are relative to it.
    `model` is a name on the target, or an object that answers requests. `tools` are offered
    beside the built-in ones. `resume` is a session id, or True for the project's newest.
    With `attended`, a call that needs approval waits for an `Answer`; otherwise it is denied.
    `write_roots` are the only parts of the project that may be changed, and `add_dirs` are
    folders beyond it that may. Without `context_files`, no handbook, rule or profile is read.
    `skills` are used besides those that are found, or alone without `find_skills`. `mcp_servers`
    are added to those that are declared.
    What is left out comes from the settings. Raises `UsageError` if it cannot start.
    """
    start = Path(project).expanduser().resolve()
    if not start.is_dir():
        raise UsageError(f"{start} is not a folder.")
    own_tools = list(map(_require_usable, tools))
    given_skills = [Path(each).resolve() for each in as_list(skills)]
    for path in given_skills:
        read_skill(path)
    granted = {Grant("folder", str(each)) for each in existing_folders(start, as_list(add_dirs))}
    paths, events = Paths.from_environment(), Broadcast()
    events.listeners += filter(None, [on_event])
    root = enter_project(paths.state, start, stores_data=bool(resume))
    store = SessionStore(paths.sessions)
    async with AsyncExitStack() as stack:
        journal = None
        if resume:  # in a thread, since a long ledger would hold up a front end
            ledger = stack.enter_context(
                closing(await asyncio.to_thread(_open_ledger, store, root, start, resume))
            )
            journal = await asyncio.to_thread(Journal, ledger, events)
            journal.set_root(repair_unicode(str(root)), _new_places(paths, ledger))
            for warning in ledger.warnings:
                events(Notice("warning", warning))
        runner = await stack.enter_async_context(aclosing(Processes(root)))
        name, given = (model, None) if isinstance(model, str | None) else (None, model)
        last = journal.view.model if journal else None
        choice = ModelChoice(target, name, window, sampling or {}, kv_cache, api_key, last)
        config_source = ConfigReloader(
            partial(load_configuration, paths, root),
            partial(connect, paths=paths, runner=runner, emit=events),
            events,
            choice,
            given,
        )
        stack.push_async_callback(config_source.aclose)
        flags = {"autonomy": autonomy, "orchestrator.thinkingLevel": thinking}
        given_flags: dict[str, object] = {key: value for key, value in flags.items() if value}
        config = await config_source.change(
            given_flags | ({} if context_files else {"context.files": False})
        )
        # Only now, so that a model that cannot be opened leaves no empty session behind.
        if journal is None:
            ProjectRegistry(paths.state).register(root)
            journal = Journal(stack.enter_context(closing(Ledger(store.create(root)))), events)
        if new := granted - journal.view.grants:
            journal.record(Granted(tuple(sorted(new, key=str))))
        roots = None
        if write_roots is not None:
            roots = [resolve(start, str(each)) for each in as_list(write_roots)]
        tool_env = ToolEnvironment(
            root,
            paths,
            config.settings,
            journal,
            runner,
            api_key,
            roots,
            on_node=runner_on_node,
        )
        services = SessionServices(paths, journal, tool_env, events, attended=attended)
        services.start = start
        _add_own_plugins(services, config_source)
        add_extensions(services, given_skills, finds_skills=find_skills)
        folders = services.plugin(SkillsPlugin).folders
        mcp = _mcp_tools(folders, mcp_servers or {}, services)
        own_tools = [*load_packaged_tools(warn_once(events)), *mcp, *own_tools]
        await _clear_abandoned_worktrees(services)
        session = Session(services, config_source, partial(build_toolset, own=own_tools))
        await stack.enter_async_context(aclosing(session))
        services.plugin(BatchJobsPlugin).take_up_jobs()
        yield session


def add_extensions(
    services: SessionServices, skills: Sequence[Path] = (), *, finds_skills: bool
) -> None:
    """Give a session its skills and hooks, which a worker has too. They are the last plugins."""
    tool_env = services.tool_env
    plugin = SkillsPlugin(
        services.paths,
        tool_env.project,
        services.events,
        tool_env.redact,
        skills,
        only=not finds_skills,
    )
    hooks = HooksPlugin(lambda: plugin.folders, services.journal, tool_env)
    services.plugins += [plugin, hooks]
    services.events.listeners.append(hooks.listen)
    services.load_skill = plugin.load


def _add_own_plugins(services: SessionServices, config_source: ConfigReloader) -> None:
    """Give a user's session its receipts, workers, handbook and memory."""
    paths = services.paths
    journal = services.journal
    tool_env = services.tool_env
    services.receipt_writer = ReceiptWriter(paths, services.events, lambda: tool_env.keys)
    prestarted = PrestartedWorker(tool_env.runner, services.root)

    def make_dispatcher() -> "Dispatcher":
        from quire.session.dispatching import session_dispatcher

        return session_dispatcher(services, config_source, prestarted)

    dispatcher = LazyDispatcher(make_dispatcher, has_own_route=not config_source.given_model)
    memory = TaskMemoryPlugin(paths, journal, tool_env.runner, lambda: tool_env.keys)
    services.events.listeners += [
        services.receipt_writer.listen,
        prestarted.on_event,
        memory.listen,
    ]
    services.plugins += [
        dispatcher,  # first, so that its workers are stopped before anything else is closed
        LocationPlugin(journal, services.root, services.start),
        HandbookPlugin(paths, tool_env, journal, services.start),
        LessonsPlugin(paths, services.root, services.events),
        TaskReminder(journal, dispatcher),
        memory,
        ScoutAdvice(services),
        BatchJobsPlugin(services),
    ]


def _mcp_tools(
    folders: ResourceFolders, given: Mapping[str, Mapping[str, Any]], services: SessionServices
) -> list[Tool]:
    """Return the `mcp` tool if some server is declared. If none is, nothing is loaded."""
    if not (given or folders.find_files("mcp.json")):
        return []
    from quire.extensions.mcp_config import load_servers, parse_servers
    from quire.extensions.mcp_servers import SessionServers, mcp_tool

    servers = SessionServers(load_servers(folders) | parse_servers(given), services.tool_env)
    services.plugins.append(servers)
    return [mcp_tool(servers)] if servers.declared else []


async def _clear_abandoned_worktrees(services: SessionServices) -> None:
    if any((services.root / PROJECT_FOLDER).glob(f"{WORKTREES}/*/owner")):
        from quire.dispatch.worktrees import clear_abandoned_worktrees

        env = services.tool_env
        await clear_abandoned_worktrees(services.paths, env.runner, env.root, env.store.limits)


def _require_usable(tool: Tool) -> Tool:
    if not isinstance(tool, Tool):
        raise UsageError("Each of `tools` must be a function decorated with @quire.tool().")
    try:
        _ = tool.spec
    except (TypeError, NameError) as error:
        raise UsageError(
            f"The tool `{tool.name}` has a parameter of an unusable type: {error}."
        ) from None
    return tool


def _open_ledger(store: SessionStore, root: Path, start: Path, which: str | bool) -> Ledger:
    ledger = Ledger(store.find(which) if isinstance(which, str) else store.newest(root, start))
    if not store.is_in_project(ledger.path, root):
        ledger.close()
        place = store.folder_of(ledger.path, ledger.header.cwd)
        if place == root:
            raise UsageError(
                f"Session {ledger.header.id} belongs to an earlier folder at {place}. Run it where "
                f"that is now, or copy it here with `quire session import {ledger.path}`."
            )
        raise UsageError(f"Session {ledger.header.id} belongs to {place}. Run it there.")
    return ledger


def _new_places(paths: Paths, ledger: Ledger) -> dict[str, str]:
    """Map each path that a session's folder has had to the one that it has now."""
    record = ProjectRegistry(paths.state).get(ledger.path.parent.parent.name)
    return {str(each.folder): str(record.place.folder) for each in record.places} if record else {}
