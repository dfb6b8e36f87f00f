"""Encoding a Messages request: its options, its blocks and its cache breakpoints."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import count
from typing import Self

from quire.core.messages import (
    EVICTED_PREFIX,
    TIMELINE_HEADING,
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
from quire.models.anthropic.reply import WIRE
from quire.models.encoding import IMAGE_OMITTED, Json, read_image
from quire.models.route import Route
from quire.models.tuning import Tuning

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

_THINKING_TYPES = ("thinking", "redacted_thinking")

ReplayCheck = Callable[[AssistantMessage, Json, bytes], bool]
"""Whether a reply's thinking goes back, given its opaque data and the digest of what precedes."""

_FORBIDDEN = re.compile(r"[^a-zA-Z0-9_-]")
_GO_ON = {"type": "text", "text": "Go on."}

_EVICTABLE_CHARACTERS = 800  # policies leave a smaller result alone, by default


class ModelTraits(Record, frozen=True):
    """What one generation of Claude accepts for thinking and sampling. Other models have none.

    `is_adaptive` takes an effort in place of a budget. `is_modern` also takes `xhigh`, hides its
    thinking unless asked and refuses sampling. `is_prefix_bound` accepts thinking only after an
    unchanged prefix.
    """

    is_claude: bool = False
    may_think: bool = True
    is_adaptive: bool = False
    is_modern: bool = False
    always_thinks: bool = False
    is_prefix_bound: bool = False

    @classmethod
    def of(cls, route: Route) -> Self:
        """Infer the traits from the name. On a cloud API, no version means the newest."""
        found = _VERSION.search(route.info.name.lower())
        if not found and not route.runtime.is_cloud:
            return cls()
        version = (int(found[1]), int(found[2] or 0)) if found else _NEWEST
        return cls(
            is_claude=True,
            may_think=version >= (3, 7),
            is_adaptive=version >= (4, 6),
            is_modern=version >= (4, 7),
            always_thinks=version >= (5, 0),
            is_prefix_bound=version >= (5, 1),
        )


def _thinking_options(route: Route, traits: ModelTraits, max_tokens: int) -> Json:
    """Return the options that turn thinking on, which are none if it is off or has no room."""
    level = route.thinking
    if not traits.may_think or (level in ("off", "default") and not traits.always_thinks):
        return {}
    if level == "default":
        return {"thinking": {"type": "adaptive", "display": "summarized"}}
    if traits.is_adaptive:
        nearest = {"off": "low", "minimal": "low", "xhigh": "xhigh" if traits.is_modern else "high"}
        shown = {"display": "summarized"} if traits.is_modern else {}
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


def _sampling_options(route: Route, traits: ModelTraits, thinks: bool) -> Json:
    """Return the sampling flags, without those that the model would refuse."""
    asked = route.sampling
    if not traits.is_claude:
        return dict(asked)
    if thinks or traits.is_modern:
        return {}
    chosen: Json = {"top_k": asked["top_k"]} if asked.get("top_k", 0) > 0 else {}
    if "temperature" in asked:
        chosen["temperature"] = min(asked["temperature"], 1)
    elif "top_p" in asked:
        chosen["top_p"] = asked["top_p"]
    return chosen


class RequestBlock(Record, frozen=True):
    """One content block. `digest` stands for the whole request up to and including it."""

    role: str
    block: Json
    digest: bytes


class RequestBlocks:
    """A conversation from any provider, as blocks that the Messages API accepts.

    No block is empty, and the first and the last are the user's.
    """

    def __init__(self, request: Request, vision: bool, should_replay: ReplayCheck) -> None:
        self.pieces: list[RequestBlock] = []
        self.digest = _chain_digest(b"", request.prompt)
        self._blobs = request.blobs
        self._vision = vision
        self._should_replay = should_replay
        self._ids: dict[str, str] = {}
        self._taken: set[str] = set()
        for message in request.messages:
            if isinstance(message, AssistantMessage):
                self._add_reply(message)
            elif isinstance(message, ToolMessage):
                self._add("user", self._encode_result(message))
            else:
                self._add("user", *self._encode_content(message))
        if self._last_role != "user":
            self._add("user", _GO_ON)

    @property
    def loop_lacks_thinking(self) -> bool:
        """Whether a tool loop is under way whose first reply does not open with thinking."""
        turns = self.messages(())
        first = None
        while turns[-1]["content"][0]["type"] == "tool_result":
            *turns, first, _ = turns
        return first is not None and first["content"][0]["type"] not in _THINKING_TYPES

    def messages(self, marks: tuple[int, ...]) -> list[Json]:
        """Merge neighbours in one role, and put a cache breakpoint on each marked piece."""
        turns: list[Json] = []
        for at, piece in enumerate(self.pieces):
            if not turns or turns[-1]["role"] != piece.role:
                turns.append({"role": piece.role, "content": []})
            turns[-1]["content"].append(_mark_cached(piece.block) if at in marks else piece.block)
        return turns

    @property
    def _last_role(self) -> str | None:
        return self.pieces[-1].role if self.pieces else None

    def _add(self, role: str, *blocks: Json) -> None:
        for block in blocks:
            self.digest = _chain_digest(self.digest, (role, block))
            self.pieces.append(RequestBlock(role, block, self.digest))

    def _add_reply(self, reply: AssistantMessage) -> None:
        blocks: list[Json] = []
        for block in reply.content:
            if isinstance(block, Thinking):
                # Thinking cannot follow another reply's words in a merged turn.
                opaque = block.opaque if self._last_role == "user" else None
                if opaque and self._should_replay(reply, opaque, self.digest):
                    blocks.append(_thinking_block(block.text, opaque))
            elif isinstance(block, ToolCall):
                blocks.append(self._encode_call(block))
            elif isinstance(block, Text) and block.text.strip():
                blocks.append(_text_block(block.text))
        while blocks and blocks[-1]["type"] in _THINKING_TYPES:  # nor can it end a turn
            blocks.pop()
        if blocks and not self.pieces:
            self._add("user", _GO_ON)
        self._add("assistant", *blocks)

    def _encode_call(self, call: ToolCall) -> Json:
        """Encode a call with a valid, unique id. Other providers' ids may be neither."""
        sanitized = _sanitize(call.id)
        choices = (f"{sanitized}_{n}" if n else sanitized for n in count())
        self._ids[call.id] = chosen = next(each for each in choices if each not in self._taken)
        self._taken.add(chosen)
        return {
            "type": "tool_use",
            "id": chosen,
            "name": _sanitize(call.name),
            "input": call.arguments,
        }

    def _encode_result(self, result: ToolMessage) -> Json:
        return {
            "type": "tool_result",
            "tool_use_id": self._ids[result.tool_call_id],
            "content": list(self._encode_content(result)) or [_text_block("(no output)")],
            "is_error": result.is_error,
        }

    def _encode_content(self, message: Message) -> Iterator[Json]:
        for block in message.content:
            if isinstance(block, Image):
                yield self._encode_image(block)
            elif isinstance(block, Text) and block.text.strip():
                yield _text_block(block.text)

    def _encode_image(self, image: Image) -> Json:
        if (data := read_image(image, self._blobs) if self._vision else None) is None:
            return _text_block(IMAGE_OMITTED)
        source = {"type": "base64", "media_type": image.media_type, "data": data}
        return {"type": "image", "source": source}


def _mark_cached(block: Json) -> Json:
    return block | {"cache_control": {"type": "ephemeral"}}


def _text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def _thinking_block(text: str, opaque: Json) -> Json:
    if opaque.get("redacted"):
        return {"type": "redacted_thinking", "data": opaque["signature"]}
    return {"type": "thinking", "thinking": text, "signature": opaque["signature"]}


def _sanitize(name: str) -> str:
    return _FORBIDDEN.sub("_", name)[:56] or "_"


def _chain_digest(digest: bytes, value: object) -> bytes:
    return hashlib.sha256(digest + to_json(value)).digest()[:12]


def _choose_breakpoints(
    pieces: Sequence[RequestBlock], written: Collection[bytes]
) -> tuple[int, ...]:
    """Choose at most three blocks to cache at. The fourth breakpoint is the fixed prompt's.

    The server writes an entry only at a breakpoint, and looks for one only 20 blocks back from
    each. `written` holds the digests of those that the last request chose. The furthest that is
    still intact is chosen again, so that it is found however much was added or evicted.
    """
    intact = [at for at, piece in enumerate(pieces) if piece.digest in written]
    known = intact[-1] if intact else _guess_previous_end(pieces)
    return tuple(sorted({_last_stable(pieces), known, len(pieces) - 1} - {-1}))


def _guess_previous_end(pieces: Sequence[RequestBlock]) -> int:
    """Guess where the last request ended, which another process may have sent."""
    ends = range(len(pieces) - 1)
    return max((at for at in ends if pieces[at].role == "user" != pieces[at + 1].role), default=-1)


def _last_stable(pieces: Sequence[RequestBlock]) -> int:
    """Find the last piece before anything that the next eviction is likely to take.

    That is past the newest marker or timeline, or else past the task and any summary.
    """
    start = max((at for at, piece in enumerate(pieces) if _is_eviction_marker(piece)), default=0)
    later = range(start + 1, len(pieces))
    return next((at for at in later if _is_evictable(pieces[at])), len(pieces)) - 1


def _is_eviction_marker(piece: RequestBlock) -> bool:
    parts = piece.block.get("content", ())
    texts = (part.get("text", "") for part in (piece.block, *parts))
    return any(text.startswith((EVICTED_PREFIX, TIMELINE_HEADING)) for text in texts)


def _is_evictable(piece: RequestBlock) -> bool:
    parts = piece.block.get("content", ())
    return piece.block["type"] in _THINKING_TYPES or any(
        "text" not in part or len(part["text"]) >= _EVICTABLE_CHARACTERS for part in parts
    )


class EncodedRequest(Record, frozen=True):
    """A body, with the digests of the whole conversation and of each cached prefix."""

    body: Json
    digest: bytes
    prefixes: frozenset[bytes]


class MessagesRequestWriter:
    """Encoder of requests for one route. It remembers what the server has cached and refused."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._traits = ModelTraits.of(route)
        self._cached_prefixes: frozenset[bytes] = frozenset()
        self._refused: set[str] = set()

    def options(self, request: Request, tuning: Tuning) -> Json:
        return self._options(request, tuning, self._encode_conversation(request)[0])

    def write(self, request: Request, tuning: Tuning) -> EncodedRequest:
        thinking, transcript = self._encode_conversation(request)
        marks = _choose_breakpoints(transcript.pieces, self._cached_prefixes)
        body: Json = {
            "model": self._route.info.name,
            "stream": True,
            "max_tokens": request.max_tokens,
            **self._options(request, tuning, thinking),
            "messages": transcript.messages(marks),
        }
        if request.prompt.system.strip():  # its breakpoint covers the tools too
            body["system"] = [_mark_cached({"type": "text", "text": request.prompt.system})]
        if request.prompt.tools:
            body["tools"] = list(map(self._encode_tool, request.prompt.tools))
        prefixes = frozenset(transcript.pieces[at].digest for at in marks)
        return EncodedRequest(body, transcript.digest, prefixes)

    def record_accepted(self, written: EncodedRequest) -> None:
        self._cached_prefixes = written.prefixes

    def withdraw_thinking(self, request: Request) -> bool:
        """Never again send the thinking in this request. Return whether any of it was new."""
        blocks = (block for message in request.messages for block in message.content)
        opaque = (block.opaque or {} for block in blocks if isinstance(block, Thinking))
        fresh = {each["signature"] for each in opaque if "signature" in each} - self._refused
        self._refused |= fresh
        return bool(fresh)

    def _options(self, request: Request, tuning: Tuning, thinking: Json) -> Json:
        options = thinking | _sampling_options(self._route, self._traits, thinks=bool(thinking))
        if not (thinking or self._traits.is_claude or self._route.thinking == "default"):
            options["thinking"] = {"type": "disabled"}  # such a model may think unless told not to
        if request.prompt.tools and not request.may_call:
            options["tool_choice"] = {"type": "none"}
        if request.schema:
            form = {"type": "json_schema", "schema": request.schema}
            options.setdefault("output_config", {})["format"] = form
        return tuning.drop_refused(options)

    def _encode_conversation(self, request: Request) -> tuple[Json, RequestBlocks]:
        traits = self._traits
        vision = self._route.info.vision
        thinking = _thinking_options(self._route, traits, request.max_tokens)
        if thinking or not traits.is_claude:
            transcript = RequestBlocks(request, vision, self._should_replay)
            # On a budget, Claude cannot start to think in the middle of a tool loop.
            if traits.is_adaptive or not traits.is_claude or not transcript.loop_lacks_thinking:
                return thinking, transcript
        return {}, RequestBlocks(request, vision, lambda *_: False)

    def _should_replay(self, reply: AssistantMessage, opaque: Json, digest: bytes) -> bool:
        return (
            (reply.wire, reply.model) == (WIRE, self._route.info.name)
            and reply.stop in ("stop", "toolUse")  # any other has lost some of its blocks
            and opaque["signature"] not in self._refused
            and (not self._traits.is_prefix_bound or opaque.get("after") == digest.hex())
        )

    def _encode_tool(self, tool: ToolSpec) -> Json:
        written: Json = {
            "name": tool.name,
            "description": tool.description,
            "input_schema": tool.parameters,
        }
        if self._route.runtime.is_cloud or self._traits.is_modern:
            # Otherwise a long argument is held back until it is whole, which looks like a stall.
            written["eager_input_streaming"] = True
        return written
