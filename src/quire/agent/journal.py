"""The one way that anything enters a session: to the ledger, then the fold, then listeners."""

from typing import TypeVar

from quire.context.cache import cache_verdict
from quire.context.working_set import WorkingSet, interrupted
from quire.core.events import Listener, MessageAdded, ToolEnded
from quire.core.messages import AssistantMessage, ToolCall, Usage, UserMessage
from quire.ledger.entries import (
    Entry,
    Known,
    Protected,
    Said,
    ToolReturned,
    WorkerRan,
    usage_in,
)
from quire.ledger.writer import Ledger

_E = TypeVar("_E", bound=Known)


class Journal:
    """Keeps a ledger and the view of its active branch in step."""

    def __init__(self, ledger: Ledger, emit: Listener) -> None:
        self.ledger = ledger
        self.emit = emit
        self.view, self.spent = WorkingSet(ledger.header.cwd), Usage()
        """`spent` is over every branch, and includes the workers'."""
        lineage = ledger.lineage()
        for entry in ledger.entries(lineage):
            self._advance(entry)
        for entry in ledger.entries(set(ledger.places).difference(lineage)):
            self._count(entry)
        self.view.stay_small()

    def record(self, entry: _E) -> _E:
        saved = self.ledger.append(entry)
        self._advance(saved)
        return saved

    def protect(self, entry: Protected) -> None:
        """Record a protection so that it survives a loss of power."""
        self.record(entry)
        self.ledger.sync()

    def say(self, message: UserMessage | AssistantMessage) -> None:
        usage = message.usage if isinstance(message, AssistantMessage) else None
        entry = self.record(Said(message, cache_verdict(self.view, usage) if usage else None))
        self.emit(MessageAdded(entry.id, message))

    def settle(self, call: ToolCall, result: ToolReturned) -> None:
        entry = self.record(result)
        self.emit(
            ToolEnded(
                entry.id, call, entry.message, entry.outcome, entry.duration_ms, entry.details
            )
        )

    def settle_interrupted(self) -> None:
        """Record a result for each call that a cancellation or a crash left without one."""
        for call in self.view.unanswered:
            self.settle(call, ToolReturned(interrupted(call), "interrupted"))

    def branch_from(self, entry_id: str) -> None:
        self.ledger.branch_from(entry_id)
        self.view = WorkingSet(self.view.root, self.ledger.branch())
        self.view.stay_small()

    def _advance(self, entry: Entry) -> None:
        self.view.advance(entry)
        self._count(entry)

    def _count(self, entry: Entry) -> None:
        if usage := entry.usage if isinstance(entry, WorkerRan) else usage_in(entry):
            self.spent += usage
