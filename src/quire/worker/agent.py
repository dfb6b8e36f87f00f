"""A worker that is an agent: the same engine, for one task."""

import asyncio
from contextlib import AsyncExitStack, aclosing
from pathlib import Path

from quire.agent.session import Session
from quire.agent.turn_config import Toolset, TurnConfig, WorkerLimits
from quire.core.commands import Steer
from quire.dispatch import contracts, protocol
from quire.dispatch.board import BoardEntry, Body
from quire.dispatch.ledger_tool import ledger_tool
from quire.handbook.plugin import HandbookPlugin
from quire.models.route import ModelChoice
from quire.session.config_reloader import ConfigReloader
from quire.settings.layers import Configuration
from quire.worker.assigned import AssignedWork
from quire.worker.service import control, output


class AgentService(AssignedWork):
    def __init__(self, spec: protocol.Spec, digest: str) -> None:
        super().__init__(spec, digest)
        self._session: Session | None = None
        self._guidance: list[str] = []
        self._mirror: list[BoardEntry] = []
        self._post_answers: asyncio.Queue[str | None] = asyncio.Queue()

    def obey(self, order: protocol.Order) -> None:
        match order:
            case protocol.Guide() if self._session:
                self._session.send(Steer(order.text))
            case protocol.Guide():
                self._guidance.append(order.text)
            case protocol.LedgerDelta():
                self._mirror += order.entries
            case protocol.PostAnswered():
                self._post_answers.put_nowait(order.refusal)
            case _:
                super().obey(order)

    async def work(self) -> None:
        async with AsyncExitStack() as stack:
            self._session = session = await self._open(stack)
            for text in self._guidance:
                session.send(Steer(text))
            model, tools = session.model, tuple(session.services.gate.tools)
            await self.attest(target_id=model.target, wire_model_id=model.name, tools=tools)
            self.inherit()
            outcome = await session.run(self.spec.prompt)
            output(protocol.Answered(outcome.text))

    async def _open(self, stack: AsyncExitStack) -> Session:
        spec, parts = self.spec, await self.assemble(stack)
        route, runner = spec.settings.orchestrator, parts.tool_env.runner
        choice = ModelChoice(route.target, route.model, api_key=spec.api_key)
        config_source = ConfigReloader(
            parts.paths, lambda: Configuration(spec.settings), runner, parts.events, choice, None
        )
        stack.push_async_callback(config_source.aclose)
        await config_source.change({})
        plugins = (
            [HandbookPlugin(parts.paths, Path(spec.root), parts.journal)]
            if spec.recipe.reads_handbook
            else []
        )
        return await stack.enter_async_context(
            aclosing(parts.session(config_source, self._toolset, plugins=plugins))
        )

    def _toolset(self, setup: TurnConfig) -> Toolset:
        recipe = self.spec.recipe
        contract, budget = recipe.result_contract, recipe.budget
        every = self.parts.toolset(setup, [ledger_tool(self._mirror, self._post)]).tools
        tools = {name: every[name] for name in recipe.tools if name in every}
        terms = f"You have {budget.tool_calls} calls. {contracts.duty(contract)}"
        worker_limits = WorkerLimits(
            persona=f"{recipe.persona}\n\n{terms}",
            calls=budget.tool_calls,
            reserve=budget.read_reserve or 0,
            synthesis=budget.synthesis,
            complaint=lambda answer: contracts.complaint(contract, answer, self.observer),
        )
        return Toolset(tools, list(tools), worker_limits)

    async def _post(self, body: Body) -> str | None:
        control(protocol.Post(body))
        return await self._post_answers.get()
