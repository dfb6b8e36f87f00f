"""Assembling one reply from its events."""

import json
from collections.abc import Callable, Iterator

from quire.core.events import Delta, TextDelta, ThinkingDelta
from quire.core.messages import AssistantMessage, Block, Stop, Text, Thinking, ToolCall
from quire.core.records import to_json
from quire.core.text import well_formed
from quire.models.pricing import priced
from quire.models.replies import broke_off, filtered, parsed_arguments, usable_id
from quire.models.responses.events import WIRE, FinishedResponse, ResponsesEvent, ResponsesItem
from quire.models.route import Route

_CALL = "function_call"


class ResponsesReplyBuilder:
    """Deltas are only shown. What is kept comes from the finished items.

    An item that has only been opened does not begin the reply, because the model may then
    reason in silence for longer than a stall is allowed to last.
    """

    def __init__(self, route: Route, emit: Callable[[Delta], None]) -> None:
        self.begun = False
        self._route, self._emit = route, emit
        self._items: list[ResponsesItem] = []
        self._calls_opened = 0
        self._has_thought = False
        self._is_complete = False
        self._end: FinishedResponse | None = None

    @property
    def finished(self) -> bool:
        return self._end is not None

    def add(self, event: ResponsesEvent) -> None:
        match event.type.removeprefix("response."), event:
            case "output_text.delta" | "refusal.delta", ResponsesEvent(delta=str(text)):
                self._emit(TextDelta(text))
            case "reasoning_summary_text.delta" | "reasoning_text.delta", ResponsesEvent(
                delta=str(text)
            ):
                self._has_thought = True
                self._emit(ThinkingDelta(text))
            case "reasoning_summary_part.added", _ if self._has_thought:
                self._emit(ThinkingDelta("\n\n"))
            case "output_item.added", ResponsesEvent(item=ResponsesItem() as item):
                self._calls_opened += item.type == _CALL
            case "output_item.done", ResponsesEvent(item=ResponsesItem() as item):
                self._items.append(item)
            case ("completed" | "incomplete") as how, ResponsesEvent(
                response=FinishedResponse() as end
            ):
                self._end, self._is_complete = end, how == "completed"
                if len(end.output or ()) > len(self._items):
                    self._items = end.output or []
        self.begun |= bool(event.delta)

    def message(self) -> AssistantMessage:
        """Return the reply, or raise `ModelError` if the server never finished it."""
        if self._end is None:
            raise broke_off(self._route.info.target)
        if (why := self._end.incomplete_details) and why.reason == "content_filter":
            raise filtered(self._route.info.target)
        drafts = [item for item in self._items if item.type == _CALL]
        if not self._is_complete:
            return self.without_calls("callCut" if drafts or self._calls_opened else "length")
        calls: list[ToolCall] = []
        for draft in drafts:
            arguments = parsed_arguments(draft.arguments or "")
            if arguments is None or not draft.name or draft.status not in (None, "completed"):
                return self.without_calls("malformed")
            call_id = usable_id(draft.call_id, [call.id for call in calls])
            calls.append(ToolCall(call_id, draft.name, arguments))
        if len(calls) < self._calls_opened:
            return self.without_calls("malformed")
        return self._assemble(calls, "toolUse" if calls else "stop")

    def without_calls(self, stop: Stop) -> AssistantMessage:
        """Return what was said. If one call is incomplete, none of them may run."""
        return self._assemble([], stop)

    def _assemble(self, calls: list[ToolCall], stop: Stop) -> AssistantMessage:
        blocks: list[Block] = []
        waiting = list(calls)
        for item in self._items:
            if item.type == _CALL and waiting:
                blocks.append(waiting.pop(0))
            blocks += _blocks(item)
        counted = self._end.usage.usage if self._end and self._end.usage else None
        usage = counted and priced(counted, self._route)
        return AssistantMessage(tuple(blocks), stop, usage, WIRE, self._route.info.name)


def _blocks(item: ResponsesItem) -> Iterator[Block]:
    text = well_formed(item.text)
    if item.type == "reasoning" and item.encrypted_content:
        sealed = {"type": item.type, "id": item.id, "summary": item.summary or []}
        sealed["encrypted_content"] = item.encrypted_content
        yield Thinking(text, {"item": json.loads(to_json(sealed))})
    elif item.type == "reasoning" and text.strip():
        yield Thinking(text)
    elif item.type == "message" and text.strip():
        if item.phase:  # it must go back with the text, which has no room for it
            yield Thinking("", {"phase": item.phase})
        yield Text(text)
