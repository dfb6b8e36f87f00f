"""Learning a batch job's state, from the scheduler's listing and from the job's own files."""

import os
from contextlib import suppress
from shlex import quote

from msgspec.structs import replace

from quire.core.errors import QuireError
from quire.core.records import now
from quire.core.text import KB, one_line
from quire.dispatch import protocol
from quire.dispatch.batch_jobs.records import BatchJobRecord, BatchJobStore, JobEnd, seconds_since
from quire.dispatch.transports import JobState, Transport
from quire.storage.owners import is_alive
from quire.workspace.jobs import STOPPED, describe_exit
from quire.workspace.undo.history import close_log
from quire.workspace.undo.log import read_logs
from quire.workspace.undo.store import open_store

SCHEDULER_LOG = "scheduler.log"
"""What the set-up, Quire and the scheduler print. The command's own words cannot pass for those."""
NEVER_STARTED = "never started"

_SUBMITTING_SECONDS = 180
"""How long a submission whose answer was lost may take to reach the scheduler."""
_SENDING_SECONDS = 3600
_LOG_BYTES = 256 * KB


async def catch_up(
    store: BatchJobStore, record: BatchJobRecord, listed: JobState | None, transport: Transport
) -> BatchJobRecord:
    """Store and return what a listing shows of a job. The record must be from before the listing.

    Whatever cannot be learnt raises an error, and the job does not count as ended.
    """
    if record.end:
        return record
    if listed and not record.number:
        record = store.update(record.id, number=listed.id)
    if (listed and listed.phase != "ended") or _may_yet_be_submitted(store, record):
        return record
    if not record.submitted_at:
        if (record := store.read(record.id)).submitted_at:  # since the listing
            return record
        return store.update(record.id, end=JobEnd(f"{NEVER_STARTED}: Quire ended first", now()))
    # Listing the folder also makes an NFS client look again for files that it found missing.
    files = (_print_end(name, 8 * KB) for name in (protocol.BATCH_STATUS, SCHEDULER_LOG))
    answer = await _in_folder(record, transport, "; printf '\\0'; ".join(["ls", *files]))
    names, status, said = answer.split(b"\0", 2)
    has_started = protocol.BATCH_LOG.encode() in names.split()
    end = judge_end(status.decode(errors="replace"), said, has_started, listed, transport)
    if end.status is None and record.is_cancelled:
        end = replace(end, state=STOPPED, is_cancelled=True, said="")
    if has_started and end.status != 0 and not record.node.workdir:
        await _close_undo_logs(store, record)
    return store.update(record.id, end=end)


def judge_end(
    status: str, log: bytes, has_started: bool, listed: JobState | None, transport: Transport
) -> JobEnd:
    """Say why a job ended, given its status file and the scheduler's log."""
    refusals, words = _split_log(log)
    end = JobEnd("", now(), has_started=has_started)
    cause = transport.explain_exit(words)
    code = int(status) if status.strip().removeprefix("-").isdecimal() else None
    if code is not None and not (code and cause):
        return replace(end, state=describe_exit(code), status=code)
    if status.strip() == protocol.BATCH_TIMED_OUT:
        return replace(end, state="timed out")
    if cause:
        state = cause[1].removeprefix("its job ")
        return replace(end, state=state, is_cancelled=cause[0] == "canceled")
    known = listed and f"{transport.scheduler} says {' '.join((listed.state, listed.reason))}"
    unknown = "its node was lost, or had no room for its status" if has_started else ""
    why = (refusals[-1] if refusals else known or unknown).rstrip(":. ")
    state = ": ".join(filter(None, ["left no exit status" if has_started else NEVER_STARTED, why]))
    is_cancelled = bool(listed and listed.state.lower().startswith("cancel"))
    said = one_line(words[-500:], 500) if has_started else ""
    return replace(end, state=state, is_cancelled=is_cancelled, said=said)


def describe_state(record: BatchJobRecord, listed: JobState | None) -> str:
    if record.end:
        return record.end.state
    if not listed:
        return "submitted" if record.number else "being submitted"
    return (
        f"queued: {listed.reason}" if listed.phase == "queued" and listed.reason else listed.phase
    )


async def read_log(record: BatchJobRecord, transport: Transport, most: int = _LOG_BYTES) -> bytes:
    """Return the end of a job's output or, until the command starts, of its set-up's."""
    if not record.folder:
        return b""
    own, early = (_print_end(name, most) for name in (protocol.BATCH_LOG, SCHEDULER_LOG))
    script = f"if [ -e {protocol.BATCH_LOG} ]; then printf +; {own}; else printf -- -; {early}; fi"
    answer = await _in_folder(record, transport, script)
    log = answer[1:]
    if len(log) == most:  # a line without its start could be the end of a secret
        log = log.replace(b"\r", b"\n", 1).partition(b"\n")[2]
    if record.root_on_node:  # so that a compiler's messages name the files here
        log = log.replace(os.fsencode(record.root_on_node), os.fsencode(record.root))
    return log if answer.startswith(b"+") else _split_log(log)[1].encode()


async def cancel(store: BatchJobStore, record: BatchJobRecord, transport: Transport) -> None:
    await transport.cancel_job(record.name)
    store.update(record.id, is_cancelled=True)


async def _close_undo_logs(store: BatchJobStore, record: BatchJobRecord) -> None:
    """End the logs of a job that was killed, which would seem alive and block undo for minutes."""
    with suppress(QuireError, OSError):
        async with open_store(store.paths, store.root_of(record)) as undo:
            for log in read_logs(undo):
                if (
                    f"{log.header.session}-".startswith(f"{record.undo_session}-")
                    and log.is_running
                ):
                    await close_log(undo, log)


def _may_yet_be_submitted(store: BatchJobStore, record: BatchJobRecord) -> bool:
    if record.submitted_at:
        return not record.number and seconds_since(record.submitted_at) < _SUBMITTING_SECONDS
    return is_alive(record.owner, store.file_of(record.id), _SENDING_SECONDS)


def _split_log(log: bytes) -> tuple[list[str], str]:
    """Return the reasons that a worker gave for not starting, and all the other lines."""
    frames: list[protocol.Control] = []
    others = bytearray()
    protocol.FrameReader(protocol.Control, frames.append, others.extend, protocol.CONTROL)(
        log + b"\n"
    )
    refusals = [each.reason for each in frames if isinstance(each, protocol.CannotStart)]
    return refusals, others.decode(errors="replace").strip()


def _print_end(name: str, most: int) -> str:
    return f"if [ -e {name} ]; then tail -c {most} {name} || exit; fi"


async def _in_folder(record: BatchJobRecord, transport: Transport, script: str) -> bytes:
    return await transport.output_of(f"cd {quote(record.folder or '')} || exit; {script}")
