"""One call in each form that models write as text, and a way to stream it through the reader."""

from pathlib import Path

import pytest

from quire import events
from quire.core.messages import AssistantMessage, Text
from quire.core.model import ModelInfo, Prompt, Request
from quire.models.text_calls import TextCallModel
from quire.tools.read import read
from quire.tools.write import write

ARGS = '{"path": "a.txt", "limit": 1}'
JSON = f'{{"name": "read", "arguments": {ARGS}}}'
HERMES = f"<tool_call>\n{JSON}\n</tool_call>"
QWEN = (
    "<function=read>\n<parameter=path>\na.txt\n</parameter>\n<parameter=limit>\n1\n</parameter>\n"
)
DSML = (
    '<｜DSML｜invoke name="read">\n'
    '<｜DSML｜parameter name="path" string="true">a.txt</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="limit" string="false">1</｜DSML｜parameter>\n</｜DSML｜invoke>'
)
KIMI = f"<|tool_call_begin|>functions.read:0<|tool_call_argument_begin|>{ARGS}<|tool_call_end|>"
HARMONY = f"<|channel|>commentary to=functions.read <|constrain|>json<|message|>{ARGS}"
MARKED = {
    "hermes": HERMES,
    "hermes-unclosed": f"<tool_call>{JSON}",
    "qwen": f"<tool_call>\n{QWEN}</function>\n</tool_call>",
    "qwen-unwrapped": f"{QWEN}</function>",
    "qwen-unclosed": "<tool_call>" + QWEN.replace("</parameter>\n", ""),
    "qwen-half-closed": QWEN.replace("</parameter>\n", "", 1) + "</function></tool_call>",
    "qwen-one-line": "<function=read><parameter=path>a.txt<parameter=limit>1</function>",
    "llama": f"<|python_tag|>{JSON}<|eom_id|>",
    "mistral": f"[TOOL_CALLS]read[ARGS]{ARGS}",
    "mistral-id": f"[TOOL_CALLS]read[CALL_ID]a1b2c3d4e[ARGS]{ARGS}",
    "mistral-array": f"[TOOL_CALLS] [{JSON}]",
    "glm": "<tool_call>read\n<arg_key>path</arg_key>\n<arg_value>a.txt</arg_value>"
    "<arg_key>limit</arg_key><arg_value>1</arg_value></tool_call>",
    "gpt-oss": HARMONY,
    "gpt-oss-whole": f"<|start|>assistant{HARMONY}<|call|>",
    "gemma": '<|tool_call>call:read{path:<|"|>a.txt<|"|>,limit:1}<tool_call|>',
    "gemma-round": "<|tool_call>call:read(path='a.txt', limit=1)<tool_call|>",
    "kimi": KIMI,
    "kimi-section": f"<|tool_calls_section_begin|>{KIMI}<|tool_calls_section_end|>",
    "deepseek": f"<｜DSML｜tool_calls>\n{DSML}\n</｜DSML｜tool_calls>",
    "deepseek-doubled": DSML.replace("｜", "｜｜"),
}
FORMS = MARKED | {
    "bare": JSON,
    "bare-parameters": JSON.replace("arguments", "parameters"),
    "fenced": f"```json\n{JSON}\n```",
    "round": 'read(path="a.txt", limit=1)',
}
BITS = [*"<>[]{}`~\n \"':,.|", "```", "\n\n", "Let me see:", "read(", "<tool", "_c", "name"]


class Streaming:
    info = ModelInfo("lab", "m", 9_000, 900)

    def __init__(self, pieces, seen):
        self.pieces, self.seen = pieces, seen

    async def reply(self, request, emit):
        for piece in self.pieces:
            emit(events.TextDelta(piece))
        self.seen_before_the_end = "".join(self.seen)
        return AssistantMessage((Text("".join(self.pieces)),))


def through(pieces, *, may_call=True, early=False):
    """Return the reply and what was shown of it. Nothing here waits, so it needs no loop."""
    seen = []
    inner = Streaming(pieces, seen)
    request = Request(Prompt("", (read.spec, write.spec)), [], 100, Path(), may_call)
    with pytest.raises(StopIteration) as done:
        TextCallModel(inner, lambda _: None).reply(
            request, lambda each: seen.append(each.text)
        ).send(None)
    return done.value.value, inner.seen_before_the_end if early else "".join(seen)
