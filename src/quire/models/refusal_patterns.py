"""Recognising two refusals in any server's words: an overflow, and a call that would not parse.

The patterns are slow to compile, so this module is imported only once a request has failed.
"""

import re

from quire.core.errors import ContextOverflowError

_LIMIT = (
    r"(?:context[ _-]?(?:length|window|size|limit)|n_ctx|(?:model|input|prompt) tokens? limit"
    r"|max(?:imum)?[ _](?:model|prompt|input|context|seq(?:uence)?)[ _](?:len(?:gth)?|tokens))"
)
_OVER = (
    r"(?:exceed|surpass|overflow|(?:longer|larger|greater|bigger|more) than|beyond|over the"
    r"|too (?:long|large|big|small)|(?:not|n.t) fit)"
)
_PROMPT = r"\b(?:prompt|inputs?|conversation|context|(?:the|your) messages)"
_NEAR = r"(?:[^.\"]|\.\d){0,70}"  # in the same sentence
_OVERFLOW = re.compile(
    rf"{_OVER}{_NEAR}{_LIMIT}|{_LIMIT}{_NEAR}(?:{_OVER}|reached|is full)"
    rf"|(?:maximum context length|{_LIMIT}) is (?:only )?\d+"
    rf"|{_PROMPT} (?:is |are |was )?too long|too many (?:input |prompt |total )?tokens"
    rf"|(?:{_PROMPT}|total)[ _](?:tokens?|length|\(?\d+ tokens|of \d+ tokens){_NEAR}"
    rf"(?:{_OVER}|(?:must|should) be (?:<|less|\[))"
    r"|`inputs` (?:tokens|must have less)|reduce the length of the (?:messages|input|prompt)"
    r"|too large for model with \d+|request_too_large|trying to keep the first"
    r"|max_tokens must be at least 1, got -?\d|max_(?:completion_)?tokens.{0,40} is too large"
    r"|no user query found"  # Ollama, once it has cut the task off
)
# Limits on an account or a batch, and a window that the server has no memory for.
_OTHER_LIMITS = re.compile(
    r"rate.limit|per.?(?:minute|hour|day)|quota|throttl|please wait"
    r"|batch size|out of memory|(?:failed|unable) to (?:allocate|load)"
)
# A validation error repeats the request, which can hold any words.
_REQUEST_ECHO = re.compile(r"""['"]input\\?['"]: ?[\[{'"\\].*|input_value=.*""", re.DOTALL)
_WINDOW = re.compile(
    rf"(?:{_LIMIT}\W{{1,8}}(?:(?:is|of|only|max_total_tokens|on this server|at most)\W{{1,3}})*"
    r"|tokens > |\d+ \+ \d+ > |(?:tokens allowed|allowed length) \(|exceeds the limit of "
    r"|model with |must be <= )"
    r"(\d{3,9})(?!\d|,\d|(?: tokens)?\)? (?:[+>]|exceeds))"
)
# vLLM's "at least N" and "you passed N" are left out: they are often the limit plus one.
_INPUT = re.compile(
    r"(?:n_prompt_tokens\W{1,8}|prompt is too long: |context limit: |resulted in |given: "
    r"|(?:request|prompt) (?:has|contains) (?=\d+ (?:input )?tokens)|prompt \(length "
    r"|(?:input token count|the input|input length|request) \()(\d{3,9})"
    r"|(\d{3,9}) (?:in the messages|tokens from the input)"
)
# OpenRouter counts text, images and tools apart.
_INPUT_PART = re.compile(r"(\d{1,9}) of (\w+) input")
# The input might fit, but not with the output cap.
_OUTPUT = re.compile(
    r"requested [1-9]\d* output tokens|max_\w*tokens.{0,40} (?:is too large|cannot be greater)"
    r"|(?:in|for) the completion|in the output|\d \+ \d|\+ `max_new_tokens"
)
_AT_LEAST = re.compile(r"(?:at least|you passed) (\d{3,9}) input tokens")

_FAULTY = (
    "(?:invalid|malformed|incomplete|unterminated|unknown|undeclared|undefined|unexpected"
    "|mismatched|missing|empty)"
)
_CALL = r"(?:tool|function)[ _-]?calls?\b"
# These name a call or the model's output, so they count under any status that a parser gives.
_ABOUT_A_CALL = re.compile(
    rf"(?:{_FAULTY}|pars(?:e|ing)|extract\w*|decod\w+|expected)\b[^.:]{{0,30}}{_CALL}"
    rf"|{_CALL}[^.:]{{0,40}}(?:{_FAULTY}|fail|error|must be|not valid|not be parsed)"
    r"|model (?:produced|generated|output)\b.{0,40}(?:not match|invalid|malformed)"
    r"|parse (?:the )?(?:model|reasoning|generated)\W?s? (?:output|content|text)"
    r"|tokens remaining in message header|while expecting start token"  # the harmony format
    r"|unknown (?:recipient|channel|browser action)"
)
# Any parser might say these, so they count only after the request itself was accepted.
_FROM_A_PARSER = re.compile(
    r"(?:failed|unable) to parse|(?:could not|cannot) (?:parse|unmarshal)|error parsing|^parse "
    r"|(?:xml|json) (?:syntax|pars\w+|decode) error|end of json|valid json|invalid character"
    r"|^invalid (?:format|diff|argument(?: format)?:|object entry)|^unterminated|^expected +prefix"
    rf"|{_FAULTY} (?:\w+ )?(?:tool|function|invoke|arg_key|argument name)"
    r"|(?:malformed|unterminated) (?:\w+ )?parameter|recipient +does not match"
    r"|\b(?:tool|function) +(?:\S+ +)?(?:is |was |does )?not (?:found|declared|defined|exist)"
    r"|is missing for tool|no tool calls? found|expecting (?:value|property name| *delimiter)"
)
# What Quire sent is at fault, or the server's own files are. The model can mend neither.
_ABOUT_THE_REQUEST = re.compile(
    r"\b(?:messages|assistant|roles?|ids?|request|body|tool_choice|tool_call_id|schema|grammar"
    r"|template|jinja|parse tools|image|audio|url|load\w*|config\w*|manifest|gguf|tokenizer"
    r"|multiple|parallel|single|separately|at once|history|conversation|previous"
    r"|prediction|\w*signature|upstream|(?:not |un)support\w*)\b|--\w"
)
# Some servers repeat what the model wrote, which can be long and can hold any word.
_MODEL_ECHO = re.compile(r"raw='.*', (?=err=)|[;,]? last read: .*|(?<=\d): (?=[<{\[]).*", re.DOTALL)
_QUOTED = re.compile(r"""(?<!\w)'[^']*'|"(?:[^"\\]|\\.)*"|<[^<>]*>""")


def find_overflow(status: int | None, body: str, report: str) -> ContextOverflowError | None:
    """Return the overflow that an error reports, if any. A rate limit is never one.

    `body` is the server's error in lower case.
    """
    body = _REQUEST_ECHO.sub("", body)
    if status in (401, 402, 429) or _OTHER_LIMITS.search(body):
        return None
    if status != 413 and not _OVERFLOW.search(body):
        return None
    found_window = _WINDOW.search(body)
    tokens = _parse_input_tokens(body)
    window = int(found_window[1]) if found_window else None
    min_tokens = int(found[1]) if (found := _AT_LEAST.search(body)) else tokens
    input_fits = not (window and min_tokens and min_tokens >= window)
    return ContextOverflowError(
        report, window, tokens, output_too_large=input_fits and bool(_OUTPUT.search(body))
    )


def _parse_input_tokens(body: str) -> int | None:
    if found := _INPUT.search(body):
        return int(found[1] or found[2])
    parts = {kind: int(count) for count, kind in _INPUT_PART.findall(body)}
    return sum(parts.values()) or None


def find_call_error(status: int | None, message: str, body: str) -> str | None:
    """Return what the server said of the model's call, or None if it spoke of something else.

    `message` is the error's message, and `body` the whole error in lower case.
    """
    complaint = _MODEL_ECHO.sub("", message)
    if "tool_use_failed" in body:  # Groq's code
        return complaint
    words = _QUOTED.sub("", complaint[:2000]).lower()
    if status not in (None, 400, 422, 500) or _ABOUT_THE_REQUEST.search(words):
        return None
    was_accepted = status in (None, 500)
    is_about_call = _ABOUT_A_CALL.search(words) or (was_accepted and _FROM_A_PARSER.search(words))
    return complaint if is_about_call else None
