"""One run of a worker in a node's copy of the project, from sending that to merging its work."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from quire.agent.redaction import SessionRedactor
from quire.core.errors import QuireError, error_sentence
from quire.core.events import Notice
from quire.core.model import ModelInfo
from quire.core.records import map_strings, now
from quire.core.text import format_list
from quire.core.work import RunJudgement, TreeInterval, WorkOrder
from quire.dispatch import protocol
from quire.dispatch.attempt import Attempt, Conclusion, judge_run
from quire.dispatch.board import Board
from quire.dispatch.cancelling import unless_cancelled
from quire.dispatch.connect import connect
from quire.dispatch.connection import RelayConnection, WorkerConnection
from quire.dispatch.context import DispatchContext
from quire.dispatch.contracts import Conformance, judge_answer
from quire.dispatch.copies import NodeCopy
from quire.dispatch.model_relay import ModelRelay
from quire.dispatch.node_work import FORMAT_VERSION, MergedWork, NodeWork, WorkRecord, kept_work
from quire.dispatch.source_files import differing_files
from quire.dispatch.transports import NodeError, NodeUnreachableError, open_transport
from quire.ledger import entries
from quire.models.keys import known_keys
from quire.models.route import ModelChoice
from quire.settings.schema import Delegation, Fleet, Node
from quire.storage.owners import this_process
from quire.workspace.files import store_blob
from quire.workspace.undo.moves import RollbackResult

_SILENCES_WAITED = 4
"""A node that was lost is waited for this many times as long as a silent worker is."""
_PAUSE_SECONDS = 2
_JUDGED_BY_FILES = ("mutation-report", "scout-report", "architect-plan")

_T = TypeVar("_T")


class RemoteAttempt(Attempt):
    """A run on a node that shares no files and no model with its orchestrator.

    Its entries name trees of the node's copy. Those that do are held back until the merge, and then
    name a tree of the project's if that has the same files, or else none.
    """

    def __init__(
        self,
        context: DispatchContext,
        spec: protocol.Spec,
        order: WorkOrder,
        board: Board | None,
        node: Node,
        earlier: Sequence[Attempt],
        cancelled: asyncio.Event,
    ) -> None:
        """Open the run. It goes on from the work that an `earlier` one has left on its node."""
        self._node = node
        self._cancelled = cancelled
        self._relay: ModelRelay | None = None
        self._appraised: protocol.Appraised | None = None
        self._checks: list[entries.Checked] = []
        self._work: NodeWork | None = None
        self._is_inherited = False
        for each in earlier:
            if isinstance(each, RemoteAttempt) and each._work and each._node.id == node.id:
                self._work, each._work, self._is_inherited = each._work, None, True
        super().__init__(context, spec, order, board, earlier[-1].run.id if earlier else None, node)

    async def roll_back(self) -> RollbackResult:
        """Take back nothing, since a lost worker has changed only the node's copy."""
        return RollbackResult()

    def _make_link(self, node: Node | None) -> WorkerConnection:
        context, spec = self._context, self._spec
        link = RelayConnection(
            spec,
            self._on_frame,
            self._node,
            fleet=spec.settings.fleet,
            paths=context.paths,
            runner=context.runner,
        )
        self._job_name = link.transport.job_name
        return link

    @property
    def _protected_by_user(self) -> tuple[str, ...]:
        return tuple(each.path for each in self._spec.protected if each.source == "user")

    @cached_property
    def _redact(self) -> SessionRedactor:
        spec = self._spec
        keys = known_keys(spec.settings.targets, self._context.paths, spec.api_key)
        return SessionRedactor({Path(spec.root), Path(spec.project)}, keys)

    async def _run_worker(self, seconds: float | None) -> int | None:
        link = self.link
        async with AsyncExitStack() as stack:
            try:
                link.opening = await unless_cancelled(self._cancelled, self._prepare(stack))
            except NodeError as error:
                link.stop("spawn_failed", str(error))
            except (QuireError, OSError) as error:
                link.refusal = error_sentence(error)
            else:
                return await link.run(seconds)
        return None

    async def _prepare(self, stack: AsyncExitStack) -> protocol.Spec:
        """Open the model and send the files. Return the spec for the node, which has no secret."""
        context, spec = self._context, self._spec
        route = spec.settings.orchestrator
        choice = ModelChoice(route.target, route.model, api_key=spec.api_key)
        opening = connect(
            spec.settings, choice, context.paths, context.runner, context.emit, self._job_name
        )
        model = await stack.enter_async_context(opening)
        ceiling = spec.settings.budget.session_ceiling_usd
        self._relay = ModelRelay(model, self.link.send, context.paths.blobs, ceiling, self._redact)
        await stack.enter_async_context(aclosing(self._relay))
        setup = context.remote_setup(spec, model.info)
        work = await self._hold_copy(model.info)
        prompt = spec.prompt
        if self._is_inherited:
            prompt += "\n\nAn earlier attempt at this was cut short. Its changes are in the files."
        return replace(
            spec,
            root=work.record.sent.root,
            prompt=prompt,
            settings=replace(spec.settings, targets=[], fleet=Fleet(), delegation=Delegation()),
            api_key=None,
            parent=None,
            remote=setup,
        )

    async def _hold_copy(self, model: ModelInfo) -> NodeWork:
        context, spec, node = self._context, self._spec, self._node
        if earlier := self._work:
            transport = open_transport(node, context.root, context.runner)
            await self._when_reachable(partial(transport.output_of, "true"))
            sent = earlier.record.sent
            self._warn(f"Run {self.run.id} goes on from the changes of run {earlier.record.run}.")
        else:
            for kept in kept_work(context.paths, context.root, self._warn):
                self._warn(f"Run {kept.run} did not finish. {kept.advice}")
            copy = NodeCopy(node, Path(spec.root), context.paths, spec.settings, context.runner)
            sent = await copy.send(self.run.id)
            if sent.note:
                self._warn(sent.note)
        record = WorkRecord(
            version=FORMAT_VERSION,
            run=self.run.id,
            at=now(),
            project=spec.project,
            root=spec.root,
            sent=sent,
            order=self.run.commission,
            model=model,
            owner=this_process(),
            write_roots=spec.write_roots,
            protected=self._protected_by_user,
            written=earlier.record.written if earlier else (),
        )
        self._work = NodeWork(context, record)
        self._work.save()
        if earlier:
            earlier.forget()
        return self._work

    def _on_frame(self, frame: protocol.Output | protocol.Post | protocol.Placed) -> None:
        match frame:
            case protocol.ModelAsked() if self._relay:
                self._relay.ask(frame)
            case protocol.ModelCancelled() if self._relay:
                self._relay.cancel()
            case protocol.BlobStored() if frame.suffix[1:].isalnum():
                self._store_blob(frame)
            case protocol.Warned():
                self._warn(f"Run {self.run.id}: {frame.text}")
            case protocol.Appraised():
                self._appraised = frame
            case protocol.Recorded(entry=entries.Checked() as check):
                self.observer.advance(check)
                self._checks.append(check)
            case protocol.Recorded(entry=entries.Snapshotted()):
                pass
            case protocol.Recorded(entry=entries.ToolReturned() as result):
                message = map_strings(result.message, self._redact)
                super()._on_frame(protocol.Recorded(replace(result, message=message)))
            case protocol.Escalated(request=request):
                reason = f"{request.reason} (on {self._node.id})"
                super()._on_frame(protocol.Escalated(replace(request, reason=reason)))
            case _:
                super()._on_frame(frame)

    def _store_blob(self, blob: protocol.BlobStored) -> None:
        try:
            name = store_blob(self._context.paths.blobs, blob.data, f".{blob.suffix[1:]}").name
        except OSError as error:
            self.link.stop("failed", f"a result cannot be saved: {error_sentence(error)}", grace=0)
        else:
            if self._relay:
                self._relay.sent_blobs.add(name)

    async def _conclude(self, status: int | None) -> Conclusion:
        observer = self.observer
        if unrecorded := self._relay and self._relay.usage_beyond(observer.usage):
            super()._on_frame(protocol.Recorded(entries.RequestDiscarded(unrecorded)))
        settlement = judge_run(self.link, status, observer, self._judge_answer)
        settlement, merged = await self._settle_work(settlement)
        own = observer.closed or entries.TurnClosed("failed")
        if not merged:
            self._append_checks(None)
            return Conclusion(settlement, entries.TurnClosed(own.status, own.reason), ())
        closed = merged.closing_entry(own)
        self._append(merged.snapshot)
        if doubt := await self._doubt_of_checks(merged):
            self._append_checks(None)
            quality = settlement.quality
            if quality == "pass" and self._spec.recipe.result_contract.kind == "mutation-report":
                quality = "unmeasured"
            return Conclusion(replace(_noting(settlement, doubt), quality=quality), closed, ())
        self._append_checks(TreeInterval(merged.since, merged.tree, merged.tree))
        if closed.changed and own.verification == "validation_evidence":
            closed = replace(closed, verification=own.verification)
        final = (each for each in observer.worker_checks(self.run.id) if each.tree == own.tree)
        return Conclusion(settlement, closed, tuple(replace(c, tree=merged.tree) for c in final))

    def _judge_answer(self) -> Conformance:
        """Judge the answer by the node's word where that takes files, which may be only there."""
        contract = self._spec.recipe.result_contract
        if self._appraised and contract.kind in _JUDGED_BY_FILES:
            return Conformance(self._appraised.fault, self._appraised.quality)
        return judge_answer(contract, self._answer or self.observer.last_text, self.observer)

    async def _settle_work(self, end: RunJudgement) -> tuple[RunJudgement, MergedWork | None]:
        """Merge the work of a run that has succeeded, and keep that of any other."""
        if not (work := self._work):
            return end, None
        observer, spec = self.observer, self._spec
        inside = (path for path in observer.written_by_tools if path.is_relative_to(observer.root))
        written = {*work.record.written, *(str(path.relative_to(observer.root)) for path in inside)}
        reports = self._appraised.reports if self._appraised else ()
        work.record = replace(
            work.record,
            written=tuple(sorted(written)),
            reports=reports,
            protected=self._protected_by_user,
        )
        has_changes = self._may_have_changes()
        # A candidate's worktree is not the project, and what it holds is kept for the user.
        is_wanted = end.outcome == "succeeded" or (spec.root != spec.project and has_changes)
        merged = None
        if is_wanted and (has_changes or self._has_acted):
            borrowed = observer.closed.borrowed if observer.closed else ()
            try:
                merging = partial(work.merge, spec.session, spec.parent, borrowed)
                merged = await self._when_reachable(merging)
            except (QuireError, OSError) as error:
                if has_changes and end.outcome == "succeeded":
                    end = replace(end, outcome="failed", code="not_fetched")
                end = _noting(end, f"Its work could not be fetched. {error_sentence(error)}")
        observer.may_have_changed = has_changes or self._has_built
        if has_changes and not merged:
            work.keep()
            return _noting(end, work.record.advice), None
        self._work = None
        with suppress(QuireError, OSError):  # then it is listed as kept, with nothing to merge
            await work.release()
        if merged and merged.result.conflicts and end.outcome == "succeeded":
            end = replace(end, outcome="failed", code="merge_conflict")
        return _noting(end, merged.result.text if merged else ""), merged

    def _may_have_changes(self) -> bool:
        observer = self.observer
        if self._is_inherited or any(p.is_relative_to(observer.root) for p in observer.written):
            return True
        # On a full disk a worker cannot take the snapshot that would show its changes.
        is_known = observer.closed and observer.closed.tree and not self.link.refusal
        return self._has_built and not is_known

    @property
    def _has_built(self) -> bool:
        """Whether it has acted, and not as a reviewer, whose builds and checks can be repeated."""
        return self._has_acted and self.run.commission.role != "reviewer"

    @property
    def _has_acted(self) -> bool:
        """Whether the worker may have done more than read."""
        called = self._relay.called if self._relay else ()
        return bool(self._checks) or any(self._context.tools.get(n) != "read-only" for n in called)

    async def _when_reachable(self, ask: Callable[[], Awaitable[_T]]) -> _T:
        """Ask the node again while it cannot be reached, as in the moments after a laptop wakes."""
        seconds = _SILENCES_WAITED * self._spec.settings.fleet.silence_ms / 1000
        deadline = time.monotonic() + seconds
        while True:
            try:
                return await ask()
            except NodeUnreachableError:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._cancelled.wait(), _PAUSE_SECONDS)
                if self._cancelled.is_set() or time.monotonic() > deadline:
                    raise

    async def _doubt_of_checks(self, merged: MergedWork) -> str | None:
        """Say why the checks on the run's last files are not of the project's, if they are not."""
        if not (self.observer.checks or self.observer.final_checks):
            return None
        doubt = f"Its checks on {self._node.id} do not count here"
        if not self._appraised or self._appraised.files is None:
            return f"{doubt}, as the files that they ran on are not known."
        try:
            names = await differing_files(self._store, merged.tree, self._appraised.files)
        except (QuireError, OSError) as error:
            return f"{doubt}: {error_sentence(error)}"
        return f"{doubt}, as they saw other files: {format_list(names, 5)}." if names else None

    def _append_checks(self, here: TreeInterval | None) -> None:
        """Record the checks. Those that ran on the run's last files ran on the tree `here`."""
        last = self.observer.closed and self.observer.closed.tree
        for check in self._checks:
            ran = check.tree
            is_final = ran and ran.before == last and (ran.after == last or not check.passed)
            self._append(replace(check, tree=here if is_final else None))

    def _warn(self, text: str) -> None:
        self._context.emit(Notice("warning", text))


def _noting(end: RunJudgement, sentence: str) -> RunJudgement:
    if not sentence:
        return end
    earlier = f"{end.detail.rstrip('.')}. " if end.detail else ""
    return replace(end, detail=earlier + sentence)
