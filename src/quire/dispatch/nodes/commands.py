"""Running one command on a node, in that node's sandbox."""

from functools import partial

from quire.agent.tool_environment import RemoteCall
from quire.core.errors import QuireError, ToolError
from quire.core.events import Notice
from quire.core.process import Launch, Sink
from quire.core.records import new_id
from quire.dispatch import protocol
from quire.dispatch.nodes.link import NodeConnection
from quire.dispatch.nodes.roster import NodePool, node_named
from quire.dispatch.reservation import Reservation
from quire.ledger.entries import UNSANDBOXED


class NodeRunner:
    """A command adds to its node's load, but waits for no slot. `link` is the latest's."""

    def __init__(self, call: RemoteCall) -> None:
        self._node = call.node
        self._session = call.session
        self._paths = call.paths
        self._settings = call.settings
        self._runner = call.runner
        self._emit = call.emit
        self._roster = NodePool(call.paths, call.project)
        roots = None if call.write_roots is None else tuple(map(str, call.write_roots))
        bounds = call.settings.sandbox, tuple(map(str, call.guarded)), roots
        self._command = partial(
            protocol.Command, protocol.VERSION, str(call.root), str(call.project), *bounds
        )
        self.link: NodeConnection | None = None

    @property
    def facts(self) -> dict[str, str]:
        """Where the latest command ran, and what confined it there."""
        said = self.link and self.link.attestation
        known = {"node": self._node, "slurmJob": self.link and self.link.slurm_job}
        known |= {"host": said.host, "sandbox": said.sandbox or UNSANDBOXED} if said else {}
        return {name: value for name, value in known.items() if value}

    async def run(self, launch: Launch, out: Sink, err: Sink | None = None) -> int:
        """Both streams go to `out`. Raise `ToolError` if the command had no end of its own."""
        slots = Reservation(self._paths, self._settings, "agent", 1, is_exempt=True)
        try:
            (node,) = self._roster.node_candidates(
                self._settings.fleet, self._node, None, False
            ).nodes
            async with slots.held(), slots.lease(new_id(), lambda _: node):
                return await self._run(launch, out, slots)
        except QuireError as error:
            raise ToolError(str(error)) from None

    async def _run(self, launch: Launch, out: Sink, slots: Reservation) -> int:
        fleet, statuses = self._settings.fleet, list[int]()
        node = node_named(fleet, self._node)
        assert node

        def hear(frame: object) -> None:
            if isinstance(frame, protocol.Printed):
                out(frame.data)
            elif isinstance(frame, protocol.Exited):
                statuses.append(frame.status)
            elif isinstance(frame, protocol.Placed):
                slots.note_queued()
                self._emit(Notice("info", f"Job {link.slurm_job} is running on {node.id}."))

        given = {name: value for name, value in launch.env.items() if value is not None}
        command = self._command(tuple(launch.argv), str(launch.cwd), given)
        self.link = link = NodeConnection(
            command, hear, node, fleet=fleet, paths=self._paths, runner=self._runner
        )
        if link.is_queued:
            slots.note_queued(self._session)
            self._emit(Notice("info", f"The command is queued on {node.id}."))
        await link.run(launch.timeout)
        if link.cause and link.cause[0] == "timed_out":
            raise TimeoutError
        if not statuses:
            why = link.refusal or (link.cause and link.cause[1]) or link.last_words
            raise QuireError(f"The command did not finish on {node.id}: {why.rstrip('.')}.")
        return statuses[0]
