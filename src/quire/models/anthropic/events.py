"""The parts of a stream's events that Quire reads. Servers differ, so all are optional."""

from typing import Any

from msgspec import Struct


class OutputDetails(Struct, frozen=True):
    thinking_tokens: int | None = None


class MessagesUsage(Struct, frozen=True):
    """Running totals. `input_tokens` leaves out what was read from or written to the cache."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: OutputDetails | None = None


class MessagesPart(Struct, frozen=True):
    """The start of a block or of the message, or a change to either."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    stop_reason: str | None = None
    usage: MessagesUsage | None = None


class MessagesEvent(Struct, frozen=True):
    type: str
    index: int = 0
    message: MessagesPart | None = None
    content_block: MessagesPart | None = None
    delta: MessagesPart | None = None
    usage: MessagesUsage | None = None
