"""Encoding a Messages request: its options, its blocks and its cache breakpoints."""

import base64
import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Self

from quire.core.messages import (
    EVICTED,
    AssistantMessage,
    Image,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
)
from quire.core.model import Request, ToolSpec
from quire.core.records import Record, to_json
from quire.models.adapt.client import Tuning
from quire.models.anthropic.reply import NAME
from quire.models.encoding import Json
from quire.models.route import Route

# As in claude-opus-4-6, claude-3-7-sonnet-20250219 and anthropic/claude-sonnet-4.5.
_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d{1,2})(?:[-.](\d{1,2}))?(?!\d)")
_NEWEST = (99, 0)
_BUDGETS = {
    "minimal": 1_024,
    "low": 2_048,
    "medium": 8_192,
    "high": 16_384,
    "xhigh": 32_768,
    "max": 65_536,
}

THOUGHTS = ("thinking", "redacted_thinking")

Replays = Callable[[AssistantMessage, Json, bytes], bool]
"""Whether a reply's thinking goes back, given its opaque data and the digest of what precedes."""

_UNUSABLE = re.compile(r"[^a-zA-Z0-9_-]")
_GO_ON = {"type": "text", "text": "Go on."}

_EVICTABLE_CHARACTERS = 800  # policies leave a smaller result alone, by default


class ModelTraits(Record, frozen=True):
    """The rules that one model keeps. Any model but Claude keeps none of them.

    `adaptive` takes an effort for a budget. `modern` also takes `xhigh`, hides its thinking
    unless asked and refuses sampling. `bound` accepts thinking only after an unchanged prefix.
    """

    claude: bool = False
    may_think: bool = True
    adaptive: bool = False
    modern: bool = False
    always_thinks: bool = False
    bound: bool = False

    @classmethod
    def of(cls, route: Route) -> Self:
        """Judge by the name. On a cloud API, a name with no version is taken for the newest."""
        found = _VERSION.search(route.info.name.lower())
        if not found and not route.runtime.is_cloud:
            return cls()
        version = (int(found[1]), int(found[2] or 0)) if found else _NEWEST
        return cls(
            claude=True,
            may_think=version >= (3, 7),
            adaptive=version >= (4, 6),
            modern=version >= (4, 7),
            always_thinks=version >= (5, 0),
            bound=version >= (5, 1),
        )


def thinking_options(route: Route, traits: ModelTraits, max_tokens: int) -> Json:
    """Return the options that turn thinking on, which are none if it is off or has no room."""
    level = route.thinking
    if not traits.may_think or (level in ("off", "default") and not traits.always_thinks):
        return {}
    if level == "default":
        return {"thinking": {"type": "adaptive", "display": "summarized"}}
    if traits.adaptive:
        nearest = {"off": "low", "minimal": "low", "xhigh": "xhigh" if traits.modern else "high"}
        shown = {"display": "summarized"} if traits.modern else {}
        return {
            "thinking": {"type": "adaptive", **shown},
            "output_config": {"effort": nearest.get(level, level)},
        }
    # A change of budget costs the cache, so it falls by halves and not with each step's cap.
    budget = _BUDGETS[level]
    while budget > max_tokens * 3 // 4:
        budget //= 2
    if budget < _BUDGETS["minimal"]:
        return {}
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def sampling_options(route: Route, traits: ModelTraits, thinks: bool) -> Json:
    """Return the sampling flags, without those that the model would refuse."""
    asked = route.sampling
    if not traits.claude:
        return dict(asked)
    if thinks or traits.modern:
        return {}
    chosen: Json = {"top_k": asked["top_k"]} if asked.get("top_k", 0) > 0 else {}
    if "temperature" in asked:
        chosen["temperature"] = min(asked["temperature"], 1)
    elif "top_p" in asked:
        chosen["top_p"] = asked["top_p"]
    return chosen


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


def breakpoints(pieces: Sequence[RequestBlock], written: Collection[bytes]) -> tuple[int, ...]:
    """Choose at most three pieces; the fourth breakpoint is the fixed prompt's.

    `written` holds the digests of those that the last request chose. The furthest that is
    still intact is chosen again, so that it is found however much was added or evicted.
    """
    intact = [at for at, piece in enumerate(pieces) if piece.digest in written]
    known = intact[-1] if intact else _previous_tail(pieces)
    return tuple(sorted({_settled(pieces), known, len(pieces) - 1} - {-1}))


def _previous_tail(pieces: Sequence[RequestBlock]) -> int:
    """Guess where the last request ended, which another process may have sent."""
    ends = range(len(pieces) - 1)
    return max((at for at in ends if pieces[at].role == "user" != pieces[at + 1].role), default=-1)


def _settled(pieces: Sequence[RequestBlock]) -> int:
    """Find the last piece before anything that the next eviction is likely to take.

    That is past the newest marker, or else past the task and any summary.
    """
    start = max((at for at, piece in enumerate(pieces) if _is_marker(piece)), default=0)
    later = range(start + 1, len(pieces))
    return next((at for at in later if _is_evictable(pieces[at])), len(pieces)) - 1


def _is_marker(piece: RequestBlock) -> bool:
    parts = piece.block.get("content", ())
    return any(part.get("text", "").startswith(EVICTED) for part in parts)


def _is_evictable(piece: RequestBlock) -> bool:
    parts = piece.block.get("content", ())
    return piece.block["type"] in THOUGHTS or any(
        "text" not in part or len(part["text"]) >= _EVICTABLE_CHARACTERS for part in parts
    )


class EncodedRequest(Record, frozen=True):
    """A body, with the digests of the whole conversation and of each cached prefix."""

    body: Json
    digest: bytes
    prefixes: frozenset[bytes]


class MessagesRequestWriter:
    """Encodes requests for one route, and remembers what its server has cached and refused."""

    def __init__(self, route: Route) -> None:
        self._route, self._traits = route, ModelTraits.of(route)
        self._cached: frozenset[bytes] = frozenset()
        self._refused: set[str] = set()

    def options(self, request: Request, tuning: Tuning) -> Json:
        return self._options(request, tuning, self._conversation(request)[0])

    def write(self, request: Request, tuning: Tuning) -> EncodedRequest:
        thinking, transcript = self._conversation(request)
        marks = breakpoints(transcript.pieces, self._cached)
        body: Json = {
            "model": self._route.info.name,
            "stream": True,
            "max_tokens": request.max_tokens,
            **self._options(request, tuning, thinking),
            "messages": transcript.messages(marks),
        }
        if request.prompt.system.strip():  # its breakpoint covers the tools too
            body["system"] = [cached({"type": "text", "text": request.prompt.system})]
        if request.prompt.tools:
            body["tools"] = list(map(self._tool, request.prompt.tools))
        prefixes = frozenset(transcript.pieces[at].digest for at in marks)
        return EncodedRequest(body, transcript.digest, prefixes)

    def accepted(self, written: EncodedRequest) -> None:
        self._cached = written.prefixes

    def withdraw_thinking(self, request: Request) -> bool:
        """Never again send the thinking in this request. Tell whether that changes anything."""
        blocks = (block for message in request.messages for block in message.content)
        opaque = (block.opaque or {} for block in blocks if isinstance(block, Thinking))
        fresh = {each["signature"] for each in opaque if "signature" in each} - self._refused
        self._refused |= fresh
        return bool(fresh)

    def _options(self, request: Request, tuning: Tuning, thinking: Json) -> Json:
        options = thinking | sampling_options(self._route, self._traits, thinks=bool(thinking))
        if not (thinking or self._traits.claude or self._route.thinking == "default"):
            options["thinking"] = {"type": "disabled"}  # such a model may think unless told not to
        if request.prompt.tools and not request.may_call:
            options["tool_choice"] = {"type": "none"}
        if request.schema:
            form = {"type": "json_schema", "schema": request.schema}
            options.setdefault("output_config", {})["format"] = form
        return tuning.allowed(options)

    def _conversation(self, request: Request) -> tuple[Json, RequestBlocks]:
        traits, vision = self._traits, self._route.info.vision
        thinking = thinking_options(self._route, traits, request.max_tokens)
        if thinking or not traits.claude:
            transcript = RequestBlocks(request, vision, self._replays)
            # On a budget, Claude cannot start to think in the middle of a tool loop.
            if traits.adaptive or not traits.claude or not transcript.loop_lacks_thinking:
                return thinking, transcript
        return {}, RequestBlocks(request, vision, lambda *_: False)

    def _replays(self, reply: AssistantMessage, opaque: Json, digest: bytes) -> bool:
        return (
            (reply.wire, reply.model) == (NAME, self._route.info.name)
            and reply.stop in ("stop", "toolUse")  # any other has lost some of its blocks
            and opaque["signature"] not in self._refused
            and (not self._traits.bound or opaque.get("after") == digest.hex())
        )

    def _tool(self, tool: ToolSpec) -> Json:
        written: Json = {
            "name": tool.name,
            "description": tool.description,
            "input_schema": tool.parameters,
        }
        if self._route.runtime.is_cloud or self._traits.modern:
            # Otherwise a long argument is held back until it is whole, which looks like a stall.
            written["eager_input_streaming"] = True
        return written
