"""The `bash` tool."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from quire.agent.services import SessionServices
from quire.agent.toolset import tool_factory
from quire.core.effects import Runs
from quire.core.errors import ToolError
from quire.core.hosts import hosts_to_ask_for
from quire.core.patterns import lazy_pattern
from quire.core.process import Launch, ShellUse
from quire.core.text import KB, byte_length, format_size
from quire.core.tool import (
    CheckEvidence,
    ResultExtent,
    Tool,
    ToolContext,
    ToolResult,
    tool,
)
from quire.core.work import LOCAL
from quire.tools.common.running import describe_timeout, run_with_live_output
from quire.workspace.files import resolve
from quire.workspace.jobs import EvidenceReader, Job, describe_exit
from quire.workspace.tool_helpers import NotEmpty, Positive, require_folder

MAX_COMMAND = 127 * KB  # Linux refuses a longer argument
TIMEOUT_MS = 300_000

_WANTED_INPUT = lazy_pattern(
    r"(?m)^(\((gdb|lldb|Pdb)\) (quit)?|EOFError: EOF when reading a line)$"
)
_HOW_TO_TYPE = '[it had no input; to type into it, add options={"interactive":true}]'


@tool_factory(capability="workspace-edit", kind="execute")
def bash_tool(services: SessionServices) -> Tool:

    @tool(effects=lambda args: [_effect(args, services)], keep="ends")
    async def bash(
        session: ToolContext,
        command: NotEmpty,
        timeout_ms: Positive | None = None,
        background: bool = False,
        *,
        interactive: bool = False,
        cwd: str = ".",
        folders: tuple[str, ...] = (),
        hosts: tuple[str, ...] = (),
        unsandboxed: bool = False,
        reset: bool = False,
        node: str | None = None,
        outputs: tuple[str, ...] = (),
    ) -> ToolResult:
        """Run a command at the project root, with no input. Variables and functions last.

        `reset` forgets them first. `cwd` is another folder to start in. After `timeout_ms`, 5
        minutes by default, the command and all that it started are stopped. With `background` it
        becomes a job, which has no time limit by default. `folders` and `hosts` ask the user to
        let it write and connect to those. `unsandboxed` asks to leave the sandbox and that state
        altogether, and is the last resort.

        `interactive` makes it a job with a terminal, as for gdb, pdb or the prompt of Python or
        Julia, and returns its first prompt. Type into it with jobs(action="send"). It is no check.

        `node` runs it on one of the user's nodes, without the shell's state, and it counts as no
        check: verify does. With `background` on a node that has a scheduler, it is a batch job.
        `outputs` are globs, from the project root, of files to bring back from a node's own copy.
        """
        from quire.tools.common.line_checks import LineChecks, surprises

        (run,) = (each for each in session.effects if isinstance(each, Runs))
        folder = resolve(session.root, cwd)
        limit = timeout_ms or (None if background or interactive else TIMEOUT_MS)
        launch = Launch(("bash", "-c", command), folder, limit and limit / 1000)
        if interactive:
            require_folder(folder)
            launch = replace(launch, shell=ShellUse(reset=reset))
            return await _start_interactive(services, session, run, launch)
        judge: EvidenceReader = _no_evidence
        if not run.node:  # a node may have folders of its own, and lacks what watches a check
            checks = LineChecks(services, command, require_folder(folder))
            watched = await checks.begin()
            shell = ShellUse(keeps_changes=not background, is_check=bool(watched), reset=reset)
            launch = replace(launch, argv=("bash", "-c", watched or command), shell=shell)
            judge = checks.evidence
        if background:
            job = await _submit(services, run, launch) if run.node else None
            jobs = services.jobs
            job = job or await jobs.start(
                Job(jobs.next_id(), command), launch, session.runner, judge
            )
            more = "You will be told when it ends. To wait for it, use the jobs tool."
            told = [f"Started job {job.id}. {more}"]
            told += filter(None, [job.summary, job.remarks]) if job.outlives_session else ()
            return ToolResult("\n".join(told), details={"job": job.id})
        status, output = await run_with_live_output(session.runner, launch, session.show)
        text = output.text.rstrip("\n")
        if status != 0:
            how = (
                describe_timeout(launch, "timeout_ms={}")
                if status is None
                else describe_exit(status)
            )
            text = f"{text}\n[{how}]".lstrip("\n")
        evidence = tuple(await judge(status, text))
        advice = _HOW_TO_TYPE if _WANTED_INPUT.search(output.latest) else ""
        text = "\n".join(filter(None, [text, *surprises(evidence, status), advice]))
        lines = text.count("\n") + 1
        return ToolResult(
            text or "(no output)",
            is_error=status != 0,
            extent=ResultExtent(
                "lines", lines, lines + output.lines_not_kept, total_bytes=output.size
            ),
            details={"exitCode": status},
            evidence=evidence,
        )

    return bash


async def _no_evidence(_status: int | None, _output: str) -> tuple[CheckEvidence, ...]:
    return ()


async def _start_interactive(
    services: SessionServices, session: ToolContext, run: Runs, launch: Launch
) -> ToolResult:
    from quire.tools.common.interactive import InteractiveJob

    job = InteractiveJob(services, run)
    await services.jobs.start(job, launch, session.runner, _no_evidence)
    first = await job.reply(session)
    how = 'Type into it with jobs(action="send", options={"text":"…"}). ^C and ^D are keys.'
    text = first.text if job.has_ended else f"Started job {job.id}. {how}\n{first.text}"
    return replace(first, text=text, details={**first.details, "job": job.id})


async def _submit(services: SessionServices, run: Runs, launch: Launch) -> Job | None:
    from quire.dispatch.batch_jobs.requests import submit_if_batch_job

    return await submit_if_batch_job(services, run, launch)


def _effect(args: Any, services: SessionServices) -> Runs:
    if "\0" in args.command or byte_length(args.command) > MAX_COMMAND:
        most = format_size(MAX_COMMAND)
        raise ToolError(f"A command cannot hold NUL or be over {most}. Put it in a script.")
    folders = tuple(str(_folder_to_ask_for(services.root, each)) for each in args.folders)
    hosts = hosts_to_ask_for(args.hosts)
    run = Runs(args.command, args.cwd, args.unsandboxed, folders=folders, hosts=hosts)
    if (args.node or "").strip().lower() in ("", LOCAL):
        return run
    if args.interactive:
        raise ToolError("An interactive command runs only on this machine. Leave out `node`.")
    from quire.dispatch.batch_jobs.requests import place_on_node

    return place_on_node(services, run, args.node, args.outputs, background=args.background)


def _folder_to_ask_for(root: Path, given: str) -> Path:
    if (folder := resolve(root, given)).is_dir():
        return folder
    nearest = next(each for each in folder.parents if each.is_dir())
    raise ToolError(f"{folder} is not a folder. Ask for one that exists, such as {nearest}.")
