"""The loop: ask the model, run its calls through the gate, and repeat until it answers."""

import asyncio
import os
from typing import TYPE_CHECKING

from quire.agent.budget import SessionBudget
from quire.agent.finish import FinishContract
from quire.agent.gate import Gate
from quire.agent.guards import LoopGuard
from quire.agent.retries import reply_with_retries
from quire.agent.services import SessionServices
from quire.agent.window import NoRoomError
from quire.core.errors import ContextOverflowError, CostCeilingError, QuireError
from quire.core.events import Delta, Notice, Retracted, StepStarted, TextDelta
from quire.core.messages import AssistantMessage, StopReason, Text, note
from quire.core.model import Request
from quire.core.text import one_line
from quire.ledger.entries import RequestDiscarded
from quire.models.aliases import translate_calls

if TYPE_CHECKING:
    from quire.agent.assistance import SmallModelAssistant

MAX_UNUSABLE_REPLIES = 3

_MAX_OVERFLOWS = 24
_SMALLER = "No call in it was run. Send less at a time: write a long file in several pieces."
_UNUSABLE: dict[StopReason, str] = {
    "length": "Your reply was cut off at the output limit. Go on from there, briefly.",
    "callCut": f"Your reply was cut off at the output limit. {_SMALLER}",
    "malformed": f"A call in your reply was cut off or was not valid JSON. {_SMALLER}",
    "stop": "Your reply was empty. Go on with the task, or give your answer.",
}


class Turn:
    """The steps that follow one prompt. A step is one reply of the model's, with its calls."""

    def __init__(self, services: SessionServices, task: str) -> None:
        services.guard = LoopGuard(services.settings.guardrails.turn_tool_call_budget)
        self.answer = ""
        self.budget = SessionBudget(services.journal, services.settings.budget.session_ceiling_usd)
        self._services = services
        self._journal = services.journal
        self._task = task
        self._gate = Gate(services)
        self.finish = FinishContract(self._gate, task)
        self._assistant: SmallModelAssistant | None = None
        self._summary = services.journal.view.summary
        self._streamed: list[str] = []
        self._before_prompt: str | None = None
        """The entry that the prompt follows, until the model has replied."""

    async def run(self) -> str | None:
        """Take steps until the model answers. If the turn is stopped first, return the reason."""
        try:
            await self._begin()
            return await self._take_steps()
        except CostCeilingError as error:
            return str(error)

    async def _take_steps(self) -> str | None:
        guard = self._services.guard
        unusable = 0
        unfinished = ""
        while not guard.ignores_lock:
            self.budget.check()
            if reason := next(filter(None, (p.stop_reason() for p in self._services.plugins)), ""):
                return reason
            reply = await self._next_reply()
            self.answer = unfinished + reply.text if reply.stop in ("stop", "length") else ""
            unfinished = ""
            if reply.calls or self._is_assisted or (reply.stop == "stop" and reply.text):
                unusable = 0
                if await self._act_on(reply) and await self._may_end():
                    break
            elif (unusable := unusable + 1) == MAX_UNUSABLE_REPLIES:
                last = f". The last: {one_line(reply.fault, 300)}" if reply.fault else ""
                return f"{unusable} replies in a row were cut off, malformed or empty{last}"
            else:
                unfinished = self.answer if reply.stop == "length" else ""
                self._journal.add_message(note(reply.fault or _UNUSABLE[reply.stop]))
        return None if guard.awaits_answer and self.answer else guard.lock_reason

    async def compact(self, focus: str = "") -> None:
        """Summarise the conversation now, however much room is left."""
        await self._services.window.make_room(self.budget, "force", focus)
        await self._notify_of_summary()

    def keep_partial_reply(self) -> None:
        """Record what the person saw of a reply that they cancelled, and what it cost."""
        usage = self.budget.cancelled
        if text := "".join(self._streamed).strip():
            self._journal.add_message(AssistantMessage((Text(text),), "aborted", usage))
        elif usage:
            self._journal.record(RequestDiscarded(usage))

    async def _begin(self) -> None:
        services = self._services
        ledger = self._journal.ledger
        self._before_prompt = ledger.locations[ledger.leaf or ""].parent or ""
        try:
            notes = [n for plugin in services.plugins for n in await plugin.begin_turn(self._task)]
        except QuireError:  # then no later turn may send the prompt either
            self._journal.branch_from(self._before_prompt)
            raise
        for text in notes:
            self._journal.add_message(note(text))
        if os.environ.get("QUIRE_FORCE_COMPACT") == "1":
            await self.compact()
        check = self.finish.begin()
        if check and services.config.model.info.small and check.named.must_pass:
            from quire.agent.assistance import SmallModelAssistant

            self._assistant = SmallModelAssistant(self._gate, check, self._task)

    async def _next_reply(self) -> AssistantMessage:
        """Add what is new to the conversation, make it fit the window, and record the reply."""
        inbox = self._services.inbox
        while inbox.messages:
            self._journal.add_message(inbox.messages.popleft())
        self._add_plugin_notes()
        if self._assistant and (advice := await self._assistant.before_step()):
            self._journal.add_message(note(advice))
        if await self._services.window.make_room(self.budget):
            await self._notify_of_summary()
            self._add_plugin_notes()
        self._journal.emit(StepStarted())
        overflows = 0
        while True:
            try:
                reply = await self._ask_model()
            except ContextOverflowError as overflow:
                if (overflows := overflows + 1) > _MAX_OVERFLOWS:
                    raise
                await self._recover_from(overflow)
            else:
                self._before_prompt = None
                self._journal.add_message(reply)
                return reply

    async def _ask_model(self) -> AssistantMessage:
        services = self._services
        request = Request(
            self._journal.view.prompt,
            self._journal.view.messages,
            services.window.max_tokens,
            services.paths.blobs,
            may_call=not services.guard.lock_reason,
            must_call=self.finish.needs_call,
            in_prose=self._is_assisted,
            budget=self.budget,
        )
        self.finish.needs_call = False
        model = services.config.model
        reply = await reply_with_retries(model, request, services.settings.retry, self._relay)
        self._streamed.clear()
        try:
            services.window.check(reply, request.max_tokens)
        except ContextOverflowError:
            self._journal.emit(Retracted())
            self.budget.discard(reply.usage)
            raise
        self.budget.count(reply.usage)
        return translate_calls(reply, services.parameter_names) if reply.calls else reply

    async def _act_on(self, reply: AssistantMessage) -> bool:
        """Carry out what a reply asks for, and tell whether it is meant to end the turn."""
        if reply.calls:
            if not self._services.reading_tools.issuperset(call.name for call in reply.calls):
                await asyncio.sleep(0)  # so that what a listener has begun for them gets going
            results = await self._gate.run(reply.calls, self._services.guard)
            if final := [result.text for result in results if result.ends_turn]:
                self.answer = "\n".join(final)
            return bool(final)
        if self._assistant and self._assistant.is_active:
            return await self._assistant.apply(reply)
        return True

    async def _may_end(self) -> bool:
        """Tell whether the answer stands. If not, the inbox holds what the model must yet do."""
        inbox = self._services.inbox
        plugins = self._services.plugins
        if not (inbox.messages or self._services.guard.lock_reason):
            demand = await self.finish.next_demand()
            for plugin in plugins:
                demand = demand or await plugin.before_finish()
            if demand:
                inbox.post(demand)
        for plugin in plugins:
            if not inbox.messages and (fault := plugin.check_answer(self.answer)):
                inbox.post(fault)
        return not inbox.messages

    async def _recover_from(self, overflow: ContextOverflowError) -> None:
        try:
            await self._services.window.recover(overflow, self.budget)
        except NoRoomError as error:
            if self._before_prompt is None:
                raise
            self._journal.branch_from(self._before_prompt)  # or it would fail every later turn
            raise QuireError(f"{error} Then give the task again.") from None
        await self._notify_of_summary()

    @property
    def _is_assisted(self) -> bool:
        return self._assistant is not None and self._assistant.is_active

    def _add_plugin_notes(self) -> None:
        for text in [text for plugin in self._services.plugins for text in plugin.before_step()]:
            self._journal.add_message(note(text))

    async def _notify_of_summary(self) -> None:
        if self._summary is not (summary := self._journal.view.summary):
            self._summary = summary
            for plugin in self._services.plugins:
                await plugin.after_summary()

    def _relay(self, event: Delta | Notice) -> None:
        """Pass on an event of the reply that is arriving, and keep its text."""
        if isinstance(event, TextDelta):
            self._streamed.append(event.text)
        elif isinstance(event, Retracted):
            self._streamed.clear()
        self._journal.emit(event)
