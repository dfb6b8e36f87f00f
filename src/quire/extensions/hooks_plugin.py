"""Running the user's hooks. They can add words, refuse or protect, and never allow."""

import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quire.agent.journal import Journal
from quire.agent.plugin import Plugin
from quire.agent.tool_environment import ToolEnvironment
from quire.core.effects import Runs
from quire.core.errors import QuireError, explain
from quire.core.events import Notice, warning_once
from quire.core.messages import ToolCall, note
from quire.core.process import Launch
from quire.core.records import Record, to_json
from quire.core.text import clip_line
from quire.core.tool import ToolResult
from quire.extensions.places import ResourceFolders
from quire.ledger.entries import Protected
from quire.workspace.capture import OutputCapture
from quire.workspace.files import resolve

if TYPE_CHECKING:
    from quire.extensions.hooks import Hook, HookEffect, Moment

PAYLOAD_VERSION = 1
BLOCKING_STATUS = 2
MAX_OUTPUT = 4_000
MAX_CONTINUATIONS = 3


class _Said(Record, frozen=True):
    """Words that are no reminder go with the call's result, where there is one."""

    text: str = ""
    blocks: bool = False
    is_reminder: bool = False


class HooksPlugin(Plugin):
    """They are read at the start of each turn, before the model can have changed them."""

    def __init__(
        self, places: Callable[[], ResourceFolders], journal: Journal, tool_env: ToolEnvironment
    ) -> None:
        self._places, self._journal, self._tool_env = places, journal, tool_env
        self._hooks: list[Hook] = []
        self._notes: list[str] = []
        self._warn = warning_once(journal.emit)
        self._reset()

    async def begin_turn(self, task: str) -> Iterable[str]:
        self._load()
        self._reset()
        for hook in self._hooks:
            if script := hook.script(self._tool_env.root):
                self._protect(script, f"the hook {hook.id} runs it")
        if reason := await self._refusal("turn_start", {"prompt": task}):
            raise QuireError(reason)
        return ()

    def before_step(self) -> list[str]:
        notes, self._notes = self._notes, []
        return notes

    async def before_call(self, call: ToolCall) -> str | None:
        self._required.discard(call.name)
        reason = await self._refusal("before_tool", _about(call))
        return reason or self._locked

    async def after_call(self, call: ToolCall, result: ToolResult) -> str | None:
        told = {"text": result.text, "isError": result.is_error}
        said = await self._fire("after_tool", _about(call) | {"result": told})
        self._notes += (each.text for each in said if each.is_reminder)
        return "\n".join(each.text for each in said if not each.is_reminder)

    async def after_summary(self) -> None:
        self._load()
        await self._fire("on_compaction", {})

    async def before_finish(self) -> str | None:
        answer = self._journal.view.units[-1].message.text
        reason = await self._refusal("turn_end", {"answer": answer, "continued": self._continued})
        if self._required and not reason:
            reason = f"A hook requires that you use `{self._required.pop()}` before you finish."
        if not reason or self._continued == MAX_CONTINUATIONS:
            for text in filter(
                None, (*self.before_step(), reason)
            ):  # there is no next step to bring it
                self._journal.add_message(note(text))
                self._journal.emit(Notice("warning", text))
            return None
        self._continued += 1
        return reason

    def _reset(self) -> None:
        self._required: set[str] = set()
        self._locked: str | None = None
        self._continued = 0

    def _load(self) -> None:
        places, self._hooks = self._places(), []
        if places.hook_files():
            from quire.extensions.hooks import load_hooks

            self._hooks = load_hooks(places)
        for hook in self._hooks:
            self._warn(hook.slip_in_tools([tool.name for tool in self._journal.view.prompt.tools]))

    async def _refusal(self, moment: "Moment", facts: dict[str, object]) -> str:
        said = await self._fire(moment, facts)
        self._notes += (each.text for each in said if not each.blocks)
        return "\n".join(each.text for each in said if each.blocks)

    async def _fire(self, moment: "Moment", facts: dict[str, object]) -> list[_Said]:
        every = []
        for hook in (hook for hook in self._hooks if hook.on == moment):
            if hook.tools and "tool" in facts and _names(facts).isdisjoint(hook.tools):
                continue
            if hook.kind == "command":
                said = await self._run(hook, facts)
            elif hook.kind == "effect" and hook.effect:
                said = self._apply(hook, hook.effect)
            else:
                said = _Said(hook.message, (moment, hook.severity) == ("before_tool", "hard-block"))
            if said.text:
                every.append(_Said(f"[hook {hook.id}] {said.text}", said.blocks, said.is_reminder))
        return every

    async def _run(self, hook: "Hook", facts: dict[str, object]) -> _Said:
        """A hook that cannot run, or is too slow, is named and blocks nothing."""
        tool_env, out, err = self._tool_env, OutputCapture(), OutputCapture()
        argv, folder = hook.words, tool_env.root / hook.cwd
        own = {"version": PAYLOAD_VERSION, "event": hook.on, "project": str(tool_env.root)}
        payload = to_json(own | {"sessionId": self._journal.ledger.header.id} | facts) + b"\n"
        launch = Launch(argv, folder, hook.timeout_ms / 1000, stdin=payload)
        try:
            effects = [Runs(shlex.join(argv), str(folder))]
            async with tool_env.open_call(effects, unsandboxed=not hook.sandbox) as place:
                status = await place.runner.run(launch, out, err)
        except (OSError, QuireError) as error:
            why = explain(error)
            slow = f"it took over {hook.timeout_ms} ms" if isinstance(error, TimeoutError) else ""
            self._warn(f"The hook `{hook.id}` was passed over: {slow or why}.")
            return _Said()
        if err.text.startswith("bwrap: "):
            self._warn(f"The hook `{hook.id}` was passed over: {err.text.strip()}")
            return _Said()
        blocks = status == BLOCKING_STATUS
        text = out.text.strip() or err.text.strip() or ("It refused." if blocks else "")
        text = clip_line(tool_env.redact(text), MAX_OUTPUT)
        return _Said(text, blocks, hook.shown_as == "reminder")

    def _protect(self, path: Path, reason: str) -> None:
        if str(path) not in self._journal.view.protected:
            self._journal.protect(Protected(str(path), reason, "user"))

    def _apply(self, hook: "Hook", effect: "HookEffect") -> _Said:
        match effect.kind:
            case "protect_path":
                path = resolve(self._tool_env.root, effect.path)
                self._protect(path, effect.reason or f"hook {hook.id}")
            case "require_tool" if not self._continued:
                self._required.add(effect.tool_name.lower())
            case "lock_tools":
                self._locked = f"the hook `{hook.id}` has locked the tools for this turn."
            case "block_tool":
                return _Said(effect.reason, blocks=True)
            case "request_continuation":
                return _Said("" if self._continued else effect.message, blocks=True)
        return _Said(effect.message, is_reminder=effect.kind == "inject_reminder")


def _about(call: ToolCall) -> dict[str, object]:
    return {"tool": call.name, "arguments": call.arguments}


def _names(facts: dict[str, Any]) -> set[str]:
    """A tool of an MCP server goes by its own name too, and a patch by `apply_patch`."""
    if facts["tool"] in ("edit", "write") and "patch" in facts["arguments"]:
        return {facts["tool"], "apply_patch"}
    inner = facts["arguments"].get("name") if facts["tool"] == "mcp" else facts["tool"]
    return {facts["tool"], str(inner).lower()}
