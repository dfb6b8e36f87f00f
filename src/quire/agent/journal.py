"""The journal, by which everything enters a session: the ledger, the fold, then listeners."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeVar

from quire.context.working_set import WorkingSet, cache_verdict, interrupted_result
from quire.core.events import Event, Listener, MessageAdded, ToolEnded
from quire.core.messages import AssistantMessage, ToolCall, Usage, UserMessage
from quire.ledger.entries import (
    Entry,
    KnownEntry,
    MessageEntry,
    Protected,
    RootChanged,
    ToolReturned,
    WorkerRunEnded,
    usage_in,
)
from quire.ledger.writer import Ledger

_E = TypeVar("_E", bound=KnownEntry)


class Journal:
    """Appends to a ledger, and keeps `view`, the working set of its active branch, in step."""

    def __init__(self, ledger: Ledger, emit: Listener) -> None:
        self.ledger = ledger
        self.emit = emit
        self.on_limits_changed: Callable[[], None] = lambda: None
        """Called when the autonomy or the protections may have changed."""
        self.view = WorkingSet(ledger.header.cwd)
        self.spent = Usage()
        """The usage of every branch, the workers' included."""
        self._root: str | None = None
        self._new_places: Mapping[str, str] = {}
        self.resumed_at: str | None = None
        """The last entry that the active branch had when the session was opened."""
        lineage = ledger.lineage()
        for entry in ledger.entries(lineage):
            self._advance(entry)
            self.resumed_at = entry.id
        for entry in ledger.entries(set(ledger.locations).difference(lineage)):
            self._count(entry)
        self.view.enable_spilling()

    def record(self, entry: _E) -> _E:
        """Append an entry, and return it with its id."""
        saved = self.ledger.append(entry)
        self._advance(saved)
        return saved

    def protect(self, entry: Protected) -> None:
        """Record a protection so that it survives a loss of power."""
        self.record(entry)
        self.ledger.sync()
        self.on_limits_changed()

    def add_message(self, message: UserMessage | AssistantMessage) -> None:
        usage = message.usage if isinstance(message, AssistantMessage) else None
        cache = cache_verdict(self.view, usage) if usage and not usage.estimated else None
        entry = self.record(MessageEntry(message, cache))
        self.emit(MessageAdded(entry.id, message))

    def add_result(self, call: ToolCall, result: ToolReturned) -> None:
        entry = self.record(result)
        self.emit(
            ToolEnded(
                entry.id, call, entry.message, entry.outcome, entry.duration_ms, entry.details
            )
        )

    def close_interrupted_calls(self) -> None:
        """Record a result for each call that a cancellation or a crash left without one."""
        for call in self.view.unanswered:
            self.add_result(call, ToolReturned(interrupted_result(call), "interrupted"))

    def set_root(self, root: str, new_places: Mapping[str, str]) -> None:
        """Keep every branch at the project's present root.

        `new_places` says where an earlier root is now, if that is not the present one.
        """
        self._root = root
        self._new_places = new_places
        self._record_root()

    def branch_from(self, entry_id: str) -> None:
        self.ledger.branch_from(entry_id)
        self.view = WorkingSet(self.ledger.header.cwd, self.ledger.branch())
        self.view.enable_spilling()
        self._record_root()

    def _record_root(self) -> None:
        if self._root and self._root != self.view.root:
            self.record(RootChanged(self._root, self._new_places.get(self.view.root, self._root)))

    def _advance(self, entry: Entry) -> None:
        self.view.advance(entry)
        self._count(entry)

    def _count(self, entry: Entry) -> None:
        if usage := entry.usage if isinstance(entry, WorkerRunEnded) else usage_in(entry):
            self.spent += usage


class Broadcast:
    """A listener that passes each event on to others."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        def unsubscribe() -> None:
            with suppress(ValueError):
                self.listeners.remove(listener)

        self.listeners.append(listener)
        return unsubscribe

    def __call__(self, event: Event) -> None:
        for listener in tuple(self.listeners):
            listener(event)
