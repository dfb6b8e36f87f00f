"""Quire's side of a conversation with another agent: judging its requests, and recording."""

from pathlib import Path
from typing import Any

from acp import schema
from msgspec.structs import replace

from quire.agent.services import SessionServices
from quire.core.effects import Effect, Runs, Unknown
from quire.core.errors import ToolError
from quire.core.events import CallOutcome, StepStarted, TextDelta
from quire.core.messages import AssistantMessage, Text, ToolMessage
from quire.core.text import KB, clip_line
from quire.dispatch.acp_calls import AcpToolCall
from quire.extensions.hooks_plugin import HooksPlugin
from quire.ledger.entries import UNSANDBOXED, ToolReturned

_MOST_KEPT = 16 * KB
_ENDS: dict[object, CallOutcome] = {"completed": "ok", "failed": "error"}


class AcpWorkerClient:
    """A call is recorded when it ends, so that its result follows it whatever else is running."""

    def __init__(
        self, services: SessionServices, agent: str, folder: Path, governance: str
    ) -> None:
        self._services, self._agent, self._folder, self._governance = (
            services,
            agent,
            folder,
            governance,
        )
        self._open: dict[str, AcpToolCall] = {}
        self._words = ""
        self.questions = 0
        """How many of its requests wait for an answer."""

    async def session_update(self, update: Any, **_: Any) -> None:
        match update:
            case schema.AgentMessageChunk(content=schema.TextContentBlock(text=text)):
                self._words += text
                self._services.events(TextDelta(text))
            case schema.ToolCallStart() | schema.ToolCallProgress():
                call = self._learn(update)
                if outcome := _ENDS.get(update.status):
                    self._record(call, outcome)

    async def request_permission(
        self, tool_call: schema.ToolCallUpdate, options: list[schema.PermissionOption], **_: Any
    ) -> schema.RequestPermissionResponse:
        """Leave is only ever given for once, since a lasting one would not come here again."""
        call = self._learn(tool_call)
        self.questions += 1
        try:
            call.denial = await self._denial(call)
        finally:
            self.questions -= 1
        wanted = "reject_once" if call.denial else "allow_once"
        chosen = (
            {"outcome": "selected", "optionId": o.option_id} for o in options if o.kind == wanted
        )
        outcome = next(chosen, {"outcome": "cancelled"})
        return schema.RequestPermissionResponse.model_validate({"outcome": outcome})

    def conclude(self) -> str:
        """Record what is left, and return the answer."""
        for call in list(self._open.values()):
            self._record(call, "interrupted", with_words=False)
        if answer := self._services.tool_env.redact(self._words.strip()):
            self._services.journal.add_message(AssistantMessage((Text(answer),)))
        return answer

    async def _denial(self, call: AcpToolCall) -> str | None:
        for name in call.tools:
            if reason := await self._services.plugin(HooksPlugin).before_call(
                replace(call.call, name=name)
            ):
                return reason
        if self._governance in ("agent-managed", "deny-all"):
            return "toolGovernance is deny-all." if self._governance == "deny-all" else None
        authorization = await self._services.authorizer.authorize(
            call.call, self._effects(call), (), lambda: ""
        )
        call.was_approved = authorization.approved
        return authorization.denial

    def _learn(self, told: schema.ToolCall | schema.ToolCallUpdate) -> AcpToolCall:
        call = self._open.setdefault(told.tool_call_id, AcpToolCall(told.tool_call_id))
        call.fields |= told.model_dump(exclude_none=True)
        return call

    def _effects(self, call: AcpToolCall) -> tuple[Effect, ...]:
        try:
            return call.effects(self._agent, self._folder)
        except ToolError:  # what it gave is no path
            return (Unknown(),)

    def _record(self, call: AcpToolCall, outcome: CallOutcome, *, with_words: bool = True) -> None:
        """One that it says has succeeded counts as run, even if it was refused."""
        journal, redact = self._services.journal, self._services.tool_env.redact
        words = ""
        if with_words:
            words, self._words = redact(self._words.strip()), ""
        del self._open[call.id]
        outcome = "blocked" if call.denial and outcome != "ok" else outcome
        said = f"Denied: {call.denial}" if outcome == "blocked" else call.output
        text = clip_line(redact(said), _MOST_KEPT)
        effects = self._effects(call)
        journal.add_message(
            AssistantMessage((*([Text(words)] if words else []), call.call), "toolUse")
        )
        message = ToolMessage((Text(text),), call.id, call.kind, outcome != "ok")
        details = {"sandbox": UNSANDBOXED} if any(isinstance(e, Runs) for e in effects) else {}
        journal.add_result(
            call.call,
            ToolReturned(message, outcome, effects, details=details, approved=call.was_approved),
        )
        self._services.events(StepStarted())
