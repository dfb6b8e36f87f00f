"""The `git` tool."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from quire.core.effects import Reads
from quire.core.errors import ToolError
from quire.core.process import ignore
from quire.core.text import format_list
from quire.core.tool import ToolContext, ToolResult, tool
from quire.workspace.capture import OutputCapture
from quire.workspace.files import display_path, resolve
from quire.workspace.git import (
    PLAIN_DIFF,
    STATUS,
    TIMEOUT_SECONDS,
    filterless_launch,
    git_fields,
    split_fields,
    without_encoded_images,
)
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
    command = {
        "status": ["status", *STATUS],
        "diff": ["diff", *plain, *(["--cached"] if cached else [])],
        "log": ["log", *plain, "--format=%h %as %an: %s", f"-{limit}"],
    }[op]
    if op == "diff" and name_only and not cached:  # `diff` would name files only touched
        command = ["ls-files", "--modified", "--full-name", "--deduplicate"]
    folder = require_folder(resolve(session.root, cwd))
    try:
        # Git would run a submodule's own filters, so each one is asked in a call of its own.
        submodules = await _submodules(session, _top_of(folder))
        target = resolve(folder, path) if path else _top_of(folder)
        if holders := [each for each in submodules if each in target.parents]:
            folder, path = holders[-1], str(target.relative_to(holders[-1]))
        parts = [await _run(session, folder, command, path)]
        for inner in (each for each in submodules if op != "log" and each.is_relative_to(target)):
            text = await _run(session, inner, command, None)
            if text := text.partition("\n")[2] if op == "status" else text:
                parts.append(f"In the submodule {display_path(session.root, inner)}:\n{text}")
    except TimeoutError:
        raise ToolError(f"git {op} took over {TIMEOUT_SECONDS} s. Give a path.") from None
    return ToolResult("\n".join(filter(None, parts)) or "Nothing to show.")


async def _run(session: ToolContext, folder: Path, command: list[str], path: str | None) -> str:
    """Run git in one repository, leaving secret files out of a diff."""
    paths = [f":(literal){path}"] if path else [":/"] * (command[0] == "ls-files")
    secrets = await _secrets(session, folder, "--cached" in command) if command[0] == "diff" else []
    if secrets:
        command = [*command, "--no-renames"]
        paths += [f":(top,exclude,literal){name}" for name in secrets]
    launch = await filterless_launch(session.runner, folder, *command, "--", *paths)
    output = OutputCapture()
    if await session.runner.run(launch, output) != 0:
        raise ToolError(f"git {command[0]} failed: {output.text.partition(chr(10))[0]}")
    named = [name for name in secrets if not path or name.endswith(path)]
    note = f"[not shown, as they may hold secrets: {format_list(named, 10)}]" if named else ""
    return f"{without_encoded_images(output.text)}{note}".rstrip("\n")


def _top_of(folder: Path) -> Path:
    return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), folder)


async def _submodules(session: ToolContext, top: Path) -> list[Path]:
    """List the submodules that are checked out, each followed by its own."""
    if not (top / ".gitmodules").is_file():
        return []
    query = "config", "-z", "--file", ".gitmodules", "--get-regexp", r"^submodule\..*\.path$"
    found = []
    for entry in await git_fields(session.runner, top, *query):
        inner = resolve(top, entry.partition("\n")[2])
        if top in inner.parents and (inner / ".git").exists() and not session.hidden(inner):
            found += [inner, *await _submodules(session, inner)]
    return found


async def _secrets(session: ToolContext, folder: Path, cached: bool) -> list[str]:
    """Name the changed files whose content must not be shown."""
    options = [*PLAIN_DIFF, "--no-relative", "--no-renames", "--name-only", "-z"]
    launch = await filterless_launch(
        session.runner, folder, "diff", *options, *(["--cached"] if cached else [])
    )
    names = bytearray()
    await session.runner.run(launch, names.extend, ignore)
    top = _top_of(folder)
    return [name for name in split_fields(names) if session.hidden(top / name)]
