"""Expanding a call of `apply_patch` into the equivalent `edit` and `write` calls."""

from collections.abc import Iterator

from quire.core.errors import ToolError
from quire.core.messages import ToolCall
from quire.core.patches import FilePatch, parse_patch


def expand_patch_call(call: ToolCall) -> list[ToolCall]:
    """Return the `edit` and `write` calls that a patch amounts to, or any other call as it is.

    They are for whatever judges a call by its tool's name and its `path`, and are never run.
    """
    text = call.arguments.get("patch")
    folder = call.arguments.get("cwd") or "."
    if call.name != "apply_patch" or not isinstance(text, str):
        return [call]
    try:
        changes = parse_patch(text, str(folder))
    except ToolError:
        return [call]
    return [
        ToolCall(call.id, name, arguments | {"patch": text})
        for change in changes
        for name, arguments in _as_calls(change)
    ]


def replacements(call: ToolCall) -> Iterator[tuple[str, str]]:
    """Yield the old and the new text of each replacement in a call of `edit`."""
    edits = call.arguments.get("edits")
    for each in edits if isinstance(edits, list) else [call.arguments]:
        match each:
            case {"oldText": str(old), "newText": str(new)}:
                yield old, new


def _as_calls(change: FilePatch) -> Iterator[tuple[str, dict[str, object]]]:
    if change.action == "add":
        yield "write", {"path": change.path, "content": change.content}
        return
    edits = [{"oldText": "\n".join(h.old), "newText": "\n".join(h.new)} for h in change.hunks]
    for path in filter(None, (change.path, change.move_to)):
        yield "edit", {"path": path, "edits": edits}
