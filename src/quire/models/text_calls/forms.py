"""The grammars in which families of models write calls, and the cursor that they read with.

A form reads from a marker to the end of its call.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from quire.core.alias_table import FREE_TEXT, REPOSITORY
from quire.core.records import Record
from quire.core.schema import converted, literal

_GEMMA_QUOTE = '<|"|>'
_QUOTED = r"""(\"\"\"|'''|"|')(?:\\[\s\S]|[^\\])*?\1"""
_WORDS = {"True": True, "False": False, "None": None}
_EXCERPT = 30

_NAME = r"([\w.-]+)"
_DSML = r"[｜|]{1,2}DSML[｜|]{1,2} ?"
_ARGUMENTS = ("arguments", "parameters")
_AFTER_QWEN_CALL = r"</tool_call>|<tool_call>|<function=|\Z"
_QWEN_TAGS = (
    r"(?P<closer></parameter>)|(?P<key><parameter=[^<>\n]+>)|(?P<end></function>)"
    r"|(?P<call><function=[^<>\n]+>(?=\s*<parameter=))|</?tool_call>"
)

CLOSERS = (
    rf"</function>|</tool_call>|<tool_call\|>|</{_DSML}(?:invoke|\w+_calls)>|</s>"
    r"|<\|(?:call|end|eom_id|eot_id|im_end|tool_call_end|tool_calls_section_end)\|>"
    r"|<\|tool_response>"
)
VALUE_CLOSERS = rf"</(?:{_DSML})?parameter>|</arg_value>"


class UnreadableError(ValueError):
    """A call will not parse. The message says what is wrong, and where."""


class Cursor:
    """Every method that reads passes over white space first."""

    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0
        self._last: dict[str, int] = {}

    def take(self, pattern: str) -> re.Match[str] | None:
        found = re.compile(rf"\s*(?:{pattern})").match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found

    def sees(self, pattern: str) -> bool:
        return re.compile(rf"\s*(?:{pattern})").match(self.text, self.at) is not None

    def need(self, pattern: str, what: str) -> re.Match[str]:
        if found := self.take(pattern):
            return found
        raise self.error(f"{what} was expected")

    def has_ahead(self, word: str) -> bool:
        if word not in self._last:
            self._last[word] = self.text.rfind(word)
        return self._last[word] >= self.at

    def until(self, pattern: str, what: str) -> str:
        """Return the exact text before a closer, and pass both."""
        if not (found := re.compile(pattern).search(self.text, self.at)):
            raise self.error(f"{what} is missing from the value that begins")
        value, self.at = self.text[self.at : found.start()], found.end()
        return value

    def json(self) -> Any:
        self.take("")
        try:
            value, self.at = json.JSONDecoder(strict=False).raw_decode(self.text, self.at)
        except json.JSONDecodeError as error:
            self.at = error.pos
            raise self.error(f"it is not valid JSON ({error.msg.removesuffix(' at')})") from None
        except ValueError:
            raise self.error("a number is too long in the JSON") from None
        return value

    def pairs(self, closer: str) -> dict[str, Any]:
        """Read `K:V` or `K=V` pairs, as Gemma and Python write them, up to a bracket."""
        pairs: dict[str, Any] = {}
        while not self.take(re.escape(closer)):
            quote = r"""(?:<\|"\|>|["'])?"""
            key = self.need(rf"{quote}([\w.-]+){quote}\s*[:=]", "a parameter's name")[1]
            self.put(pairs, key, self._value())
            self.need(rf",|(?={re.escape(closer)})", f"`,` or `{closer}`")
        return pairs

    def put(self, arguments: dict[str, Any], key: str, value: Any) -> None:
        if key in arguments:
            raise self.error(f"`{key}` is given twice")
        arguments[key] = value

    def error(self, fault: str) -> UnreadableError:
        if rest := self.text[self.at : self.at + _EXCERPT].strip():
            return UnreadableError(f"{fault} at `{rest}`")
        return UnreadableError(f"{fault} at the end, after `{self.text[: self.at][-_EXCERPT:]}`")

    def _value(self) -> Any:
        if self.take(re.escape(_GEMMA_QUOTE)):
            return self.until(re.escape(_GEMMA_QUOTE), f"the closing {_GEMMA_QUOTE}")
        if self.take(r"\{"):
            return self.pairs("}")
        if self.take(r"\["):
            items = []
            while not self.take(r"\]"):
                items.append(self._value())
                self.need(r",|(?=\])", "`,` or `]`")
            return items
        quoted = self.take(_QUOTED)
        word = (quoted or self.need(r"""[^\s,(){}\[\]<"'][^,(){}\[\]<\n]*""", "a value"))[0].strip()
        try:
            return _WORDS[word] if word in _WORDS else literal(word)
        except ValueError:
            if quoted:
                raise self.error("a string has a bad escape or a line break, and ends") from None
            return word


class WrittenCall(Record, frozen=True):
    """A call as it was written. If it `is_untyped`, each of its values is text."""

    name: str
    arguments: dict[str, Any]
    is_untyped: bool = False


def marked(cursor: Cursor) -> list[WrittenCall]:
    """Read the calls that one marker opens."""
    form = next(form for opening, form in _FORMS if cursor.take(opening))
    return form(cursor)


def unmarked(cursor: Cursor) -> list[WrittenCall]:
    """Read JSON calls, in fences or not, or `N(K=V)`. Nothing else may follow them."""
    if not cursor.sees(r"[`{\[]"):
        calls = _gemma(cursor)
    else:
        calls = []
        while cursor.take(r"(?:```\w*\s*)?(?=[{\[])"):
            calls += _json_calls(cursor, strictly=True)
            cursor.take(r"[;,]|```(?!\w)")
    cursor.take(CLOSERS)
    return calls if cursor.take(r"\Z") else []


def _json_calls(cursor: Cursor, *, strictly: bool = False) -> list[WrittenCall]:
    start, value = cursor.at, cursor.json()
    calls = [_from_json(each, strictly) for each in converted(value, "array")]
    if not calls or None in calls:
        cursor.at = start
        raise cursor.error('only a "name" and an object of "arguments" were expected')
    if cursor.sees(r'[\]}]|,\s*"'):
        raise cursor.error("the JSON has ended, but more of it follows")
    return [call for call in calls if call]


def _from_json(value: Any, strictly: bool) -> WrittenCall | None:
    match value:
        case {"function": dict(inner)}:
            return _from_json(inner, strictly)
        case {"name": str(name), **rest}:
            keys = [key for key in rest if key not in ("id", "type")]
            if not keys and not strictly:
                return WrittenCall(name, {})
            if len(keys) == 1 and keys[0] in _ARGUMENTS:
                arguments = converted(rest[keys[0]], "object")
                return WrittenCall(name, arguments) if isinstance(arguments, dict) else None
    return None


def _with_json(name: str, cursor: Cursor) -> list[WrittenCall]:
    if not cursor.sees(r"\{"):
        raise cursor.error("a JSON object of arguments was expected")
    return [WrittenCall(name, cursor.json())]


def _in_tool_call(cursor: Cursor) -> list[WrittenCall]:
    if cursor.take("<function="):
        return _qwen(cursor)
    if not cursor.sees(r"[`{\[]"):
        return _glm(cursor)
    is_fenced = cursor.take(r"```\w*")
    calls = _json_calls(cursor)
    while cursor.sees(r'\{\s*"name"'):
        calls += _json_calls(cursor)
    if is_fenced:
        cursor.take("```")
    return calls


def _qwen(cursor: Cursor) -> list[WrittenCall]:
    name = cursor.need(rf"""["']?{_NAME}["']?>""", "a tool's name and `>`")[1]
    if cursor.sees(r"\{"):
        return _with_json(name, cursor)
    arguments: dict[str, Any] = {}
    while key := cursor.take(rf"""<parameter=["']?{_NAME}["']?>"""):
        # The template puts each value on lines of its own.
        cursor.put(arguments, key[1], _qwen_value(cursor).removeprefix("\n").removesuffix("\n"))
    if not (arguments or cursor.sees(f"</function>|{_AFTER_QWEN_CALL}")) or cursor.sees("<param"):
        raise cursor.error("`<parameter=NAME>` was expected")
    return [WrittenCall(name, arguments, is_untyped=True)]


def _qwen_value(cursor: Cursor) -> str:
    """Read a value whose closer may be absent, and which may itself hold these tags."""
    text, start, depth = cursor.text, cursor.at, 0
    is_closed = cursor.has_ahead("</parameter>")
    may_nest = is_closed or cursor.has_ahead("</function>")
    for tag in re.compile(_QWEN_TAGS).finditer(text, start):
        cursor.at = tag.end()
        if may_nest and (tag["call"] or depth):
            depth += bool(tag["call"]) - bool(tag["end"])
        elif tag["closer"]:
            is_last = not cursor.has_ahead("</parameter>")
            if is_last or cursor.sees(f"<parameter=|</function>|{_AFTER_QWEN_CALL}"):
                return text[start : tag.start()]
        elif (
            not is_closed
            or (tag["key"] and text[tag.start() - 1] == "\n")
            or (tag["end"] and cursor.sees(_AFTER_QWEN_CALL))
        ):
            cursor.at = tag.start()
            return text[start : tag.start()]
    if may_nest:
        cursor.at = start
        raise cursor.error("`</parameter>` is missing from the value that begins")
    cursor.at = len(text)
    return text[start:]


def _glm(cursor: Cursor) -> list[WrittenCall]:
    name = cursor.need(_NAME, "a JSON object or a tool's name")[1]
    if cursor.sees(r"\{"):
        return _with_json(name, cursor)
    if cursor.take(r"\("):
        return [WrittenCall(name, cursor.pairs(")"))]
    arguments: dict[str, Any] = {}
    while key := cursor.take(rf"<arg_key>\s*{_NAME}\s*</arg_key>"):
        cursor.need("<arg_value>", "`<arg_value>`")
        closer = r"</arg_value>(?=\s*(?:<arg_key>|</?tool_call>|\Z))"
        cursor.put(arguments, key[1], cursor.until(closer, "`</arg_value>`"))
    cursor.need(r"(?=</?tool_call>|\Z)", "`<arg_key>` or `</tool_call>`")
    return [WrittenCall(name, arguments, is_untyped=True)]


def _mistral(cursor: Cursor) -> list[WrittenCall]:
    if cursor.sees(r"[{\[]"):
        return _json_calls(cursor)
    name = cursor.need(_NAME, "a tool's name")[1]
    cursor.take(r"\[CALL_ID\][\w-]*")
    cursor.take(r"\[ARGS\]")
    calls = _with_json(name, cursor)
    cursor.take(r"\[CALL_ID\][\w-]*")
    return calls


def _harmony(cursor: Cursor) -> list[WrittenCall]:
    name = cursor.need(_NAME, "a tool's name")[1]
    cursor.need(r"[^{\n]{0,80}?<\|message\|>", "`<|message|>`")
    key = FREE_TEXT.get(name.removeprefix("functions.").removeprefix(REPOSITORY))
    if key and not cursor.sees(r'\{\s*"'):
        return [WrittenCall(name, {key: cursor.until(r"<\|(?:call|end)\|>|\Z", "its end")})]
    return _with_json(name, cursor)


def _gemma(cursor: Cursor) -> list[WrittenCall]:
    head = cursor.need(rf"(?:call:)?{_NAME}\s*([{{(])", "`call:NAME{`")
    return [WrittenCall(head[1], cursor.pairs("}" if head[2] == "{" else ")"))]


def _kimi(cursor: Cursor) -> list[WrittenCall]:
    cursor.need(r"<\|tool_call_begin\|>", "`<|tool_call_begin|>`")
    name = cursor.need(rf"{_NAME}(?::\d+)?", "a tool's name")[1]
    cursor.need(r"<\|tool_call_argument_begin\|>", "`<|tool_call_argument_begin|>`")
    return _with_json(name, cursor)


def _deepseek(cursor: Cursor) -> list[WrittenCall]:
    cursor.take(rf"<{_DSML}\w+_calls>")
    name = cursor.need(rf'<{_DSML}invoke\s+name="{_NAME}"\s*>', '`invoke name="NAME"`')[1]
    if cursor.sees(r"\{"):
        return _with_json(name, cursor)
    arguments: dict[str, Any] = {}
    while key := cursor.take(rf'<{_DSML}parameter\s+name="{_NAME}"(?:\s+string="\w+")?\s*>'):
        cursor.put(arguments, key[1], cursor.until(rf"</{_DSML}parameter>", "the closing tag"))
    cursor.need(rf"(?=</{_DSML}|\Z)", "a parameter or the end of `invoke`")
    return [WrittenCall(name, arguments, is_untyped=True)]


_FORMS: tuple[tuple[str, Callable[[Cursor], list[WrittenCall]]], ...] = (
    (r"<tool_call>|<\|python_tag\|>", _in_tool_call),
    (r"<function=", _qwen),
    (r"\[TOOL_CALLS\]", _mistral),
    (r"<\|tool_call>", _gemma),
    (r"<\|tool_calls_section_begin\|>|(?=<\|tool_call_begin)", _kimi),
    (rf"(?=<{_DSML})", _deepseek),
    (r"<\|[\w<|>]+ to=", _harmony),
)
