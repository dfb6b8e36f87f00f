"""The writing of runs to the trace, as rows of its tables."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from quire.core.checks import is_build_or_lint, standing_results, untested_reason
from quire.core.errors import QuireError
from quire.core.messages import Usage
from quire.core.records import to_json
from quire.core.text import one_line
from quire.ledger.entries import WorkerCheck
from quire.receipts.activity import RunStep
from quire.receipts.receipt import ReceiptCheck, RunReceipt
from quire.storage.databases import open_database

TraceRow = dict[str, Any]

_STATUSES = {"running": "running", "completed": "success"}


def rows_of(
    run: RunReceipt, digest: str | None, steps: Iterable[RunStep]
) -> dict[str, Iterable[TraceRow]]:
    """Return the rows for each table, without their `run_id`. `steps` is read several times."""
    route = run.route
    tokens = run.tokens
    is_running = run.outcome == "running"
    times = {"started_at": run.started_at, "ended_at": None if is_running else run.ended_at}
    common = times | {
        "status": _STATUSES.get(run.outcome, "fail"),
        "total_tokens": tokens.total,
        "cache_read_tokens": tokens.cache_read,
        "total_cost_usd": run.cost_usd,
        "cost_estimated": run.cost_estimated,
    }
    agent_columns = {"agent": _agent_name(run), "runtime": route.runtime, "model": route.model}
    agent_columns["session_id"] = run.lineage.session_id
    settlement = run.worker and run.worker.settlement
    run_row = {
        "assignment_id": run.worker.commission.assignment if run.worker else "session",
        "project": run.project,
        "request": run.task,
        "outcome": run.outcome,
        "verification": run.verification,
        "target": route.target,
        "node": run.process[0],
        "prompt_tokens": tokens.prompt,
        "receipt_digest": digest,
        "parent_run_id": run.lineage.parent_run_id,
        "worker_outcome": settlement.outcome if settlement else None,
        "check_status": _check_status(run),
        "integrity": "verified" if digest else "unsigned",
    }
    phase = {
        "phase_id": run.run_id,
        "seq": 1,
        "name": "turn",
        "kind": "agent",
        "owner": _agent_name(run),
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
        "agent": _agent_name(run),
        "output_type": "text",
        "payload_json": _json(run.output),
        "valid": run.outcome == "completed",
        "attempt": run.lineage.attempt,
    }
    return {
        "runs": [common | agent_columns | run_row],
        "phases": [common | phase],
        "events": _event_rows(run, steps),
        "envelopes": [] if is_running else [output],
        "gate_results": [
            {"gate": c.check, "attempt": at, "passed": c.passed, "checks_json": _json([c])}
            for at, c in enumerate(run.checks)
        ],
        "agent_sessions": [
            agent_columns | {"context_tokens": context, "context_window": route.window}
        ],
        "processes": _process_rows(run, steps, times),
    }


def _check_status(run: RunReceipt) -> str | None:
    """Sum up a run's checks as `failed`, `passed`, `partial` or `untested`, if it has any."""
    every: list[tuple[ReceiptCheck | WorkerCheck, str | None]] = [
        *((check, check.tree.after if check.tree else None) for check in run.checks),
        *((check, check.tree) for check in run.worker_checks),
    ]
    every.sort(key=lambda pair: pair[0].at)
    checks = [check for check, _ in every]
    if not checks:
        return None
    has_failed = not all(check.passed for check in standing_results(checks))
    if has_failed and run.verification != "validation_evidence":
        return "failed"
    fresh = [check for check, tree in every if tree == run.tree.after] or checks[-1:]
    if all(map(is_build_or_lint, fresh)):
        return "untested"
    has_tests = any(check.facts.kind == "test" for check in fresh)
    return "partial" if has_tests and untested_reason(fresh) else "passed"


def _with_open_calls(run: RunReceipt, steps: Iterable[RunStep]) -> Iterator[RunStep]:
    """Yield the steps. Of the calls that have no result yet, the first runs and the others wait."""
    since = run.started_at
    state = "running"
    for step in steps:
        if run.outcome == "running" and (step.id, step.ended_at) == (step.call_id, run.ended_at):
            command = step.detail.text if (step.name, state) == ("bash", "running") else None
            yield replace(step, outcome=state, started_at=since, ended_at="", command=command)
            state = "waiting"
        else:
            since = step.ended_at
            yield step


def _event_rows(run: RunReceipt, steps: Iterable[RunStep]) -> Iterator[TraceRow]:
    request = None
    for seq, step in enumerate(_with_open_calls(run, steps), start=1):
        usage = step.usage or Usage()
        detail = step.detail
        label = one_line(detail.text, 200)
        yield {
            "seq": seq,
            "event_id": step.id,
            "phase_id": run.run_id,
            "parent_id": request if step.kind in ("tool_call", "check") else None,
            "type": step.kind,
            "name": step.name,
            "label": label,
            "outcome": step.outcome,
            "payload_json": _call_payload(step) if step.call_id else None,
            "tokens": step.usage and usage.prompt + usage.output,
            "prompt_tokens": step.usage and usage.prompt,
            "cache_read_tokens": step.usage and usage.cache_read,
            "cost_usd": usage.cost_usd,
            "started_at": step.started_at,
            "ended_at": step.ended_at or None,
            "cost_estimated": usage.estimated,
            "text": None if detail.text == label else detail.text,
            "exit_code": detail.exit_code,
            "summary": detail.facts.summary or None,
            "error": detail.facts.error or detail.failure or None,
            "caveat": detail.facts.caveat or None,
        }
        request = step.id if step.kind == "model_request" else request


def _process_rows(run: RunReceipt, steps: Iterable[RunStep], times: TraceRow) -> Iterator[TraceRow]:
    """Yield the agent's process and each command.

    A pid in the sandbox means nothing, so is null.
    """
    host, pid = run.process
    own = {"seq": 0, "kind": "agent", "name": _agent_name(run), "pid": pid}
    yield own | times | {"host": host, "command": None, "command_digest": None}
    for seq, step in enumerate(_with_open_calls(run, steps), start=1):
        if step.command and step.outcome != "blocked":
            yield {
                "seq": seq,
                "kind": "command",
                "name": step.name,
                "pid": None,
                "started_at": step.started_at,
                "ended_at": step.ended_at or None,
                "host": host,
                "command": step.command,
                "command_digest": hashlib.sha256(step.command.encode()).hexdigest(),
            }


def _agent_name(run: RunReceipt) -> str:
    return run.worker.commission.agent if run.worker else "main"


def _call_payload(step: RunStep) -> str:
    return _json({"callId": step.call_id, "sandbox": step.sandbox, "approved": step.approved})


def _json(value: object) -> str:
    return to_json(value).decode()


SCHEMA_VERSION = 2
TABLES = ("runs", "phases", "events", "envelopes", "gate_results", "agent_sessions", "processes")


class TraceVersionError(QuireError):
    """A trace whose schema is not the one that this Quire writes."""


@contextmanager
def transaction(path: Path, timeout: float) -> Iterator[sqlite3.Connection]:
    """Yield a connection for one transaction, waiting up to `timeout` seconds for other users.

    The database has a rollback journal, since WAL is unsafe on network mounts.
    """
    path.touch(mode=0o600)
    with closing(open_database(path, timeout)) as database:
        database.execute("PRAGMA synchronous = OFF")  # what a power cut spoils is rebuilt
        if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            database.executescript(Path(__file__).with_name("trace.sql").read_text())
        require_version(database, path, SCHEMA_VERSION)
        with database:
            yield database


def require_version(database: sqlite3.Connection, path: Path, oldest: int) -> int:
    """Return the version of a trace's schema, which must be `oldest` or a later known one."""
    found = database.execute("SELECT value FROM meta WHERE key = 'schema_version'").fetchone()
    if not found or str(found[0]) not in map(str, range(oldest, SCHEMA_VERSION + 1)):
        raise TraceVersionError(
            f"{path} is the trace of another version of Quire. Upgrade, or delete it."
        )
    return int(found[0])


def delete_run(database: sqlite3.Connection, run: str) -> None:
    for table in (*TABLES, "sources"):
        database.execute(f"DELETE FROM {table} WHERE run_id = ?", (run,))


def write_run(
    database: sqlite3.Connection, run: RunReceipt, digest: str | None, steps: Iterable[RunStep]
) -> None:
    delete_run(database, run.run_id)
    for table, rows in rows_of(run, digest, steps).items():
        for columns, group in groupby(rows, key=tuple):
            names = ", ".join(columns)
            values = ", ?" * len(columns)
            statement = f"INSERT INTO {table} (run_id, {names}) VALUES (?{values})"
            database.executemany(statement, ((run.run_id, *row.values()) for row in group))


def try_write_run(path: Path, run: RunReceipt, digest: str, steps: Iterable[RunStep]) -> None:
    """Add a run if that can be done at once. Otherwise the next reader adds it, or says why not."""
    with (
        suppress(sqlite3.Error, OSError, QuireError, OverflowError),
        transaction(path, 0) as database,
    ):
        database.execute("PRAGMA cache_size = -128")  # KB, or it would hold a long run's rows
        write_run(database, run, digest, steps)
