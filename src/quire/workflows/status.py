"""How the fleet stands, over every Quire that shares this state folder."""

from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from msgspec import to_builtins

from quire.core.errors import UsageError
from quire.core.records import now
from quire.core.text import format_count, format_dollars, format_duration
from quire.dispatch.nodes import NodePool
from quire.dispatch.slots import LEASE_SECONDS, SlotTable, capacity_of, read_slot_table, utc_now
from quire.dispatch.transports import find_transport
from quire.receipts.archive import RunArchive
from quire.receipts.index import read_receipt, receipt_path
from quire.receipts.receipt import RunReceipt, WorkerFacts, token_counts
from quire.settings.paths import Paths
from quire.settings.schema import Settings
from quire.storage.owners import host_of

Json = dict[str, Any]


def admission_state(slot_table: SlotTable) -> Json:
    return (
        {"state": "draining", **to_builtins(slot_table.draining)}
        if slot_table.draining
        else {"state": "open"}
    )


def fleet_status(paths: Paths, settings: Settings, pool: NodePool) -> Json:
    """Return the slots, nodes, running workers and totals, as `--json` prints them."""
    slot_table = read_slot_table(paths)
    runs = RunArchive(paths)
    unsealed = (receipt for receipt, _ in runs.unsealed_runs())
    ended = [row for row in runs.sealed_rows() if row.agent]
    spent = (read_receipt(receipt_path(paths, row.run_id))[0].tokens for row in ended)
    nodes = [
        {
            "id": node.id,
            "kind": node.transport_name,
            "host": node.host,
            "state": pool.state(node),
            "workers": slot_table.load[node.id],
            "maxWorkers": node.max_workers,
            "labels": node.labels,
        }
        for node in settings.fleet.nodes
    ]
    return {
        "generatedAt": now(),
        "admission": admission_state(slot_table),
        "slots": {"held": sum(h.slots for h in slot_table.granted), "total": capacity_of(settings)},
        "queue": [
            {"host": host_of(h.owner), "slots": h.slots, "batchId": h.run} for h in slot_table.queue
        ],
        "nodes": nodes,
        "running": [_run_status(each, each.worker, slot_table) for each in unsealed if each.worker],
        "retrying": [],
        "totals": {
            **{f"{name}Tokens": n for name, n in token_counts(*spent, total="total").items()},
            "costUsd": sum(row.cost_usd or 0 for row in ended),
            "costEstimated": any(row.cost_estimated for row in ended),
            "runtimeSeconds": round(
                sum(_seconds_between(r.started_at, r.ended_at) for r in ended), 3
            ),
        },
    }


def status_rows(status: Json) -> list[list[str]]:
    """Return the result of `fleet_status` as the rows of a table."""
    admission = status["admission"]
    slots = status["slots"]
    totals = status["totals"]
    expiry = admission.get("expiresAt") and datetime.fromisoformat(admission["expiresAt"])
    rows = [["admission", f"draining until {expiry.astimezone():%H:%M}" if expiry else "open"]]
    waiting = f", {format_count(len(status['queue']), 'plan')} waiting" if status["queue"] else ""
    rows.append(["slots", f"{slots['held']} of {slots['total']} held{waiting}"])
    for node in status["nodes"]:
        facts = [node["kind"], node["host"], node["state"], *node["labels"]]
        facts.append(f"{node['workers']} of {format_count(node['maxWorkers'], 'worker')}")
        rows.append([f"node {node['id']}", " · ".join(filter(None, facts))])
    for run in status["running"]:
        facts = [run["agentId"], run["outcomePhase"], f"node {run['node']}"]
        facts += format_duration(run["elapsedMs"] / 1000), f"{run['tokens']['total']:,} tokens"
        facts.append(f"of {run['batchId']}")
        if run["heartbeat"] != "alive":
            facts.append(f"heartbeat {run['heartbeat']}")
        rows.append([f"run {run['runId']}", " · ".join(facts)])
    rows += ([f"plan {each['batchId']}", "waits for slots"] for each in status["queue"])
    cost = [format_dollars(totals["costUsd"], totals["costEstimated"])] if totals["costUsd"] else []
    spent = f"{totals['totalTokens']:,} tokens", *cost
    return [*rows, ["ended runs", " · ".join((*spent, format_duration(totals["runtimeSeconds"])))]]


def _run_status(run: RunReceipt, work: WorkerFacts, slot_table: SlotTable) -> Json:
    order = work.commission
    claim = next((claim for claim in slot_table.granted if order.assignment in claim.leases), None)
    is_recent = claim and utc_now() - claim.heartbeat_at < timedelta(seconds=LEASE_SECONDS / 2)
    is_queued = False
    if order.role == "command":
        is_queued = any(run.lineage.session_id in each.queued for each in slot_table.granted)
    elif not run.route.window:  # which a worker's first entry gives
        with suppress(UsageError):  # another installation may have more transports
            is_queued = find_transport(order.node.kind).scheduler is not None
    return {
        "runId": run.run_id,
        "batchId": order.batch,
        "agentId": order.agent,
        "runtimeKind": run.route.runtime,
        "outcomePhase": "queued" if is_queued else "running",
        "heartbeat": "alive" if is_recent else "stale" if claim else "dead",
        "lineage": run.lineage,
        "startedAt": run.started_at,
        "elapsedMs": round(1000 * _seconds_between(run.started_at, now())),
        "tokens": token_counts(run.tokens, total="total"),
        "costUsd": run.cost_usd,
        "costEstimated": run.cost_estimated,
        "node": order.node.id,
    }


def _seconds_between(start: str, end: str) -> float:
    return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()
