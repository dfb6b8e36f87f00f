"""A worker that is another agent, reached over ACP."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, cast

import acp
from acp.schema import TextContentBlock

from quire.core.errors import QuireError, describe_error
from quire.core.events import TurnStatus, warn_once
from quire.core.messages import Text, UserMessage
from quire.core.model import ModelInfo
from quire.core.process import Launch, Runner
from quire.core.records import to_json
from quire.core.text import one_line
from quire.dispatch import protocol
from quire.dispatch.channel import ProcessChannel
from quire.dispatch.protocol import FrameReader
from quire.dispatch.routing import ACP
from quire.extensions.hooks_plugin import HooksPlugin
from quire.handbook.files import format_pages, load_handbooks
from quire.handbook.imports import with_imports
from quire.ledger.entries import AutonomySet, ModelSet
from quire.settings.schema import Delegate
from quire.worker.acp_client import AcpWorkerClient
from quire.worker.service import send_output
from quire.worker.session_service import SessionService
from quire.workspace.capture import OutputCapture


class AgentProcess:
    """Another agent's process, as a transport for the ACP SDK.

    A line of its output that is not JSON, such as a banner, is added to `errors`.
    """

    def __init__(self, runner: Runner, launch: Launch) -> None:
        self.errors = OutputCapture()
        self.activity = asyncio.Event()
        self.channel = ProcessChannel(runner, launch)
        self._received: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
        self.channel.out = FrameReader(dict[str, Any], self._received.put_nowait, self.errors)
        self.channel.err = self.errors
        self.channel.running.add_done_callback(lambda _: self._received.put_nowait(None))

    async def send(self, message: dict[str, Any]) -> None:
        self.channel.write(to_json(message) + b"\n")

    async def receive(self) -> dict[str, Any] | None:
        message = await self._received.get()
        self.activity.set()
        return message

    async def close(self) -> None:
        """Close the agent's input, give it a moment to save its session, and kill it."""
        self.channel.close_input()
        await asyncio.wait([self.channel.running], timeout=2)
        await self.channel.aclose()


_HANDBOOK_ROOM = 16_000

logging.getLogger("acp").addHandler(logging.NullHandler())


class DelegateService(SessionService):
    """Runs one turn of another agent, and records it.

    The agent needs its own network and folders, so it has no sandbox. Snapshots still cover it.
    """

    async def work(self) -> None:
        spec = self.spec
        agent = spec.settings.delegation.named(spec.recipe.id)
        if not agent or spec.write_roots is not None:
            raise QuireError("Another agent cannot be held to a part of the project.")
        async with AsyncExitStack() as stack:
            services = await self.open_services(stack)
            stack.push_async_callback(services.tool_env.aclose)
            await self.attest(target_id=ACP, wire_model_id=spec.recipe.id)
            services.journal.record(ModelSet(ModelInfo(ACP, spec.recipe.id, 0, 0)))
            services.journal.record(AutonomySet(spec.settings.autonomy))
            self.record_inherited()
            services.journal.add_message(UserMessage((Text(spec.prompt),)))
            await self._take_turn(agent)

    async def _take_turn(self, agent: Delegate) -> None:
        services = self.services
        folder = Path(self.spec.root, agent.cwd).resolve()
        acp_client = AcpWorkerClient(services, agent.id, folder, agent.tool_governance or "")
        status: TurnStatus = "cancelled"
        reason = None
        await services.tool_env.begin_turn(self.spec.prompt)
        try:
            await services.plugin(HooksPlugin).begin_turn(self.spec.prompt)
            async with services.tool_env.open_delegate() as runner:
                reason = await self._run_conversation(agent, folder, acp_client, runner)
            status = "failed" if reason else "completed"
        except QuireError as error:
            status = "failed"
            reason = str(error)
        finally:
            send_output(protocol.Answered(acp_client.finish()))
            state = await services.verification.state()
            tree = await services.tool_env.end_turn(has_changed=bool(state.changed))
            services.journal.record(state.closing_entry(status, reason, tree))

    async def _run_conversation(
        self, agent: Delegate, folder: Path, acp_client: AcpWorkerClient, runner: Runner
    ) -> str | None:
        """Start the agent and give it the task. Return what went wrong, if anything did."""
        env = {"PATH": os.environ.get("PATH"), **agent.env}
        launch = Launch((agent.command, *agent.args), folder, env=env)
        process = AgentProcess(runner, launch)
        link = acp.connect_to_agent(cast("acp.Client", acp_client), process)
        limit = "connectTimeoutMs"
        try:
            async with asyncio.timeout((agent.connect_timeout_ms or 0) / 1000):
                session = await _open_session(link, agent, folder)
            limit = "turnTimeoutMs"
            async with asyncio.timeout((agent.turn_timeout_ms or 0) / 1000):
                stop = await self._prompt(link, session, process, acp_client, agent)
            return None if stop == "end_turn" else f"{agent.id} stopped: {stop}"
        except TimeoutError:
            return f"{agent.id} took longer than its {limit}"
        except (acp.RequestError, OSError, ValueError) as error:
            return f"{agent.id} failed: {_explain_failure(error, process)}"
        finally:
            await link.close()

    async def _prompt(
        self,
        link: Any,
        session: str,
        process: AgentProcess,
        acp_client: AcpWorkerClient,
        agent: Delegate,
    ) -> str:
        """Send the task, and return the agent's reason for stopping."""
        root = Path(self.spec.root)
        config = self.services.paths.config
        pages = load_handbooks(config, root) if self.spec.recipe.reads_handbook else []
        seen = {page.path.resolve() for page in pages}
        warn = warn_once(self.services.events)
        pages = [with_imports(page, seen, self.services.tool_env, warn) for page in pages]
        text = "\n\n".join([*format_pages(pages, root, _HANDBOOK_ROOM), self.spec.prompt])
        asking = asyncio.create_task(
            link.prompt(session_id=session, prompt=[TextContentBlock(text=text)])
        )
        asking.add_done_callback(lambda _: process.activity.set())
        try:
            while not asking.done():
                process.activity.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.activity.wait(), agent.stall_timeout_ms / 1000)
                if not (process.activity.is_set() or acp_client.pending_requests):
                    return "it was silent for longer than its stallTimeoutMs"
            return str(asking.result().stop_reason)
        finally:
            if asking.cancel():
                with suppress(OSError):
                    await link.cancel(session_id=session)


async def _open_session(link: Any, agent: Delegate, folder: Path) -> str:
    """Open a session, in the mode that asks about everything if the agent has one."""
    await link.initialize(protocol_version=1)
    opened = await link.new_session(cwd=str(folder), mcp_servers=[])
    modes = [mode.id for mode in opened.modes.available_modes] if opened.modes else []
    if "suggest" in modes and agent.tool_governance != "agent-managed":
        await link.set_session_mode(session_id=opened.session_id, mode_id="suggest")
    return str(opened.session_id)


def _explain_failure(error: Exception, process: AgentProcess) -> str:
    running = process.channel.running
    if running.done() and isinstance(fault := running.exception(), OSError):
        return f"it could not be started ({describe_error(fault)})"
    said = one_line(process.errors.text[-300:], 300) if isinstance(error, OSError) else ""
    return ". ".join(filter(None, (one_line(str(error), 500), said)))
