"""How the fleet stands, over every Quire that shares this state folder."""

from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from msgspec import to_builtins

from quire.core.errors import UsageError
from quire.core.records import now, timestamp
from quire.core.text import format_count, format_dollars, format_duration
from quire.dispatch.nodes import NodePool, is_node_failure
from quire.dispatch.reports import ORIGIN_MARKS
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
    """Return the slots, nodes, profiles, running workers and totals, as `--json` prints them."""
    slot_table = read_slot_table(paths)
    runs = RunArchive(paths)
    unsealed = [receipt for receipt, _ in runs.unsealed_runs()]
    every = [row for row in runs.sealed_rows() if row.agent]
    ended = every[: settings.guardrails.max_dispatch_runs]
    sealed = [read_receipt(receipt_path(paths, row.run_id))[0] for row in ended]
    spent = (receipt.tokens for receipt in sealed)
    nodes = [
        {
            "id": node.id,
            "kind": node.transport_name,
            "host": node.host,
            "state": pool.state(node),
            "workers": slot_table.load[node.id],
            "maxWorkers": node.max_workers,
            "labels": node.labels,
            "lastSeenAt": _last_seen(node.id, pool.passed_at(node), [*unsealed, *sealed]),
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
        "profiles": to_builtins(settings.workers.profiles),
        "bindings": settings.workers.agent_bindings,
        "running": [_run_status(each, each.worker, slot_table) for each in unsealed if each.worker],
        "retrying": [],
        "totals": {
            "runs": len(ended),
            "olderRuns": len(every) - len(ended),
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
        seen = node["lastSeenAt"] and datetime.fromisoformat(node["lastSeenAt"]).astimezone()
        facts.append(f"last seen {seen:%Y-%m-%d %H:%M}" if seen else "never seen")
        rows.append([f"node {node['id']}", " · ".join(filter(None, facts))])
    for name, profile in status["profiles"].items():
        level = profile["thinkingLevel"]
        facts = [profile["target"], profile["model"], level != "default" and f"thinking {level}"]
        facts.append(f"node {profile['node']}" if profile["node"] else "any node")
        rows.append([f"profile {name}", " · ".join(filter(None, facts))])
    rows += ([f"agent {agent}", f"profile {name}"] for agent, name in status["bindings"].items())
    for run in status["running"]:
        facts = [run["agentId"], run["outcomePhase"], f"node {run['node']}"]
        facts += format_duration(run["elapsedMs"] / 1000), f"{run['tokens']['total']:,} tokens"
        facts.append(f"of {run['batchId']}")
        if run["heartbeat"] != "alive":
            facts.append(f"heartbeat {run['heartbeat']}")
        rows.append([f"{ORIGIN_MARKS[run['origin']]} run {run['runId']}", " · ".join(facts)])
    rows += ([f"plan {each['batchId']}", "waits for slots"] for each in status["queue"])
    cost = [format_dollars(totals["costUsd"], totals["costEstimated"])] if totals["costUsd"] else []
    spent = f"{totals['totalTokens']:,} tokens", *cost
    label = f"last {format_count(totals['runs'], 'run')}" if totals["olderRuns"] else "ended runs"
    return [*rows, [label, " · ".join((*spent, format_duration(totals["runtimeSeconds"])))]]


def _last_seen(node: str, checked_at: datetime | None, runs: list[RunReceipt]) -> str | None:
    """Return when a node last passed its check, or a worker there was last heard from."""
    times = [timestamp(checked_at)] if checked_at else []
    for run in runs:
        if run.worker and run.worker.commission.node.id == node:
            end = run.worker.settlement
            if end.attestation if end else run.route.window:
                times.append(run.started_at if end and is_node_failure(end) else run.ended_at)
    return max(times, default=None)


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
        "origin": order.started_by,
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
