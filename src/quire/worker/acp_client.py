"""Quire's side of a conversation with another agent: judging its requests, and recording."""

import shlex
from pathlib import Path
from typing import Any

from acp import schema
from msgspec.structs import replace

from quire.agent.services import SessionServices
from quire.core import effects
from quire.core.effects import Effect, Runs, Unknown
from quire.core.errors import ToolError
from quire.core.events import CallOutcome, StepStarted, TextDelta
from quire.core.messages import AssistantMessage, Text, ToolCall, ToolMessage
from quire.core.text import KB, clip_line, one_line
from quire.extensions.hooks_plugin import HooksPlugin
from quire.ledger.entries import UNSANDBOXED, ToolReturned
from quire.workspace.files import resolve

_TOOLS = {
    **dict.fromkeys(("edit", "delete", "move"), "edit write"),
    "execute": "bash",
    "search": "grep find",
    "fetch": "web_fetch",
}


class AcpToolCall:
    """A tool call of another agent, built from updates that each replace some `fields`."""

    def __init__(self, name: str) -> None:
        self.id = name
        self.fields = dict[str, Any]()
        self.denial: str | None = None
        self.was_approved = False

    @property
    def kind(self) -> str:
        return str(self.fields.get("kind", "other"))

    @property
    def call(self) -> ToolCall:
        """The call as Quire's ledger records it."""
        said = {"title": one_line(self.fields.get("title", ""), 300), "command": self._command}
        said["path"] = next(iter(self._paths), "")
        return ToolCall(self.id, self.kind, {key: text for key, text in said.items() if text})

    @property
    def tools(self) -> list[str]:
        """Quire's tools that do the same."""
        return _TOOLS.get(self.kind, self.kind).split()

    @property
    def output(self) -> str:
        blocks = (each.get("content", {}) for each in self.fields.get("content", ()))
        return "\n".join(block["text"] for block in blocks if "text" in block)

    def effects(self, agent: str, folder: Path) -> tuple[effects.Effect, ...]:
        """Return the call's effects. They are unknown if it does not say what it acts on."""
        paths = list(dict.fromkeys(str(resolve(folder, path)) for path in self._paths))
        match self.kind:
            case "read" | "search" if paths:
                return tuple(map(effects.Reads, paths))
            case "edit" | "delete" | "move":
                return tuple(map(effects.Writes, paths)) or (effects.Unknown(),)
            case "execute" if self._command:
                inner = str(resolve(folder, str(self._input.get("cwd") or ".")))
                return (effects.Runs(self._command, inner),)
            case "read" | "execute" | "switch_mode":
                return (effects.Unknown(),)
            case "think":
                return (effects.UsesSession(),)
            case _:
                return (effects.Calls(f"{agent}/{self.kind}"), *map(effects.Writes, paths))

    @property
    def _input(self) -> dict[str, Any]:
        return given if isinstance(given := self.fields.get("raw_input"), dict) else {}

    @property
    def _command(self) -> str:
        given = self._input.get("command", "")
        return shlex.join(map(str, given)) if isinstance(given, list) else str(given)

    @property
    def _paths(self) -> list[str]:
        placed = (*self.fields.get("locations", ()), *self.fields.get("content", ()))
        named = (
            value for key, value in self._input.items() if key.lower().endswith(("path", "file"))
        )
        found = (*(each.get("path") for each in placed), *named)
        return list(dict.fromkeys(path for path in found if isinstance(path, str) and path))


_MAX_OUTPUT = 16 * KB
_OUTCOMES: dict[object, CallOutcome] = {"completed": "ok", "failed": "error"}


class AcpWorkerClient:
    """The ACP client that judges another agent's requests and records its calls.

    A call is recorded when it ends, so that its result follows it whatever else is running.
    """

    def __init__(
        self, services: SessionServices, agent: str, folder: Path, governance: str
    ) -> None:
        self._services = services
        self._agent = agent
        self._folder = folder
        self._governance = governance
        self._open: dict[str, AcpToolCall] = {}
        self._text = ""
        self.pending_requests = 0
        """The number of the agent's requests that wait for an answer."""

    async def session_update(self, update: Any, **_: Any) -> None:
        match update:
            case schema.AgentMessageChunk(content=schema.TextContentBlock(text=text)):
                self._text += text
                self._services.events(TextDelta(text))
            case schema.ToolCallStart() | schema.ToolCallProgress():
                call = self._update_call(update)
                if outcome := _OUTCOMES.get(update.status):
                    self._record(call, outcome)

    async def request_permission(
        self, tool_call: schema.ToolCallUpdate, options: list[schema.PermissionOption], **_: Any
    ) -> schema.RequestPermissionResponse:
        """Allow or reject a call, only ever once: a lasting grant would bypass this."""
        call = self._update_call(tool_call)
        self.pending_requests += 1
        try:
            call.denial = await self._denial(call)
        finally:
            self.pending_requests -= 1
        wanted = "reject_once" if call.denial else "allow_once"
        chosen = (
            {"outcome": "selected", "optionId": o.option_id} for o in options if o.kind == wanted
        )
        outcome = next(chosen, {"outcome": "cancelled"})
        return schema.RequestPermissionResponse.model_validate({"outcome": outcome})

    def finish(self) -> str:
        """Record what is left, and return the answer."""
        for call in list(self._open.values()):
            self._record(call, "interrupted", with_text=False)
        if answer := self._services.tool_env.redact(self._text.strip()):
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
            call.call, self._effects(call), (), lambda: "", is_ours=False
        )
        call.was_approved = authorization.approved
        return authorization.denial

    def _update_call(self, update: schema.ToolCall | schema.ToolCallUpdate) -> AcpToolCall:
        call = self._open.setdefault(update.tool_call_id, AcpToolCall(update.tool_call_id))
        call.fields |= update.model_dump(exclude_none=True)
        return call

    def _effects(self, call: AcpToolCall) -> tuple[Effect, ...]:
        try:
            return call.effects(self._agent, self._folder)
        except ToolError:  # what it gave is no path
            return (Unknown(),)

    def _record(self, call: AcpToolCall, outcome: CallOutcome, *, with_text: bool = True) -> None:
        """Record a call and its result. One that succeeded counts as run, even if refused."""
        journal = self._services.journal
        redact = self._services.tool_env.redact
        text_before = ""
        if with_text:
            text_before = redact(self._text.strip())
            self._text = ""
        del self._open[call.id]
        outcome = "blocked" if call.denial and outcome != "ok" else outcome
        said = f"Denied: {call.denial}" if outcome == "blocked" else call.output
        text = clip_line(redact(said), _MAX_OUTPUT)
        effects = self._effects(call)
        journal.add_message(
            AssistantMessage((*([Text(text_before)] if text_before else []), call.call), "toolUse")
        )
        message = ToolMessage((Text(text),), call.id, call.kind, outcome != "ok")
        details = {"sandbox": UNSANDBOXED} if any(isinstance(e, Runs) for e in effects) else {}
        journal.add_result(
            call.call,
            ToolReturned(message, outcome, effects, details=details, approved=call.was_approved),
        )
        self._services.events(StepStarted())
