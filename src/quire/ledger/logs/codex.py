"""Reading Codex's rollouts. Its patches become shell calls, as they would be in Quire."""

import re

from quire.core.messages import Text, Thinking, ToolCall
from quire.core.text import repair_unicode
from quire.ledger.logs.common import Json, parse_arguments, text_of, tool_call
from quire.ledger.trajectory import TrajectoryBuilder

_INJECTED = re.compile(r"\s*(<\w[\w -]*>|# AGENTS\.md)")
_FAILED = re.compile(r'(exited with code|Exit code:|"exit_code": ?) ?-?[1-9]|^apply_patch verif')


def read(records: list[Json], builder: TrajectoryBuilder) -> None:
    for record in records:
        item = record.get("payload")
        match record.get("type"), item:
            case "session_meta", {"cwd": str(root)}:
                builder.root = root
            case "response_item", {"type": "message", "role": "assistant", "content": content}:
                builder.add_reply_block(Text(repair_unicode(text_of(content))))
            case "response_item", {"type": "message", "role": "user", "content": content}:
                text = text_of(content)
                builder.add_user_message(text, injected=bool(_INJECTED.match(text)))
            case "response_item", {"type": "reasoning", "summary": summary} if summary:
                builder.add_reply_block(Thinking(repair_unicode(text_of(summary))))
            case "response_item", {"type": "function_call" | "custom_tool_call"}:
                builder.add_reply_block(_parse_call(record["payload"]))
            case "response_item", {"call_id": call_id, "output": output}:
                text = text_of(output)
                failed = _FAILED.search(text[:200]) or _FAILED.search(text[-80:])
                builder.add_result(call_id, text, failed=bool(failed))


def _parse_call(item: Json) -> ToolCall:
    name = item["name"]
    arguments: Json
    if name == "apply_patch" and "input" in item:
        name = "bash"
        arguments = {"command": f"apply_patch <<'PATCH'\n{item['input']}\nPATCH"}
    else:
        arguments = parse_arguments(item.get("arguments", item.get("input")))
    if name == "shell" and isinstance(words := arguments.get("command"), list):
        name = "bash"
        arguments["command"] = words[-1] if "-lc" in words else " ".join(words)
    return tool_call(item["call_id"], name, arguments)
