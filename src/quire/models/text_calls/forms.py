"""The grammars in which families of models write calls, and the cursor that they read with.

A form reads from a marker to the end of its call.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from quire.core.records import Record
from quire.core.schema import coerce, parse_literal
from quire.models.alias_table import FREE_TEXT, REPO_BROWSER_PREFIX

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
    """A call that will not parse. The message says what is wrong, and where."""


class Cursor:
    """A position in a text, from which values are read. Each read skips white space first."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0
        self._last: dict[str, int] = {}

    def accept(self, pattern: str) -> re.Match[str] | None:
        found = re.compile(rf"\s*(?:{pattern})").match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found

    def is_at(self, pattern: str) -> bool:
        return re.compile(rf"\s*(?:{pattern})").match(self.text, self.at) is not None

    def expect(self, pattern: str, what: str) -> re.Match[str]:
        if found := self.accept(pattern):
            return found
        raise self.error(f"{what} was expected")

    def has_ahead(self, word: str) -> bool:
        if word not in self._last:
            self._last[word] = self.text.rfind(word)
        return self._last[word] >= self.at

    def read_until(self, pattern: str, what: str) -> str:
        """Return the exact text before a closer, and pass both."""
        if not (found := re.compile(pattern).search(self.text, self.at)):
            raise self.error(f"{what} is missing from the value that begins")
        value = self.text[self.at : found.start()]
        self.at = found.end()
        return value

    def json(self) -> Any:
        self.accept("")
        try:
            value, self.at = json.JSONDecoder(strict=False).raw_decode(self.text, self.at)
        except json.JSONDecodeError as error:
            self.at = error.pos
            raise self.error(f"it is not valid JSON ({error.msg.removesuffix(' at')})") from None
        except ValueError:
            raise self.error("a number is too long in the JSON") from None
        return value

    def read_pairs(self, closer: str) -> dict[str, Any]:
        """Read `K:V` or `K=V` pairs, as Gemma and Python write them, up to a bracket."""
        pairs: dict[str, Any] = {}
        while not self.accept(re.escape(closer)):
            quote = r"""(?:<\|"\|>|["'])?"""
            key = self.expect(rf"{quote}([\w.-]+){quote}\s*[:=]", "a parameter's name")[1]
            self.put(pairs, key, self._read_value())
            self.expect(rf",|(?={re.escape(closer)})", f"`,` or `{closer}`")
        return pairs

    def put(self, arguments: dict[str, Any], key: str, value: Any) -> None:
        if key in arguments:
            raise self.error(f"`{key}` is given twice")
        arguments[key] = value

    def error(self, fault: str) -> UnreadableError:
        if rest := self.text[self.at : self.at + _EXCERPT].strip():
            return UnreadableError(f"{fault} at `{rest}`")
        return UnreadableError(f"{fault} at the end, after `{self.text[: self.at][-_EXCERPT:]}`")

    def _read_value(self) -> Any:
        if self.accept(re.escape(_GEMMA_QUOTE)):
            return self.read_until(re.escape(_GEMMA_QUOTE), f"the closing {_GEMMA_QUOTE}")
        if self.accept(r"\{"):
            return self.read_pairs("}")
        if self.accept(r"\["):
            items = []
            while not self.accept(r"\]"):
                items.append(self._read_value())
                self.expect(r",|(?=\])", "`,` or `]`")
            return items
        quoted = self.accept(_QUOTED)
        found = quoted or self.expect(r"""[^\s,(){}\[\]<"'][^,(){}\[\]<\n]*""", "a value")
        word = found[0].strip()
        try:
            return _WORDS[word] if word in _WORDS else parse_literal(word)
        except ValueError:
            if quoted:
                raise self.error("a string has a bad escape or a line break, and ends") from None
            return word


class WrittenCall(Record, frozen=True):
    """A call as it was written. If it `is_untyped`, each of its values is text."""

    name: str
    arguments: dict[str, Any]
    is_untyped: bool = False


def read_marked(cursor: Cursor) -> list[WrittenCall]:
    """Read the calls that one marker opens."""
    form = next(form for opening, form in _FORMS if cursor.accept(opening))
    return form(cursor)


def read_unmarked(cursor: Cursor) -> list[WrittenCall]:
    """Read JSON calls, in fences or not, or `N(K=V)`. Nothing else may follow them."""
    if not cursor.is_at(r"[`{\[]"):
        calls = _read_gemma(cursor)
    else:
        calls = []
        while cursor.accept(r"(?:```\w*\s*)?(?=[{\[])"):
            calls += _read_json_calls(cursor, strictly=True)
            cursor.accept(r"[;,]|```(?!\w)")
    cursor.accept(CLOSERS)
    return calls if cursor.accept(r"\Z") else []


def _read_json_calls(cursor: Cursor, *, strictly: bool = False) -> list[WrittenCall]:
    start = cursor.at
    value = cursor.json()
    calls = [_from_json(each, strictly) for each in coerce(value, "array")]
    if not calls or None in calls:
        cursor.at = start
        raise cursor.error('only a "name" and an object of "arguments" were expected')
    if cursor.is_at(r'[\]}]|,\s*"'):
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
                arguments = coerce(rest[keys[0]], "object")
                return WrittenCall(name, arguments) if isinstance(arguments, dict) else None
    return None


def _read_json_arguments(name: str, cursor: Cursor) -> list[WrittenCall]:
    if not cursor.is_at(r"\{"):
        raise cursor.error("a JSON object of arguments was expected")
    return [WrittenCall(name, cursor.json())]


def _read_tool_call(cursor: Cursor) -> list[WrittenCall]:
    if cursor.accept("<function="):
        return _read_qwen(cursor)
    if not cursor.is_at(r"[`{\[]"):
        return _read_glm(cursor)
    is_fenced = cursor.accept(r"```\w*")
    calls = _read_json_calls(cursor)
    while cursor.is_at(r'\{\s*"name"'):
        calls += _read_json_calls(cursor)
    if is_fenced:
        cursor.accept("```")
    return calls


def _read_qwen(cursor: Cursor) -> list[WrittenCall]:
    name = cursor.expect(rf"""["']?{_NAME}["']?>""", "a tool's name and `>`")[1]
    if cursor.is_at(r"\{"):
        return _read_json_arguments(name, cursor)
    arguments: dict[str, Any] = {}
    while key := cursor.accept(rf"""<parameter=["']?{_NAME}["']?>"""):
        # The template puts each value on lines of its own.
        value = _read_qwen_value(cursor).removeprefix("\n").removesuffix("\n")
        cursor.put(arguments, key[1], value)
    if not (arguments or cursor.is_at(f"</function>|{_AFTER_QWEN_CALL}")) or cursor.is_at("<param"):
        raise cursor.error("`<parameter=NAME>` was expected")
    return [WrittenCall(name, arguments, is_untyped=True)]


def _read_qwen_value(cursor: Cursor) -> str:
    """Read a value whose closer may be absent, and which may itself hold these tags."""
    text = cursor.text
    start = cursor.at
    depth = 0
    is_closed = cursor.has_ahead("</parameter>")
    may_nest = is_closed or cursor.has_ahead("</function>")
    for tag in re.compile(_QWEN_TAGS).finditer(text, start):
        cursor.at = tag.end()
        if may_nest and (tag["call"] or depth):
            depth += bool(tag["call"]) - bool(tag["end"])
        elif tag["closer"]:
            is_last = not cursor.has_ahead("</parameter>")
            if is_last or cursor.is_at(f"<parameter=|</function>|{_AFTER_QWEN_CALL}"):
                return text[start : tag.start()]
        elif (
            not is_closed
            or (tag["key"] and text[tag.start() - 1] == "\n")
            or (tag["end"] and cursor.is_at(_AFTER_QWEN_CALL))
        ):
            cursor.at = tag.start()
            return text[start : tag.start()]
    if may_nest:
        cursor.at = start
        raise cursor.error("`</parameter>` is missing from the value that begins")
    cursor.at = len(text)
    return text[start:]


def _read_glm(cursor: Cursor) -> list[WrittenCall]:
    name = cursor.expect(_NAME, "a JSON object or a tool's name")[1]
    if cursor.is_at(r"\{"):
        return _read_json_arguments(name, cursor)
    if cursor.accept(r"\("):
        return [WrittenCall(name, cursor.read_pairs(")"))]
    arguments: dict[str, Any] = {}
    while key := cursor.accept(rf"<arg_key>\s*{_NAME}\s*</arg_key>"):
        cursor.expect("<arg_value>", "`<arg_value>`")
        closer = r"</arg_value>(?=\s*(?:<arg_key>|</?tool_call>|\Z))"
        cursor.put(arguments, key[1], cursor.read_until(closer, "`</arg_value>`"))
    cursor.expect(r"(?=</?tool_call>|\Z)", "`<arg_key>` or `</tool_call>`")
    return [WrittenCall(name, arguments, is_untyped=True)]


def _read_mistral(cursor: Cursor) -> list[WrittenCall]:
    if cursor.is_at(r"[{\[]"):
        return _read_json_calls(cursor)
    name = cursor.expect(_NAME, "a tool's name")[1]
    cursor.accept(r"\[CALL_ID\][\w-]*")
    cursor.accept(r"\[ARGS\]")
    calls = _read_json_arguments(name, cursor)
    cursor.accept(r"\[CALL_ID\][\w-]*")
    return calls


def _read_harmony(cursor: Cursor) -> list[WrittenCall]:
    name = cursor.expect(_NAME, "a tool's name")[1]
    cursor.expect(r"[^{\n]{0,80}?<\|message\|>", "`<|message|>`")
    key = FREE_TEXT.get(name.removeprefix("functions.").removeprefix(REPO_BROWSER_PREFIX))
    if key and not cursor.is_at(r'\{\s*"'):
        return [WrittenCall(name, {key: cursor.read_until(r"<\|(?:call|end)\|>|\Z", "its end")})]
    return _read_json_arguments(name, cursor)


def _read_gemma(cursor: Cursor) -> list[WrittenCall]:
    head = cursor.expect(rf"(?:call:)?{_NAME}\s*([{{(])", "`call:NAME{`")
    return [WrittenCall(head[1], cursor.read_pairs("}" if head[2] == "{" else ")"))]


def _read_kimi(cursor: Cursor) -> list[WrittenCall]:
    cursor.expect(r"<\|tool_call_begin\|>", "`<|tool_call_begin|>`")
    name = cursor.expect(rf"{_NAME}(?::\d+)?", "a tool's name")[1]
    cursor.expect(r"<\|tool_call_argument_begin\|>", "`<|tool_call_argument_begin|>`")
    return _read_json_arguments(name, cursor)


def _read_deepseek(cursor: Cursor) -> list[WrittenCall]:
    cursor.accept(rf"<{_DSML}\w+_calls>")
    name = cursor.expect(rf'<{_DSML}invoke\s+name="{_NAME}"\s*>', '`invoke name="NAME"`')[1]
    if cursor.is_at(r"\{"):
        return _read_json_arguments(name, cursor)
    arguments: dict[str, Any] = {}
    while key := cursor.accept(rf'<{_DSML}parameter\s+name="{_NAME}"(?:\s+string="\w+")?\s*>'):
        cursor.put(arguments, key[1], cursor.read_until(rf"</{_DSML}parameter>", "the closing tag"))
    cursor.expect(rf"(?=</{_DSML}|\Z)", "a parameter or the end of `invoke`")
    return [WrittenCall(name, arguments, is_untyped=True)]


_FORMS: tuple[tuple[str, Callable[[Cursor], list[WrittenCall]]], ...] = (
    (r"<tool_call>|<\|python_tag\|>", _read_tool_call),
    (r"<function=", _read_qwen),
    (r"\[TOOL_CALLS\]", _read_mistral),
    (r"<\|tool_call>", _read_gemma),
    (r"<\|tool_calls_section_begin\|>|(?=<\|tool_call_begin)", _read_kimi),
    (rf"(?=<{_DSML})", _read_deepseek),
    (r"<\|[\w<|>]+ to=", _read_harmony),
)
