"""A conversation from any provider, as blocks that the Messages API accepts."""

import base64
import hashlib
import re
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

from quire.core.messages import (
    AssistantMessage,
    Image,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
)
from quire.core.model import Request
from quire.core.records import Record, to_json
from quire.models.chat.wire import Json

THOUGHTS = ("thinking", "redacted_thinking")

Replays = Callable[[AssistantMessage, Json, bytes], bool]
"""Whether a reply's thinking goes back, given its opaque data and the digest of what precedes."""

_UNUSABLE = re.compile(r"[^a-zA-Z0-9_-]")
_GO_ON = {"type": "text", "text": "Go on."}


class RequestBlock(Record, frozen=True):
    """One block. `digest` stands for the whole request up to and including it."""

    role: str
    block: Json
    digest: bytes


class RequestBlocks:
    """The blocks of one request in order. None is empty, and the first and last are the user's."""

    def __init__(self, request: Request, vision: bool, replays: Replays) -> None:
        self.pieces: list[RequestBlock] = []
        self.digest = _chained(b"", request.prompt)
        self._blobs: Path | None = request.blobs if vision else None
        self._replays = replays
        self._ids: dict[str, str] = {}
        self._taken: set[str] = set()
        for message in request.messages:
            if isinstance(message, AssistantMessage):
                self._add_reply(message)
            elif isinstance(message, ToolMessage):
                self._add("user", self._result(message))
            else:
                self._add("user", *self._content(message))
        if self._last_role != "user":
            self._add("user", _GO_ON)

    @property
    def loop_lacks_thinking(self) -> bool:
        """Whether a tool loop is under way whose first reply does not open with thinking."""
        turns = self.messages(())
        first = None
        while turns[-1]["content"][0]["type"] == "tool_result":
            *turns, first, _ = turns
        return first is not None and first["content"][0]["type"] not in THOUGHTS

    def messages(self, marks: tuple[int, ...]) -> list[Json]:
        """Merge neighbours in one role, and put a cache breakpoint on each marked piece."""
        turns: list[Json] = []
        for at, piece in enumerate(self.pieces):
            if not turns or turns[-1]["role"] != piece.role:
                turns.append({"role": piece.role, "content": []})
            turns[-1]["content"].append(cached(piece.block) if at in marks else piece.block)
        return turns

    @property
    def _last_role(self) -> str | None:
        return self.pieces[-1].role if self.pieces else None

    def _add(self, role: str, *blocks: Json) -> None:
        for block in blocks:
            self.digest = _chained(self.digest, (role, block))
            self.pieces.append(RequestBlock(role, block, self.digest))

    def _add_reply(self, reply: AssistantMessage) -> None:
        blocks: list[Json] = []
        for block in reply.content:
            if isinstance(block, Thinking):
                # Thinking cannot follow another reply's words in a merged turn.
                opaque = block.opaque if self._last_role == "user" else None
                if opaque and self._replays(reply, opaque, self.digest):
                    blocks.append(_thought(block.text, opaque))
            elif isinstance(block, ToolCall):
                blocks.append(self._call(block))
            elif isinstance(block, Text) and block.text.strip():
                blocks.append(_text(block.text))
        while blocks and blocks[-1]["type"] in THOUGHTS:  # nor can it end a turn
            blocks.pop()
        if blocks and not self.pieces:
            self._add("user", _GO_ON)
        self._add("assistant", *blocks)

    def _call(self, call: ToolCall) -> Json:
        """Other providers use other characters in an id, and use one id in several replies."""
        usable = _usable(call.id)
        choices = (f"{usable}_{n}" if n else usable for n in count())
        self._ids[call.id] = chosen = next(each for each in choices if each not in self._taken)
        self._taken.add(chosen)
        return {
            "type": "tool_use",
            "id": chosen,
            "name": _usable(call.name),
            "input": call.arguments,
        }

    def _result(self, result: ToolMessage) -> Json:
        return {
            "type": "tool_result",
            "tool_use_id": self._ids[result.tool_call_id],
            "content": list(self._content(result)) or [_text("(no output)")],
            "is_error": result.is_error,
        }

    def _content(self, message: Message) -> Iterator[Json]:
        for block in message.content:
            if isinstance(block, Image):
                yield self._image(block)
            elif isinstance(block, Text) and block.text.strip():
                yield _text(block.text)

    def _image(self, image: Image) -> Json:
        if self._blobs is None or not (path := self._blobs / image.blob).exists():
            return _text("[An image is left out here.]")
        data = base64.b64encode(path.read_bytes()).decode()
        source = {"type": "base64", "media_type": image.media_type, "data": data}
        return {"type": "image", "source": source}


def cached(block: Json) -> Json:
    return block | {"cache_control": {"type": "ephemeral"}}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _thought(text: str, opaque: Json) -> Json:
    if opaque.get("redacted"):
        return {"type": "redacted_thinking", "data": opaque["signature"]}
    return {"type": "thinking", "thinking": text, "signature": opaque["signature"]}


def _usable(name: str) -> str:
    return _UNUSABLE.sub("_", name)[:56] or "_"


def _chained(digest: bytes, value: object) -> bytes:
    return hashlib.sha256(digest + to_json(value)).digest()[:12]
