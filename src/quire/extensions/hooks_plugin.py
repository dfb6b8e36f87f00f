"""The plugin that runs the user's hooks. They can add text, refuse or protect, but never allow."""

import asyncio
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from quire.agent.journal import Journal
from quire.agent.plugin import Plugin
from quire.agent.tool_environment import ToolEnvironment
from quire.core.effects import Runs
from quire.core.errors import QuireError, describe_error
from quire.core.events import Event, Notice, ResultRecalled, warn_once
from quire.core.messages import ToolCall, note
from quire.core.process import Launch
from quire.core.records import Record, to_json
from quire.core.text import clip_line, one_line
from quire.core.tool import ToolResult
from quire.extensions.resources import ResourceFolders
from quire.ledger.entries import Protected
from quire.workspace.capture import OutputCapture
from quire.workspace.files import resolve
from quire.workspace.jobs import describe_exit

if TYPE_CHECKING:
    from quire.extensions.hooks import Hook, HookEffect, HookEvent

PAYLOAD_VERSION = 1
BLOCKING_STATUS = 2
MAX_OUTPUT = 4_000
MAX_CONTINUATIONS = 3


class _HookOutput(Record, frozen=True):
    """A hook's output. Text that is no reminder goes with the call's result, where there is one."""

    text: str = ""
    blocks: bool = False
    is_reminder: bool = False


class HooksPlugin(Plugin):
    """Plugin that fires hooks. It reads them as a turn starts, before the model can edit them."""

    def __init__(
        self,
        get_folders: Callable[[], ResourceFolders],
        journal: Journal,
        tool_env: ToolEnvironment,
    ) -> None:
        self._get_folders = get_folders
        self._journal = journal
        self._tool_env = tool_env
        self._hooks: list[Hook] = []
        self._notes: list[str] = []
        self._recalls: set[asyncio.Task[object]] = set()
        self._warn = warn_once(journal.emit)
        self._reset()

    def listen(self, event: Event) -> None:
        """Start the hooks of a recall. A user's recall is no part of a turn, so none awaits it."""
        if not isinstance(event, ResultRecalled):
            return
        if event.trigger == "operator":
            self._reload()
        if any(hook.on == "on_compaction" for hook in self._hooks):
            fields = {"stage": "working_set_recall", "ref": event.ref, "trigger": event.trigger}
            self._recalls.add(asyncio.create_task(self._fire("on_compaction", dict(fields))))

    async def aclose(self) -> None:
        await self._finish_recalls()

    async def _finish_recalls(self) -> None:
        running = self._recalls
        self._recalls = set()
        await asyncio.gather(*running)

    async def begin_turn(self, task: str) -> Iterable[str]:
        await self._finish_recalls()
        self._load()
        self._reset()
        for hook in self._hooks:
            if script := hook.find_script(self._tool_env.root):
                self._protect(script, f"the hook {hook.id} runs it")
        if reason := await self._check("turn_start", {"prompt": task}):
            raise QuireError(reason)
        return ()

    def before_step(self) -> list[str]:
        notes = self._notes
        self._notes = []
        return notes

    async def before_call(self, call: ToolCall) -> str | None:
        self._required_tools.discard(call.name)
        reason = self._hooks and await self._check("before_tool", _call_fields(call))
        return reason or self._lock_reason

    async def after_call(self, call: ToolCall, result: ToolResult) -> str | None:
        if not (self._hooks or self._recalls):
            return None
        await self._finish_recalls()
        outcome = {"text": result.text, "isError": result.is_error}
        outputs = await self._fire("after_tool", _call_fields(call) | {"result": outcome})
        self._notes += (each.text for each in outputs if each.is_reminder)
        return "\n".join(each.text for each in outputs if not each.is_reminder)

    async def after_summary(self) -> None:
        self._reload()
        await self._fire("on_compaction", {"stage": "summary"})

    async def before_finish(self) -> str | None:
        answer = self._journal.view.units[-1].message.text
        reason = await self._check("turn_end", {"answer": answer, "continued": self._continuations})
        if self._required_tools and not reason:
            required = self._required_tools.pop()
            reason = f"A hook requires that you use `{required}` before you finish."
        if not reason or self._continuations == MAX_CONTINUATIONS:
            # No step follows that could deliver the notes, so they are added here.
            for text in filter(None, (*self.before_step(), reason)):
                self._journal.add_message(note(text))
                self._journal.emit(Notice("warning", text))
            return None
        self._continuations += 1
        return reason

    def _reset(self) -> None:
        self._required_tools: set[str] = set()
        self._lock_reason: str | None = None
        self._continuations = 0

    def _load(self) -> None:
        folders = self._get_folders()
        if not (folders.hook_files() or folders.lost_hook_files()):
            self._hooks = []
            return
        from quire.extensions.hooks import load_hooks

        known = [tool.name for tool in self._journal.view.prompt.tools]
        self._hooks = [hook.as_meant(known, self._warn) for hook in load_hooks(folders)]

    def _reload(self) -> None:
        """Read the hooks where no turn starts. If they are faulty, the earlier ones stay."""
        try:
            self._load()
        except QuireError as error:
            self._warn(str(error))

    async def _check(self, event: "HookEvent", fields: dict[str, object]) -> str:
        """Fire an event's hooks and return their reasons to block. Their other text is a note."""
        outputs = await self._fire(event, fields)
        self._notes += (each.text for each in outputs if not each.blocks)
        return "\n".join(each.text for each in outputs if each.blocks)

    async def _fire(self, event: "HookEvent", fields: dict[str, object]) -> list[_HookOutput]:
        outputs = []
        for hook in (hook for hook in self._hooks if hook.on == event):
            if hook.tools and "tool" in fields and _tool_names(fields).isdisjoint(hook.tools):
                continue
            if hook.kind == "command":
                output = await self._run(hook, fields)
            elif hook.kind == "effect" and hook.effect:
                output = self._apply(hook, hook.effect)
            else:
                blocks = event == "before_tool" and hook.severity == "hard-block"
                output = _HookOutput(hook.message, blocks)
            if output.text:
                text = self._tool_env.redact(output.text)
                outputs.append(replace(output, text=f"[hook {hook.id}] {text}"))
        return outputs

    async def _run(self, hook: "Hook", fields: dict[str, object]) -> _HookOutput:
        tool_env = self._tool_env
        out = OutputCapture()
        err = OutputCapture()
        argv = hook.command
        folder = tool_env.root / hook.cwd
        common = {"version": PAYLOAD_VERSION, "event": hook.on, "project": str(tool_env.root)}
        payload = to_json(common | {"sessionId": self._journal.ledger.header.id} | fields) + b"\n"
        launch = Launch(argv, folder, hook.timeout_ms / 1000, stdin=payload)
        try:
            effects = [Runs(shlex.join(argv), str(folder))]
            opening = tool_env.open_call(effects, unsandboxed=not hook.sandbox, by_user=True)
            async with opening as call_env:
                status = await call_env.runner.run(launch, out, err)
        except TimeoutError:
            return self._failed(hook, f"it took over {hook.timeout_ms} ms", "Raise its `timeoutMs`")
        except (OSError, QuireError) as error:
            return self._failed(hook, describe_error(error), "Mend its command")
        if err.text.startswith("bwrap: ") or (hook.is_guard and _has_crashed(status, err.text)):
            last_line = tool_env.redact(err.text).strip().rpartition("\n")[2]
            why = one_line(last_line, 300) or describe_exit(status)
            return self._failed(hook, why, "Mend its command")
        blocks = status == BLOCKING_STATUS
        text = out.text.strip() or err.text.strip() or ("It refused." if blocks else "")
        text = clip_line(tool_env.redact(text), MAX_OUTPUT)
        return _HookOutput(text, blocks, hook.shown_as == "reminder")

    def _failed(self, hook: "Hook", why: str, remedy: str) -> _HookOutput:
        """Report a command that gave no verdict. If it is a guard, that counts as a refusal."""
        why = why.rstrip(".")
        if not hook.is_guard:
            self._warn(f"The hook `{hook.id}` was passed over: {why}.")
            return _HookOutput()
        advice = f"{remedy}, or give it `optional: true` in hooks.yaml if it is no guard."
        return _HookOutput(f"It blocks because it gave no verdict: {why}. {advice}", blocks=True)

    def _protect(self, path: Path, reason: str) -> None:
        if str(path) not in self._journal.view.protected:
            self._journal.protect(Protected(str(path), reason, "user"))

    def _apply(self, hook: "Hook", effect: "HookEffect") -> _HookOutput:
        match effect.kind:
            case "protect_path":
                path = resolve(self._tool_env.root, effect.path)
                self._protect(path, effect.reason or f"hook {hook.id}")
            case "require_tool" if not self._continuations:
                self._required_tools.add(effect.tool_name.lower())
            case "lock_tools":
                self._lock_reason = f"the hook `{hook.id}` has locked the tools for this turn."
            case "block_tool":
                return _HookOutput(effect.reason, blocks=True)
            case "request_continuation":
                return _HookOutput("" if self._continuations else effect.message, blocks=True)
        return _HookOutput(effect.message, is_reminder=effect.kind == "inject_reminder")


def _has_crashed(status: int, errors: str) -> bool:
    """Tell whether a command gave no verdict. A silent 1 is how `grep` and `test` say no match."""
    return bool(errors.strip()) if status == 1 else status not in (0, BLOCKING_STATUS)


def _call_fields(call: ToolCall) -> dict[str, object]:
    return {"tool": call.name, "arguments": call.arguments}


def _tool_names(fields: dict[str, Any]) -> set[str]:
    """Return the names by which a hook can match a call, with an MCP tool's and `apply_patch`."""
    if fields["tool"] in ("edit", "write") and "patch" in fields["arguments"]:
        return {fields["tool"], "apply_patch"}
    inner = fields["arguments"].get("name") if fields["tool"] == "mcp" else fields["tool"]
    return {fields["tool"], str(inner).lower()}
