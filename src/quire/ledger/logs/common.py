"""Helpers that the readers of all log formats share."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from quire.core.messages import Text, Thinking, ToolCall
from quire.core.records import to_json
from quire.core.text import repair_unicode
from quire.ledger.trajectory import TrajectoryBuilder

Json = dict[str, Any]

_TOOLS = {"glob": "find", "multiedit": "edit", "exec_command": "bash", "shell_command": "bash"}
_ARGUMENTS = {
    "file_path": "path",
    "old_string": "oldText",
    "new_string": "newText",
    "cmd": "command",
    "workdir": "cwd",
}


def text_of(content: Any) -> str:
    """Return the words of a string or of a list of blocks."""
    if isinstance(content, list):
        return "\n".join(filter(None, (block.get("text") for block in content)))
    return content if isinstance(content, str) else (json.dumps(content) if content else "")


def parse_arguments(given: Any) -> Json:
    """Return a call's arguments from their JSON text. Any other text is kept whole, as `input`."""
    with suppress(ValueError):
        if isinstance(value := json.loads(given) if isinstance(given, str) else given, dict):
            return value
    return {"input": given}


def tool_call(call_id: str, name: str, arguments: Json) -> ToolCall:
    """Build a call with the names that Quire's tools use."""
    name = _TOOLS.get(name.lower(), name.lower())
    renamed = _rename_keys(json.loads(to_json(arguments)))
    if name == "edit":
        single = {key: renamed.pop(key) for key in ("oldText", "newText") if key in renamed}
        edits = renamed.get("edits")
        renamed["edits"] = list(map(_rename_keys, edits)) if isinstance(edits, list) else [single]
    return ToolCall(str(call_id), name, renamed)


def add_reply(builder: TrajectoryBuilder, content: Any, *, continues: bool = False) -> None:
    """Add the blocks of a reply in Anthropic's or pi's shape."""
    for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        match block:
            case {"type": "text", "text": str(text)} if text:
                builder.add_reply_block(Text(repair_unicode(text)), continues=continues)
            case {"type": "thinking", "thinking": str(text)} if text:
                builder.add_reply_block(Thinking(repair_unicode(text)), continues=continues)
            case {"type": "tool_use" | "toolCall", "id": call_id, "name": str(name)}:
                arguments: Any = block.get("input") or block.get("arguments") or {}
                builder.add_reply_block(tool_call(call_id, name, arguments), continues=continues)


def active_path(records: Iterable[Json], id_key: str, parent_key: str) -> list[Json]:
    """Return the chain of parents that ends at the last record."""
    by_id = {record[id_key]: record for record in records if id_key in record}
    chain = []
    at = next(reversed(by_id), None)
    while record := by_id.pop(at, None):
        chain.append(record)
        at = record.get(parent_key)
    return chain[::-1]


def _rename_keys(arguments: Json) -> Json:
    return {_ARGUMENTS.get(key, key): value for key, value in arguments.items()}
