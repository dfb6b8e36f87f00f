"""The tools by which a model works with workers: `dispatch`, `monitor` and `steer`."""

from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta

from quire.agent.services import SessionServices
from quire.agent.toolset import tool_factory
from quire.core.effects import UsesSession
from quire.core.errors import ToolError
from quire.core.text import KB
from quire.core.tool import Tool, ToolContext, ToolResult, tool
from quire.dispatch.lazy import LazyDispatcher, dispatcher_for_tools
from quire.settings.paths import Paths

if TYPE_CHECKING:
    from quire.dispatch.assignment import Assignment

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from quire.core.effects import Delegates, Effect, Runs, Writes
from quire.core.errors import QuireError
from quire.core.model import ThinkingLevel
from quire.core.records import Record
from quire.core.schema import SchemaError, convert_strictly, fit_to_schema, schema_of
from quire.core.text import format_count
from quire.dispatch.request import (
    Briefing,
    DispatchRequest,
    Mode,
    Persona,
    ReviewerOptions,
    ToolProfile,
    WorkerTask,
)
from quire.workspace.tool_helpers import Positive

if TYPE_CHECKING:
    from quire.dispatch.records import BatchRecord, CandidateEdit

_TEXT = {"type": "string"}
_WITH_AGENT = {
    "type": "object",
    "properties": {"task": _TEXT, "agent": _TEXT},
    "required": ["task"],
}
Task = Annotated[Any, Meta(extra_json_schema={"anyOf": [_TEXT, _WITH_AGENT]})]
"""A text, or an object with any fields of a `WorkerTask`. The prompt names only the usual two."""

_MAX_LISTED = 20
STARTED_BY_USER = "The user started that worker, and shares its result if they wish."


class Winner(Record, frozen=True):
    """The candidate of a batch that is to be applied."""

    batch: str
    candidate: Positive


@tool_factory(capability="orchestration")
def dispatch_tool(services: SessionServices) -> Tool | None:
    if not (dispatcher := dispatcher_for_tools(services)):
        return None
    succeeded: set[object] = set()

    @tool(effects=partial(_effects, dispatcher), cap=50 * KB, preview=partial(_preview, dispatcher))
    async def dispatch(
        session: ToolContext,
        task: str = "",
        tasks: tuple[Task, ...] = (),
        agent: str | None = None,
        mode: Mode = "parallel",
        *,
        review: bool | ReviewerOptions = False,
        detach: bool = False,
        failover: bool = False,
        briefing: Briefing | None = None,
        persona: Persona | None = None,
        tool_profile: ToolProfile | None = None,
        target: str | None = None,
        model: str | None = None,
        node: str | None = None,
        thinking_level: ThinkingLevel | None = None,
        requires: tuple[str, ...] | None = None,
        max_cost_usd: Annotated[float, Meta(gt=0)] | None = None,
        timeout_ms: Positive | None = None,
        candidates: Annotated[int, Meta(ge=2, le=4)] = 2,
        judge: ReviewerOptions | None = None,
        setup: str = "",
        apply_winner: Winner | None = None,
        list: bool = False,  # noqa: A002
    ) -> ToolResult:
        """Give tasks to workers, which see none of this conversation. `agent`: coder, scout,
        tester, verifier or auto. No task: list agents.

        Each of `tasks` is a text, or an object with `task` and its own `agent`, `briefing` or
        route. `singular` takes one task, and `auto` runs any number in parallel.
        In a `pipeline` each step gets the answer before. `review` has a reviewer send failed
        work back. `compete` runs `candidates` in copies of the project, after any `setup` command,
        and a `judge` picks one. `detach` returns at once; follow with monitor. `briefing` is data
        for the worker. `target` and `model` pin its route, and `node` the machine that it runs on;
        `review` and `judge` take these too. `timeout_ms` is for each attempt. With `failover`, a
        retry after a target or a pinned node has failed takes the next one that fits.
        """
        call = SimpleNamespace(**locals())
        with as_tool_errors():
            if apply_winner:
                return await _apply_winner(dispatcher, apply_winner)
            if list or not (task or tasks):
                recipes = dispatcher().recipes().all
                return ToolResult("\n".join(f"{each.id}: {each.description}" for each in recipes))
            return await _run_request(dispatcher, _request(call), session, succeeded)

    return dispatch


def _effects(dispatcher: LazyDispatcher, call: Any) -> list[Effect]:
    with as_tool_errors():
        if call.apply_winner:
            edits = _edits(dispatcher, call.apply_winner)
            files = format_count(len(edits), "file")
            what = f"candidate {call.apply_winner.candidate}'s changes to {files} into the project"
            return [Delegates(what, ""), *(Writes(edit.path) for edit in edits)]
        if call.list or not (call.task or call.tasks):
            return [UsesSession()]
        plan = dispatcher().plan(_request(call))
        is_elsewhere = plan.steps[0].route.may_be_remote or plan.steps[0].recipe.source == "acp"
        is_lone = plan.topology == "single" and not is_elsewhere
        delegation = Delegates(plan.describe(), plan.digest, lone=is_lone)
        return [delegation, Runs(plan.setup)] if plan.setup else [delegation]


def _edits(dispatcher: LazyDispatcher, winner: Winner) -> "list[CandidateEdit]":
    return dispatcher().collect(winner.batch)[0].candidates.get(str(winner.candidate), [])


def _preview(dispatcher: LazyDispatcher, call: Any, _root: Path) -> str:
    from quire.dispatch.compete import render_edits

    winner = call.apply_winner
    return (
        render_edits(dispatcher().context.paths.blobs, _edits(dispatcher, winner)) if winner else ""
    )


async def _run_request(
    dispatcher: LazyDispatcher,
    request: DispatchRequest,
    session: ToolContext,
    succeeded: set[object],
) -> ToolResult:
    """Run an approved request. `succeeded` has the turn and digest of each plan that did."""
    plan = dispatcher().plan(request)
    approved = session.effects[0]
    if not (isinstance(approved, Delegates) and approved.digest == plan.digest):
        raise ToolError("A recipe or a route changed after the plan was made. Ask again.")
    if (key := (dispatcher().context.permissions().run, plan.digest)) in succeeded:
        raise ToolError("This dispatch has already succeeded in this turn. Use its result.")
    batch = dispatcher().start(plan, "agent", detached=request.detach)
    if request.detach:
        await batch.tracking_started.wait()
    else:
        await dispatcher().wait_or_detach(batch)
    if batch.is_detached:
        ids = [each.id for each in batch.assignments.values()]
        text = f"Batch {batch.id} runs in the background, with assignments {', '.join(ids)}."
        details = {"batchId": batch.id, "assignmentIds": ids}
        return ToolResult(f"{text} You will be told when it ends.", details=details)
    result = batch_result(dispatcher().collect(batch.id)[0], session.limit)
    if not result.is_error:
        succeeded.add(key)
    return result


def batch_result(record: "BatchRecord", room: int) -> ToolResult:
    """Return a batch's report for the model, in about `room` characters."""
    from quire.dispatch.board import render_board
    from quire.dispatch.reports import batch_report, count_failures

    runs = record.runs
    details = {
        "mode": record.topology,
        "batchId": record.id,
        "assignmentIds": [each.id for each in record.assignments],
        "receiptCount": len(runs),
        "failedCount": count_failures(record),
        "runs": [
            {"runId": r.id, "agent": r.commission.agent, "outcome": r.state, "node": r.node}
            for r in runs
        ],
        **({"agentLedgerBoard": render_board(record.board)} if record.board else {}),
    }
    is_error = record.failed or bool(count_failures(record) and not record.conclusion)
    return ToolResult(batch_report(record, room), is_error, details=details)


@contextmanager
def as_tool_errors() -> Iterator[None]:
    """Turn Quire's own errors into ones that the model is told of."""
    try:
        yield
    except (QuireError, SchemaError) as error:
        raise ToolError(str(error)) from None


async def _apply_winner(dispatcher: LazyDispatcher, winner: Winner) -> ToolResult:
    from quire.dispatch.compete import apply_candidate

    record, _ = dispatcher().collect(winner.batch)
    return ToolResult(await apply_candidate(dispatcher().context, record, str(winner.candidate)))


def _request(call: Any) -> DispatchRequest:
    shared = {name: getattr(call, name, None) for name in WorkerTask.__struct_fields__}
    worker_tasks = []
    for each in (*filter(None, [call.task]), *call.tasks):
        own = (
            fit_to_schema(each, schema_of(WorkerTask), convert=True)
            if isinstance(each, dict)
            else {"task": each}
        )
        worker_tasks.append(convert_strictly(shared | {"task": ""} | own, WorkerTask))
    return DispatchRequest(
        worker_tasks=tuple(worker_tasks),
        mode=call.mode,
        review=ReviewerOptions() if call.review is True else call.review or None,
        judge=call.judge or ReviewerOptions(),
        candidates=call.candidates,
        setup=call.setup,
        detach=call.detach,
        failover=call.failover,
        max_cost_usd=call.max_cost_usd,
    )


@tool_factory(capability="orchestration")
def monitor_tool(services: SessionServices) -> Tool | None:
    if not (dispatcher := dispatcher_for_tools(services)):
        return None

    @tool(effects=lambda _: [UsesSession()], cap=50 * KB)
    async def monitor(
        session: ToolContext,
        mode: Literal["list", "status", "wait", "collect", "peek", "tools", "receipt"] = "status",
        id: str = "",  # noqa: A002
        *,
        run_id: str = "",
        batch_id: str = "",
        timeout_ms: Annotated[int, Meta(ge=1, le=600_000)] = 60_000,
    ) -> ToolResult:
        """Follow workers. `id` is a batch for wait and collect, and otherwise a run.

        `wait` collects a batch once it ends or after `timeout_ms`, and never stops it. `collect`
        does not wait, and works after a restart too. `peek` shows a worker's latest words.
        """
        from quire.dispatch.reports import run_line, run_report, tool_line

        if mode == "list" or not (name := id or run_id or batch_id):
            own = [run for record in dispatcher().records() for run in record.runs][-_MAX_LISTED:]
            lines = (f"batch {run.commission.batch} · {run_line(run)}" for run in own)
            return ToolResult("\n".join(lines) or "No workers.")
        with as_tool_errors():
            if mode in ("wait", "collect"):
                return await _collect(
                    services, name, timeout_ms / 1000 if mode == "wait" else 0, session.limit
                )
            if mode == "receipt":
                return ToolResult(_receipt_text(services.paths, name))
            run = _find_own(dispatcher, name).last
        if run is None:
            return ToolResult("It has not started.")
        views = {"status": run_line, "peek": run_report, "tools": tool_line}
        return ToolResult(views[mode](run) or "No calls yet.")

    return monitor


async def _collect(services: SessionServices, name: str, seconds: float, room: int) -> ToolResult:
    dispatcher = services.plugin(LazyDispatcher)
    name = name.strip().lower()
    name = next((each.id for each in dispatcher().records() if each.has(name)), name)
    if dispatcher().collect(name)[0].origin != "agent":
        raise ToolError(STARTED_BY_USER)
    if seconds and (batch := dispatcher().batches.get(name)):
        await dispatcher().wait(batch, seconds)
    record, is_complete = dispatcher().collect(name)
    if is_complete:
        return batch_result(record, room)
    pending = [e.runs[-1].id if e.runs else e.id for e in record.assignments if not e.is_over]
    details = {"complete": False, "pendingRunIds": pending}
    return ToolResult(
        f"Batch {record.id} is not complete. Pending: {', '.join(pending)}", details=details
    )


@tool_factory(capability="orchestration")
def steer_tool(services: SessionServices) -> Tool | None:
    if not (dispatcher := dispatcher_for_tools(services)):
        return None

    @tool(effects=lambda _: [UsesSession()])
    async def steer(
        run_id: str, action: Literal["guide", "cancel"], message: str = ""
    ) -> ToolResult:
        """Send a running worker a message, or cancel it."""
        with as_tool_errors():
            assignment = _find_own(dispatcher, run_id)
        if assignment.is_over:
            raise ToolError("That worker has ended.")
        if action == "cancel":
            assignment.cancel()
            return ToolResult("It is being stopped, and will not be tried again.")
        if not message.strip():
            raise ToolError("Give a message.")
        with as_tool_errors():
            assignment.guide(message)
        return ToolResult("It will read that before its next step.")

    return steer


def _find_own(dispatcher: LazyDispatcher, name: str) -> "Assignment":
    assignment = dispatcher().find(name)
    if assignment.last and assignment.last.commission.origin != "agent":
        raise ToolError(STARTED_BY_USER)
    return assignment


def _receipt_text(paths: Paths, name: str) -> str:
    from quire.receipts.archive import RunArchive
    from quire.receipts.display import receipt_rows
    from quire.receipts.verifying import verify_file

    verdict = verify_file(paths, RunArchive(paths).find(name))
    work = getattr(verdict.receipt, "worker", None)
    if work and work.commission.origin == "user":
        raise ToolError(STARTED_BY_USER)
    rows = receipt_rows(verdict.receipt) if verdict.receipt else []
    return "\n".join([*verdict.faults, *(f"{label}: {text}" for label, text in rows)])
