"""Reading mini-swe-agent's trajectories.

A reply's calls are native, in the form of chat completions or of the Responses API, or else are the
one marked block in its text.
"""

import re

from quire.core.messages import Text, Thinking, ToolCall
from quire.core.text import repair_unicode
from quire.ledger.logs.common import Json, parse_arguments, text_of, tool_call
from quire.ledger.trajectory import TrajectoryBuilder

_COMMAND = re.compile(
    r"```(?:bash|mswea_bash_command)\s*\n(.*?)\n```|<mswea_bash_command>(.*?)</mswea_bash_command>",
    re.DOTALL,
)
_FAILED = re.compile(r'\s*(?:<returncode>|\{\s*"returncode": *)-?[1-9]')


def read(trajectory: Json, builder: TrajectoryBuilder) -> None:
    pending_id: str | None = None
    has_task = False
    for number, message in enumerate(trajectory["messages"]):
        is_reply = message.get("role") == "assistant" or message.get("object") == "response"
        if is_reply:
            pending_id = _add_reply(message, f"call{number}", builder)
            continue
        text = text_of(message.get("content") or message.get("output"))
        if call_id := message.get("tool_call_id") or message.get("call_id") or pending_id:
            failed = _extra(message).get("returncode") or _FAILED.match(text)
            builder.add_result(call_id, text, failed=bool(failed))
            pending_id = None
        elif message["role"] == "user":
            builder.add_user_message(text, injected=has_task)
            has_task = True
    if not builder.has_calls:
        builder.warn("no call was found in it, though every step of mini-swe-agent has one")


def _add_reply(message: Json, fallback_id: str, builder: TrajectoryBuilder) -> str | None:
    """Add a reply. If its call was in its text, return the id that the next message answers."""
    items = message.get("output") or ()
    parts = [part for part in (message, *items) if part.get("type") != "reasoning"]
    text = repair_unicode("".join(text_of(part.get("content")) for part in parts))
    if thinking := message.get("reasoning_content"):
        builder.add_reply_block(Thinking(repair_unicode(thinking)))
    calls = [_parse_call(call["id"], call["function"]) for call in message.get("tool_calls") or ()]
    functions = (item for item in items if item.get("type") == "function_call")
    calls += [_parse_call(item.get("call_id") or item["id"], item) for item in functions]
    command = None if calls else _command_in_text(message, text)
    if command is not None:
        text = _COMMAND.sub("", text)
        calls = [tool_call(fallback_id, "bash", {"command": command})]
    if text or not calls:
        builder.add_reply_block(Text(text))
    for call in calls:
        builder.add_reply_block(call)
    return None if command is None else fallback_id


def _parse_call(call_id: str, function: Json) -> ToolCall:
    return tool_call(call_id, function["name"], parse_arguments(function.get("arguments")))


def _command_in_text(message: Json, text: str) -> str | None:
    """Return the one command in a reply's text. Version 2 records it, whatever its form."""
    commands = [action["command"] for action in _extra(message).get("actions") or ()]
    commands = commands or ["".join(groups) for groups in _COMMAND.findall(text)]
    return str(commands[0]) if len(commands) == 1 else None


def _extra(message: Json) -> Json:
    return message.get("extra") or {}
