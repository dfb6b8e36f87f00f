"""`open_session`, which every front end and the Python API go through."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quire.agent.broadcast import Broadcast
from quire.agent.journal import Journal
from quire.agent.receipt_writer import ReceiptWriter
from quire.agent.session import Session
from quire.agent.tool_environment import ToolEnvironment
from quire.agent.turn_config import Toolset, TurnConfig
from quire.core.effects import Autonomy
from quire.core.errors import UsageError
from quire.core.events import Listener, Notice, warning_once
from quire.core.model import Model, ThinkingLevel
from quire.core.text import one_or_more
from quire.core.tool import Tool
from quire.dispatch.channel import PrestartedWorker
from quire.dispatch.lazy import LazyDispatcher, runner_on_node
from quire.extensions.entry_points import packaged_tools
from quire.extensions.skills import read_skill
from quire.handbook.plugin import HandbookPlugin
from quire.ledger.store import SessionStore
from quire.ledger.writer import Ledger
from quire.memory.lessons_plugin import LessonsPlugin
from quire.memory.task_plugin import TaskMemoryPlugin
from quire.memory.task_reminder import TaskReminder
from quire.memory.tasks_tool import tasks_tool
from quire.models.route import ModelChoice
from quire.session.builder import SessionBuilder, clear_after_crashes, delegation_tools, mcp_tools
from quire.session.config_reloader import ConfigReloader
from quire.settings.layers import load_configuration
from quire.settings.paths import Paths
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
    context_files: bool = True,
    skills: Iterable[str | Path] = (),
    find_skills: bool = True,
    mcp_servers: Mapping[str, Mapping[str, Any]] | None = None,
) -> AsyncIterator[Session]:
    """Open a session in a project folder. Leaving the block stops all that it started.

    `model` is a name on the target, or an object that answers requests. `tools` are offered
    beside the built-in ones. `resume` is a session id, or True for the project's newest.
    With `attended`, a call that needs approval waits for an `Answer`; otherwise it is denied.
    `write_roots` are the only parts of the project that may be changed. Without
    `context_files`, no handbook, rule or profile is read. `skills` are used besides those that are
    found, or alone without `find_skills`. `mcp_servers` are added to those that are declared.
    What is left out comes from the settings. Raises `UsageError` if it cannot start.
    """
    root = Path(project).expanduser().resolve()
    if not root.is_dir():
        raise UsageError(f"{root} is not a folder.")
    own_tools = list(map(_usable, tools))
    given_skills = [Path(each).resolve() for each in one_or_more(skills)]
    for path in given_skills:
        read_skill(path)
    paths, events = Paths.from_environment(), Broadcast()
    events.listeners += filter(None, [on_event])
    store = SessionStore(paths.sessions)
    async with AsyncExitStack() as stack:
        journal = None
        if resume:  # in a thread, since a long ledger would hold up a front end
            ledger = stack.enter_context(
                closing(await asyncio.to_thread(_resumed, store, root, resume))
            )
            journal = await asyncio.to_thread(Journal, ledger, events)
            for warning in ledger.warnings:
                events(Notice("warning", warning))
        runner = await stack.enter_async_context(aclosing(Processes(root)))
        name, given = (model, None) if isinstance(model, str | None) else (None, model)
        last = journal.view.model if journal else None
        choice = ModelChoice(target, name, window, sampling or {}, kv_cache, api_key, last)
        config_source = ConfigReloader(
            paths, partial(load_configuration, paths, root), runner, events, choice, given
        )
        stack.push_async_callback(config_source.aclose)
        flags = {"autonomy": autonomy, "orchestrator.thinkingLevel": thinking}
        given_flags: dict[str, object] = {key: value for key, value in flags.items() if value}
        setup = await config_source.change(
            given_flags | ({} if context_files else {"context.files": False})
        )
        # Only now, so that a model that cannot be opened leaves no empty session behind.
        if journal is None:
            journal = Journal(stack.enter_context(closing(Ledger(store.create(root)))), events)
        roots = None
        if write_roots is not None:
            roots = [resolve(root, str(each)) for each in one_or_more(write_roots)]
        tool_env = ToolEnvironment(
            root,
            paths,
            setup.configuration.settings,
            journal,
            runner,
            api_key,
            roots,
            on_node=runner_on_node,
        )
        parts = SessionBuilder(
            paths,
            journal,
            tool_env,
            events,
            attended=attended,
            skills=given_skills,
            finds_skills=find_skills,
        )
        added = mcp_tools(parts.skills_plugin.places, mcp_servers or {}, runner, stack)
        own_tools = [*packaged_tools(warning_once(events)), *added, *own_tools]
        receipt_writer = ReceiptWriter(paths, events, lambda: tool_env.keys)
        prestarted = PrestartedWorker(tool_env.runner, tool_env.root)
        events.listeners += receipt_writer.listen, prestarted.listen
        dispatcher = LazyDispatcher(
            partial(_dispatcher, parts, config_source, receipt_writer, prestarted)
        )
        delegating = delegation_tools(parts, dispatcher)
        tasks = tasks_tool(lambda: parts.journal.view.board, journal.record)
        memory = TaskMemoryPlugin(paths, journal, runner, lambda: tool_env.keys)
        events.listeners.append(memory.listen)
        plugins = (
            dispatcher,  # first, so that its workers are stopped before anything else is closed
            HandbookPlugin(paths, root, journal),
            LessonsPlugin(paths, root, events),
            TaskReminder(journal, dispatcher),
            memory,
        )

        def build_toolset(setup: TurnConfig) -> Toolset:
            has_route = given is None or setup.configuration.settings.workers.default.target
            return parts.toolset(setup, own_tools, [tasks, *(delegating if has_route else ())])

        await clear_after_crashes(paths, tool_env)
        session = parts.session(config_source, build_toolset, receipt_writer, plugins)
        yield await stack.enter_async_context(aclosing(session))


def _dispatcher(
    parts: SessionBuilder,
    config_source: ConfigReloader,
    receipt_writer: ReceiptWriter,
    prestarted: PrestartedWorker,
) -> "Dispatcher":
    from quire.session.dispatching import session_dispatcher

    return session_dispatcher(parts, config_source, receipt_writer, prestarted)


def _usable(tool: Tool) -> Tool:
    if not isinstance(tool, Tool):
        raise UsageError("Each of `tools` must be a function decorated with @quire.tool().")
    try:
        _ = tool.spec
    except (TypeError, NameError) as error:
        raise UsageError(
            f"The tool `{tool.name}` has a parameter of an unusable type: {error}."
        ) from None
    return tool


def _resumed(store: SessionStore, root: Path, which: str | bool) -> Ledger:
    ledger = Ledger(store.find(which) if isinstance(which, str) else store.newest(root))
    if not store.belongs(ledger.path, root):
        ledger.close()
        raise UsageError(
            f"Session {ledger.header.id} belongs to {ledger.header.cwd}. Run it there."
        )
    return ledger
