"""The `monitor` and `steer` tools."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta

from quire.agent.services import SessionServices
from quire.agent.toolset import tool_factory
from quire.core.effects import Attends
from quire.core.errors import ToolError
from quire.core.text import KB
from quire.core.tool import Tool, ToolContext, ToolResult, tool
from quire.dispatch.dispatch_tool import as_tool_errors, batch_result
from quire.dispatch.lazy import LazyDispatcher, dispatcher_for_tools
from quire.settings.paths import Paths

if TYPE_CHECKING:
    from quire.dispatch.assignment import Assignment

_MAX_LISTED = 20
STARTED_BY_USER = "The user started that worker, and shares its result if they wish."


@tool_factory(capability="orchestration")
def monitor_tool(services: SessionServices) -> Tool | None:
    if not (dispatcher := dispatcher_for_tools(services)):
        return None

    @tool(effects=lambda _: [Attends()], cap=50 * KB)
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
        async with (
            services.verification.waiting() if batch.plan.works_in_project else nullcontext()
        ):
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

    @tool(effects=lambda _: [Attends()])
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
    from quire.receipts.verifying import verify_file
    from quire.receipts.wording import receipt_rows

    verdict = verify_file(paths, RunArchive(paths).find(name))
    work = getattr(verdict.receipt, "worker", None)
    if work and work.commission.origin == "user":
        raise ToolError(STARTED_BY_USER)
    rows = receipt_rows(verdict.receipt) if verdict.receipt else []
    return "\n".join([*verdict.faults, *(f"{label}: {text}" for label, text in rows)])
