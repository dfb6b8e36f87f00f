"""The `jobs` tool."""

from typing import Literal

from quire.agent.services import SessionServices
from quire.agent.toolset import tool_factory
from quire.core.effects import UsesSession
from quire.core.tool import Tool, ToolResult, tool
from quire.workspace.tool_helpers import Positive


@tool_factory(capability="workspace-edit", kind="execute")
def jobs_tool(services: SessionServices) -> Tool:
    background = services.jobs

    @tool(effects=lambda _: [UsesSession()], keep="ends")
    async def jobs(
        action: Literal["list", "tail", "wait", "stop"],
        id: str = "",  # noqa: A002
        *,
        lines: Positive = 50,
        timeout_ms: Positive = 300_000,
    ) -> ToolResult:
        """Follow jobs, which bash starts with background=true.

        `id` is by default the newest job. `lines` is how much of the end of its output to show.
        `wait` returns when the job ends or after `timeout_ms`, and never stops it.
        """
        if action == "list" or not (id or background.all):
            return ToolResult(
                "\n".join(job.summary for job in background.all.values()) or "No jobs."
            )
        job = background.get(id or next(reversed(background.all)))
        if action == "stop" and job.state == "running":
            job.task.cancel()
        if action != "tail":
            await background.wait(job, timeout_ms / 1000)
        text = f"{job.tail(lines, services.redact_afresh)}\n[job {job.summary}]".lstrip("\n")
        return ToolResult(text, is_error=bool(job.status), details={"exitCode": job.status})

    return jobs
