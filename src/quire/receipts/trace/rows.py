"""One run as rows of the trace's tables."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

from quire.core.messages import Usage
from quire.core.records import to_json
from quire.receipts.activity import RunStep
from quire.receipts.receipt import RunReceipt

Row = dict[str, Any]

_STATUSES = {"running": "running", "completed": "success"}


def rows_of(
    run: RunReceipt, digest: str | None, steps: Iterable[RunStep]
) -> dict[str, Iterable[Row]]:
    """Return the rows for each table, without their `run_id`. `steps` is read several times."""
    route, tokens = run.route, run.tokens
    is_running = run.outcome == "running"
    times = {"started_at": run.started_at, "ended_at": None if is_running else run.ended_at}
    common = times | {
        "status": _STATUSES.get(run.outcome, "fail"),
        "total_tokens": tokens.total,
        "cache_read_tokens": tokens.cache_read,
        "total_cost_usd": run.cost_usd,
    }
    about = {"agent": _agent(run), "runtime": route.runtime, "model": route.model}
    about["session_id"] = run.lineage.session_id
    whole = {
        "assignment_id": run.worker.commission.assignment if run.worker else "session",
        "project": run.project,
        "request": run.task,
        "outcome": run.outcome,
        "verification": run.verification,
        "target": route.target,
        "node": run.process[0],
        "prompt_tokens": tokens.prompt,
        "receipt_digest": digest,
    }
    phase = {
        "phase_id": run.run_id,
        "seq": 1,
        "name": "turn",
        "kind": "agent",
        "owner": _agent(run),
        "attempt": run.lineage.attempt,
        "error": run.reason,
        "input_tokens": tokens.input,
        "output_tokens": tokens.output,
        "cache_write_tokens": tokens.cache_write,
        "reasoning_tokens": tokens.reasoning,
    }
    context = None
    for step in steps:
        context = step.usage.prompt if step.usage else context
    output = {
        "agent": _agent(run),
        "output_type": "text",
        "payload_json": _json(run.output),
        "valid": run.outcome == "completed",
        "attempt": run.lineage.attempt,
    }
    return {
        "runs": [common | about | whole],
        "phases": [common | phase],
        "events": _events(run, steps, is_running),
        "envelopes": [] if is_running else [output],
        "gate_results": [
            {"gate": c.check, "attempt": at, "passed": c.passed, "checks_json": _json([c])}
            for at, c in enumerate(run.checks)
        ],
        "agent_sessions": [about | {"context_tokens": context, "context_window": route.window}],
        "processes": _processes(run, steps, times),
    }


def _events(run: RunReceipt, steps: Iterable[RunStep], is_running: bool) -> Iterator[Row]:
    request = None
    for seq, step in enumerate(steps, start=1):
        if is_running and step.id == step.call_id:  # it has no result yet
            return
        usage = step.usage or Usage()
        yield {
            "seq": seq,
            "event_id": step.id,
            "phase_id": run.run_id,
            "parent_id": request if step.kind == "tool_call" else None,
            "type": step.kind,
            "name": step.name,
            "label": step.label,
            "outcome": step.outcome,
            "payload_json": _call(step) if step.call_id else None,
            "tokens": step.usage and usage.prompt + usage.output,
            "prompt_tokens": step.usage and usage.prompt,
            "cache_read_tokens": step.usage and usage.cache_read,
            "cost_usd": usage.cost_usd,
            "started_at": step.started_at,
            "ended_at": step.ended_at,
        }
        request = step.id if step.kind == "model_request" else request


def _processes(run: RunReceipt, steps: Iterable[RunStep], times: Row) -> Iterator[Row]:
    """A command's own process id is not recorded: in the sandbox it means nothing."""
    host, pid = run.process
    own = {"seq": 0, "kind": "agent", "name": _agent(run), "pid": pid}
    yield own | times | {"host": host, "command": None, "command_digest": None}
    for seq, step in enumerate(steps, start=1):
        if step.command and step.outcome != "blocked":
            yield {
                "seq": seq,
                "kind": "command",
                "name": step.name,
                "pid": None,
                "started_at": step.started_at,
                "ended_at": step.ended_at,
                "host": host,
                "command": step.command,
                "command_digest": hashlib.sha256(step.command.encode()).hexdigest(),
            }


def _agent(run: RunReceipt) -> str:
    return run.worker.commission.agent if run.worker else "main"


def _call(step: RunStep) -> str:
    return _json({"callId": step.call_id, "sandbox": step.sandbox, "approved": step.approved})


def _json(value: object) -> str:
    return to_json(value).decode()
