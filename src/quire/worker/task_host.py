"""The task host: a process on each node that holds a command's sandbox there, for its tasks."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from quire.core.errors import QuireError, describe_error
from quire.core.process import Launch, Runner, Sink
from quire.core.records import Record
from quire.dispatch import protocol
from quire.worker.confined import open_confined
from quire.worker.steps import relay
from quire.worker.steps.node_view import HostOrder, NodeView, own_names
from quire.workspace.interception.peers import Peer, PeerGuard, this_peer
from quire.workspace.sandbox.confinement import Access, Sandbox


class _ListeningRunner(Record, frozen=True):
    """A runner whose program has a listening socket for its input."""

    runner: Runner
    listener: socket.socket

    async def run(self, launch: Launch, out: Sink, err: Sink | None = None) -> int:
        def start_with(start: Any) -> Any:
            return launch.start_with(partial(start, stdin=self.listener))

        return await self.runner.run(replace(launch, start_with=start_with), out, err)


class _HostJob(NodeView):
    """The `JobView` of the sandbox in which a node's tasks run."""

    listener: socket.socket

    def runner(
        self,
        sandbox: Sandbox,
        guarded: Sequence[Path],
        write_roots: Sequence[Path] | None,
        access: Access,
    ) -> Runner:
        return _ListeningRunner(sandbox.runner, self.listener)


def _report(node: str) -> None:
    """Tell the broker of this node, in lines too short to be mixed with those of others."""
    peer = this_peer()
    facts = {"address": peer.addresses, "port": peer.closed_ports, "names": own_names(node)}
    for kind, values in {**facts, "end": "."}.items():
        for value in values:
            print(node, kind, value, flush=True)


async def _serve() -> None:
    loop = asyncio.get_running_loop()
    orders = asyncio.StreamReader(protocol.MAX_LINE)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(orders), sys.stdin)
    order = msgspec.json.decode(await orders.readline(), type=HostOrder)
    node = os.environ[order.node_variable]
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(relay.host_address(order.name, node))
        listener.listen(4096)
        _report(node)
        line = await orders.readline()
        peers, names = msgspec.json.decode(line, type=tuple[dict[str, Peer], list[str]])
        guard = PeerGuard(peers[node])
        guard.admit(peers.values())
        with closing(_HostJob(Path(order.launcher), order.paths[node], guard)) as job:
            job.listener = listener
            job.add_names(names)
            running = asyncio.create_task(_run_sandbox(order, job, node))
            ending = asyncio.create_task(orders.read())
            ending.add_done_callback(lambda _: running.cancel())
            loop.add_signal_handler(signal.SIGTERM, ending.cancel)
            with suppress(asyncio.CancelledError):
                await running


async def _run_sandbox(order: HostOrder, job: _HostJob, node: str) -> None:
    limits = replace(order.limits, session=f"{order.limits.session}-{node}")
    env = {**dict.fromkeys(order.withheld), relay.SECRET_VARIABLE: order.secret}
    launch = Launch([*job.relay, "serve"], Path(limits.cwd), env=env)
    async with open_confined(limits, job) as runner:
        await replace(runner, records=order.records).run(launch, partial(os.write, 2))
    raise QuireError("The sandbox has ended.")


def main() -> None:
    # A scheduler sends these to every step, for the job's own programs to save their state.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    try:
        asyncio.run(_serve())
    except (QuireError, OSError, ValueError) as error:
        sys.exit(f"{os.uname().nodename}: {describe_error(error)}")
