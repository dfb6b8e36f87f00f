"""The `History` that tools are given: recall, with its record in the ledger."""

from quire.agent.journal import Journal
from quire.context import recall
from quire.context.tokens import message_tokens
from quire.context.units import MARKER_REF
from quire.core.messages import Block, ToolCall, UserMessage
from quire.core.records import Record, to_json
from quire.core.tool import VisibleText
from quire.ledger.entries import Recalled


class LedgerHistory(Record, frozen=True):
    """The history as one call sees it or, with no `call_id`, as the user does."""

    journal: Journal
    call_id: str | None = None

    def recall(self, ref: str) -> tuple[Block, ...]:
        body = recall.recall(self.journal.view, self.journal.ledger, ref)
        tokens = message_tokens(UserMessage(body))
        self.journal.record(
            Recalled(ref, "tool" if self.call_id else "operator", tokens, self.call_id)
        )
        return body

    def find(self, path: str, query: str, most: int) -> list[str]:
        return recall.find_evicted(self.journal.view, self.journal.ledger, path, query, most)

    def lines_in_view(self, path: str) -> list[tuple[int, int]]:
        return recall.lines_in_view(self.journal.view, path)

    def visible_text(self, path: str) -> VisibleText:
        return recall.visible_text(self.journal.view, path)

    def copied_marker(self, call: ToolCall) -> str | None:
        """Return the ref of a marker of this session that stands in a call's arguments."""
        refs = MARKER_REF.findall(to_json(call.arguments).decode())
        return next((ref for ref in refs if ref in self.journal.view.absent), None)
