"""Running a call's commands on a node."""

from contextlib import suppress

from quire.agent.tool_environment import RemoteCall
from quire.core.errors import QuireError, ToolError
from quire.core.events import Notice
from quire.core.process import Launch, Sink
from quire.core.records import new_id
from quire.dispatch import protocol
from quire.dispatch.connection import NodeConnection
from quire.dispatch.nodes import NodePool
from quire.dispatch.slots import Reservation
from quire.ledger.entries import UNSANDBOXED
from quire.settings.schema import Node
from quire.workspace.undo.history import close_killed_turn
from quire.workspace.undo.store import UndoStore


class NodeRunner:
    """Runs commands on a node, in that node's sandbox.

    A command adds to its node's load, but waits for no slot. `link` is the latest one's connection.
    """

    def __init__(self, call: RemoteCall) -> None:
        self._call = call
        self.link: NodeConnection | None = None

    @property
    def facts(self) -> dict[str, str]:
        """Where the latest command ran, and what confined it there."""
        known = {"node": self._call.node, "slurmJob": self.link and self.link.job}
        if attestation := self.link and self.link.attestation:
            known |= {"host": attestation.host, "sandbox": attestation.sandbox or UNSANDBOXED}
        return {name: value for name, value in known.items() if value}

    async def run(self, launch: Launch, out: Sink, err: Sink | None = None) -> int:
        """Run a command, with both streams to `out`. Raise `ToolError` if it did not finish."""
        call = self._call
        slots = Reservation(call.paths, call.settings, "agent", 1, takes_no_slots=True)
        try:
            node = NodePool(call.paths, call.project).require_online(call.settings.fleet, call.node)
            assert node
            async with slots.held(), slots.lease(new_id(), lambda _: node.id):
                return await self._run(node, launch, out, slots)
        except QuireError as error:
            raise ToolError(str(error)) from None

    async def _run(self, node: Node, launch: Launch, out: Sink, slots: Reservation) -> int:
        call = self._call
        statuses: list[int] = []

        def on_frame(frame: object) -> None:
            if isinstance(frame, protocol.Printed):
                out(frame.data)
            elif isinstance(frame, protocol.Exited):
                statuses.append(frame.status)
            elif isinstance(frame, protocol.Placed):
                slots.note_queued()
                call.emit(Notice("info", f"Job {link.job} is running on {node.id}."))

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
            session=(session := f"{call.session}-{new_id()}"),
            parent=call.parent,
        )
        self.link = link = NodeConnection(
            command, on_frame, node, fleet=call.settings.fleet, paths=call.paths, runner=call.runner
        )
        if link.is_queued:
            slots.note_queued(call.session)
            call.emit(Notice("info", f"The command is queued on {node.id}."))
        try:
            await link.run(launch.timeout)
        finally:
            if not statuses:  # or its log would seem alive for minutes yet
                store = UndoStore(call.paths, call.root, call.runner, call.settings.undo)
                with suppress(QuireError, OSError):
                    await close_killed_turn(store, session)
        if link.cause and link.cause[0] == "timed_out":
            raise TimeoutError
        if not statuses:
            why = link.refusal or (link.cause and link.cause[1]) or link.stderr_tail
            raise QuireError(f"The command did not finish on {node.id}: {why.rstrip('.')}.")
        return statuses[0]
