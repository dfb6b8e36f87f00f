"""Running a call's commands on a node."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from quire.agent.remote_calls import NodeReport, RemoteCall, has_own_copy
from quire.core.errors import QuireError, ToolError
from quire.core.events import Notice
from quire.core.process import Launch, Sink, ignore
from quire.core.records import new_id
from quire.core.text import MB
from quire.dispatch import protocol
from quire.dispatch.connection import NodeConnection
from quire.dispatch.copies import NodeCopy, SentTree
from quire.dispatch.copies.path_map import PathMap
from quire.dispatch.nodes import NodePool
from quire.dispatch.outer_rules import outer_rules
from quire.dispatch.slots import Reservation
from quire.ledger.entries import UNSANDBOXED
from quire.settings.safety_file import load_safety_files
from quire.settings.schema import Node
from quire.workspace.undo.history import close_killed_turn
from quire.workspace.undo.store import UndoStore

if TYPE_CHECKING:
    from quire.project.evidence.assessor import Assessment, CheckAssessor, EndedCommand

_QUICK_BYTES = 20 * MB

_A = TypeVar("_A", protocol.Exited, protocol.Assessed)


class NodeRunner:
    """Runs commands on a node, in that node's sandbox. Each is a job, unless in `one_job`.

    A job adds to its node's load, but waits for no slot. `link` is the latest one's connection.
    """

    def __init__(self, call: RemoteCall) -> None:
        self.call = call
        self._job: _CommandJob | None = None
        self._is_in_job = False
        self.has_copy = has_own_copy(call.settings, call.node)

    @property
    def link(self) -> NodeConnection | None:
        return self._job.link if self._job else None

    @property
    def report(self) -> NodeReport:
        return self._job.report if self._job else NodeReport()

    @property
    def facts(self) -> dict[str, str]:
        known = {"node": self.call.node, "slurmJob": self.link and self.link.job}
        if attestation := self.link and self.link.attestation:
            known |= {"host": attestation.host, "sandbox": attestation.sandbox or UNSANDBOXED}
        return {name: value for name, value in known.items() if value}

    @asynccontextmanager
    async def one_job(self, outputs: Sequence[str] = ()) -> AsyncIterator[None]:
        self._job = job = _CommandJob(self.call, [*self.call.outputs, *outputs])
        self._is_in_job = True
        try:
            yield
            await job.finish()
        finally:
            self._is_in_job = False
            await job.aclose()

    async def run(self, launch: Launch, out: Sink, err: Sink | None = None) -> int:
        """Run a command, with both streams to `out`. Raise `ToolError` if it did not finish."""
        if self._job and self._is_in_job:
            status = await self._job.execute(launch, out)
        else:
            async with self.one_job():
                assert self._job
                status = await self._job.execute(launch, out)
            if self.report.text:
                out(os.fsencode(f"\n{self.report.text}\n"))
            if self.report.has_failed and status == 0:
                status = 1
        if status is None:
            raise TimeoutError
        return status

    async def assess(
        self, assessor: "CheckAssessor", run: "EndedCommand", name: str, added: Sequence[str] = ()
    ) -> "Assessment | None":
        if self.has_copy and self._job:
            return await self._job.assess(assessor, run, name, added)
        return await assessor.assess(run, name, added)


class _CommandJob:
    """One connection to a node, and one allocation, which is asked for at once."""

    def __init__(self, call: RemoteCall, outputs: Sequence[str]) -> None:
        self.link: NodeConnection | None = None
        self.report = NodeReport()
        self._call = call
        self._outputs = outputs
        self._session = f"{call.session}-{new_id()}"
        self._slots = Reservation(call.paths, call.settings, "agent", 1, takes_no_slots=True)
        self._has_command = asyncio.Event()
        self._ending: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._paths: asyncio.Future[PathMap] = asyncio.get_running_loop().create_future()
        self._answer: asyncio.Future[Any] | None = None
        self._out: Sink = ignore
        self._serving = asyncio.create_task(self._serve())

    async def execute(self, launch: Launch, out: Sink) -> int | None:
        """Run a command, and return its status, which is None if it ran out of time."""
        self._has_command.set()
        paths = await self._while_served(self._paths)
        order = protocol.Execute(
            command_for(self._call, launch, paths, self._session), launch.timeout
        )
        with paths.output_to(out) as self._out:
            return (await self._ask(order, protocol.Exited)).status

    async def assess(
        self, assessor: "CheckAssessor", run: "EndedCommand", name: str, added: Sequence[str]
    ) -> "Assessment | None":
        """Have the latest command assessed in the copy, where its build is."""
        from quire.project.evidence.assessor import Assessment, with_findings

        paths, builds = self._paths.result(), self._call.builds
        declared = {
            key: (paths.there(each.command), paths.there(each.folder))
            for key, each in assessor.declared.items()
        }
        argv, words = (tuple(map(paths.there, each)) for each in (run.argv, added))
        order = protocol.Assess(argv, name, words, declared, builds.get(paths.remote, {}))
        try:
            found = await self._ask(order, protocol.Assessed)
        except ToolError:
            if not (self.link and self.link.cause):
                raise
            return await _assess_by_output(self._call, assessor, run, name, added)
        builds[paths.remote] = found.builds
        if found.facts is None:
            return None
        passed = found.passed and run.status == 0
        facts = replace(found.facts, caveat=paths.here(found.facts.caveat))
        return await with_findings(Assessment(passed, facts), run.output)

    async def finish(self) -> None:
        """End the job, and bring back what it has changed."""
        if self.link and self._answer and self._answer.done():
            self.link.send(protocol.Stop())
            self._ending.set_result(None)
            await self._serving

    async def aclose(self) -> None:
        self._serving.cancel()
        await asyncio.gather(self._serving, return_exceptions=True)

    async def _ask(self, order: protocol.Order, kind: type[_A]) -> _A:
        assert self.link
        self._answer = asyncio.get_running_loop().create_future()
        self.link.send(order)
        if not isinstance(answer := await self._while_served(self._answer), kind):
            raise ToolError(f"The worker on {self._call.node} answered out of turn.")
        return answer

    async def _while_served(self, result: "asyncio.Future[Any]") -> Any:
        """Wait for a result, or raise `ToolError` with the reason why the job ended first."""
        await asyncio.wait([result, self._serving], return_when=asyncio.FIRST_COMPLETED)
        if result.done():
            return result.result()
        try:
            self._serving.result()
        except QuireError as error:
            raise ToolError(str(error)) from None
        link = self.link
        assert link
        why = link.refusal or (link.cause and link.cause[1]) or link.stderr_tail
        said = f"The command did not finish on {self._call.node}: {why.rstrip('.')}."
        raise ToolError(f"{said}\n{self.report.text}".strip())

    async def _serve(self) -> None:
        call = self._call
        node = NodePool(call.paths, call.project).require_online(call.settings.fleet, call.node)
        assert node
        async with self._slots.held(), self._slots.lease(new_id(), lambda _: node.id):
            await (self._serve_copy(node) if node.workdir else self._serve_shared(node))

    async def _serve_shared(self, node: Node) -> None:
        call = self._call
        running = self._start(node)
        self._paths.set_result(PathMap(str(call.root), str(call.root)))
        status = None
        try:
            status = await running
        finally:
            if status != protocol.DONE:  # or its log would seem alive for minutes yet
                store = UndoStore(call.paths, call.root, call.runner, call.settings.undo)
                with suppress(QuireError, OSError):
                    await close_killed_turn(store, self._session)

    async def _serve_copy(self, node: Node) -> None:
        """Send the source while the job starts, unless that would leave an allocation idle."""
        call = self._call
        copy = NodeCopy(node, call.root, call.paths, call.settings, call.runner)
        started = [self._start(node)] if copy.has_been_sent else []

        def on_packed(size: int) -> None:
            if started and size > _QUICK_BYTES and not started[0].cancelling():
                started[0].cancel()

        sent = None
        try:
            async with copy.connected():
                await self._has_command.wait()  # by when a check has noted the tree that it is of
                sent = await copy.send(self._session, until_exit=True, on_packed=on_packed)
                self.report = NodeReport(sent.note)
                if not started or started[0].cancelling():
                    started.append(self._start(node))
                self._paths.set_result(PathMap(str(call.root), sent.root))
                await asyncio.wait([started[-1], self._ending], return_when=asyncio.FIRST_COMPLETED)
                link = self.link
                assert link
                if link.attestation and link.cause and link.cause[0] == "stalled":
                    self._report_failure(sent, f"Nothing has come back from {node.id}.")
                elif link.attestation:
                    await self._bring_back(copy, sent)
                await started[-1]
                if not self.report.has_failed:
                    await copy.release(sent)
        finally:
            for each in started:
                each.cancel()
            await asyncio.gather(*started, return_exceptions=True)
            if sent:
                copy.abandon(sent)  # unless it was released

    def _start(self, node: Node) -> asyncio.Task[int | None]:
        call = self._call
        opening = protocol.Commands(protocol.VERSION, "." if node.workdir else str(call.root))
        self.link = link = NodeConnection(
            opening,
            self._on_frame,
            node,
            fleet=call.settings.fleet,
            paths=call.paths,
            runner=call.runner,
        )
        if link.is_queued:
            self._slots.note_queued(call.session)
            call.emit(Notice("info", f"The command is queued on {node.id}."))
        return asyncio.create_task(link.run(None))

    async def _bring_back(self, copy: NodeCopy, sent: SentTree) -> None:
        call = self._call
        try:
            merged = await copy.bring_back(
                sent, outputs=self._outputs, record=call.record, is_guarded=self._is_guarded
            )
        except QuireError as error:
            self._report_failure(sent, str(error))
        else:
            text = f"{sent.note}\n{merged.text}".strip()
            self.report = NodeReport(text, merged.outputs, is_complete=not merged.conflicts)

    def _report_failure(self, sent: SentTree, why: str) -> None:
        text = f"{sent.note}\n{why} The next command there first saves any changed source here."
        self.report = NodeReport(text.strip(), is_complete=False, has_failed=True)

    def _is_guarded(self, path: Path) -> bool:
        call = self._call
        guarded = (each for each in call.guarded if each.is_relative_to(call.root))
        roots = [call.root] if call.write_roots is None else call.write_roots
        return any(map(path.is_relative_to, guarded)) or not any(map(path.is_relative_to, roots))

    def _on_frame(self, frame: object) -> None:
        if isinstance(frame, protocol.Printed):
            self._out(frame.data)
        elif isinstance(frame, protocol.Exited | protocol.Assessed):
            if self._answer and not self._answer.done():
                self._answer.set_result(frame)
        elif isinstance(frame, protocol.Placed) and self.link:
            self._slots.note_queued()
            self._call.emit(Notice("info", f"Job {self.link.job} is running on {self._call.node}."))


async def _assess_by_output(
    call: RemoteCall,
    assessor: "CheckAssessor",
    run: "EndedCommand",
    name: str,
    added: Sequence[str],
) -> "Assessment | None":
    """Assess a command whose worker has ended since, as it does while a laptop sleeps."""
    from quire.project.evidence.assessor import CheckAssessor

    async def no_sources() -> tuple[str, ...]:
        return ()

    apart = CheckAssessor(call.root, call.runner, assessor.declared, no_sources, {})
    found = await apart.assess(run, name, added)
    if not (found and found.passed):
        return found
    caveat = f"the worker on {call.node} ended before it could tell whether the build was current"
    return replace(found, facts=replace(found.facts, scope="none", caveat=caveat))


def command_for(call: RemoteCall, launch: Launch, paths: PathMap, session: str) -> protocol.Command:
    """Return what a node is to run, whose changes are logged under the name `session`."""
    command = protocol.Command(
        version=protocol.VERSION,
        root=str(call.root),
        project=str(call.project),
        sandbox=call.settings.sandbox,
        guarded=tuple(map(str, call.guarded)),
        write_roots=None if call.write_roots is None else tuple(map(str, call.write_roots)),
        argv=tuple(launch.argv),
        cwd=str(launch.cwd),
        env={name: value for name, value in launch.env.items() if value is not None},
        undo=call.settings.undo,
        session=session,
        parent=call.parent,
    )
    if not has_own_copy(call.settings, call.node):
        return command
    rules = outer_rules(call.paths, call.project, load_safety_files(call.paths, call.project))
    rules = replace(rules, deny=[], ask=[], allow=[], allow_outside=[], commands=[])  # judged here
    return replace(paths.command(command), rules=rules)
