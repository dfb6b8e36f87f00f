"""Sorting servers' errors: a call that could not be parsed, an overflow, or neither."""

import json

import pytest
from support.server import Response, delta, refuses, says

from quire.models.refusal_patterns import find_call_error, find_overflow

BROKEN_CALLS = [
    # Ollama
    "XML syntax error on line 4: element <parameter> closed by </function>",
    "XML syntax error on line 1: element <template> closed by </parameter>",
    "incomplete GLM tool call: mismatched arg_key and arg_value counts: 2 keys, 1 values",
    "mismatched arg_key and arg_value counts: 2 keys, 1 values",
    "failed to parse XML: XML syntax error on line 2: unexpected EOF",
    "failed to parse JSON: invalid character '}' after object key",
    "invalid character '\\n' in string literal",
    "unexpected end of JSON input",
    "json: cannot unmarshal string into Go struct field ToolCallFunction.arguments",
    "tool 'load_image' not found",
    'tool "search" is not declared',
    'required argument "path" is missing for tool "read"',
    "empty function name",
    "empty Laguna tool call name",
    "failed to parse Laguna JSON tool call arguments: unexpected end of JSON input",
    'undeclared Glimmer function "x"',
    "parse Glimmer call to read: missing ATEM invoke wrapper",
    'Glimmer recipient "read" does not match ATEM invoke "ls"',
    "invalid tool call: no opening parenthesis",
    "invalid format",
    "expected '{' in tool call",
    "error parsing tool call: raw='{\"a\": \"the template's context length exceeded', err=EOF",
    # llama.cpp
    "The model produced output that does not match the expected peg-native format",
    "Failed to parse input at pos 25: <tool_call>load the config",
    "Invalid diff: now finding less tool calls!",
    "Failed to parse tool call arguments as JSON: [json.exception.parse_error.101] parse error",
    # vLLM and SGLang
    'unexpected tokens remaining in message header: Some("to=functions.web-browsing")',
    "Unexpected token 12606 while expecting start token 200006",
    "The model generated an incomplete tool call",
    "Tool call arguments must be literals",
    "Unknown recipient: container.exec",
    "Failed to parse reasoning content",
    "every tool call must be a JSON object with a 'name'",
]
OTHERS = [
    "Failed to parse messages: Missing tool call type",
    "Failed to parse tools: Missing tool function",
    "Assistant tool call function.arguments must be valid JSON.",
    "Tool call IDs should be alphanumeric strings with length 9!",
    "Tool call id was call_0123456789 but must be a-z, A-Z, 0-9, with a length of 9.",
    "This model only supports single tool-calls at once!",
    "Invalid 'messages[2].tool_calls[0].id': string too long. Expected at most 40.",
    "Unexpected role 'user' after role 'tool'",
    "Not the same number of function calls and responses",
    "Function call is missing a thought_signature in functionCall parts.",
    '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set',
    "Unable to generate parser for this template. Automatic parser generation failed",
    "Function is not a bool value",
    "Failed to parse grammar",
    "Failed to load image or audio file",
    "model 'qwen' not found",
    "registry.ollama.ai/library/gemma does not support tools",
    "an error was encountered while running the model: unexpected EOF",
    "error loading model: context size too large, failed to allocate buffer",
    "Too many tokens, please wait before trying again.",
    "Input tokens exceed the limit of 30000 per minute",
    "prompt list length 2000 exceeds the maximum allowed count of 1024.",
    "input (600 tokens) is too large to process. increase the physical batch size",
    "image exceeds 5 MB maximum",
    "context deadline exceeded",
    "Unsupported parameter: 'max_tokens' is not supported with this model.",
    "[{'type': 'string_type', 'loc': ('body', 'messages'), 'input': 'my prompt is too long'}]",
]
LIMIT = "This model's maximum context length is 8192 tokens. However,"
OVERFLOWS = {
    f"{LIMIT} your prompt contains at least 8193 input tokens, which exceeds this limit even "
    "without any output tokens.": (8192, None, False),
    f"{LIMIT} your prompt contains 9000 input tokens, which exceeds": (8192, 9000, False),
    f"{LIMIT} your prompt contains 900000 characters (more than 800000": (8192, None, False),
    f"{LIMIT} you requested 500 output tokens and your prompt contains at least 8193 input "
    "tokens": (8192, None, False),
    "input length (9000 tokens) exceeds the model's maximum context length (8192 tokens)": (
        8192,
        9000,
        False,
    ),
    "Input length (9000) exceeds model's maximum context length (8192).": (8192, 9000, False),
    "The decoder prompt (length 9000) is longer than the maximum model length of 8192.": (
        8192,
        9000,
        False,
    ),
    "The decoder prompt (length 8192) plus the number of requested output tokens (at least 1) is "
    "longer than the maximum model length of 8192.": (8192, 8192, False),
    "The engine prompt length 9000 exceeds the max_model_len 8192.": (8192, None, False),
    "max_tokens=9000 cannot be greater than max_model_len=max_total_tokens=8192.": (
        8192,
        None,
        True,
    ),
    "the prompt has 9000 tokens, which does not fit the context length on this server (at most "
    "8192 prompt tokens)": (8192, 9000, False),
    "Multimodal prompt is too long after expanding multimodal tokens.": (None, None, False),
    "request (9000 tokens) exceeds the available context size (8192 tokens)": (8192, 9000, False),
    "input (9000 tokens) is larger than the max context size (8192 tokens).": (8192, None, False),
    "Requested tokens (9000) exceed context window of 8192": (8192, None, False),
    "the prompt is longer than the context length currently available": (None, None, False),
    "Your input exceeds the context window of this model.": (None, None, False),
}


@pytest.mark.parametrize("status", [None, 500])
@pytest.mark.parametrize("said", BROKEN_CALLS)
def test_a_parsers_error_is_about_the_call(status, said):
    assert find_call_error(status, said, said.lower())


@pytest.mark.parametrize("status", [None, 400, 500])
@pytest.mark.parametrize("said", OTHERS)
def test_other_refusals_raise_no_alarm(status, said):
    assert find_call_error(status, said, said.lower()) is None
    assert find_overflow(status, json.dumps({"error": said}).lower(), "") is None


def test_a_request_that_cannot_be_parsed_is_not_the_models_fault():
    assert find_call_error(400, "unexpected end of JSON input", "") is None


@pytest.mark.parametrize("said", OVERFLOWS)
def test_an_overflow_and_its_figures(said):
    error = find_overflow(400, json.dumps({"error": said}).lower(), "")
    assert (error.window, error.tokens, error.output_too_large) == OVERFLOWS[said]
    assert find_call_error(500, said, said.lower()) is None


@pytest.mark.parametrize(
    "reply",
    [
        refuses(500, "tool 'search' not found"),
        Response([delta(content="Looking."), {"error": "tool 'search' not found"}]),
    ],
)
async def test_the_model_is_told_what_the_server_said_of_its_call(rig, reply):
    server = rig.serve(reply, says("Ok."))
    assert (await rig.run()).text == "Ok."
    assert "your reply: tool 'search' not found. No call" in server.last.messages[-1]["content"]
    assert [each["role"] for each in server.last.messages[1:]] == ["user", "assistant", "user"]
