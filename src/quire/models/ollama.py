"""Ollama's own protocol. Its OpenAI route cannot set the window, and cuts prompts in silence."""

from collections.abc import Sequence
from typing import Any

from quire.core.messages import ToolCall, ToolMessage
from quire.core.model import Request
from quire.models.adapt.tuning import Tuning
from quire.models.chat.wire import Json
from quire.models.route import Route

NAME = "ollama"


def endpoint(root: str) -> str:
    return root.removesuffix("/v1").removesuffix("/chat").removesuffix("/api") + "/api/chat"


def options(route: Route, request: Request, tuning: Tuning) -> Json:
    """It has no `tool_choice`. Dropping the tools would empty the cache, so calls are rejected."""
    sizes = {"num_ctx": route.info.window, "num_predict": request.max_tokens}
    chosen: Json = {"truncate": False, "shift": False}
    if tuning.effort or route.thinking == "off":
        chosen["think"] = tuning.effort or False
    if request.schema:
        chosen["format"] = request.schema
    return {"options": sizes | tuning.sampling, **tuning.allowed(chosen)}


def user(text: str, pictures: Sequence[tuple[str, str]]) -> Json:
    images = {"images": [data for _, data in pictures]} if pictures else {}
    return {"role": "user", "content": text, **images}


def call(call: ToolCall) -> Json:
    return {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}


def result(message: ToolMessage) -> Json:
    names = {"tool_call_id": message.tool_call_id, "tool_name": message.tool_name}
    return {"role": "tool", **names, "content": message.text}


def chunk(fields: Any) -> Any:
    match fields:
        case {"message": dict(message), "done": done}:
            finish = fields.get("done_reason") or "stop" if done else None
            prompt, output = fields.get("prompt_eval_count"), fields.get("eval_count")
            usage = {"prompt_tokens": prompt, "completion_tokens": output} if done else None
            return {"choices": [{"delta": message, "finish_reason": finish}], "usage": usage}
        case _:
            raise ValueError("not a chat chunk")
