"""What every wire uses to encode messages for a server and to decode its reply."""

import base64
import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from quire.core.errors import ContextOverflowError, ModelError
from quire.core.events import Delta
from quire.core.messages import AssistantMessage, Block, Image, Message, StopReason, ToolCall, Usage
from quire.core.records import new_id, to_json
from quire.models.costs import estimate_tokens
from quire.models.route import Route

IMAGE_OMITTED = "[An image is left out here.]"
LENIENT_JSON = json.JSONDecoder(strict=False)
"""A decoder that, unlike msgspec, accepts control characters and half of a surrogate pair."""

Json = dict[str, Any]
WireEvent = TypeVar("WireEvent")


class ReplyBuilder(ABC, Generic[WireEvent]):
    """Base of the classes that assemble one reply from the events of its stream."""

    def __init__(self, route: Route, wire: str, emit: Callable[[Delta], None]) -> None:
        self.has_events = False
        self.has_begun = False
        """The model has produced something, so a silence is now a stall."""
        self.has_ended = False
        """The protocol's last event has come, and only the end of the body is left to read."""
        self.streamed_tokens = 0.0
        """An estimate of the output so far, with the calls that are not yet whole."""
        self._route = route
        self._target = route.info.target
        self._wire = wire
        self._emit = emit

    @property
    @abstractmethod
    def is_finished(self) -> bool:
        """Whether the server has said why the reply stopped."""

    @property
    @abstractmethod
    def usage(self) -> Usage | None:
        """What the server has counted so far."""

    @abstractmethod
    def add(self, event: WireEvent, /) -> None:
        """Take the next event, and emit the text that it adds."""

    @abstractmethod
    def message(self) -> AssistantMessage:
        """Return the reply, or raise `ModelError` if the server never finished it."""

    @abstractmethod
    def assemble(self, stop: StopReason, calls: Sequence[ToolCall] = ()) -> AssistantMessage:
        """Return what was said, with these calls. If one call is incomplete, pass none."""

    def _count_output(self, text: str) -> None:
        self.streamed_tokens += estimate_tokens(text.encode(errors="replace"))

    def _message(self, blocks: Iterable[Block], stop: StopReason) -> AssistantMessage:
        return AssistantMessage(tuple(blocks), stop, self.usage, self._wire, self._route.info.name)

    def _empty_error(self) -> ModelError:
        """Return the error for a reply with no events, which is LM Studio's sign of an overflow."""
        message = f"The reply from `{self._target}` was empty."
        return ContextOverflowError(message, evidence="silence")

    def _unfinished_error(self) -> ModelError:
        return ModelError(f"The reply from `{self._target}` broke off unfinished.", transient=True)

    def _filtered_error(self) -> ModelError:
        return ModelError(
            f"The content filter of `{self._target}` stopped the reply. Reword the task."
        )


def parse_calls(written: Iterable[tuple[str | None, str | None, str]]) -> list[ToolCall] | None:
    """Make a call of each id, name and JSON text, or return None if any of them is incomplete."""
    calls: list[ToolCall] = []
    for call_id, name, text in written:
        if not name or (arguments := parse_arguments(text)) is None:
            return None
        taken = [call.id for call in calls]
        calls.append(ToolCall(unique_call_id(call_id, taken), name, arguments))
    return calls


def parse_arguments(text: str) -> dict[str, Any] | None:
    """Return a call's arguments, or None unless they are one whole JSON object."""
    try:
        return as_arguments(LENIENT_JSON.decode(text.strip() or "{}"))
    except (ValueError, RecursionError):
        return None


def as_arguments(value: object) -> dict[str, Any]:
    """Return decoded JSON as a call's arguments, or raise `ValueError` if it is no object."""
    if isinstance(value, str):  # encoded twice
        value = LENIENT_JSON.decode(value)
    if not isinstance(value, dict):
        raise ValueError("not an object")
    # What is sent back later must equal what the ledger will hold.
    arguments: dict[str, Any] = LENIENT_JSON.decode(to_json(value).decode())
    return arguments


def unique_call_id(given: str | None, taken: Collection[str]) -> str:
    """Return an id that no other call of the reply has. A new one suits every server."""
    return given if given and given not in taken else new_id(9)


def encode_images(
    text: str, messages: Iterable[Message], blobs: Path, vision: bool
) -> tuple[str, list[tuple[str, str]]]:
    """Return the text, and each image as media type and base64. The text tells of any left out."""
    images = [block for m in messages for block in m.content if isinstance(block, Image)]
    read = ((image.media_type, read_image(image, blobs)) for image in images if vision)
    pictures = [(media_type, data) for media_type, data in read if data is not None]
    return text + f"\n\n{IMAGE_OMITTED}" * (len(images) - len(pictures)), pictures


def read_image(image: Image, blobs: Path) -> str | None:
    """Return an image as base64, or None if its blob is gone."""
    path = blobs / image.blob
    return base64.b64encode(path.read_bytes()).decode() if path.exists() else None


def short_id(given: str) -> str:
    """Return nine letters or digits, always the same for one id, so that its result matches."""
    if re.fullmatch("[A-Za-z0-9]{9}", given):
        return given
    digest = hashlib.sha256(given.encode(errors="replace")).digest()
    return base64.b32encode(digest).decode()[:9]
