"""A worker that is another agent, reached over ACP."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, cast

import acp
from acp.schema import TextContentBlock

from quire.core.errors import QuireError, explain
from quire.core.events import TurnStatus
from quire.core.messages import Text, UserMessage
from quire.core.model import ModelInfo
from quire.core.process import Launch
from quire.core.text import one_line
from quire.dispatch import protocol
from quire.dispatch.acp_link import AgentProcess
from quire.dispatch.routing import ACP
from quire.extensions.hooks_plugin import HooksPlugin
from quire.handbook.files import blocks, stack_for
from quire.ledger.entries import AutonomySet, ModelSet
from quire.settings.schema import Delegate
from quire.worker.acp_client import AcpWorkerClient
from quire.worker.assigned import AssignedWork
from quire.worker.service import output

_HANDBOOK_ROOM = 16_000

logging.getLogger("acp").addHandler(logging.NullHandler())


class DelegateService(AssignedWork):
    """The agent needs its own network and folders, so no sandbox holds it. Snapshots do."""

    async def work(self) -> None:
        spec = self.spec
        agent = spec.settings.delegation.named(spec.recipe.id)
        if not agent or spec.write_roots is not None:
            raise QuireError("Another agent cannot be held to a part of the project.")
        async with AsyncExitStack() as stack:
            services = await self.assemble(stack)
            stack.push_async_callback(services.tool_env.aclose)
            await self.attest(target_id=ACP, wire_model_id=spec.recipe.id)
            services.journal.record(ModelSet(ModelInfo(ACP, spec.recipe.id, 0, 0)))
            services.journal.record(AutonomySet(spec.settings.autonomy))
            self.inherit()
            services.journal.add_message(UserMessage((Text(spec.prompt),)))
            await self._take_turn(agent)

    async def _take_turn(self, agent: Delegate) -> None:
        services, folder = self.services, Path(self.spec.root, agent.cwd).resolve()
        acp_client = AcpWorkerClient(services, agent.id, folder, agent.tool_governance or "")
        status: TurnStatus = "cancelled"
        reason = None
        await services.tool_env.begin_turn(self.spec.prompt)
        try:
            await services.plugin(HooksPlugin).begin_turn(self.spec.prompt)
            async with services.tool_env.recording():
                reason = await self._converse(agent, folder, acp_client)
            status = "failed" if reason else "completed"
        except QuireError as error:
            status, reason = "failed", str(error)
        finally:
            output(protocol.Answered(acp_client.conclude()))
            review, tree = await services.verification.state(), await services.tool_env.end_turn()
            services.journal.record(review.closing_entry(status, reason, tree))

    async def _converse(
        self, agent: Delegate, folder: Path, acp_client: AcpWorkerClient
    ) -> str | None:
        """Return what went wrong, if anything did."""
        env = {"PATH": os.environ.get("PATH"), **agent.env}
        launch = Launch((agent.command, *agent.args), folder, env=env)
        process = AgentProcess(self.services.tool_env.runner, launch)
        link = acp.connect_to_agent(cast("acp.Client", acp_client), process)
        limit = "connectTimeoutMs"
        try:
            async with asyncio.timeout((agent.connect_timeout_ms or 0) / 1000):
                session = await _opened(link, agent, folder)
            limit = "turnTimeoutMs"
            async with asyncio.timeout((agent.turn_timeout_ms or 0) / 1000):
                stop = await self._prompted(link, session, process, acp_client, agent)
            return None if stop == "end_turn" else f"{agent.id} stopped: {stop}"
        except TimeoutError:
            return f"{agent.id} took longer than its {limit}"
        except (acp.RequestError, OSError, ValueError) as error:
            return f"{agent.id} failed: {_cause(error, process)}"
        finally:
            await link.close()

    async def _prompted(
        self,
        link: Any,
        session: str,
        process: AgentProcess,
        acp_client: AcpWorkerClient,
        agent: Delegate,
    ) -> str:
        root, config = Path(self.spec.root), self.services.paths.config
        pages = stack_for(config, root) if self.spec.recipe.reads_handbook else []
        text = "\n\n".join([*blocks(pages, root, _HANDBOOK_ROOM), self.spec.prompt])
        asking = asyncio.create_task(
            link.prompt(session_id=session, prompt=[TextContentBlock(text=text)])
        )
        asking.add_done_callback(lambda _: process.heard.set())
        try:
            while not asking.done():
                process.heard.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.heard.wait(), agent.stall_timeout_ms / 1000)
                if not (process.heard.is_set() or acp_client.questions):
                    return "it was silent for longer than its stallTimeoutMs"
            return str(asking.result().stop_reason)
        finally:
            if asking.cancel():
                with suppress(OSError):
                    await link.cancel(session_id=session)


async def _opened(link: Any, agent: Delegate, folder: Path) -> str:
    """An agent with a mode in which it asks about everything is put into it."""
    await link.initialize(protocol_version=1)
    opened = await link.new_session(cwd=str(folder), mcp_servers=[])
    modes = [mode.id for mode in opened.modes.available_modes] if opened.modes else []
    if "suggest" in modes and agent.tool_governance != "agent-managed":
        await link.set_session_mode(session_id=opened.session_id, mode_id="suggest")
    return str(opened.session_id)


def _cause(error: Exception, process: AgentProcess) -> str:
    running = process.channel.running
    if running.done() and isinstance(fault := running.exception(), OSError):
        return f"it could not be started ({explain(fault)})"
    said = one_line(process.errors.text[-300:], 300) if isinstance(error, OSError) else ""
    return ". ".join(filter(None, (one_line(str(error), 500), said)))
