"""The entry point of a worker, whose first line of input says what kind it is to be."""

import asyncio
import os
import sys

import msgspec

from quire.core.errors import QuireError, describe_error
from quire.dispatch import protocol
from quire.dispatch.build import BUILD_VARIABLE, build_id
from quire.dispatch.workdir import stale_reason
from quire.worker.service import Service, send_control, set_lease_timer, write


async def serve() -> int:
    """Work until the task is done or the input closes, and return the exit status."""
    expected_build = os.environ.pop(BUILD_VARIABLE, None)
    if node := os.environ.pop(protocol.NODE_VARIABLE, ""):
        set_lease_timer(protocol.START_SECONDS)
        os.environ["SHLVL"] = "1"  # or under sshd, each `bash -c` would run ~/.bashrc again
        for stream in (sys.stdout.buffer, sys.stderr.buffer):
            write(stream, b"\n")  # a login script may have left a line unfinished
    orders = asyncio.StreamReader(protocol.MAX_LINE)
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(orders), sys.stdin
    )
    try:
        line = await orders.readline()
        if expected_build and expected_build != build_id():
            raise QuireError(stale_reason(node))
        opening = msgspec.json.decode(line, type=protocol.Opening)
        if opening.version != protocol.VERSION:
            raise QuireError("The worker is of another version of Quire than its orchestrator.")
        os.chdir(opening.root)
        if isinstance(opening, protocol.BatchOrder):
            from quire.worker.batch import run_batch_job

            return await run_batch_job(opening)
        await _make_service(opening, protocol.digest_of(line)).run(orders)
    except (QuireError, OSError, ValueError) as error:
        send_control(protocol.CannotStart(describe_error(error)))
        return protocol.BAD_START
    return protocol.DONE


def _make_service(
    opening: protocol.Spec | protocol.Commands | protocol.Probe, digest: str
) -> Service:
    if isinstance(opening, protocol.Spec) and opening.recipe.source == "acp":
        from quire.worker.delegate import DelegateService

        return DelegateService(opening, digest)
    if isinstance(opening, protocol.Spec):
        from quire.worker.agent import AgentService

        return AgentService(opening, digest)
    if isinstance(opening, protocol.Commands):
        from quire.worker.commands import CommandService

        return CommandService(opening, digest)
    from quire.worker.probe import ProbeService

    return ProbeService(opening, digest)
