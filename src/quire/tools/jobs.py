"""The `jobs` tool."""

from typing import TYPE_CHECKING, Any, Literal

from quire.agent.services import SessionServices
from quire.agent.toolset import tool_factory
from quire.core.effects import Effect, UsesSession
from quire.core.errors import ToolError
from quire.core.tool import Tool, ToolContext, ToolResult, tool
from quire.tools.common.running import showing_output
from quire.workspace.jobs import Job, Jobs
from quire.workspace.tool_helpers import Positive

if TYPE_CHECKING:
    from quire.tools.common.interactive import InteractiveJob

WAIT_MS = 300_000


@tool_factory(capability="workspace-edit", kind="execute")
def jobs_tool(services: SessionServices) -> Tool:
    background = services.jobs

    @tool(effects=lambda args: [_effect(args, background)], keep="ends")
    async def jobs(
        session: ToolContext,
        action: Literal["list", "tail", "wait", "stop", "send"],
        id: str = "",  # noqa: A002
        *,
        text: str | None = None,
        lines: Positive = 50,
        timeout_ms: Positive | None = None,
    ) -> ToolResult:
        """Follow bash's background or interactive jobs.

        `id` is by default the newest job. `lines` is how much of the end of its output to show.
        `wait` returns when the job ends, the user writes, or after `timeout_ms`, and never stops
        it. That is by default 5 minutes, and no limit for a batch job.

        `send` types `text` and Enter into a job that bash started with `interactive`. The text ^C
        or ^D is that key. It returns the new output once the program waits for input again, or
        after `timeout_ms`, by default 10 s. So does `wait`, for such a job.
        """
        if action == "send":
            return await _recipient(background, id).send(session, text or "", timeout_ms)
        if action == "list" or not (id or background.all):
            return ToolResult(
                "\n".join(job.summary for job in background.all.values()) or "No jobs."
            )
        job = background.get(id or next(reversed(background.all)))
        if action == "wait" and not job.has_ended and (interactive := _as_interactive(job)):
            return await interactive.reply(session, timeout_ms or WAIT_MS)
        if action == "stop" and not job.has_ended:
            await job.cancel()
        if action != "tail":
            is_patient = action == "wait" and job.outlives_session
            limit = timeout_ms or (None if is_patient else WAIT_MS)
            steering = services.inbox.wait_for_steering()
            with showing_output(lambda: job.output, session.show):
                await background.wait(job, limit and limit / 1000, steering)
        await job.refresh()
        parts = job.tail(lines, services.redact_afresh), job.remarks, f"[job {job.summary}]"
        told = "\n".join(filter(None, parts))
        return ToolResult(told, is_error=job.has_failed, details={"exitCode": job.status})

    return jobs


def _effect(args: Any, jobs: Jobs) -> Effect:
    if args.action != "send":
        return UsesSession()
    job = _recipient(jobs, args.id)
    if args.text is None:
        raise ToolError('Give what to type, as in options={"text":"bt"}. An empty text is Enter.')
    return job.effect_of(args.text)


def _recipient(jobs: Jobs, name: str) -> "InteractiveJob":
    """Return the interactive job of a name, or without one the newest."""
    named = [jobs.get(name)] if name else reversed(jobs.all.values())
    if job := next(filter(None, map(_as_interactive, named)), None):
        return job
    raise ToolError(
        'Only an interactive job takes text. Start one with bash, options={"interactive":true}.'
    )


def _as_interactive(job: Job) -> "InteractiveJob | None":
    from quire.tools.common.interactive import InteractiveJob

    return job if isinstance(job, InteractiveJob) else None
