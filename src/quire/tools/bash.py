"""The `bash` tool."""

from pathlib import Path
from typing import Any

from quire.agent.services import SessionServices
from quire.agent.toolset import tool_factory
from quire.core.effects import Runs
from quire.core.errors import ToolError
from quire.core.hosts import hosts_to_ask_for
from quire.core.process import Launch, ShellUse
from quire.core.text import KB, byte_length, format_size
from quire.core.tool import (
    ResultExtent,
    Tool,
    ToolContext,
    ToolResult,
    tool,
)
from quire.tools.common.running import describe_timeout, run_with_live_output
from quire.workspace.files import resolve
from quire.workspace.jobs import describe_exit
from quire.workspace.tool_helpers import NotEmpty, Positive, require_folder

MAX_COMMAND = 127 * KB  # Linux refuses a longer argument
TIMEOUT_MS = 300_000


@tool_factory(capability="workspace-edit", kind="execute")
def bash_tool(services: SessionServices) -> Tool:

    @tool(effects=lambda args: [_effect(args, services.root)], keep="ends")
    async def bash(
        session: ToolContext,
        command: NotEmpty,
        timeout_ms: Positive | None = None,
        background: bool = False,
        *,
        cwd: str = ".",
        folders: tuple[str, ...] = (),
        hosts: tuple[str, ...] = (),
        unsandboxed: bool = False,
        reset: bool = False,
    ) -> ToolResult:
        """Run a command at the project root, with no input. Variables and functions last.

        `reset` forgets them first. `cwd` is another folder to start in. After `timeout_ms`, 5
        minutes by default, the command and all that it started are stopped. With `background` it
        becomes a job, which has no time limit by default. `folders` and `hosts` ask the user to
        let it write and connect to those. `unsandboxed` asks to leave the sandbox and that state
        altogether, and is the last resort.
        """
        from quire.tools.common.line_checks import LineChecks, surprises

        folder = require_folder(resolve(session.root, cwd))
        limit = timeout_ms or (None if background else TIMEOUT_MS)
        checks = LineChecks(services, command, folder)
        watched = await checks.begin()
        shell = ShellUse(keeps_changes=not background, is_check=bool(watched), reset=reset)
        argv = "bash", "-c", watched or command
        launch = Launch(argv, folder, limit and limit / 1000, shell=shell)
        if background:
            job = await services.jobs.start(command, launch, session.runner, checks.evidence)
            more = "You will be told when it ends. To wait for it, use the jobs tool."
            return ToolResult(f"Started job {job.id}. {more}", details={"job": job.id})
        status, output = await run_with_live_output(session.runner, launch, session.show)
        text = output.text.rstrip("\n")
        if status != 0:
            how = (
                describe_timeout(launch, "timeout_ms={}")
                if status is None
                else describe_exit(status)
            )
            text = f"{text}\n[{how}]".lstrip("\n")
        evidence = await checks.evidence(status, text)
        text = "\n".join(filter(None, [text, *surprises(evidence, status)]))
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


def _effect(args: Any, root: Path) -> Runs:
    if "\0" in args.command or byte_length(args.command) > MAX_COMMAND:
        most = format_size(MAX_COMMAND)
        raise ToolError(f"A command cannot hold NUL or be over {most}. Put it in a script.")
    folders = tuple(str(_folder_to_ask_for(root, each)) for each in args.folders)
    hosts = hosts_to_ask_for(args.hosts)
    return Runs(args.command, args.cwd, args.unsandboxed, folders=folders, hosts=hosts)


def _folder_to_ask_for(root: Path, given: str) -> Path:
    if (folder := resolve(root, given)).is_dir():
        return folder
    nearest = next(each for each in folder.parents if each.is_dir())
    raise ToolError(f"{folder} is not a folder. Ask for one that exists, such as {nearest}.")
