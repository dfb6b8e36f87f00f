"""Detection of a server that ran out of context window and did not say so."""

from quire.context.tokens import block_tokens
from quire.context.working_set import WorkingSet
from quire.core.errors import ContextOverflowError
from quire.core.messages import AssistantMessage, Image, Thinking, Usage

_MIN_COUNT = 2_000  # no server cuts a request shorter than this
_SLACK = 4  # servers differ on whether the last tokens count


class OverflowDetector:
    """Detector of silent overflow, which compares the server's counts with the requests sent.

    A low prompt count may mean that the prompt was cut, or that the server leaves out what it had
    cached. Sending the request again tells them apart: only a cut gives the same count.
    """

    def __init__(self) -> None:
        self._low_count: int | None = None
        self._server_cuts: bool | None = None

    def detect(
        self, view: WorkingSet, reply: AssistantMessage, max_tokens: int
    ) -> ContextOverflowError | None:
        """Return an error if the request that `view` has just made seems to have overflowed."""
        usage = reply.usage if reply.usage and not reply.usage.estimated else Usage()
        if self._low_count is not None:
            self._server_cuts = usage.prompt > self._low_count / 2
            self._low_count = None
        size = usage.prompt + usage.output
        if size < _MIN_COUNT:
            return None
        ran_out = reply.stop in ("length", "callCut") and usage.output < 0.9 * max_tokens
        # Windows and servers' own output caps are both round numbers. Which one is this?
        if ran_out and _is_round(size) and not (usage.output > _SLACK and _is_round(usage.output)):
            return ContextOverflowError(
                "The reply ran out of window.", size, usage.prompt, evidence="counts"
            )
        if usage.prompt < _MIN_COUNT or self._server_cuts is False:
            return None
        if not _is_too_low(usage.prompt, view):
            return None
        message = f"The server read only {usage.prompt:,} tokens of the request."
        if self._server_cuts is None:
            self._low_count = usage.prompt
            return ContextOverflowError(message, evidence="unconfirmed")
        return ContextOverflowError(
            message, max(usage.prompt, view.meter.anchor or 0), evidence="counts"
        )


def _is_too_low(count: int, view: WorkingSet) -> bool:
    """Tell whether a prompt count is too low for the request that was sent.

    A prompt that only grows cannot be counted smaller, unless a template drops reasoning. A small
    image may count for next to nothing.
    """
    meter = view.meter
    has_grown = meter.anchor is None or count > meter.anchor + meter.uncounted / 10
    min_share = 0.4 if has_grown else 0.75
    if count >= min_share * meter.estimate:
        return False
    uncertain = (
        b for u in view.units for b in u.message.content if isinstance(b, Thinking | Image)
    )
    return count < min_share * (meter.estimate - sum(map(block_tokens, uncertain)))


def _is_round(tokens: int) -> bool:
    return any((tokens + _SLACK) % unit <= 2 * _SLACK for unit in (256, 1_000))
