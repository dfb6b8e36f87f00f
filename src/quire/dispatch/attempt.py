"""One run of a worker. The orchestrator keeps its ledger, judges it and has it sealed."""

import asyncio
import shutil
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from msgspec.structs import replace

from quire.agent.receipt_writer import opening_entry
from quire.core.commands import Answer
from quire.core.errors import QuireError
from quire.core.events import ApprovalRequested, Notice, WorkerChanged
from quire.core.model import ModelInfo
from quire.core.records import new_id, now
from quire.core.work import LOCAL, TreeInterval, WorkerRun, WorkOrder
from quire.dispatch import protocol
from quire.dispatch.board import Board
from quire.dispatch.context import DispatchContext
from quire.dispatch.link import NodeConnection, WorkerConnection
from quire.dispatch.observer import RunObserver
from quire.dispatch.settling import closing_entry, settle
from quire.dispatch.specs import for_a_node
from quire.dispatch.worktrees import whole_tree
from quire.ledger import entries
from quire.ledger.store import SessionStore
from quire.ledger.writer import Ledger
from quire.settings.schema import Node
from quire.workspace.files import shown
from quire.workspace.snapshots.history import close_killed
from quire.workspace.snapshots.salvage import TakenBack, take_back
from quire.workspace.snapshots.store import SnapshotStore

_MOST_ARRIVING = 2_000
_ORCHESTRATORS_OWN = (
    *(entries.TurnOpened, entries.Settled, entries.Branched),
    *(entries.WorkerBegan, entries.WorkerRan),
)


class Attempt:
    """Making one opens its run, so that from then on it gets a receipt whatever happens."""

    def __init__(
        self,
        host: DispatchContext,
        spec: protocol.Spec,
        commission: WorkOrder,
        board: Board | None,
        previous: str | None,
        node: Node | None,
    ) -> None:
        self._host, self._board, self._answer = host, board, ""
        self._arriving = ""
        self._asking: set[asyncio.Task[None]] = set()
        self._started, self.observer = time.monotonic(), RunObserver(Path(spec.root))
        self._ledger = Ledger(
            SessionStore(host.paths.sessions).create(Path(spec.root), for_worker=True)
        )
        own = self._ledger.path.with_name("own")
        self._spec = replace(spec, session=self._ledger.header.id, folder=str(own))
        self.link = WorkerConnection(self._spec, self._hear, host.prestarted.take)
        if node:
            sent, fleet = for_a_node(self._spec, host.paths), spec.settings.fleet
            self.link = NodeConnection(
                sent, self._hear, node, fleet=fleet, paths=host.paths, runner=host.runner
            )
        route = spec.settings.orchestrator
        model = ModelInfo(route.target or "", route.model or "", 0, 0)
        root = Path(self._ledger.header.cwd)
        opened = self._ledger.append(
            opening_entry(root, model, spec.settings, previous, commission)
        )
        host.receipt_writer.open(self._ledger, opened)
        self.run = WorkerRun(opened.run, commission, f"{model.target}/{model.name}")

    async def complete(self, seconds: float | None) -> WorkerRun:
        link, contract = self.link, self._spec.recipe.result_contract
        with ExitStack() as stack:
            stack.enter_context(closing(self._ledger))
            stack.callback(shutil.rmtree, self._spec.folder, ignore_errors=True)
            if self._board:
                stack.callback(
                    self._board.subscribe(lambda new: link.send(protocol.LedgerDelta(tuple(new))))
                )
            self._host.record(entries.WorkerBegan(self.run.id, self.run.commission.agent))
            self._show()
            since, before = now(), await self._tree_in_review()
            status = await link.run(seconds)
            await self._close_snapshots()
            after = await self._tree_in_review()
            for task in self._asking:
                task.cancel()
            settlement = replace(
                settle(link, status, self.observer, self._answer, contract),
                contract=contract.kind,
                attestation=link.attestation,
                slurm_job=link.job,
                reviewed=TreeInterval(since, before, after) if before and after else None,
                ledger_contribution=self._board.contribution(self.run.id) if self._board else None,
            )
            self._keep(entries.Settled(settlement))
            self._keep(closing_entry(settlement, self.observer.closed))
            await self._host.receipt_writer.seal(self.run.id)
        asked, digest = self.run.commission, self._host.receipt_writer.digest(self.run.id)
        self.run = replace(self.run, settlement=settlement, digest=digest)
        usage, checks = self.observer.usage, self.observer.checks_of_trees(self.run.id)
        self._host.record(entries.WorkerRan(self.run.id, asked.agent, asked.origin, usage, checks))
        self._show()
        return self.run

    async def take_back(self) -> TakenBack:
        own = {shown(self.observer.root, path) for path in self.observer.written}
        return await take_back(self._store, self.session, self.run.commission.acp_client, own)

    @property
    def session(self) -> str:
        return self._spec.session

    @property
    def _store(self) -> SnapshotStore:
        host, spec = self._host, self._spec
        return SnapshotStore(host.paths, Path(spec.root), host.runner, spec.settings.undo)

    async def _close_snapshots(self) -> None:
        """Or a worker that died on another machine would seem to be at work for minutes yet."""
        with suppress(QuireError, OSError):
            if self.run.node != LOCAL and not self.observer.closed:
                await close_killed(self._store, self._spec.session)

    async def _tree_in_review(self) -> str | None:
        """A reviewer takes no snapshot itself, yet its verdict holds only for the files it saw."""
        with suppress(QuireError, OSError):
            if self.run.commission.role == "reviewer":
                return await whole_tree(self._store)
        return None

    def _hear(self, frame: protocol.Output | protocol.Post | protocol.Placed) -> None:
        match frame:
            case protocol.Recorded(entry=entry) if not isinstance(entry, _ORCHESTRATORS_OWN):
                self.observer.advance(entry)
                if not isinstance(entry, entries.TurnClosed):
                    self._keep(entry)
                if isinstance(entry, entries.ModelSet):
                    self.run = replace(self.run, route=f"{entry.model.target}/{entry.model.name}")
                elif entries.usage_in(entry) or isinstance(entry, entries.ToolReturned):
                    self._show()
            case protocol.Placed():
                self._show()
            case protocol.Wrote():
                self._arriving = frame.text and (self._arriving + frame.text)[-_MOST_ARRIVING:]
                self.run = replace(self.run, answer=self._arriving or self.observer.words)
            case protocol.Answered():
                self._answer = frame.text
            case protocol.Escalated():
                self._asking.add(asyncio.create_task(self._decide(frame.request)))
            case protocol.Post() if self._board:
                author = self.run.id, self.run.commission.agent, self._spec.root
                self.link.send(protocol.PostAnswered(self._board.post(*author, frame.body)))

    def _keep(self, entry: entries.Known) -> None:
        try:
            self._ledger.copy(entry)
        except QuireError as error:
            self.link.stop("failed", str(error), grace=0)

    def _show(self) -> None:
        seen = self.observer
        self.run = replace(
            self.run,
            answer=self._answer or seen.words,
            tools=tuple(seen.tools),
            usage=seen.usage,
            context=seen.context,
            seconds=time.monotonic() - self._started,
            is_queued=self.link.is_queued,
        )
        self._host.emit(WorkerChanged(self.run))

    async def _decide(self, request: ApprovalRequested) -> None:
        """Deny a call that needs approval, fail the run, or ask the user, as the settings say."""
        workers = self._spec.settings.workers
        answer, fallback = None, workers.on_permission
        if workers.on_permission == "escalate" or self._spec.recipe.source == "acp":
            who = f"the worker {self.run.commission.agent} (run {self.run.id})"
            answer = await self._asked(replace(request, id=new_id(), asked_by=who, grants=()))
            fallback = workers.escalation.fallback
        if answer is None and fallback == "fail":
            why = f"`{request.call.summary}` needs approval: {request.reason}"
            return self.link.stop("denied_by_policy", why)
        answer = answer or Answer(request.id, False, "Nobody is here to approve it.")
        return self.link.send(protocol.Decision(request.id, answer.allow, answer.reason))

    async def _asked(self, request: ApprovalRequested) -> Answer | None:
        settings, recipe = self._spec.settings, self._spec.recipe
        agent = settings.delegation.named(recipe.id) if recipe.source == "acp" else None
        limit = (agent and agent.permission_timeout_ms) or settings.workers.escalation.timeout_ms
        try:
            async with asyncio.timeout(limit / 1000):
                return await self._host.approval(request)
        except TimeoutError:
            self._host.emit(Notice("warning", f"Nobody answered {request.asked_by} in time."))
            return None
