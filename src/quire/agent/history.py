"""The `History` that tools are given: recall, with its record in the ledger."""

import os
from datetime import UTC, datetime
from pathlib import Path

from quire.agent.journal import Journal
from quire.context import recall, visible
from quire.context.access import relative_path
from quire.context.tokens import message_tokens
from quire.context.units import MARKER_REF
from quire.context.working_set import WorkingSet
from quire.core.errors import ToolError
from quire.core.events import ResultRecalled
from quire.core.messages import Block, ToolCall, UserMessage
from quire.core.records import Record, timestamp, to_json
from quire.core.text import format_list
from quire.core.tool import VisibleText
from quire.ledger.entries import Recalled
from quire.ledger.reader import LedgerReader
from quire.workspace.files import fingerprint, open_regular


class LedgerHistory(Record, frozen=True):
    """The history as one call sees it or, with no `call_id`, as the user does."""

    journal: Journal
    call_id: str | None = None

    def recall(self, ref: str) -> tuple[Block, ...]:
        body = recall.recall(self.journal.view, self.journal.ledger, ref)
        tokens = message_tokens(UserMessage(body))
        event = ResultRecalled(ref, "tool" if self.call_id else "operator", tokens)
        self.journal.record(Recalled(ref, event.trigger, tokens, self.call_id))
        self.journal.emit(event)
        return body

    def change_warning(self, ref: str) -> str:
        return change_warning(self.journal.view, self.journal.ledger, ref)

    def find(self, path: str, query: str, most: int) -> list[str]:
        return recall.find_evicted(self.journal.view, self.journal.ledger, path, query, most)

    def lines_in_view(self, path: str) -> list[tuple[int, int]]:
        return visible.lines_in_view(self.journal.view, path)

    def visible_text(self, path: str) -> VisibleText:
        return visible.visible_text(self.journal.view, path)

    def copied_marker(self, call: ToolCall) -> str | None:
        """Return the ref of a marker of this session that stands in a call's arguments."""
        refs = MARKER_REF.findall(to_json(call.arguments).decode())
        return next((ref for ref in refs if ref in self.journal.view.absent), None)


def change_warning(view: WorkingSet, ledger: LedgerReader, ref: str) -> str:
    """Say which files behind a recalled message are no longer as it has them, if any."""
    changed = (each.path for each in recall.files_behind(view, ledger, ref) if _has_changed(each))
    names = [relative_path(view.root, path) for path in dict.fromkeys(changed)]
    verb = "has" if len(names) == 1 else "have"
    return f"{format_list(names, 5)} {verb} changed since this was recorded." if names else ""


def _has_changed(version: recall.RecalledFile) -> bool:
    try:
        with open_regular(Path(version.path)) as file:
            if version.fingerprint:
                return fingerprint(file) != version.fingerprint
            changed_at = datetime.fromtimestamp(os.fstat(file.fileno()).st_ctime, UTC)
            return timestamp(changed_at) > version.at
    except FileNotFoundError:
        return version.fingerprint is not None or version.was_shown
    except (OSError, ToolError):
        return False
