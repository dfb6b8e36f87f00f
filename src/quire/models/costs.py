"""The cost of a request, with an estimate of whatever the server did not count."""

import string

from msgspec.structs import replace

from quire.core.messages import Block, Image, ToolCall, Usage
from quire.core.model import Request
from quire.core.records import MAX_COUNT, to_json
from quire.models.route import Route

_BYTES_PER_TOKEN = 4
_PER_MESSAGE = 8
_PER_IMAGE = 1_600
_DIGITS = string.digits.encode()


def priced_usage(
    reported: Usage | None, route: Route, request: Request, output: float, is_whole: bool
) -> Usage | None:
    """Return the usage with its cost, which stays unknown for a model with no prices.

    `output` is the estimate of the reply's tokens. Unless the reply `is_whole`, the server's count
    of them may be an early one. Absurd counts are taken as missing.
    """
    usage = reported or Usage()
    counts = usage.input, usage.output, usage.cache_read, usage.cache_write, usage.reasoning
    if not all(0 <= count <= MAX_COUNT for count in counts):
        usage = Usage()
    if route.pricing is None or usage.cost_usd:
        return reported and usage
    if not usage.prompt:
        usage = replace(usage, input=_request_tokens(request), cost_usd=None, estimated=True)
    if not is_whole or (output and not usage.output):
        tokens = max(usage.output, round(output), int(output > 0))
        usage = replace(usage, output=tokens, cost_usd=None, estimated=True)
    if usage.cost_usd is not None:
        return usage
    prices = route.pricing_for(usage.prompt)
    assert prices
    read = prices.input if prices.cache_read is None else prices.cache_read
    write = prices.input if prices.cache_write is None else prices.cache_write
    cached = usage.cache_read * read + usage.cache_write * write
    total = usage.input * prices.input + cached + usage.output * prices.output
    return replace(usage, cost_usd=total / 1e6)


def estimate_tokens(data: bytes) -> float:
    """Estimate the tokens of UTF-8 text. Each digit is one, as in many tokenizers."""
    others = len(data.translate(None, _DIGITS))
    return len(data) - others + others / _BYTES_PER_TOKEN


def block_tokens(block: Block) -> float:
    """Estimate the tokens of one block of a message."""
    if isinstance(block, Image):
        return _PER_IMAGE
    if isinstance(block, ToolCall):
        return estimate_tokens(to_json([block.name, block.arguments]))
    return estimate_tokens(block.text.encode(errors="replace"))


def _request_tokens(request: Request) -> int:
    messages = sum(_PER_MESSAGE + sum(map(block_tokens, m.content)) for m in request.messages)
    return round(estimate_tokens(to_json(request.prompt)) + messages)
