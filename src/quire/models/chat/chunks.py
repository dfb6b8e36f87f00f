"""The parts of a streamed chunk that Quire reads. Servers may omit or null any of them."""

import json
from typing import Any

from msgspec import Struct

from quire.core.messages import Usage
from quire.core.records import MAX_COUNT


class Function(Struct):
    name: str | None = None
    arguments: Any = None


class CallDelta(Struct):
    index: int | None = None
    id: str | None = None
    function: Function | None = None
    extra_content: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return (self.function and self.function.name) or ""

    @property
    def text(self) -> str:
        """This piece of the arguments. Some servers give an object in place of its text."""
        arguments = self.function.arguments if self.function else None
        return (arguments or "") if isinstance(arguments, str | None) else json.dumps(arguments)


class ChoiceDelta(Struct):
    content: str | list[dict[str, Any]] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[CallDelta] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(str(part.get("text", "")) for part in self.content)
        return self.content or ""

    @property
    def reasoning_given(self) -> tuple[str, str] | None:
        """The field that holds reasoning, and its text. Mistral's is a part of the content."""
        for name in ("reasoning_content", "reasoning", "thinking"):
            if text := getattr(self, name):
                return name, text
        parts = self.content if isinstance(self.content, list) else ()
        text = "".join(_words(part.get("thinking")) for part in parts)
        return ("content", text) if text else None


def _words(value: Any) -> str:
    match value:
        case str(text) | {"text": str(text)}:
            return text
        case list(parts):
            return "".join(_words(part) for part in parts if not isinstance(part, list))
        case _:
            return ""


class ChunkChoice(Struct):
    delta: ChoiceDelta | None = None
    message: ChoiceDelta | None = None  # from a server that does not stream
    finish_reason: str | None = None


class TokenDetails(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class Costs(Struct):
    upstream_inference_cost: float | None = None


class ChatUsage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None
    cost: Any = None  # dollars at OpenRouter; other servers give the name to other things
    cost_details: Costs | None = None
    is_byok: bool | None = None

    @property
    def dollars(self) -> float | None:
        """With the user's own key at a provider, OpenRouter's `cost` is only its fee."""
        if not isinstance(self.cost, int | float) or not 0 <= self.cost < MAX_COUNT:
            return None
        upstream = self.is_byok and (self.cost_details or Costs()).upstream_inference_cost
        return float(self.cost + (upstream or 0))


class GroqExtras(Struct):
    usage: ChatUsage | None = None


class Timings(Struct):
    """llama.cpp's own figures. `cache_n` tokens came from its prefix cache."""

    cache_n: int | None = None


class Chunk(Struct):
    choices: list[ChunkChoice] | None = None
    usage: ChatUsage | None = None
    timings: Timings | None = None
    x_groq: GroqExtras | None = None

    @property
    def counts(self) -> ChatUsage | None:
        return self.usage or (self.x_groq.usage if self.x_groq else None)


def usage_of(counts: ChatUsage, timings: Timings) -> Usage | None:
    """Return the usage, or None if the server measured nothing."""
    prompt, output = counts.prompt_tokens or 0, counts.completion_tokens or 0
    if not prompt and not output:
        return None
    details = counts.prompt_tokens_details or TokenDetails()
    cached = timings.cache_n or details.cached_tokens or counts.prompt_cache_hit_tokens or 0
    read = min(prompt, cached)
    written = min(prompt - read, details.cache_write_tokens or 0)
    # Gemini bills for thinking, but counts it only in the total.
    unlisted = max(0, (counts.total_tokens or 0) - prompt - output) if prompt else 0
    reasoning = (counts.completion_tokens_details or TokenDetails()).reasoning_tokens or unlisted
    fresh = prompt - read - written
    return Usage(fresh, output + unlisted, read, written, reasoning, counts.dollars)
