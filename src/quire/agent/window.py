"""Keeping each request inside the model's window."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from quire.agent.budget import SessionBudget
from quire.agent.config import TurnConfig
from quire.agent.journal import Journal
from quire.context.overflow import OverflowDetector
from quire.context.tokens import WindowLimits, prompt_tokens
from quire.core.errors import ContextOverflowError, QuireError
from quire.core.events import Notice
from quire.core.messages import AssistantMessage
from quire.ledger.entries import SummaryTrigger

if TYPE_CHECKING:
    from quire.agent.compactor import Compactor

_LEAST_OUTPUT = 256
_SHRINK = 0.8
_SMALLEST_WINDOW = 4_096
_FIRST_RETRIAL = 8  # steps


class NoRoomError(QuireError):
    """A request does not fit, and nothing more can be taken out of it."""


class ContextWindow:
    """The size that a request may have, corrected by what the server's refusals show."""

    def __init__(
        self,
        config: TurnConfig,
        journal: Journal,
        blobs: Path,
        pinned_notes: Callable[[], list[str]],
    ) -> None:
        model = config.model
        self.size = model.info.window
        """The configured window, or a smaller one that the server has shown it to be."""
        self._max_output = model.info.max_output
        self._lowered_at = 0
        """The size of the request for which `_max_output` was last lowered."""
        self._model = model
        self._journal = journal
        self._settings = config.settings
        self._blobs = blobs
        self._pinned_notes = pinned_notes
        self._detector = OverflowDetector()
        self._stated_size = self.size
        self._steps_to_retrial = 0
        self._retrial_interval = _FIRST_RETRIAL

    def learn_from(self, earlier: "ContextWindow") -> None:
        """Keep what the server has shown, as long as the model is the same."""
        if earlier._model.info == self._model.info:
            self.size = earlier.size
            self._stated_size = earlier._stated_size
            self._max_output = earlier._max_output
            self._detector = earlier._detector
            self._lowered_at = earlier._lowered_at
            self._steps_to_retrial = earlier._steps_to_retrial
            self._retrial_interval = earlier._retrial_interval

    @property
    def max_tokens(self) -> int:
        """The next request's output cap. Servers refuse one that, with the input, is too large."""
        room = self.size - self._journal.view.tokens - self.size // 20
        return min(self._output_cap, max(_LEAST_OUTPUT, room))

    @property
    def _output_cap(self) -> int:
        """The model's cap, or one that a refusal has lowered until room is made."""
        has_room = self._journal.view.tokens < self._lowered_at
        return self._model.info.max_output if has_room else self._max_output

    async def make_room(
        self, budget: SessionBudget, trigger: SummaryTrigger = "auto", focus: str = ""
    ) -> bool:
        """Evict and summarise as far as needed, and tell whether anything changed."""
        settings, view = self._settings, self._journal.view
        limits = WindowLimits(
            self.size, settings.compaction.threshold, settings.context.working_set
        )
        if trigger == "auto" and not (settings.compaction.auto and view.tokens >= limits.trigger):
            return False
        return await self._compactor.make_room(limits, trigger, budget, focus)

    def check(self, reply: AssistantMessage, max_tokens: int) -> None:
        """Raise if a reply shows a silent overflow. In time, retry a size that was guessed."""
        if overflow := self._detector.detect(self._journal.view, reply, max_tokens):
            raise overflow
        self._max_output = self._output_cap
        self._steps_to_retrial -= 1
        if self._steps_to_retrial == 0:
            self.size = self._stated_size

    async def recover(self, overflow: ContextOverflowError, budget: SessionBudget) -> None:
        """Make the next request smaller than the one that overflowed, or say what does not fit."""
        view = self._journal.view
        if overflow.evidence == "unconfirmed":
            return  # the same request goes again
        if overflow.evidence == "silence" and view.tokens < _SMALLEST_WINDOW:
            raise overflow
        sent = self.max_tokens
        if overflow.tokens:
            view.meter.calibrate(overflow.tokens)
        size = min(self.size, overflow.window or self.size)
        needs_less_output = overflow.output_too_large and sent > _LEAST_OUTPUT
        if needs_less_output and size == self.size:
            self._max_output = max(_LEAST_OUTPUT, sent // 2)
            self._lowered_at = view.tokens
        elif not needs_less_output and view.tokens < _SHRINK * size:
            size = int(view.tokens * 0.9)  # by our figures it fitted, so they are wrong
        before = self.size
        self.size = size
        if not await self.make_room(budget, "overflow") and not needs_less_output:
            self.size = min(size, int(view.tokens * 0.9))
            if not await self.make_room(budget, "overflow"):
                self.size = before
                raise NoRoomError(f"{overflow} {self._what_is_left()}")
        if overflow.evidence == "silence":  # which a passing fault can cause too
            self._steps_to_retrial = self._retrial_interval
            self._retrial_interval *= 4
        else:
            self._stated_size = self.size
        if self.size < before:
            told = (
                f"The request overflowed, so the window is now taken as {self.size:,} tokens. "
                "Check capabilities.contextWindow for this target."
            )
            self._journal.emit(Notice("warning", told))

    def _what_is_left(self) -> str:
        view = self._journal.view
        words = sum(unit.tokens for unit in view.units if unit.is_from_user)
        return (
            f"Nothing more can be removed: the system text and tools take about "
            f"{prompt_tokens(view.prompt):,} tokens, and your messages {words:,}. "
            "Shorten the task, or load the model with a larger window."
        )

    @cached_property
    def _compactor(self) -> "Compactor":
        """The compactor, which with its policies is loaded only when first needed."""
        from quire.agent.compactor import Compactor

        return Compactor(
            self._model, self._journal, self._settings.retry, self._blobs, self._pinned_notes
        )
