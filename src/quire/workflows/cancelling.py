"""Cancelling a run that another Quire owns, by a request in the slot table."""

import asyncio
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from quire.core.errors import QuireError, UsageError
from quire.core.process import Runner
from quire.core.records import Record
from quire.core.text import format_list
from quire.core.work import WorkOrder
from quire.dispatch.nodes import find_node
from quire.dispatch.slots import SlotClaim, edit_slot_table, read_slot_table
from quire.dispatch.transports import open_transport
from quire.receipts.archive import RunArchive
from quire.receipts.index import read_receipt, receipt_path
from quire.receipts.receipt import RunReceipt
from quire.settings.paths import Paths
from quire.settings.schema import Settings
from quire.storage.owners import host_of, is_alive_here, is_elsewhere

ANSWER_SECONDS = 60
_POLL_SECONDS = 0.1


class Cancellation(Record, frozen=True, omit_defaults=False):
    """The result of a request: each run's outcome, and the jobs of a dead Quire that were ended."""

    id: str
    outcomes: dict[str, str]
    jobs: list[str]
    text: str


async def cancel_run(
    paths: Paths, root: Path, settings: Settings, runner: Runner, name: str
) -> Cancellation:
    """Cancel the worker, batch or contract's run whose id starts so, and wait for its end."""
    archive = RunArchive(paths)
    claims = {claim.run: claim for claim in read_slot_table(paths).holds.values() if claim.run}
    running = _orders(receipt for receipt, _ in archive.unsealed_runs())
    if found := _match(name, [*claims, *running]):
        order = running.get(found)
        if claim := claims.get(order.batch if order else found):
            return await _ask_owner(paths, claim, found, running)
    rows = (row for row in archive.sealed_rows() if row.agent)
    receipts = [_receipt(paths, row.run_id) for row in rows]
    receipts += (receipt for receipt, _ in archive.unsealed_runs())
    orders = _orders(receipts)
    found = found or _match(name, [*orders, *(order.batch for order in orders.values())])
    if not found:
        raise UsageError(f"`{name}` names no worker's run. `quire fleet status` lists them.")
    runs = [r for r in receipts if r.worker and found in (r.run_id, r.worker.commission.batch)]
    outcomes = dict(map(_outcome, runs))
    if not (lost := [r for r in runs if r.worker and not r.worker.settlement]):
        text = f"{found} has already ended ({format_list(sorted(set(outcomes.values())), 5)})."
        if found in orders and (batch := orders[found].batch) in claims:
            text += f" `quire fleet cancel {batch}` stops the rest of its batch."
        return Cancellation(found, outcomes, [], text)
    jobs = await _cancel_orphans(paths, root, settings, runner, lost)
    left = f"Cancelled what it left: {format_list(jobs, 20)}." if jobs else "It left no job."
    return Cancellation(found, outcomes, jobs, f"The Quire that owned {found} is dead. {left}")


def _orders(receipts: Iterable[RunReceipt]) -> dict[str, WorkOrder]:
    return {each.run_id: each.worker.commission for each in receipts if each.worker}


def _receipt(paths: Paths, run: str) -> RunReceipt:
    return read_receipt(receipt_path(paths, run))[0]


def _outcome(receipt: RunReceipt) -> tuple[str, str]:
    end = receipt.worker and receipt.worker.settlement
    return receipt.run_id, end.outcome if end else receipt.outcome


def _match(name: str, ids: Iterable[str]) -> str | None:
    start = name.strip().lower()
    found = sorted({each for each in ids if start and each.startswith(start)})
    if len(found) > 1:
        raise UsageError(f"`{name}` fits {format_list(found, 5)}. Give more of the id.")
    return found[0] if found else None


async def _ask_owner(
    paths: Paths, claim: SlotClaim, found: str, running: dict[str, WorkOrder]
) -> Cancellation:
    """Leave the request and wait. A contract's command stops only with the whole of its run."""
    order = running.get(found)
    worker = order if order and order.role != "command" else None
    runs = [found] if worker else [run for run, each in running.items() if each.batch == claim.run]
    with edit_slot_table(paths) as table:
        table.cancels.setdefault(claim.id, []).append(worker.assignment if worker else claim.run)

    def is_over() -> bool:
        is_sealed = bool(worker) and receipt_path(paths, found).exists()
        return is_sealed or claim.id not in read_slot_table(paths).holds

    if not await _comes_true(is_over):
        raise QuireError(
            f"The Quire on {host_of(claim.owner)} that owns {found} has not ended it in "
            f"{ANSWER_SECONDS} s. If it is suspended, it will when it is resumed."
        )
    sealed = (run for run in runs if receipt_path(paths, run).exists())
    outcomes = dict(_outcome(_receipt(paths, run)) for run in sealed)
    lines = [] if worker else [f"{claim.run} is stopped."]
    lines += (f"Run {run} ended as {outcome}." for run, outcome in outcomes.items())
    if len(outcomes) < len(runs):
        lines.append("Its Quire died first. Repeat this command to cancel any job that it left.")
    return Cancellation(found if worker else claim.run, outcomes, [], "\n".join(lines))


async def _comes_true(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + ANSWER_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(_POLL_SECONDS)
    return True


async def _cancel_orphans(
    paths: Paths, root: Path, settings: Settings, runner: Runner, lost: list[RunReceipt]
) -> list[str]:
    """Cancel the jobs that the dead owners of these runs left, and describe each."""
    table = read_slot_table(paths)
    living = {claim.owner for claim in table.holds.values()}
    owners = tuple(f"{run.identity.host}_{run.identity.pid}_" for run in lost)
    by_node: dict[str, list[str]] = {}
    for name, job in table.jobs.items():
        is_alive = job.owner in living if is_elsewhere(job.owner) else is_alive_here(job.owner)
        if job.owner.startswith(owners) and not is_alive:
            by_node.setdefault(job.node, []).append(name)
    cancelled = []
    for node_id, names in by_node.items():
        node = find_node(settings.fleet, node_id)
        assert node
        transport = open_transport(node, root, runner)
        states = await transport.list_jobs()
        for name in names:
            if name in states and states[name].phase != "ended":
                await transport.cancel_job(name)
                cancelled.append(f"job {states[name].id} on {node_id}")
            with edit_slot_table(paths) as table:
                table.jobs.pop(name, None)
    return cancelled
