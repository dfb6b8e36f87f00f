"""The changes that might get a refused request accepted, the likeliest first.

A refusal's words only set the order and the reach of the search. Whether a change helps is told
by the server's next answer, so no server's exact wording is needed here.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from quire.core.errors import ContextOverflowError, ModelError
from quire.core.messages import AssistantMessage, Image, Message, UserMessage
from quire.core.model import Request
from quire.models.adapt.history import digest_message, last_user_index
from quire.models.adaptations import CALLS_AS_TEXT, Adaptation, Adaptations, Kind
from quire.models.runtimes import EFFORTS
from quire.models.tuning import Tuning

_MAX_SINGLES = 6
_MAX_ERROR_LENGTH = 4_000  # an error may repeat the whole request
_MIN_CAP = 256

_UNSUPPORTED = (
    r"unsupported|not (\w+ )?(support|permitted|allowed|accepted|recogni|available|enabled)"
    r"|n't support|unknown|unrecogni|unexpected|forbidden|deprecated|extra |additional prop"
    r"|no such|invalid (field|key|param)|must be verified"
)
_ABOUT_EFFORT = (
    "effort|reasoning is mandatory"
    "|thinking level|only works in thinking mode"  # Gemini
    "|think value|not support thinking"  # Ollama
)
_NO_REASON = "request contains an invalid argument"  # some Gemini models, of the effort `none`
_OTHER_NAMES = {
    "chat_template_kwargs": "chat_template|enable_thinking",
    "include": "encrypted content",
    "response_format": "json.?schema|structured output|grammar|guided",
    "tool_choice": "tool choice",
}
# The user asked for these, so a value that is out of range is the user's to mend.
_ASKED_FOR = ("think", "reasoning", "output_config")
_HISTORY_HINTS: dict[Kind, str] = {
    "short_ids": r"(call|tool|use)s?\W?_?ids?\b|\bids?\b.{0,40}(length|long|character|pattern)",
    "reply_after_results": r"\broles?\b|alternat|\border\b|(after|follow\w*) \W?(a |the )?tool",
    "one_call": r"(single|one|multiple|parallel|several|more than).{0,20}(tool|function|call)",
    "no_reasoning": "reasoning|thinking",
    "calls_without_text": r"(both|either|with).{0,30}(content.{0,30}call|call.{0,30}content)",
    "no_system_role": r"\bsystem\b.{0,12}(role|message|prompt)|role.{0,12}\bsystem\b",
}
_NO_TOOLS = (
    r"--jinja|tool-call-parser|(not|n't) support.{0,20}(tool|function)"
    r"|(tool|function)[\w' `\"]{0,20} (not (supported|enabled)|unsupported)"
    r"|(unknown|unrecogni[sz]ed|unsupported)[\w ]{0,30}\W{1,4}tools\b"
)
_TEMPLATE = (
    r"jinja|raise_exception|(chat|this).template|template (error|fail)"
    r"|(render|apply)\w* .{0,20}template"
)
_CONTENT = r"content.?(filter|management|polic)|special token|marker|utf-?8|unicode|\.name\b"
_IMAGE = "image|picture|multimodal|mmproj|vision|media"
_TOO_MANY = "at most|too many|more than|only (one|1)|number of"


def suggest_remedies(
    error: ModelError, request: Request, options: dict[str, Any], tuning: Tuning, *, is_final: bool
) -> Iterator[Adaptations]:
    """Yield changes to try. With `is_final`, waiting will not be tried again.

    Changes that lose text, or that the refusal gives no hint of, are tried only if a template
    failed or the turn before this one got no answer either.
    """
    text = error.response_text[:_MAX_ERROR_LENGTH]
    messages = request.messages
    if isinstance(error, ContextOverflowError):
        if error.status == 413 or re.search(_IMAGE, text):
            yield from _image_remedies(text, messages)
        return
    yield from _effort_remedies(text, tuning)
    yield from _cap_remedies(text, request.max_tokens)
    yield from _field_remedies(text, options, tuning)
    yield from (_changes(kind) for kind, hint in _HISTORY_HINTS.items() if re.search(hint, text))
    if re.search(_NO_TOOLS, text):
        yield frozenset({CALLS_AS_TEXT})
    by_template = re.search(_TEMPLATE, text)
    if is_final or by_template or re.search(_IMAGE, text):
        yield from _image_remedies(text, messages)
    is_stuck = is_final and _is_after_unanswered_turn(messages)
    if by_template or is_stuck:
        yield from map(_changes, _HISTORY_HINTS)
    if by_template or is_stuck or re.search(_CONTENT, text):
        yield from _omit_messages("without_text", _suspect_messages(messages))
    if is_stuck:  # another server took these, or this one before it changed
        earlier = reversed(messages[: last_user_index(messages)])
        prompts = [m for m in earlier if isinstance(m, UserMessage)]
        yield from _omit_messages("without_text", prompts)
    if by_template:
        yield frozenset({CALLS_AS_TEXT})


def _changes(kind: Kind, *subjects: str) -> Adaptations:
    return frozenset(Adaptation(kind, subject) for subject in subjects or ("",))


def _effort_remedies(text: str, tuning: Tuning) -> Iterator[Adaptations]:
    if tuning.effort == "none" and _NO_REASON in text:
        yield _changes("without_effort", "none")
    if tuning.effort and re.search(_ABOUT_EFFORT, text):
        # It lists the efforts that it takes, names only ours, or objects to having one at all.
        listed = set(re.findall(r"\w+", text)).intersection(EFFORTS)
        others = [e for e in tuning.efforts[1:] if e not in listed and listed != {tuning.effort}]
        yield _changes("without_effort", tuning.effort, *others)


def _cap_remedies(text: str, sent: int) -> Iterator[Adaptations]:
    """Yield a lower output cap, if the refusal names a smaller number: likely its limit."""
    numbers = (int(each) for each in re.findall(r"(?<![\w.-])(?<!code.: )\d{3,7}\b", text))
    limit = max((number for number in numbers if _MIN_CAP <= number < sent), default=None)
    if limit and re.search(r"max_\w*tokens", text) and not re.search(_UNSUPPORTED, text):
        yield _changes("output_cap", str(limit))


def _field_remedies(text: str, options: dict[str, Any], tuning: Tuning) -> Iterator[Adaptations]:
    """Yield the omission of each field that is named, in that order, inner fields first."""
    inner = (f"{k}.{key}" for k, value in options.items() if type(value) is dict for key in value)
    is_unsupported = re.search(_UNSUPPORTED, text)
    places = {}
    for field in (*inner, *options):
        names = "|".join(filter(None, (re.escape(field), _OTHER_NAMES.get(field))))
        is_asked_for = field in tuning.sampling or field.startswith(_ASKED_FOR)
        if (found := re.search(rf"\b({names})\b", text)) and (is_unsupported or not is_asked_for):
            places[field] = found.start()
    return (_changes("without_field", field) for field in sorted(places, key=places.__getitem__))


def _image_remedies(text: str, messages: Sequence[Message]) -> Iterator[Adaptations]:
    with_images = [m for m in reversed(messages) if any(isinstance(b, Image) for b in m.content)]
    if len(with_images) > 1 and re.search(_TOO_MANY, text):
        yield _changes("without_images", *map(digest_message, with_images[1:]))
    yield from _omit_messages("without_images", with_images)


def _omit_messages(kind: Kind, newest_first: Sequence[Message]) -> Iterator[Adaptations]:
    """Yield the omission of the newest few messages alone, then of ever more together."""
    digests = list(map(digest_message, newest_first))
    yield from (_changes(kind, digest) for digest in digests[:_MAX_SINGLES])
    count = 1
    while count < len(digests):
        count *= 2
        yield _changes(kind, *digests[:count])


def _suspect_messages(messages: Sequence[Message]) -> list[Message]:
    """List, newest first, all but the user's latest message and those that got an answer."""
    suspects = []
    is_answered = True
    for message in reversed(messages):
        if not (isinstance(message, UserMessage) and message.origin != "quire"):
            is_answered |= isinstance(message, AssistantMessage)
            suspects.append(message)
            continue
        if not is_answered:
            suspects.append(message)
        is_answered = False
    return suspects


def _is_after_unanswered_turn(messages: Sequence[Message]) -> bool:
    before = messages[: max(0, last_user_index(messages))]
    turns = [m for m in before if not (isinstance(m, UserMessage) and m.origin == "quire")]
    return bool(turns) and not isinstance(turns[-1], AssistantMessage)
