"""The worker's side of job steps: taking a command's calls of the launcher, and running them."""

import asyncio
import hmac
import json
import os
import socket
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from subprocess import Popen
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
from msgspec.structs import replace

from quire.core.errors import QuireError, describe_error
from quire.core.process import Launch, Runner, Sink, ignore
from quire.core.records import Record, new_id, to_json
from quire.core.text import one_line
from quire.core.work import ParentSpan
from quire.dispatch import protocol
from quire.dispatch.allocation import TRANSPORT_VARIABLE, Allocation, StepPlan
from quire.dispatch.transports import find_transport
from quire.settings.paths import Paths
from quire.settings.safety_file import SafetyFileRules
from quire.settings.schema import UndoSettings
from quire.worker.steps import relay
from quire.worker.steps.node_view import HostOrder, NodePaths, NodeView, own_names
from quire.workspace.interception.peers import Peer, PeerGuard, this_peer
from quire.workspace.sandbox.confinement import Access, Sandbox

_START_HOST = "import sys; sys.path[:] = sys.argv[1:]; import quire.worker.task_host as h; h.main()"
_REQUEST_SECONDS = 10
_HOSTS_END_SECONDS = 30
_VARIABLE_SIZE = 60_000
_NO_NETWORK = (
    "[sandbox] Tasks cannot reach other nodes or the launcher, because {}. "
    "If they must, the user can set sandbox.network.\n"
)


class _Call(Record, frozen=True):
    """A request of the launcher's client."""

    secret: str
    words: list[str]
    cwd: str
    env: dict[str, str]
    umask: int
    limits: dict[str, int]


class WorkerScope(Record, frozen=True):
    """What tasks take from their worker. Their writes count for the span that `parent` gives."""

    paths: Paths
    project: Path
    undo: UndoSettings
    session: str
    parent: Callable[[], ParentSpan | None]
    rules: SafetyFileRules | None = None


class WorkerJob(NodeView):
    """The `JobView` of a worker, whose commands may start steps."""

    def __init__(self, allocation: Allocation, scope: WorkerScope) -> None:
        self.allocation = allocation
        self.scope = scope
        self.guard = PeerGuard(this_peer())
        node = os.environ.get(allocation.node_variable, "")
        # On one node, a command's own loopback serves its `mpirun`.
        peers = self.guard if len(allocation.nodes) > 1 else None
        super().__init__(allocation.program, _paths(allocation, node), peers)
        self.add_names(own_names(node) if peers else ())
        self._folder = TemporaryDirectory(prefix="quire-steps-", ignore_cleanup_errors=True)
        self.sockets = [Path(self._folder.name)]

    def runner(
        self,
        sandbox: Sandbox,
        guarded: Sequence[Path],
        write_roots: Sequence[Path] | None,
        access: Access,
    ) -> Runner:
        return _BrokeredRunner(self, sandbox, guarded, write_roots, access)

    def close(self) -> None:
        super().close()
        self._folder.cleanup()


@asynccontextmanager
async def open_job(
    root: Path, runner: Runner, scope: WorkerScope
) -> AsyncIterator[WorkerJob | None]:
    """Yield the job that this worker was started in, if its scheduler can start steps."""
    name = os.environ.pop(TRANSPORT_VARIABLE, None)
    if not (name and (allocation := await find_transport(name).open_allocation(root, runner))):
        yield None
        return
    with closing(WorkerJob(allocation, scope)) as job:
        yield job


def _paths(allocation: Allocation, node: str) -> NodePaths:
    return NodePaths([*map(str, allocation.hidden(node))], [*map(str, allocation.shown(node))])


class _BrokeredRunner(Record, frozen=True):
    """Runs each command with a broker of its own. No step outlives the command."""

    job: WorkerJob
    sandbox: Sandbox
    guarded: Sequence[Path]
    write_roots: Sequence[Path] | None
    access: Access

    async def run(self, launch: Launch, out: Sink, err: Sink | None = None) -> int:
        job, sandbox = self.job, self.sandbox
        broker = _Broker(job, sandbox, _TaskHosts(job, sandbox, self._limits(), err or out))
        async with broker.listening() as address:
            env = {**launch.env, **dict.fromkeys(job.allocation.withheld)}
            env[relay.BROKER_VARIABLE] = address
            if not (sandbox.backend and sandbox.backend.name == "bubblewrap"):  # no stand-ins
                env["PATH"] = f"{job.client.parent}:{env.get('PATH') or os.defpath}"
            return await sandbox.runner.run(replace(launch, env=env), out, err)

    def _limits(self) -> protocol.Command:
        """Return what confines the command, for its tasks."""
        scope, settings, roots = self.job.scope, self.sandbox.settings, self.write_roots
        return protocol.Command(
            version=protocol.VERSION,
            root=str(self.sandbox.root),
            project=str(scope.project),
            sandbox=replace(
                settings,
                writable=[*settings.writable, *map(str, self.access.folders)],
                hosts=[*settings.hosts, *self.access.hosts],
            ),
            guarded=tuple(map(str, self.guarded)),
            write_roots=None if roots is None else tuple(map(str, roots)),
            argv=(),
            cwd="/",
            env={},
            undo=scope.undo,
            session=f"{scope.session}-{new_id()}",
            parent=scope.parent(),
            rules=scope.rules,
        )


class _TaskHosts:
    """One command's task hosts, which start when they are first needed.

    Each is sent a `HostOrder`, prints lines of `NODE KIND VALUE` about its node, and is sent what
    all have said. They end with their input.
    """

    def __init__(
        self, job: WorkerJob, sandbox: Sandbox, limits: protocol.Command, notes: Sink
    ) -> None:
        self.name = new_id()
        self.secret = new_id(26)
        self._job = job
        self._sandbox = sandbox
        self._limits = limits
        self._notes = notes
        self._facts = bytearray()
        self._errors = bytearray()
        self._reported = asyncio.Event()
        self._ready = asyncio.Event()
        self._ending = asyncio.Event()
        self._running: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Return once every node takes tasks, or raise `QuireError`."""
        self._running = self._running or asyncio.create_task(self._run())
        await self._ready.wait()
        if self._running.done():
            said = one_line(self._errors[-600:].decode(errors="replace"), 600)
            raise QuireError(f"The sandbox for tasks is not running on every node: {said}")

    async def aclose(self) -> None:
        self._ending.set()
        if self._running:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._running, _HOSTS_END_SECONDS * self._reported.is_set())
        for line in dict.fromkeys(bytes(self._errors).splitlines(keepends=True)):
            if line.startswith(b"[undo]"):
                self._notes(line)

    async def _run(self) -> None:
        argv = [sys.executable, "-I", "-c", _START_HOST, *filter(os.path.isabs, sys.path)]
        launch = self._job.allocation.on_each_node(argv)
        env = {**launch.env, **self._job.scope.paths.as_environment}
        launch = replace(launch, env=env, feed=self._input())
        try:
            await self._sandbox.runner.run(launch, self._on_output, self._errors.extend)
        except OSError as error:
            self._errors += describe_error(error).encode()
        finally:
            self._ready.set()

    def _on_output(self, data: bytes) -> None:
        self._facts += data
        if self._facts.count(b" end .\n") == len(self._job.allocation.nodes):
            self._reported.set()

    async def _input(self) -> AsyncIterator[bytes]:
        job = self._job
        allocation = job.allocation
        order = HostOrder(
            self._limits,
            # Otherwise the worker's snapshots take in what tasks write.
            records=not await self._sandbox.interception_fault(),
            withheld=self._sandbox.withheld,
            launcher=str(allocation.program),
            node_variable=allocation.node_variable,
            paths={node: _paths(allocation, node) for node in allocation.nodes},
            name=self.name,
            secret=self.secret,
        )
        yield to_json(order) + b"\n"
        await self._reported.wait()
        peers, names = self._read_facts()
        job.guard.admit(peers.values())
        job.add_names(names)
        yield to_json([peers, names]) + b"\n"
        self._ready.set()
        await self._ending.wait()

    def _read_facts(self) -> tuple[dict[str, Peer], list[str]]:
        facts: dict[tuple[str, str], list[str]] = defaultdict(list)
        for line in self._facts.decode(errors="replace").splitlines():
            node, kind, value = (*line.split(" ", 2), "", "")[:3]
            facts[node, kind].append(value)
        nodes = self._job.allocation.nodes
        own = self._job.guard.own
        peers = {}
        for node in nodes:
            peer = Peer(frozenset(facts[node, "address"]), frozenset(map(int, facts[node, "port"])))
            # By now the command has servers of its own here, such as that of `mpirun`.
            peers[node] = own if peer.addresses == own.addresses else peer
        return peers, [line for node in nodes for line in facts[node, "names"]]


class _Broker:
    """Serves the launcher's clients of one command."""

    def __init__(self, job: WorkerJob, sandbox: Sandbox, hosts: _TaskHosts) -> None:
        self._job = job
        self._sandbox = sandbox
        self._hosts = hosts
        self._secret = new_id(26)
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        """Yield the value by which a client finds the broker, and proves that it may call."""
        async with AsyncExitStack() as stack:
            (folder := self._job.sockets[0] / new_id()).mkdir(parents=True)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            # Sandboxes hide the sockets that they can name, and they cannot name this one.
            handle = os.open(folder, os.O_PATH)
            try:
                listener.bind(f"/proc/self/fd/{handle}/socket")
            finally:
                os.close(handle)
            listener.listen(1024)
            listener.setblocking(False)
            stack.push_async_callback(self._stop)
            self._keep(asyncio.create_task(self._accept(listener)))
            yield f"{self._secret}:{folder}"

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(self._hosts.aclose(), *self._tasks, return_exceptions=True)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # out of descriptors, for now
                await asyncio.sleep(0.1)
            else:
                self._keep(asyncio.create_task(self._serve(connection)))

    async def _serve(self, connection: socket.socket) -> None:
        streams: list[int] = []
        try:
            connection.settimeout(_REQUEST_SECONDS)
            request, streams = await asyncio.to_thread(relay.receive, connection)
            call = msgspec.convert(request, _Call)
            if hmac.compare_digest(call.secret, self._secret) and len(streams) == 3:
                connection.setblocking(False)
                relay.send_status(connection, await self._answer(connection, call, streams))
        except (OSError, ValueError, TypeError):
            pass  # the client has gone, or was not one
        finally:
            connection.close()
            for each in streams:
                os.close(each)

    async def _answer(self, connection: socket.socket, call: _Call, streams: list[int]) -> int:
        """Run a call until it ends, or its client does."""
        started: list[Popen[bytes]] = []

        def start_with(start: Any) -> Any:
            started.append(start(stdin=streams[0], stdout=streams[1], stderr=streams[2]))
            return started[0]

        async def pass_signals() -> None:
            with suppress(OSError):
                receive = partial(asyncio.get_running_loop().sock_recv, connection, 1)
                while (number := await receive()) and started and number[0] in relay.FORWARDED:
                    started[0].send_signal(number[0])
            running.cancel()

        running = asyncio.create_task(self._run(call, start_with))
        passing = asyncio.create_task(pass_signals())
        try:
            status, note = await running
        except (QuireError, OSError) as error:
            status, note = 1, f"{self._job.allocation.launcher}: error: {describe_error(error)}\n"
        finally:
            passing.cancel()
        if note:
            await asyncio.to_thread(os.write, streams[2], os.fsencode(note))
        return status

    async def _run(self, call: _Call, start_with: Callable[[Any], Any]) -> tuple[int, str]:
        """Return the real launcher's status, and anything that the command should be told."""
        sandbox = self._sandbox
        plan = self._job.allocation.plan_step(call.words, call.cwd, call.env)
        if plan.argv:
            await self._hosts.start()
        launch = self._with_tasks(plan, call) if plan.argv else plan.launch
        status = await sandbox.runner.run(replace(launch, start_with=start_with), ignore)
        is_cut_off = status and sandbox.backend and not sandbox.settings.network
        fault = is_cut_off and await sandbox.interception_fault()
        return status, _NO_NETWORK.format(fault) if fault else ""

    def _with_tasks(self, plan: StepPlan, call: _Call) -> Launch:
        """Return the launch of clients. What the command chose reaches them only as data."""
        launch = plan.launch
        step = json.dumps(
            {
                "host": self._hosts.name,
                "secret": self._hosts.secret,
                "argv": plan.argv,
                "cwd": plan.cwd,
                "env": plan.env,
                "inherited": plan.inherited,
                "umask": call.umask,
                "limits": call.limits,
            }
        )
        pieces = (step[at : at + _VARIABLE_SIZE] for at in range(0, len(step), _VARIABLE_SIZE))
        env = {f"{relay.STEP_VARIABLE}{number}": piece for number, piece in enumerate(pieces)}
        argv = [*launch.argv, *self._job.relay, "task", self._job.allocation.node_variable]
        return replace(launch, argv=argv, env={**launch.env, **env})
