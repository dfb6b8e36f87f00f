"""The OpenAI Chat Completions protocol, as local servers and cloud APIs speak it."""

from collections.abc import Sequence
from typing import Any

from quire.core.messages import ToolCall, ToolMessage
from quire.core.model import Request
from quire.core.records import to_json
from quire.models.adapt.tuning import Tuning
from quire.models.chat.wire import Json
from quire.models.route import Route

NAME = "openai-chat"


def endpoint(root: str) -> str:
    return f"{root}/chat/completions"


def options(route: Route, request: Request, tuning: Tuning) -> Json:
    cap = "max_completion_tokens" if "max_tokens" in tuning.refused else "max_tokens"
    chosen: Json = {cap: request.max_tokens, **tuning.sampling, **_thinking(route, tuning)}
    chosen["stream_options"] = {"include_usage": True}
    if route.info.name.startswith(route.runtime.dialect.caches_on_request):
        chosen["cache_control"] = {"type": "ephemeral"}
    if request.prompt.tools and (request.must_call or not request.may_call):
        chosen["tool_choice"] = "required" if request.may_call else "none"
    if request.schema:
        form = {"name": "reply", "schema": request.schema}
        chosen["response_format"] = {"type": "json_schema", "json_schema": form}
    return tuning.allowed(chosen)


def _thinking(route: Route, tuning: Tuning) -> Json:
    if route.thinking == "default":
        return {}
    dialect, thinks = route.runtime.dialect, route.thinking != "off"
    chosen: Json = {}
    if effort := tuning.effort:
        is_nested = dialect.effort_in == "reasoning"
        chosen[dialect.effort_in] = {"effort": effort} if is_nested else effort
    if dialect.thinking_switch:
        chosen["thinking"] = {"type": "enabled" if thinks else "disabled"}
    if dialect.thinking_flag and not thinks:
        chosen["enable_thinking"] = False
    if route.runtime.template_thinking:
        chosen["chat_template_kwargs"] = {"enable_thinking": thinks}
    return chosen


def user(text: str, pictures: Sequence[tuple[str, str]]) -> Json:
    urls = (f"data:{media_type};base64,{data}" for media_type, data in pictures)
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {
        "role": "user",
        "content": [{"type": "text", "text": text}, *images] if images else text,
    }


def call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": to_json(call.arguments).decode()}
    return {"id": call.id, "type": "function", "function": function}


def result(message: ToolMessage) -> Json:
    return {"role": "tool", "tool_call_id": message.tool_call_id, "content": message.text}


def chunk(fields: Any) -> Any:
    return fields
