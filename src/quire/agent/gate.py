"""The gate, which every tool call passes: validate, authorize, run, truncate, record.

The methods stand in the order in which a call meets them.
"""

import asyncio
import os
import shlex
import time
import traceback
from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from quire.agent.authorizer import Authorization
from quire.agent.guards import WAIT_SECONDS, LoopGuard
from quire.agent.history import LedgerHistory
from quire.agent.services import SessionServices
from quire.agent.tool_environment import CallEnvironment
from quire.agent.truncation import PendingResult, StepResults, output_budget, truncate_result
from quire.core.effects import Calls, Effect, Fetches, Reads, Runs, Writes
from quire.core.errors import ToolError, describe_error
from quire.core.events import CallOutcome, Notice, ToolOutput, ToolStarted
from quire.core.messages import Text, ToolCall, ToolMessage
from quire.core.patch_calls import expand_patch_call
from quire.core.process import Runner
from quire.core.records import Record, map_strings, to_json
from quire.core.schema import SchemaError
from quire.core.text import HIDDEN_KEY, byte_length
from quire.core.tool import Tool, ToolContext, ToolResult
from quire.ledger.entries import ToolReturned
from quire.models.aliases import unknown_tool_message
from quire.workspace.files import paths_in_arguments, resolve, resolve_entry

MAX_PARALLEL = 8


class _ValidCall(Record, frozen=True):
    """A call to a known tool, with arguments that fit it and the effects that it declares."""

    call: ToolCall
    tool: Tool
    args: Any
    effects: Sequence[Effect]


class _Output(Record, frozen=True):
    """What a tool returned, the `limit` that it was cut to, and the `length` that this left."""

    whole: ToolResult
    limit: int
    length: int


class _EndedCall(Record, frozen=True):
    """The result of a call, with what the ledger keeps about how it came."""

    result: ToolResult
    effects: tuple[Effect, ...] = ()
    is_blocked: bool = False
    is_approved: bool = False
    seconds: float = 0
    """Without the wait for an approval."""
    call_env: CallEnvironment | None = None
    output: _Output | None = None


class Gate:
    """Runs calls by the effects that they declare. Tools know nothing of permission or limits."""

    def __init__(self, services: SessionServices) -> None:
        self.services = services
        self._journal = services.journal
        self._tool_env = services.tool_env

    async def run(self, calls: Sequence[ToolCall], guard: LoopGuard) -> list[ToolResult]:
        """Run one step's calls. Neighbouring reads run together; all else runs alone, in order."""
        guard.begin_step()
        room = int(self.services.window.size / max(1.0, self._journal.view.meter.scale))
        results = StepResults(output_budget(self.services.settings.guardrails, room), len(calls))
        running: set[asyncio.Task[None]] = set()
        try:
            for call in calls:
                valid = self._validate(call)
                changes = isinstance(valid, _ValidCall) and not _only_reads(valid.effects)
                if changes or len(calls) == 1:
                    await _wait_until_at_most(0, running)
                    await self._run_call(call, valid, guard, results)
                else:
                    await _wait_until_at_most(MAX_PARALLEL - 1, running)
                    running.add(asyncio.create_task(self._run_call(call, valid, guard, results)))
            await _wait_until_at_most(0, running)
        finally:
            for task in running:
                task.cancel()
            try:
                if running:
                    await asyncio.gather(*running, return_exceptions=True)
            finally:
                results.close()
        return results.recorded

    def _validate(self, call: ToolCall) -> _ValidCall | ToolResult:
        """Find the tool and parse the arguments, or return what the model gets instead."""
        if (tool := self.services.callable_tools.get(call.name)) is None:
            offered = [each.name for each in self._journal.view.prompt.tools]
            return ToolResult(unknown_tool_message(call.name, offered), is_error=True)
        if tool.wants_manual(call.arguments):
            return ToolResult(tool.manual)
        try:
            args = tool.parse(call.arguments)
            return _ValidCall(call, tool, args, tool.effects_of(args))
        except SchemaError as error:
            return ToolResult(f"Nothing was done: {error}\n\n{tool.manual}", is_error=True)
        except Exception as error:
            return self._error_result(call, error)

    async def _run_call(
        self, call: ToolCall, valid: _ValidCall | ToolResult, guard: LoopGuard, results: StepResults
    ) -> None:
        """Run a call if the loop guard admits it, and hand its result to the step's."""
        self._journal.emit(ToolStarted(call))
        advice = None
        if refusal := guard.admit(call.name):
            ended = _blocked(refusal)
        else:
            if isinstance(valid, ToolResult):
                ended = _EndedCall(valid)
            else:
                ended = await self._run_with_plugins(valid, results.call_limit)
            failed = ended.result.is_error and not ended.is_blocked
            advice = guard.observe(
                call, ended.result.text, is_polling=_may_be_polling(ended), failed=failed
            )
            for plugin in self.services.plugins if guard is self.services.guard else ():
                advice = advice or plugin.advise(call)
        results.add(
            PendingResult(
                ended.result,
                need=min(byte_length(ended.result.text), results.call_limit),
                shorten=partial(self._shorten, call, ended),
                record=partial(self._record, call, ended, advice),
            )
        )
        if ended.result.evidence and ended.call_env:
            await self.services.verification.add_checks(ended.result.evidence, ended.call_env.span)

    async def _run_with_plugins(self, valid: _ValidCall, limit: int) -> _EndedCall:
        """Let each plugin refuse the call, and then add to its result. A patch goes by file."""
        parts = [*expand_patch_call(valid.call), *_typed_commands(valid)]
        reviews = [(plugin, part) for part in parts for plugin in self.services.plugins]
        for plugin, part in reviews:
            if reason := await plugin.before_call(part):
                return self._deny(valid.call, reason, f"{reason.removesuffix('.')}.")
        ended = await self._authorize_and_execute(valid, limit)
        added = set[str]()
        for plugin, part in () if ended.is_blocked else reviews:
            if (words := await plugin.after_call(part, ended.result)) and words not in added:
                added.add(words)
                text = f"{ended.result.text}\n{self._tool_env.redact(words)}"
                result = replace(ended.result, text=text)
                ended = replace(ended, result=result)
        return ended

    async def _authorize_and_execute(self, valid: _ValidCall, limit: int) -> _EndedCall:
        call = valid.call
        effects: tuple[Effect, ...] = ()

        def preview() -> str:
            self._tool_env.redactor.refresh()
            return self._tool_env.redact(valid.tool.preview(valid.args, self.services.root))

        try:
            # Resolved only now, because an earlier call of this step may have made a link.
            effects = tuple(map(self._resolve, valid.effects))
            self._tool_env.redactor.note_named_files(effects)
            valid = self._without_markers(valid, effects)
            links = [*self._links_named(valid.effects, effects), *self._hidden_files_named(valid)]
            authorization = await self.services.authorizer.authorize(call, effects, links, preview)
        except (ToolError, OSError) as error:  # a bad path, or an edit that cannot be made
            return _EndedCall(self._error_result(call, error), effects)
        if authorization.denial:
            return self._deny(call, authorization.denial, authorization.denial, effects)
        if not _only_reads(effects):
            await asyncio.sleep(0)  # a cancellation that is already on its way lands here
        return await self._execute(replace(valid, effects=effects), authorization, limit)

    async def _execute(
        self, valid: _ValidCall, authorization: Authorization, limit: int
    ) -> _EndedCall:
        """Call the tool in its environment, which confines it and records what it changes."""
        tool = valid.tool
        blobs = self.services.paths.blobs
        limit = min(limit, tool.cap(valid.args))
        started = time.monotonic()
        call_env = None
        try:
            opening = self._tool_env.open_call(valid.effects, unsandboxed=authorization.unsandboxed)
            async with opening as call_env:
                context = self._tool_context(valid, call_env.runner, limit)
                try:
                    returned = await tool(valid.args, context)
                finally:
                    self._tool_env.redactor.refresh(valid.effects)
            whole = self._redact(returned)
            cut = truncate_result(whole, tool, limit, blobs)
            result = self._tool_env.annotate(cut, call_env)
        except Exception as error:
            whole = self._error_result(valid.call, error)
            result = cut = truncate_result(whole, tool, limit, blobs)
        return _EndedCall(
            result,
            tuple(valid.effects),
            is_approved=authorization.approved,
            seconds=time.monotonic() - started,
            call_env=call_env,
            output=_Output(whole, limit, len(cut.text)),
        )

    def _shorten(self, call: ToolCall, ended: _EndedCall, limit: int) -> ToolResult:
        """Cut a call's output to its share of the step, and keep what was added after it."""
        if (output := ended.output) is None:
            return ended.result
        tool = self.services.callable_tools[call.name]
        limit = min(limit, output.limit)
        cut = truncate_result(output.whole, tool, limit, self.services.paths.blobs)
        text = cut.text + ended.result.text[output.length :]
        return replace(ended.result, text=text, details={**ended.result.details, **cut.details})

    def _record(
        self, call: ToolCall, ended: _EndedCall, advice: str | None, result: ToolResult
    ) -> None:
        text = f"{result.text}\n[quire] {advice}" if advice else result.text
        outcome: CallOutcome = "error" if result.is_error else "ok"
        entry = ToolReturned(
            message=ToolMessage((Text(text), *result.images), call.id, call.name, result.is_error),
            outcome="blocked" if ended.is_blocked else outcome,
            effects=ended.effects,
            hashes=dict(result.hashes),
            details=dict(result.details),
            duration_ms=round(ended.seconds * 1000),
            approved=ended.is_approved,
            span=ended.call_env.span.as_parent if ended.call_env and ended.call_env.span else None,
        )
        self._journal.add_result(call, entry)

    async def run_internal_call(self, call: ToolCall) -> ToolResult:
        """Run a call that Quire makes by itself, which does not count against the model's."""
        (result,) = await self.run([call], LoopGuard(1))
        return result

    async def allows(self, call: ToolCall) -> bool:
        """Tell whether a call is valid and would run without an approval."""
        if not isinstance(valid := self._validate(call), _ValidCall):
            return False
        return await self.services.authorizer.allows(call, list(map(self._resolve, valid.effects)))

    def _resolve(self, effect: Effect) -> Effect:
        if not isinstance(effect, Reads | Writes | Runs):
            return effect
        return replace(effect, path=str(resolve(self.services.root, str(effect.path))))

    def _links_named(self, effects: Sequence[Effect], resolved: Sequence[Effect]) -> list[Effect]:
        """Return a read of each path that is itself a link, which one that is real cannot be."""
        real = {each.path for each in resolved if isinstance(each, Reads | Writes)}
        given = (str(each.path) for each in effects if isinstance(each, Reads | Writes))
        named = (path for path in given if real.isdisjoint((path, f"{self.services.root}/{path}")))
        entries = (resolve_entry(self.services.root, path) for path in named)
        return [Reads(str(entry)) for entry in entries if entry.is_symlink()]

    def _hidden_files_named(self, valid: _ValidCall) -> list[Effect]:
        """Return a read of each hidden file that is given to a tool which no sandbox confines."""
        if not any(isinstance(effect, Calls) for effect in valid.effects):
            return []
        named = filter(
            os.path.lexists, paths_in_arguments(self.services.root, valid.call.arguments)
        )
        return [
            Reads(str(path)) for path in named if self._tool_env.safety_rules.paths.is_hidden(path)
        ]

    def _without_markers(self, valid: _ValidCall, effects: Sequence[Effect]) -> _ValidCall:
        """Keep a call from saving what Quire showed the model in place of the real text."""
        call = valid.call
        if _only_reads(effects):
            return valid
        if ref := LedgerHistory(self._journal, call.id).copied_marker(call):
            raise ToolError(
                "Nothing was done: the call holds an eviction marker in place of content. "
                f'Get it with context(scope="recall", ref="{ref}"), or read the file again.'
            )
        if HIDDEN_KEY.encode() not in to_json(call.arguments):
            return valid
        from quire.agent.write_back import with_hidden_values

        args = with_hidden_values(valid.args, effects, self._tool_env.redactor, self._journal)
        return replace(valid, args=args)

    def _deny(
        self, call: ToolCall, reason: str, sentence: str, effects: tuple[Effect, ...] = ()
    ) -> _EndedCall:
        """Give the person the `reason`, and the model the same as a `sentence`."""
        self._journal.emit(Notice("warning", f"Denied {call.summary}: {reason}", "denial"))
        return _blocked(f"Denied: {sentence} The call did not run.", effects)

    def _tool_context(self, valid: _ValidCall, runner: Runner, limit: int) -> ToolContext:
        view = self._journal.view
        redact = self._tool_env.redactor
        return ToolContext(
            root=self.services.root,
            blobs=self.services.paths.blobs,
            runner=runner,
            limit=limit,
            vision=view.model is not None and view.model.vision,
            known=view.file_hashes,
            history=LedgerHistory(self._journal, valid.call.id),
            show=lambda text: self._journal.emit(ToolOutput(valid.call, redact(text))),
            hidden=self._tool_env.safety_rules.paths.is_hidden,
            effects=valid.effects,
            redact=redact,
            read_only_runner=partial(self._read_only_runner, valid.call),
        )

    async def _read_only_runner(self, call: ToolCall, argv: Sequence[str]) -> Runner | None:
        """Return a runner for a command that a tool adds to its call, and that only looks."""
        effects = [Runs(shlex.join(argv), str(self.services.root))]
        if not await self.services.authorizer.allows(call, effects):
            return None
        backend = self._tool_env.sandbox.backend
        if not (backend and backend.name == "bubblewrap"):  # no other hides the project's secrets
            return None
        return await self._tool_env.read_only_runner(effects, [], None)

    def _redact(self, result: ToolResult) -> ToolResult:
        redact = self._tool_env.redact
        details = map_strings(dict(result.details), redact)
        return replace(result, text=redact(result.text), details=details)

    def _error_result(self, call: ToolCall, error: Exception) -> ToolResult:
        text = self._tool_env.redact(describe_error(error))
        if isinstance(error, ToolError):
            return ToolResult(text, is_error=True)
        if isinstance(error, OSError):
            return ToolResult(f"{text.replace(f'{self.services.root}/', '')}.", is_error=True)
        # A bug in one tool should not end hours of work. The ledger keeps its traceback.
        failed = ToolResult(f"{call.name} failed: {type(error).__name__}: {text}", is_error=True)
        self._journal.emit(Notice("error", failed.text))
        trace = self._tool_env.redact("".join(traceback.format_exception(error)))
        return replace(failed, details={"traceback": trace})


def _typed_commands(valid: _ValidCall) -> list[ToolCall]:
    """Return what a call types into a program as a call of `bash`, which is judged but not run."""
    typed = (each.typed for each in valid.effects if isinstance(each, Runs) and each.typed)
    return [ToolCall(valid.call.id, "bash", {"command": text.rstrip("\n")}) for text in typed]


def _blocked(reason: str, effects: tuple[Effect, ...] = ()) -> _EndedCall:
    return _EndedCall(ToolResult(reason, is_error=True), effects, is_blocked=True)


def _only_reads(effects: Sequence[Effect]) -> bool:
    return all(
        isinstance(e, Reads) or (isinstance(e, Fetches) and not (e.sends or e.hosts))
        for e in effects
    )


def _may_be_polling(ended: _EndedCall) -> bool:
    """Tell whether a call may be waiting for progress that its output cannot show."""
    is_silent = ended.result.extent is not None and ended.result.extent.total_bytes == 0
    return ended.seconds >= WAIT_SECONDS or (is_silent and not _only_reads(ended.effects))


async def _wait_until_at_most(count: int, running: set[asyncio.Task[None]]) -> None:
    while len(running) > count:
        finished, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        for task in finished:
            running.remove(task)
            task.result()
