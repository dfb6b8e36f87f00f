"""Handing a command to a node's scheduler, with a record of each step before it is taken."""

import os
from collections.abc import Iterable
from pathlib import Path
from shlex import quote

from msgspec.structs import replace

from quire.agent.remote_calls import RemoteCall
from quire.core.process import Launch
from quire.core.records import new_id, now, to_json
from quire.dispatch import protocol
from quire.dispatch.batch_jobs.records import FORMAT_VERSION, BatchJobRecord, BatchJobStore, JobEnd
from quire.dispatch.batch_jobs.states import NEVER_STARTED, SCHEDULER_LOG
from quire.dispatch.copies import NodeCopy
from quire.dispatch.copies.path_map import PathMap
from quire.dispatch.node_runner import command_for
from quire.dispatch.site_limits import room_for_job
from quire.dispatch.transports import NodeError, NodeUnreachableError, open_transport
from quire.dispatch.workdir import in_workdir, worker_script
from quire.settings.schema import Node
from quire.storage.owners import this_process


def new_record(
    node: Node, call: RemoteCall, name: str, command: str, outputs: tuple[str, ...]
) -> BatchJobRecord:
    def relative(paths: Iterable[Path]) -> tuple[str, ...]:
        return tuple(os.path.relpath(each, call.root) for each in paths)

    return BatchJobRecord(
        version=FORMAT_VERSION,
        id=new_id(),
        session=call.session,
        id_in_session=name,
        project=call.paths.id_of(call.root),
        root=str(call.root),
        # The set-up may export a token, and is not needed to ask about the job.
        node=replace(node, slurm=node.slurm and replace(node.slurm, setup=[])),
        command=command,
        at=now(),
        owner=this_process(),
        outputs=outputs,
        guarded=relative(call.guarded),
        write_roots=None if call.write_roots is None else relative(call.write_roots),
    )


async def submit(
    store: BatchJobStore, record: BatchJobRecord, node: Node, call: RemoteCall, launch: Launch
) -> None:
    """Submit a stored job. After an error, its record has an end unless it may have got through."""
    transport = open_transport(node, call.root, call.runner)
    may_be_submitted = False
    try:
        async with room_for_job(transport, record.name):
            own = quote(str(store.folder_of(record.id)))
            place = in_workdir(node, "jobs", record.id) if node.workdir else own
            made = await transport.output_of(f"umask 077; mkdir -p {place} && cd {place} && pwd")
            folder = os.fsdecode(made).removesuffix("\n")
            store.update(record.id, folder=folder)
            root = str(call.root)
            if node.workdir:
                copy = NodeCopy(node, call.root, call.paths, call.settings, call.runner)
                sent = await copy.send(record.name)
                root = sent.root
                store.update(record.id, copy=sent, root_on_node=root)
            command = command_for(call, launch, PathMap(str(call.root), root), record.undo_session)
            order = protocol.BatchOrder(
                protocol.VERSION, command.root, command, folder, launch.timeout
            )
            # The worker takes the shell's place, so that it gets the scheduler's signals.
            feed = f"exec < <(printf '%s\\n' {quote(to_json(order).decode())})"
            script = f"{feed}\n{worker_script(node, call.paths)}"
            store.update(record.id, submitted_at=now())
            may_be_submitted = True
            try:
                log = quote(f"{folder}/{SCHEDULER_LOG}")
                number = await transport.submit(record.name, script, log)
            except NodeError as error:
                may_be_submitted = isinstance(error, NodeUnreachableError)
                raise
            store.update(record.id, number=number)
    except BaseException:
        if not may_be_submitted:
            store.update(record.id, end=JobEnd(NEVER_STARTED, now()), is_reported=True)
        raise
