"""Printing in full a tool call or reasoning that the transcript showed folded."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from quire.chat.ledger_events import events_from_ledger
from quire.core.events import ToolEnded
from quire.core.messages import AssistantMessage, Thinking
from quire.core.screen import PickerRow
from quire.ledger.entries import Said
from quire.ledger.reader import LedgerReader
from quire.storage.spilling import SpillingDict
from quire.tui.dialogs import Dialogs
from quire.tui.rows import CallRow
from quire.tui.transcript import Transcript


class Expander:
    """The actions that unfold from the ledger. Each further press goes one item further back."""

    def __init__(
        self, transcript: Transcript, dialogs: Dialogs, ledger: Callable[[], LedgerReader]
    ) -> None:
        self._dialogs = dialogs
        self._transcript = transcript
        self._ledger = ledger
        self._shown: set[str] = set()

    def expand_last_call(self) -> None:
        if entry := self._next_entry(self._transcript.rows, "tool call"):
            self._expand_call(entry)

    def expand_last_thought(self) -> None:
        if entry := self._next_entry(self._transcript.thoughts, "reasoning"):
            (reply,) = self._ledger().entries([entry])
            blocks = reply.message.content if isinstance(reply, Said) else ()
            text = "".join(block.text for block in blocks if isinstance(block, Thinking))
            self._transcript.show_thought(text, unfolded=True)

    def toggle_calls(self) -> None:
        self._transcript.unfolds_tools = not self._transcript.unfolds_tools
        self._announce("Tool calls are", self._transcript.unfolds_tools)

    def toggle_thoughts(self) -> None:
        self._transcript.unfolds_thinking = not self._transcript.unfolds_thinking
        self._announce("Reasoning is", self._transcript.unfolds_thinking)

    async def pick_call(self) -> None:
        choices = [self._picker_row(row) for _, row in self._transcript.rows.newest_first()]
        if not choices:
            self._transcript.notice("info", "There is no tool call yet.")
        elif entry := await self._dialogs.ask("picker", "Unfold", choices):
            self._expand_call(entry)

    def _announce(self, subject: str, is_expanded: bool) -> None:
        state = "unfolded" if is_expanded else "folded"
        self._transcript.notice("info", f"{subject} {state} from here on.")

    def _picker_row(self, row: CallRow) -> PickerRow[str]:
        reason = self._transcript.eviction_reason(row.entry)
        note = f"evicted · {reason}" if reason else row.result
        return PickerRow(row.entry, f"{row.tool} {row.target}", note)

    def _next_entry(self, entries: SpillingDict[str, Any], what: str) -> str | None:
        """Return the newest entry not yet unfolded. If there is none, say so and start over."""
        entry = next((each for each, _ in entries.newest_first() if each not in self._shown), None)
        if entry is None:
            self._shown.difference_update(entries)
            earlier = "earlier " if entries else ""
            self._transcript.notice("info", f"There is no {earlier}{what} to unfold.")
        else:
            self._shown.add(entry)
        return entry

    def _expand_call(self, entry: str) -> None:
        ledger = self._ledger()
        # The call's arguments are in the reply before its result.
        earlier = ledger.branch_back(entry)
        since = [each.id for each in takewhile(lambda each: not _is_reply(each), earlier)]
        reply = ledger.places[since[-1]].parent
        *_, event = events_from_ledger(ledger.entries([*filter(None, [reply]), entry]))
        assert isinstance(event, ToolEnded)
        self._transcript.show_call(event, unfolded=True)


def _is_reply(entry: object) -> bool:
    return isinstance(entry, Said) and isinstance(entry.message, AssistantMessage)
