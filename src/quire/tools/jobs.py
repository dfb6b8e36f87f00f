"""The `jobs` tool."""

from typing import Literal

from quire.agent.services import SessionServices
from quire.agent.toolset import tool_factory
from quire.core.effects import UsesSession
from quire.core.tool import Tool, ToolResult, tool
from quire.workspace.tool_helpers import Positive

WAIT_MS = 300_000


@tool_factory(capability="workspace-edit", kind="execute")
def jobs_tool(services: SessionServices) -> Tool:
    background = services.jobs

    @tool(effects=lambda _: [UsesSession()], keep="ends")
    async def jobs(
        action: Literal["list", "tail", "wait", "stop"],
        id: str = "",  # noqa: A002
        *,
        lines: Positive = 50,
        timeout_ms: Positive | None = None,
    ) -> ToolResult:
        """Follow jobs, which bash starts with background=true.

        `id` is by default the newest job. `lines` is how much of the end of its output to show.
        `wait` returns when the job ends, the user writes, or after `timeout_ms`, and never stops
        it. That is by default 5 minutes, and no limit for a batch job.
        """
        if action == "list" or not (id or background.all):
            return ToolResult(
                "\n".join(job.summary for job in background.all.values()) or "No jobs."
            )
        job = background.get(id or next(reversed(background.all)))
        if action == "stop" and not job.has_ended:
            await job.cancel()
        if action != "tail":
            is_patient = action == "wait" and job.outlives_session
            limit = timeout_ms or (None if is_patient else WAIT_MS)
            await background.wait(job, limit and limit / 1000, services.inbox.wait_for_steering())
        await job.refresh()
        parts = job.tail(lines, services.redact_afresh), job.remarks, f"[job {job.summary}]"
        text = "\n".join(filter(None, parts))
        return ToolResult(text, is_error=job.has_failed, details={"exitCode": job.status})

    return jobs
