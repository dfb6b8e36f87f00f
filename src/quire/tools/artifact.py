"""The `artifact` tool."""

from typing import Literal

from msgspec.structs import replace

from quire.core.effects import Writes
from quire.core.text import format_count, line_count, repair_unicode
from quire.core.tool import ToolContext, ToolResult, tool
from quire.settings.paths import PROJECT_FOLDER
from quire.tools.write import overwrite_diff, write
from quire.workspace.files import digest, replace_content, resolve
from quire.workspace.tool_helpers import NotEmpty


def _target_path(kind: str, path: str) -> str:
    return path or f"{PROJECT_FOLDER}/artifacts/{kind.upper()}.md"


@tool(
    capability="artifact-write",
    kind="edit",
    effects=lambda args: [Writes(_target_path(args.kind, args.path))],
    preview=lambda args, root: overwrite_diff(
        resolve(root, _target_path(args.kind, args.path)), args.content
    ),
)
async def artifact(
    session: ToolContext,
    kind: Literal["plan", "review", "report"],
    content: NotEmpty,
    *,
    title: str = "",
    path: str = "",
) -> ToolResult:
    """Save a document that the user asked for, and end your turn.

    It replaces `.quire/artifacts/<KIND>.md`, unless `path` names another file. `title` becomes
    its heading.
    """
    heading = f"# {title}\n\n" if title and not content.lstrip().startswith("# ") else ""
    text = repair_unicode(heading + content.removesuffix("\n") + "\n")
    place = _target_path(kind, path)
    told = f"Wrote the {kind} to {place} ({format_count(line_count(text), 'line')})."
    if path:  # which may be one of the user's files, and gets the same care as with write
        written = await write(write.parse({"path": path, "content": text}), session)
        return replace(written, text=told, ends_turn=True)
    target = resolve(session.root, place)
    replace_content(target, text.encode())
    hashes = {str(target): digest(text.encode())}
    return ToolResult(told, hashes=hashes, details={"paths": [str(target)]}, ends_turn=True)
