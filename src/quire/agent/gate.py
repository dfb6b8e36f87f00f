"""The one path of every call: validate, decide, ask, snapshot, run, bound the output, record."""

import asyncio
import time
import traceback
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from quire.agent.archive import LedgerHistory
from quire.agent.authorizer import Authorizer
from quire.agent.guards import WAIT_SECONDS, LoopGuard
from quire.agent.inbox import Inbox
from quire.agent.journal import Journal
from quire.agent.plugin import Plugin
from quire.agent.step_results import PendingResult, StepResults
from quire.agent.tool_environment import HIDDEN_KEY, CallStart, ToolEnvironment
from quire.agent.truncation import OutputBudget, truncate_result
from quire.agent.verification import VerificationTracker
from quire.core.aliases import no_such_tool
from quire.core.effects import Effect, Fetches, Reads, Runs, Writes
from quire.core.errors import ToolError, explain
from quire.core.events import CallOutcome, Notice, ToolOutput, ToolStarted
from quire.core.messages import Text, ToolCall, ToolMessage
from quire.core.patch_calls import file_calls
from quire.core.process import Runner
from quire.core.records import Record, to_json
from quire.core.schema import MisfitError
from quire.core.text import byte_length
from quire.core.tool import Tool, ToolContext, ToolResult
from quire.ledger.entries import ToolReturned
from quire.workspace.files import entry_at, resolve

MAX_PARALLEL = 8


class _Valid(Record, frozen=True):
    """A call to a known tool, with arguments that fit it."""

    tool: Tool
    args: Any
    effects: Sequence[Effect]


class _Output(Record, frozen=True):
    """What a tool returned, the `limit` that it was cut to, and the `length` that this left."""

    whole: ToolResult
    limit: int
    length: int


class _Done(Record, frozen=True):
    result: ToolResult
    effects: tuple[Effect, ...] = ()
    blocked: bool = False
    seconds: float = 0
    """Without the wait for an approval."""
    approved: bool = False
    start: CallStart | None = None
    output: _Output | None = None


class Gate(Record, frozen=True):
    """Acts on the effects that tools declare. Tools know nothing of permission or limits."""

    tools: Mapping[str, Tool]
    journal: Journal
    inbox: Inbox
    authorizer: Authorizer
    tool_env: ToolEnvironment
    finish: VerificationTracker
    blobs: Path
    plugins: Sequence[Plugin]

    @property
    def root(self) -> Path:
        return self.tool_env.root

    @property
    def callable_tools(self) -> dict[str, Tool]:
        """The tools and their companions, by name."""
        companions = {each.name: each for tool in self.tools.values() for each in tool.companions}
        return {**companions, **self.tools}

    async def run(
        self, calls: Sequence[ToolCall], guard: LoopGuard, budget: OutputBudget
    ) -> list[ToolResult]:
        """Settle every call. Neighbouring reads run together; all else runs alone, in order."""
        guard.begin_step()
        results = StepResults(budget, len(calls))
        running: set[asyncio.Task[None]] = set()
        try:
            for call in calls:
                checked = self._validate(call)
                alone = isinstance(checked, _Valid) and not _only_reads(checked.effects)
                await _until_at_most(0 if alone else MAX_PARALLEL - 1, running)
                running.add(asyncio.create_task(self._settle(call, checked, guard, results)))
                await _until_at_most(0 if alone else MAX_PARALLEL, running)
            await _until_at_most(0, running)
        finally:
            for task in running:
                task.cancel()
            try:
                await asyncio.gather(*running, return_exceptions=True)
            finally:
                results.close()
        return results.recorded

    async def allows(self, call: ToolCall) -> bool:
        """Tell whether a call is valid and would run without an approval."""
        checked = self._validate(call)
        if not isinstance(checked, _Valid):
            return False
        return await self.authorizer.allows(
            call, [self._resolved(each) for each in checked.effects]
        )

    def _validate(self, call: ToolCall) -> _Valid | ToolResult:
        if (tool := self.callable_tools.get(call.name)) is None:
            offered = [each.name for each in self.journal.view.prompt.tools]
            return ToolResult(no_such_tool(call.name, offered), is_error=True)
        if tool.wants_manual(call.arguments):
            return ToolResult(tool.manual)
        try:
            args = tool.parse(call.arguments)
            return _Valid(tool, args, tool.effects_of(args))
        except MisfitError as error:
            return ToolResult(f"Nothing was done: {error}\n\n{tool.manual}", is_error=True)
        except Exception as error:
            return self._failure(call, error)

    async def _settle(
        self, call: ToolCall, checked: _Valid | ToolResult, guard: LoopGuard, results: StepResults
    ) -> None:
        self.journal.emit(ToolStarted(call))
        if reason := guard.admit(call.name):
            done = _refused(reason)
        elif isinstance(checked, ToolResult):
            done = _Done(checked)
        else:
            done = await self._attended(call, checked, results.call_limit)
        seconds, result = done.seconds, done.result
        silent = result.extent is not None and result.extent.total_bytes == 0
        patient = seconds >= WAIT_SECONDS or (silent and not _only_reads(done.effects))
        failed = result.is_error and not done.blocked
        advice = (
            None if reason else guard.observe(call, result.text, patient=patient, failed=failed)
        )
        need = min(byte_length(result.text), results.call_limit)
        shortened = partial(self._shortened, call, done)
        results.add(
            PendingResult(result, need, shortened, partial(self._record, call, done, advice))
        )
        if result.evidence:
            await self.finish.note(result.evidence, done.start)

    def _shortened(self, call: ToolCall, done: _Done, limit: int) -> ToolResult:
        """Cut a call's output anew, and keep what was added after it."""
        if done.output is None:
            return done.result
        tool, output = self.callable_tools[call.name], done.output
        cut = truncate_result(output.whole, tool, min(limit, output.limit), self.blobs)
        text = cut.text + done.result.text[output.length :]
        return replace(done.result, text=text, details={**done.result.details, **cut.details})

    def _record(self, call: ToolCall, done: _Done, advice: str | None, result: ToolResult) -> None:
        text = f"{result.text}\n[quire] {advice}" if advice else result.text
        outcome: CallOutcome = "blocked" if done.blocked else "error" if result.is_error else "ok"
        entry = ToolReturned(
            message=ToolMessage((Text(text), *result.images), call.id, call.name, result.is_error),
            outcome=outcome,
            effects=done.effects,
            hashes=dict(result.hashes),
            details=dict(result.details),
            duration_ms=round(done.seconds * 1000),
            approved=done.approved,
        )
        self.journal.settle(call, entry)

    async def _attended(self, call: ToolCall, valid: _Valid, limit: int) -> _Done:
        reviews = [(plugin, part) for part in file_calls(call) for plugin in self.plugins]
        for plugin, part in reviews:
            if reason := await plugin.before_call(part):
                self.journal.emit(Notice("warning", f"Denied {call.summary}: {reason}", "denial"))
                return _refused(f"Denied: {reason.removesuffix('.')}. The call did not run.")
        done = await self._attempt(call, valid, limit)
        said = set[str]()
        for plugin, part in () if done.blocked else reviews:
            if (words := await plugin.after_call(part, done.result)) and words not in said:
                said.add(words)
                done = replace(
                    done, result=replace(done.result, text=f"{done.result.text}\n{words}")
                )
        return done

    async def _attempt(self, call: ToolCall, valid: _Valid, limit: int) -> _Done:
        try:
            # Resolved only now, because an earlier call of this step may have made a link.
            effects = tuple(map(self._resolved, valid.effects))
        except ToolError as error:
            return _Done(self._failure(call, error))
        if slip := self._copied_placeholder(call, effects):
            return _Done(ToolResult(f"Nothing was done: {slip}", is_error=True), effects)

        def preview() -> str:
            return self.tool_env.redact(valid.tool.preview(valid.args, self.root))

        try:
            authorization = await self.authorizer.rule(
                call, effects, self._aliases(valid.effects), preview
            )
        except (ToolError, OSError) as error:  # a bad path, or an edit that cannot be made
            return _Done(self._failure(call, error), effects)
        if authorization.denial:
            self.journal.emit(
                Notice("warning", f"Denied {call.summary}: {authorization.denial}", "denial")
            )
            return _refused(f"Denied: {authorization.denial} The call did not run.", effects)
        await asyncio.sleep(0)  # a cancellation that is already on its way lands here
        limit, started = min(limit, valid.tool.cap(valid.args)), time.monotonic()
        start = None
        try:
            async with self.tool_env.place(effects, unsandboxed=authorization.unsandboxed) as place:
                context, start = self._context(call, effects, place.runner, limit), place.start
                whole = self._redact(await valid.tool(valid.args, context))
            cut = truncate_result(whole, valid.tool, limit, self.blobs)
            result = self.tool_env.annotated(cut, place)
        except Exception as error:
            whole = self._failure(call, error)
            result = cut = truncate_result(whole, valid.tool, limit, self.blobs)
        seconds = time.monotonic() - started
        output = _Output(whole, limit, len(cut.text))
        return _Done(
            result,
            effects,
            seconds=seconds,
            approved=authorization.approved,
            start=start,
            output=output,
        )

    def _copied_placeholder(self, call: ToolCall, effects: Sequence[Effect]) -> str | None:
        """Say so if a call would save what Quire showed the model in place of the real text."""
        if _only_reads(effects):
            return None
        if ref := LedgerHistory(self.journal, call.id).copied_marker(call):
            return (
                "the call holds an eviction marker in place of content. "
                f'Get it with context(scope="recall", ref="{ref}"), or read the file again.'
            )
        if HIDDEN_KEY.encode() in to_json(call.arguments) and self.tool_env.keys:
            return f"`{HIDDEN_KEY}` stands for a key in the file. Edit the text around it."
        return None

    def _redact(self, result: ToolResult) -> ToolResult:
        redact = self.tool_env.redact
        details = {k: redact(v) if isinstance(v, str) else v for k, v in result.details.items()}
        return replace(result, text=redact(result.text), details=details)

    def _context(
        self, call: ToolCall, effects: Sequence[Effect], runner: Runner, limit: int
    ) -> ToolContext:
        view = self.journal.view
        return ToolContext(
            root=self.root,
            blobs=self.blobs,
            runner=runner,
            limit=limit,
            vision=view.model is not None and view.model.vision,
            known=view.known,
            history=LedgerHistory(self.journal, call.id),
            show=lambda text: self.journal.emit(ToolOutput(call, self.tool_env.redact(text))),
            hidden=self.tool_env.safety_rules.paths.hidden,
            effects=effects,
        )

    def _aliases(self, effects: Sequence[Effect]) -> list[Effect]:
        named = (str(each.path) for each in effects if isinstance(each, Reads | Writes))
        return [
            Reads(str(entry)) for path in named if (entry := entry_at(self.root, path)).is_symlink()
        ]

    def _resolved(self, effect: Effect) -> Effect:
        if not isinstance(effect, Reads | Writes | Runs):
            return effect
        return replace(effect, path=str(resolve(self.root, str(effect.path))))

    def _failure(self, call: ToolCall, error: Exception) -> ToolResult:
        text = self.tool_env.redact(explain(error))
        if isinstance(error, ToolError):
            return ToolResult(text, is_error=True)
        if isinstance(error, OSError):
            return ToolResult(f"{text.replace(f'{self.root}/', '')}.", is_error=True)
        # A bug in one tool should not end hours of work. The ledger keeps its traceback.
        failed = ToolResult(f"{call.name} failed: {type(error).__name__}: {text}", is_error=True)
        self.journal.emit(Notice("error", failed.text))
        trace = self.tool_env.redact("".join(traceback.format_exception(error)))
        return replace(failed, details={"traceback": trace})


def _refused(reason: str, effects: tuple[Effect, ...] = ()) -> _Done:
    return _Done(ToolResult(reason, is_error=True), effects, blocked=True)


def _only_reads(effects: Sequence[Effect]) -> bool:
    return all(isinstance(e, Reads) or (isinstance(e, Fetches) and not e.sends) for e in effects)


async def _until_at_most(count: int, running: set[asyncio.Task[None]]) -> None:
    while len(running) > count:
        finished, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        for task in finished:
            running.remove(task)
            task.result()
