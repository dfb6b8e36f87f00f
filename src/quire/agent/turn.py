"""The loop: ask the model, run its calls, and go round until it answers."""

import asyncio
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from quire.agent.demands import Demands
from quire.agent.gate import Gate
from quire.agent.guards import LoopGuard
from quire.agent.prompt_size import WHOLE_PROMPT_ABOVE, prompt_window
from quire.agent.retries import reply_with_retries
from quire.agent.task_check import TaskCheck
from quire.agent.truncation import output_budget
from quire.agent.turn_config import WorkerLimits
from quire.agent.verification import VerificationState
from quire.agent.window import ContextWindow, NoRoomError
from quire.core.aliases import in_own_names
from quire.core.errors import ContextOverflowError, QuireError
from quire.core.events import Delta, Notice, Outcome, Retracted, StepStarted, TextDelta, TurnStatus
from quire.core.messages import AssistantMessage, Stop, Text, ToolCall, Usage, note
from quire.core.model import Model, Request
from quire.core.text import one_line
from quire.core.tool import ToolResult
from quire.settings.schema import Settings

if TYPE_CHECKING:
    from quire.agent.assistance import SmallModelAssistant

MAX_UNUSABLE_REPLIES = 3
MAX_REPAIRS = 2

_MAX_OVERFLOWS = 24
_SMALLER = "No call in it was run. Send less at a time: write a long file in several pieces."
_UNUSABLE: dict[Stop, str] = {
    "length": "Your reply was cut off at the output limit. Go on from there, briefly.",
    "callCut": f"Your reply was cut off at the output limit. {_SMALLER}",
    "malformed": f"A call in your reply was cut off or was not valid JSON. {_SMALLER}",
    "stop": "Your reply was empty. Go on with the task, or give your answer.",
}


class Turn:
    """The work that follows one prompt."""

    def __init__(
        self,
        model: Model,
        gate: Gate,
        window: ContextWindow,
        settings: Settings,
        worker_limits: WorkerLimits | None,
    ) -> None:
        self._model, self._gate, self._settings = model, gate, settings
        self._journal, self._inbox, self._window = gate.journal, gate.inbox, window
        has_scout = "dispatch" in gate.tools and prompt_window(model.info) > WHOLE_PROMPT_ABOVE
        budget = settings.guardrails.turn_tool_call_budget
        self._guard = (
            LoopGuard(worker_limits.calls, worker_limits.reserve)
            if worker_limits
            else LoopGuard(budget, has_scout=has_scout)
        )
        self._worker_limits, self._repairs = worker_limits, 0
        self._demands = Demands(gate.finish, self._call_unasked, None)
        self._assistance: SmallModelAssistant | None = None
        self._usage, self._requests = Usage(), 0
        self._answer, self._summary = "", self._journal.view.summary
        self._streamed: list[str] = []
        self._before_prompt: str | None = None
        """The entry that the prompt follows, until the model has replied."""

    async def run(self, task: str) -> str | None:
        """Take steps until the model answers. Return the reason if a guard stopped it."""
        await self._begin(task)
        unusable, unfinished = 0, ""
        while not self._guard.exhausted:
            if stop := self._ceiling_reached() or self._calls_spent():
                return stop
            reply = await self._step()
            self._answer = unfinished + reply.text if reply.stop in ("stop", "length") else ""
            unfinished = ""
            if reply.calls or self._is_assisted or (reply.stop == "stop" and reply.text):
                unusable = 0
                if await self._is_answer(reply) and await self._may_end():
                    break
            elif (unusable := unusable + 1) == MAX_UNUSABLE_REPLIES:
                last = f". The last: {one_line(reply.fault, 300)}" if reply.fault else ""
                return f"{unusable} replies in a row were cut off, malformed or empty{last}"
            else:
                unfinished = self._answer if reply.stop == "length" else ""
                self._journal.say(note(reply.fault or _UNUSABLE[reply.stop]))
        return None if self._guard.is_winding_up and self._answer else self._guard.locked

    async def compact(self, focus: str = "") -> None:
        """Summarise now, whatever the pressure."""
        await self._window.make_room(self._spend, "force", focus)
        await self._tell_of_summary()

    def keep_partial_reply(self) -> None:
        """Record what the person saw of a reply that they cancelled."""
        if text := "".join(self._streamed).strip():
            self._journal.say(AssistantMessage((Text(text),), "aborted"))

    def verdict(self, review: VerificationState) -> str | None:
        """Return Quire's own warning about the turn's checks, if one is due."""
        from quire.agent.verdict import verdict

        return verdict(review, self._answer, self._journal.view.checks, self._demands.must_pass)

    def outcome(self, status: TurnStatus, reason: str | None, review: VerificationState) -> Outcome:
        spent = self._usage, self._requests
        return Outcome(status, self._answer, *spent, reason, review.changed, review.verification)

    async def _begin(self, task: str) -> None:
        ledger = self._journal.ledger
        self._before_prompt = ledger.places[ledger.leaf or ""].parent or ""
        try:
            notes = [
                text for plugin in self._gate.plugins for text in await plugin.begin_turn(task)
            ]
        except QuireError:  # then no later turn may send the prompt either
            self._journal.branch_from(self._before_prompt)
            raise
        for text in notes:
            self._journal.say(note(text))
        if os.environ.get("QUIRE_FORCE_COMPACT") == "1":
            await self.compact()
        if self._settings.auto_check and not self._worker_limits:
            check = TaskCheck(self._gate, self._call_unasked, task)
            self._demands = Demands(self._gate.finish, self._call_unasked, check)
            if self._model.info.small and check.named.must_pass:
                from quire.agent.assistance import SmallModelAssistant

                self._assistance = SmallModelAssistant(self._gate, self._call_unasked, check, task)

    @property
    def _is_assisted(self) -> bool:
        return self._assistance is not None and self._assistance.is_active

    async def _is_answer(self, reply: AssistantMessage) -> bool:
        """Carry out what a reply asks for, and tell whether it is meant to end the turn."""
        if reply.calls:
            await asyncio.sleep(0)  # so that what a listener has begun for them gets going
            results = await self._settle(reply.calls, self._guard)
            if last := [result.text for result in results if result.ends_turn]:
                self._answer = "\n".join(last)
            return bool(last)
        if self._assistance and self._assistance.is_active:
            return await self._assistance.apply(reply)
        return True

    def _ceiling_reached(self) -> str | None:
        spent, ceiling = self._journal.spent.cost_usd, self._settings.budget.session_ceiling_usd
        if spent and ceiling and spent >= ceiling:
            return (
                f"the session has cost ${spent:.2f}, and its ceiling is ${ceiling:g}. "
                "Raise budget.sessionCeilingUsd to go on"
            )
        return None

    def _calls_spent(self) -> str | None:
        """Have a worker that has used its calls answer, or return the reason to stop it."""
        if not (self._worker_limits and self._guard.is_spent) or self._guard.is_winding_up:
            return None
        if not self._worker_limits.synthesis:
            return f"the turn has used its {self._worker_limits.calls} calls"
        self._guard.wind_up()
        self._inbox.post("You have used all your calls. Give your final answer now.")
        return None

    def _ask_for_repair(self) -> None:
        if (
            self._worker_limits
            and self._repairs < MAX_REPAIRS
            and (complaint := self._worker_limits.complaint(self._answer))
        ):
            self._repairs += 1
            self._guard.wind_up()
            self._inbox.post(complaint)

    async def _may_end(self) -> bool:
        if not (self._inbox.messages or self._guard.locked):
            rigor, contract = self._settings.rigor, self._gate.tool_env.contract
            is_high = rigor == "high" or (rigor == "auto" and contract.raises_rigor)
            demand = await self._demands.next(high_rigor=is_high)
            for plugin in self._gate.plugins:
                demand = demand or await plugin.before_finish()
            if demand:
                self._inbox.post(demand)
        if not self._inbox.messages:
            self._ask_for_repair()
        return not self._inbox.messages

    async def _settle(self, calls: Sequence[ToolCall], guard: LoopGuard) -> list[ToolResult]:
        room = int(self._window.size / max(1.0, self._journal.view.meter.scale))
        return await self._gate.run(calls, guard, output_budget(self._settings.guardrails, room))

    async def _call_unasked(self, call: ToolCall) -> ToolResult:
        (result,) = await self._settle([call], LoopGuard(1))
        return result

    async def _step(self) -> AssistantMessage:
        while self._inbox.messages:
            self._journal.say(self._inbox.messages.popleft())
        self._bring_news()
        if self._assistance and (advice := await self._assistance.before_step()):
            self._journal.say(note(advice))
        if await self._window.make_room(self._spend):
            await self._tell_of_summary()
            self._bring_news()
        self._journal.emit(StepStarted())
        overflows = 0
        while True:
            try:
                reply = await self._ask()
            except ContextOverflowError as overflow:
                if (overflows := overflows + 1) > _MAX_OVERFLOWS:
                    raise
                await self._recover(overflow)
            else:
                self._before_prompt = None
                self._journal.say(reply)
                return reply

    async def _recover(self, overflow: ContextOverflowError) -> None:
        try:
            await self._window.recover(overflow, self._spend)
        except NoRoomError as error:
            if self._before_prompt is None:
                raise
            self._journal.branch_from(self._before_prompt)  # or it would fail every later turn
            raise QuireError(f"{error} Then give the task again.") from None
        await self._tell_of_summary()

    def _bring_news(self) -> None:
        for text in [text for plugin in self._gate.plugins for text in plugin.before_step()]:
            self._journal.say(note(text))

    async def _tell_of_summary(self) -> None:
        if self._summary is not (summary := self._journal.view.summary):
            self._summary = summary
            for plugin in self._gate.plugins:
                await plugin.summarised()

    async def _ask(self) -> AssistantMessage:
        view, max_tokens = self._journal.view, self._window.max_tokens
        may_call = not self._guard.locked
        must_call, self._demands.only_talks = self._demands.only_talks, False
        in_prose = self._is_assisted
        request = Request(
            view.prompt, view.messages, max_tokens, self._gate.blobs, may_call, must_call, in_prose
        )
        reply = await reply_with_retries(self._model, request, self._settings.retry, self._relay)
        self._streamed.clear()
        self._spend(reply)
        try:
            self._window.check(reply, max_tokens)
        except ContextOverflowError:
            self._journal.emit(Retracted())
            raise
        return in_own_names(reply, self._parameters) if reply.calls else reply

    @property
    def _parameters(self) -> dict[str, list[str]]:
        tools = self._gate.callable_tools.values()
        return {tool.name: tool.parameter_names for tool in tools}

    def _spend(self, reply: AssistantMessage) -> None:
        self._requests += 1
        self._usage += reply.usage or Usage()

    def _relay(self, event: Delta | Notice) -> None:
        if isinstance(event, TextDelta):
            self._streamed.append(event.text)
        elif isinstance(event, Retracted):
            self._streamed.clear()
        self._journal.emit(event)
