"""Recognising, in any server's words, that its parser could not read the model's call."""

import re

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
_ECHO = re.compile(r"raw='.*', (?=err=)|[;,]? last read: .*|(?<=\d): (?=[<{\[]).*", re.DOTALL)
_QUOTED = re.compile(r"""(?<!\w)'[^']*'|"(?:[^"\\]|\\.)*"|<[^<>]*>""")


def complaint_about_call(status: int | None, said: str, body: str) -> str | None:
    """Return what the server said of the model's call, or None if it spoke of something else.

    `said` is the error's message, and `body` the whole error in lower case.
    """
    complaint = _ECHO.sub("", said)
    if "tool_use_failed" in body:  # Groq's code
        return complaint
    words = _QUOTED.sub("", complaint[:2000]).lower()
    if status not in (None, 400, 422, 500) or _ABOUT_THE_REQUEST.search(words):
        return None
    was_accepted = status in (None, 500)
    is_about_call = _ABOUT_A_CALL.search(words) or (was_accepted and _FROM_A_PARSER.search(words))
    return complaint if is_about_call else None
