"""Dividing a finished reply into its prose and the calls that it means to make."""

import json
import re
from functools import cached_property

from msgspec.structs import replace

from quire.core.messages import AssistantMessage, Block, StopReason, Text, Thinking, ToolCall
from quire.core.model import Request
from quire.core.records import new_id, to_json
from quire.core.schema import coerce
from quire.core.text import repair_unicode
from quire.models.alias_table import TOOLS
from quire.models.aliases import resolve_tool_name, unknown_tool_message
from quire.models.text_calls.forms import (
    CLOSERS,
    VALUE_CLOSERS,
    Cursor,
    UnreadableError,
    WrittenCall,
    read_marked,
    read_unmarked,
)
from quire.models.text_calls.scanner import MARKERS, MarkdownScanner, is_disclaimer, known_tools

_RESEND_ADVICE = (
    "No call in your reply was run. Send it again, mended. To only show a call, use backticks."
)
_UNCLEAR = "The words around your call make it read like an example."


def extract_calls(
    reply: AssistantMessage, text: str, request: Request
) -> tuple[AssistantMessage, str]:
    """Return the reply with its written calls made real, and the part of `text` to show."""
    blocks: list[Block] = [block for block in reply.content if not isinstance(block, Text)]
    thought = blocks[-1] if blocks and not text.strip() else None
    extractor = _CallExtractor(thought.text if isinstance(thought, Thinking) else text, request)
    extractor.read(only_last=isinstance(thought, Thinking))
    if not (extractor.calls or extractor.fault):
        return reply, text
    if not isinstance(thought, Thinking):
        text = extractor.prose
        blocks += [Text(repair_unicode(text))] if text else []
    elif set(thought.opaque or ()) <= {"field"}:  # signed reasoning must go back as it came
        blocks[-1] = replace(thought, text=extractor.prose)
    stop: StopReason = (
        "callCut" if reply.stop == "length" else "malformed" if extractor.fault else "toolUse"
    )
    blocks += extractor.calls if stop == "toolUse" else []
    fault = repair_unicode(f"{extractor.fault} {_RESEND_ADVICE}") if stop == "malformed" else ""
    return replace(reply, content=tuple(blocks), stop=stop, fault=fault), text


class _CallExtractor:
    """One pass over a text that separates calls from prose. It ends at the first `fault`."""

    def __init__(self, text: str, request: Request) -> None:
        self.calls: list[ToolCall] = []
        self.fault = ""
        self._text = text
        self._request = request
        self._tools = known_tools(request.prompt)
        self._cursor = Cursor(text)
        self._scanner = MarkdownScanner(self._tools)
        self._prose: list[str] = []

    @property
    def prose(self) -> str:
        return "".join(self._prose).rstrip()

    def read(self, *, only_last: bool) -> None:
        """Read the text. With `only_last`, a call that prose follows is a draft, and is prose."""
        text = self._text
        cursor = self._cursor
        prose_end = 0
        while cursor.at < len(text) and not self.fault:
            start, may_be_call = self._scanner.scan(text, cursor.at)
            between = text[cursor.at : start]
            if only_last and between.strip():
                self.calls = []
                prose_end = start
            elif self.calls and re.search(VALUE_CLOSERS, between):
                self.fault = "A value holds the tag that closes it, so its end is not clear."
                break
            elif self.calls and is_disclaimer(between):
                self.fault = _UNCLEAR
            self._prose.append(between)
            cursor.at = start
            if may_be_call:
                if self._read_call(start):
                    self._scanner.skip_call()
                elif not text.startswith(MARKERS, start):
                    cursor.at = start
                    self._scanner.rule_out(text[start])
                else:
                    self._prose.append(text[start : cursor.at])
                    self._scanner.skip_quotation(self._prose[-1])
                    self.calls, prose_end = ([], cursor.at) if only_last else (self.calls, 0)
        if only_last:
            self._prose = [text[:prose_end]]

    def _read_call(self, start: int) -> bool:
        """Move past what begins here, and tell whether it was meant as a call."""
        cursor = self._cursor
        is_marked = self._text.startswith(MARKERS, start)
        try:
            written = read_marked(cursor) if is_marked else read_unmarked(cursor)
        except (UnreadableError, RecursionError) as error:
            why = error if isinstance(error, UnreadableError) else "it is nested too deeply"
            if self._is_attempted_call(start, is_marked):
                self.fault = f"Your tool call could not be read: {why}."
            cursor.at = len(self._text)
            return bool(self.fault)
        is_echo = self._is_echo(self._text[start : cursor.at])
        while cursor.accept(CLOSERS):
            pass
        is_in_sentence = self._scanner.line.strip() and not cursor.is_at(r"\n|\Z|[<\[]")
        if is_echo or is_in_sentence or not (is_marked or self._is_plausible(written, start)):
            return False
        for each in written:
            self._accept(each)
        if self._scanner.may_be_example:
            self.fault = self.fault or _UNCLEAR
        return True

    def _accept(self, written: WrittenCall) -> None:
        # A short prompt leaves out tools that can still be called, which only the gate knows.
        names = {*self._tools, *TOOLS}
        name = resolve_tool_name(written.name, written.arguments, names)
        if name not in names:
            self.fault = unknown_tool_message(
                name, [tool.name for tool in self._request.prompt.tools]
            )
            return
        arguments = dict(written.arguments)
        schemas = self._tools.get(name, {}).get("properties", {})
        for key in schemas.keys() & arguments.keys() if written.is_untyped else ():
            if arguments[key].strip().lower() not in ("", "null", "none"):  # left to the gate
                arguments[key] = coerce(arguments[key], schemas[key].get("type"))
        # What is sent back later must equal what the ledger will hold.
        self.calls.append(ToolCall(new_id(9), written.name, json.loads(to_json(arguments))))

    def _is_plausible(self, written: list[WrittenCall], start: int) -> bool:
        """Return whether calls with no marker are meant, and are not just code or data."""
        if not written or self._text[start] in "{[":
            return bool(written)
        names = [resolve_tool_name(each.name, each.arguments, self._tools) for each in written]
        if self._text[start] == "`":
            return bool(self.prose) or all(name in self._tools for name in names)
        schema = self._tools[names[0]]
        given = written[0].arguments.keys()
        return bool(given & schema.get("properties", {}).keys())

    def _is_attempted_call(self, start: int, is_marked: bool) -> bool:
        """Return whether text that will not parse was an attempt at a call."""
        rest = self._text[start:]
        if self._is_echo(re.split(rf"\n\n|{CLOSERS}", rest, maxsplit=1)[0]):
            return False
        if is_marked:
            is_word = re.match(r"(<[^<>]*>|\[\w+\])([,.;:]| +[\w'-]+ +\w)", rest)
            return not is_word or bool(re.search(CLOSERS, rest))
        head = re.match(r'[^{]*\{\s*"name"\s*:\s*"([^"]+)"\s*,\s*"(arguments|parameters)"', rest)
        is_last = not re.search(r"\n```\s*\n\s*[^`\s]", rest)
        return bool(head and is_last and resolve_tool_name(head[1], {}, self._tools) in self._tools)

    def _is_echo(self, written: str) -> bool:
        bare = re.sub(r"\A```\w*|```\Z", "", written.strip())
        return "".join(bare.split()) in self._input_text

    @cached_property
    def _input_text(self) -> str:
        """All that the model was told, without white space, which an echo may not keep."""
        texts = (m.text for m in self._request.messages if not isinstance(m, AssistantMessage))
        return "".join("\0".join(texts).split())
