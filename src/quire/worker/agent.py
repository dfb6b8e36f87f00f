"""A worker that is Quire's own agent, for one task and within its recipe's limits."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import AsyncExitStack, aclosing
from functools import partial

from msgspec.structs import replace

from quire.agent.config import ConfigReloader
from quire.agent.plugin import Plugin
from quire.agent.services import SessionServices
from quire.agent.session import Session
from quire.agent.toolset import Toolset
from quire.core.commands import Steer
from quire.core.errors import QuireError
from quire.core.process import ignore
from quire.dispatch import contracts, protocol
from quire.dispatch.allocation import JOB_NAME_VARIABLE
from quire.dispatch.board import BoardEntry, Body, ledger_tool
from quire.dispatch.connect import connect
from quire.dispatch.contracts import RunObserver
from quire.dispatch.model_relay import RelayedModel
from quire.dispatch.recipes import Recipe
from quire.extensions.entry_points import load_packaged_tools
from quire.handbook.plugin import HandbookPlugin
from quire.models.route import ModelChoice
from quire.session.toolset import build_toolset
from quire.settings.layers import Configuration
from quire.worker.service import send_control
from quire.worker.session_service import SessionService

MAX_REPAIRS = 2


class WorkerLimits(Plugin):
    """The plugin that makes a worker answer when out of calls, and repair a bad answer."""

    def __init__(self, services: SessionServices, recipe: Recipe, observer: RunObserver) -> None:
        self._services = services
        self._recipe = recipe
        self._observer = observer
        self._repairs = 0

    async def begin_turn(self, task: str) -> Iterable[str]:
        budget = self._recipe.budget
        self._services.guard.set_budget(budget.tool_calls, reserve=budget.read_reserve or 0)
        return ()

    def stop_reason(self) -> str | None:
        guard = self._services.guard
        if not guard.is_out_of_calls or guard.awaits_answer:
            return None
        if not self._recipe.budget.synthesis:
            return f"the turn has used its {self._recipe.budget.tool_calls} calls"
        guard.lock_for_answer()
        self._services.inbox.post("You have used all your calls. Give your final answer now.")
        return None

    def check_answer(self, answer: str) -> str | None:
        if self._repairs == MAX_REPAIRS:
            return None
        if request := contracts.repair_request(
            self._recipe.result_contract, answer, self._observer
        ):
            self._repairs += 1
            self._services.guard.lock_for_answer()
        return request


class AgentService(SessionService):
    """Runs one turn of a session that has only its recipe's tools."""

    def __init__(self, spec: protocol.Spec, digest: str) -> None:
        super().__init__(spec, digest)
        self._session: Session | None = None
        self._guidance: list[str] = []
        self._board_entries: list[BoardEntry] = []
        self._post_answers: asyncio.Queue[str | None] = asyncio.Queue()
        self._relayed = RelayedModel(spec.remote.model, self.send) if spec.remote else None

    def handle_order(self, order: protocol.Order) -> None:
        if self.remote and isinstance(order, protocol.Guide):
            order = self.remote.inward(order)
        match order:
            case _ if self._relayed and isinstance(order, protocol.ModelNews):
                self._relayed.receive(order)
            case protocol.Guide() if self._session:
                self._session.send(Steer(order.text))
            case protocol.Guide():
                self._guidance.append(order.text)
            case protocol.BoardUpdate():
                self._board_entries += order.entries
            case protocol.PostAnswered():
                self._post_answers.put_nowait(order.refusal)
            case _:
                super().handle_order(order)

    async def work(self) -> None:
        async with AsyncExitStack() as stack:
            self._session = session = await self._open(stack)
            for text in self._guidance:
                session.send(Steer(text))
            model = session.model
            tools = tuple(session.services.tools)
            await self.attest(target_id=model.target, wire_model_id=model.name, tools=tools)
            self.record_inherited()
            outcome = await session.run(self.spec.prompt)
            await self.send_answer(outcome.text)

    async def _open(self, stack: AsyncExitStack) -> Session:
        spec = self.spec
        recipe = spec.recipe
        services = await self.open_services(stack)
        route = spec.settings.orchestrator
        # A worker's changes are checked in the turn of the agent that sent it.
        settings = replace(spec.settings, auto_check=False)
        config_source = ConfigReloader(
            lambda: Configuration(settings),
            partial(
                connect,
                paths=services.paths,
                runner=services.tool_env.runner,
                emit=services.events,
                worker_job=os.environ.get(JOB_NAME_VARIABLE, ""),
            ),
            services.events,
            ModelChoice(route.target, route.model, api_key=spec.api_key),
            given=self._relayed,
        )
        stack.push_async_callback(config_source.aclose)
        await config_source.change({})
        if recipe.reads_handbook:
            handbook = HandbookPlugin(services.paths, services.tool_env, services.journal)
            services.plugins.insert(0, handbook)
        services.plugins.append(WorkerLimits(services, recipe, self.observer))
        instructions = contracts.instructions(recipe.result_contract)
        persona = services.tool_env.redact(recipe.persona)
        persona += f"\n\nYou have {recipe.budget.tool_calls} calls. {instructions}"
        if self.allocation:
            persona += f"\n\n{self.allocation.advice}"
        session = Session(services, config_source, self._toolset, persona)
        return await stack.enter_async_context(aclosing(session))

    def _toolset(self, services: SessionServices) -> Toolset:
        """Return the tools that the recipe lists. Packages are loaded only if it needs one."""
        wanted = self.spec.recipe.tools
        known = dict(build_toolset(services, [ledger_tool(self._board_entries, self._post)]).tools)
        if not set(wanted) <= set(known):
            known = {tool.name: tool for tool in load_packaged_tools(ignore)} | known
        for name in (name for name in wanted if name not in known):
            raise QuireError(
                f"The worker's Quire lacks the tool `{name}`. Install its package there."
            )
        return Toolset({name: known[name] for name in wanted}, wanted)

    async def _post(self, body: Body) -> str | None:
        send_control(protocol.Post(self.remote.outward(body) if self.remote else body))
        return await self._post_answers.get()
