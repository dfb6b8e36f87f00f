"""The `monitor` and `steer` tools."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta

from quire.core.effects import Attends
from quire.core.errors import ToolError
from quire.core.text import KB
from quire.core.tool import Tool, ToolContext, ToolResult, tool
from quire.dispatch.dispatch_tool import Waiting, as_tool_errors, batch_result
from quire.dispatch.lazy import LazyDispatcher

if TYPE_CHECKING:
    from quire.dispatch.assignment import Assignment

_LISTED = 20
THE_USERS = "The user started that worker, and shares its result if they wish."


def monitor_tool(
    dispatcher: LazyDispatcher, waiting: Waiting, receipt_of: Callable[[str], str]
) -> Tool:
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
            own = [run for record in dispatcher().records() for run in record.runs][-_LISTED:]
            lines = (f"batch {run.commission.batch} · {run_line(run)}" for run in own)
            return ToolResult("\n".join(lines) or "No workers.")
        with as_tool_errors():
            if mode in ("wait", "collect"):
                return await collected(
                    name, timeout_ms / 1000 if mode == "wait" else 0, session.limit
                )
            if mode == "receipt":
                return ToolResult(receipt_of(name))
            run = _own(dispatcher, name).last
        if run is None:
            return ToolResult("It has not started.")
        views = {"status": run_line, "peek": run_report, "tools": tool_line}
        return ToolResult(views[mode](run) or "No calls yet.")

    async def collected(name: str, seconds: float, room: int) -> ToolResult:
        name = name.strip().lower()
        name = next((each.id for each in dispatcher().records() if each.has(name)), name)
        if dispatcher().collect(name)[0].origin != "agent":
            raise ToolError(THE_USERS)
        if seconds and (batch := dispatcher().batches.get(name)):
            async with waiting() if batch.plan.works_in_project else nullcontext():
                await dispatcher().wait(batch, seconds)
        record, is_complete = dispatcher().collect(name)
        if is_complete:
            return batch_result(record, room)
        pending = [e.runs[-1].id if e.runs else e.id for e in record.assignments if not e.is_over]
        details = {"complete": False, "pendingRunIds": pending}
        return ToolResult(
            f"Batch {record.id} is not complete. Pending: {', '.join(pending)}", details=details
        )

    return monitor


def steer_tool(dispatcher: LazyDispatcher) -> Tool:
    @tool(effects=lambda _: [Attends()])
    async def steer(
        run_id: str, action: Literal["guide", "cancel"], message: str = ""
    ) -> ToolResult:
        """Send a running worker a message, or cancel it."""
        with as_tool_errors():
            assignment = _own(dispatcher, run_id)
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


def _own(dispatcher: LazyDispatcher, name: str) -> "Assignment":
    assignment = dispatcher().find(name)
    if assignment.last and assignment.last.commission.origin != "agent":
        raise ToolError(THE_USERS)
    return assignment
