"""The `git` tool."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from quire.core.effects import Reads
from quire.core.errors import ToolError
from quire.core.process import ignore
from quire.core.tool import ToolContext, ToolResult, tool
from quire.workspace.capture import OutputCapture
from quire.workspace.files import resolve
from quire.workspace.git import PLAIN_DIFF, STATUS, TIMEOUT_SECONDS, filterless_launch, split_fields
from quire.workspace.tool_helpers import require_folder


@tool(capability="read-only", kind="read", effects=lambda args: [Reads(args.cwd)])
async def git(
    session: ToolContext,
    op: Literal["status", "diff", "log"],
    path: str | None = None,
    *,
    cached: bool = False,
    stat: bool = False,
    name_only: bool = False,
    limit: Annotated[int, Meta(ge=1, le=200)] = 20,
    cwd: str = ".",
) -> ToolResult:
    """Show git status, diff or log.

    `cached` compares what is staged. `stat` and `name_only` list the changed files in a diff
    or log. `limit` is the number of commits. `cwd` is another repository or folder.
    """
    summary = (["--stat"] if stat else []) + (["--name-only"] if name_only else [])
    plain = [*PLAIN_DIFF, *summary]
    options = {
        "status": list(STATUS),
        "diff": plain + (["--cached"] if cached else []),
        "log": [*plain, "--format=%h %as %an: %s", f"-{limit}"],
    }[op]
    folder = require_folder(resolve(session.root, cwd))
    output = OutputCapture()
    try:
        paths = [f":(literal){path}"] if path else []
        command = [op, *options]
        if op == "diff" and name_only and not cached:  # `diff` would name files only touched
            command = ["ls-files", "--modified", "--full-name", "--deduplicate"]
            paths = paths or [":/"]
        elif op == "diff":
            if secrets := await _secrets(session, folder, cached):
                command.append("--no-renames")
            paths += [f":(top,exclude,literal){name}" for name in secrets]
        launch = await filterless_launch(session.runner, folder, *command, "--", *paths)
        status = await session.runner.run(launch, output)
    except TimeoutError:
        raise ToolError(f"git {op} took over {TIMEOUT_SECONDS} s. Give a path.") from None
    if status != 0:
        raise ToolError(f"git {op} failed: {output.text.partition(chr(10))[0]}")
    return ToolResult(output.text.rstrip("\n") or "Nothing to show.")


async def _secrets(session: ToolContext, folder: Path, cached: bool) -> list[str]:
    """Name the changed files whose content must not be shown."""
    options = [*PLAIN_DIFF, "--no-relative", "--no-renames", "--name-only", "-z"]
    launch = await filterless_launch(
        session.runner, folder, "diff", *options, *(["--cached"] if cached else [])
    )
    names = bytearray()
    await session.runner.run(launch, names.extend, ignore)
    top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), folder)
    return [name for name in split_fields(names) if session.hidden(top / name)]
