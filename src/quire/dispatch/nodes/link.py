"""A worker on a node, which can be out of reach and yet alive.

It lives on a lease: each heartbeat is answered with leave to go on for a while from when it was
sent. So the orchestrator knows by when a worker that it has stopped answering is dead.
"""

import asyncio
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from quire.core.process import Launch, Runner, ignore
from quire.core.records import new_id
from quire.core.work import Placement, WorkerOutcome
from quire.dispatch import protocol
from quire.dispatch.channel import ProcessChannel
from quire.dispatch.link import Hearer, WorkerConnection
from quire.dispatch.nodes import slurm
from quire.dispatch.nodes.reaching import SSH_FAILED, kill_script, launch_for, worker_script
from quire.settings.paths import Paths
from quire.settings.schema import Fleet, Node
from quire.workspace import reaper
from quire.workspace.jobs import ending

_HALT_SECONDS = 15
_SWEEP_SECONDS = reaper.GRACE_SECONDS + 1
"""In which a dead worker's commands are killed."""


def placement_of(node: Node | None) -> Placement:
    return Placement(node.id, "slurm" if node.slurm else "ssh", node.host) if node else Placement()


class NodeConnection(WorkerConnection):
    """Its `run` does not return while the worker or a command of its may still be writing."""

    def __init__(
        self,
        opening: protocol.Opening,
        hear: Hearer,
        node: Node,
        *,
        fleet: Fleet,
        paths: Paths,
        runner: Runner,
    ) -> None:
        self._node, self._runner, self._root = node, runner, Path(opening.root)
        self._job = node.slurm and slurm.SlurmJob(node, node.slurm, f"quire-{new_id()}", self._root)
        script = worker_script(node, paths)
        plain = launch_for(node, ("sh", "-c", script), self._root)
        launch = self._job.launch(script) if self._job else plain
        super().__init__(opening, hear, partial(ProcessChannel, runner, launch))
        self.is_queued, self._stall_seconds = self._job is not None, fleet.silence_ms / 1000

    def _control(self, frame: protocol.Control) -> None:
        if isinstance(frame, protocol.Announce | protocol.Heartbeat):
            is_early = isinstance(frame, protocol.Heartbeat) and not self.attestation
            allowed = protocol.START_SECONDS if is_early else self._stall_seconds
            self.send(protocol.Renew(frame.at + allowed))
        elif isinstance(frame, protocol.Placed) and self._job and self.is_queued:
            self.is_queued, self.slurm_job = False, self._job.number(frame)
            self._flush()
            self._hear(frame)
        super()._control(frame)

    async def _see_off(self, status: int | None) -> None:
        lease_end = self._heard_at + self._stall_seconds
        by_slurm = slurm.ending(self.errors.text) if self._job else None
        if self._job and not self.slurm_job:
            self.slurm_job = slurm.queued_number(self.errors.text)
        if self.refusal and self.refusal.endswith(":"):  # only now has all that it said come
            self.refusal += f" {self.last_words}"
        if status == protocol.DONE and not by_slurm:
            return
        if not (self.cause or self.refusal or status is None):
            how = (
                "the connection failed" if status == SSH_FAILED else f"it ended ({ending(status)})"
            )
            outcome: WorkerOutcome = "stalled" if self.attestation else "spawn_failed"
            self.cause = by_slurm or (outcome, f"{how}: {self.last_words}".rstrip(": "))
            if self.was_deserted and self.attestation and not by_slurm:
                self.cause = "preempted", "its lease ran out while Quire was suspended"
        if self._job:
            await self._halt(self._job.cancellation(self.slurm_job))
            is_dead = by_slurm is not None and by_slurm[0] != "stalled"
        else:
            is_dead = status not in (None, SSH_FAILED) or await self._kill_group()
        if self.attestation:
            lease_left = 0 if is_dead else max(0, lease_end - time.monotonic())
            await asyncio.sleep(lease_left + _SWEEP_SECONDS)

    async def _kill_group(self) -> bool:
        if not self.attestation:
            return False
        kill = ("sh", "-c", kill_script(self.attestation.process_group_id))
        return await self._halt(launch_for(self._node, kill, self._root))

    async def _halt(self, launch: Launch) -> bool:
        with suppress(OSError):  # a timeout is one too
            return await self._runner.run(replace(launch, timeout=_HALT_SECONDS), ignore) == 0
        return False
