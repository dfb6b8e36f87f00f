"""Token accounting: estimates, the meter, and the limits of a window.

Sizes are estimated, since a tokenizer would have to be downloaded.
"""

from typing import assert_never

from msgspec import Struct

from quire.core.messages import Block, Image, Message, Text, Thinking, ToolCall
from quire.core.model import Prompt
from quire.core.records import Record, to_json
from quire.core.text import byte_length
from quire.settings.schema import WorkingSetSettings

BYTES_PER_TOKEN = 4
PER_MESSAGE = 16
_PER_IMAGE = 1_200
_PER_TOOL = 8  # the wrapping that a wire puts round a schema

_PLAUSIBLE_SCALE = (0.4, 5.0)


def text_tokens(text: str) -> int:
    return -(-byte_length(text) // BYTES_PER_TOKEN)


def message_tokens(message: Message) -> int:
    return PER_MESSAGE + sum(map(block_tokens, message.content))


def prompt_tokens(prompt: Prompt) -> int:
    return len(to_json(prompt)) // BYTES_PER_TOKEN + _PER_TOOL * len(prompt.tools)


def block_tokens(block: Block) -> int:
    match block:
        case Text() | Thinking():
            return text_tokens(block.text)
        case ToolCall():
            return (len(block.name) + len(to_json(block.arguments))) // BYTES_PER_TOKEN
        case Image():
            return _PER_IMAGE
        case _:
            assert_never(block)


class TokenMeter(Struct):
    """The size of the next request: the server's last count, plus an estimate of the rest.

    `scale` is the server's tokens for each estimated one. Tables of numbers can double it.
    """

    estimate: int = 0
    scale: float = 1.0
    anchor: int | None = None
    """The server's count of the last request, while that is still a prefix of the next."""
    _counted: int = 0

    @property
    def tokens(self) -> int:
        return round(self._counted * self.scale + self.uncounted * max(1.0, self.scale))

    @property
    def uncounted(self) -> int:
        """The estimate of what has been added since the count."""
        return self.estimate - self._counted

    def calibrate(self, tokens: int) -> None:
        """Record the server's count of the current request, unless it is implausible."""
        if (
            _PLAUSIBLE_SCALE[0] * self.estimate <= tokens <= _PLAUSIBLE_SCALE[1] * self.estimate
            and tokens
        ):
            self.anchor = tokens
            self.scale = tokens / self.estimate
            self._counted = self.estimate

    def invalidate(self) -> None:
        """Forget the server's count, since earlier bytes have changed. The scale is kept."""
        self.anchor = None
        self._counted = self.estimate


class WindowLimits(Record, frozen=True):
    """The thresholds and reserves of one context window, in tokens. Each scales with it."""

    window: int
    threshold: float
    settings: WorkingSetSettings

    @property
    def trigger(self) -> int:
        """The size at which compaction starts."""
        return min(int(self.window * self.threshold), self.ceiling)

    @property
    def target(self) -> int:
        """The size that an eviction aims for, which lies below the trigger."""
        return int(min(self.window * self.settings.target, self.trigger * 0.9))

    @property
    def ceiling(self) -> int:
        """The largest request that leaves room for a reply."""
        return self.window - min(4_096, self.window // 12)

    @property
    def reserve(self) -> int:
        """Room for asking for a summary and for writing it."""
        return min(16_384, self.window // 6)

    @property
    def recent(self) -> int:
        """How much of the end of the conversation a summary leaves as it is."""
        return min(20_000, self.window // 6)

    def scaled(self, scale: float) -> "WindowLimits":
        """Return these limits in estimated tokens, given the server's tokens for each."""
        return WindowLimits(int(self.window / scale), self.threshold, self.settings)
