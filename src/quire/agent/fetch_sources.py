"""Finding what a session may fetch unasked, from its ledger."""

from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace

from quire.agent.journal import Journal
from quire.core.effects import Fetches
from quire.core.fetch_scope import FetchScope
from quire.core.messages import WORKER_RESULT, Text, UserMessage
from quire.ledger.entries import MessageEntry, ToolReturned


class FetchSources:
    """A fold over the user's messages and the fetched pages, which is advanced only when asked.

    A worker's messages may be a model's, so it starts from the scope that it has `inherited`.
    """

    def __init__(self, journal: Journal, inherited: FetchScope | None) -> None:
        self._journal = journal
        self._is_worker = inherited is not None
        self._found = inherited or FetchScope()
        self._leaf: str | None = None

    def scope(self) -> FetchScope:
        if self._journal.view.autonomy == "full-auto":
            return replace(self._found, is_open=True)
        ledger = self._journal.ledger
        for entry in takewhile(lambda each: each.id != self._leaf, ledger.branch_back()):
            match entry:
                case MessageEntry(message=UserMessage(origin="user" | "steer") as message):
                    self._add_message(message)
                case ToolReturned(effects=[Fetches(is_given=True)]):
                    # Another page could repeat a URL that the model had put in its request.
                    self._found = self._found.with_links(_whole_text(entry))
        self._leaf = ledger.leaf
        return self._found

    def _add_message(self, message: UserMessage) -> None:
        """Take hosts from what was typed, which comes last, and only links from attached files."""
        if not (self._is_worker or message.text.startswith(WORKER_RESULT)):
            typed = "".join(each.text for each in message.content[-1:] if isinstance(each, Text))
            self._found = self._found.with_links(message.text).with_message(typed)


def _whole_text(entry: ToolReturned) -> str:
    if path := entry.details.get("observation", {}).get("offloadPath"):
        with suppress(OSError):
            return Path(path).read_text("utf-8", "replace")
    return entry.message.text
