"""What a run really read, wrote and ran: a fold over its entries."""

from collections import defaultdict
from pathlib import Path

from quire.core.effects import Reads, Writes
from quire.core.messages import AssistantMessage, ToolCall, Usage
from quire.core.records import now
from quire.ledger import entries
from quire.workspace.files import shown


class RunObserver:
    """Paths are resolved. `checks` has the latest result of each since the last write.

    A run that ends unverified keeps only its failures, since a command may have undone a pass.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.lines_read: defaultdict[Path, list[range]] = defaultdict(list)
        self.written: set[Path] = set()
        self.refused: set[Path] = set()
        self.checks: dict[str, bool] = {}
        self.tools: list[str] = []
        self.usage, self.words, self.context = Usage(), "", 0.0
        self.may_have_changed = False
        self.closed: entries.TurnClosed | None = None
        self._calls: dict[str, ToolCall] = {}
        self._on_trees: dict[tuple[str, str], tuple[bool, str]] = {}
        """By check and tree, the latest result and its time here, as a node's clock may differ."""
        self._window = 0

    def advance(self, entry: entries.Entry) -> None:
        self.usage += entries.usage_in(entry) or Usage()
        match entry:
            case entries.ModelSet():
                self._window = entry.model.window
            case entries.Said(message=AssistantMessage() as reply):
                self._calls, self.words = {c.id: c for c in reply.calls}, reply.text or self.words
                self.tools += (call.name for call in reply.calls)
                if reply.usage and self._window:
                    self.context = reply.usage.prompt / self._window
            case entries.ToolReturned():
                self._returned(entry)
            case entries.Snapshotted():
                self.may_have_changed = True
            case entries.Checked():
                self.checks[entry.check] = entry.passed
                if (tree := entry.tree) and (tree.before == tree.after or not entry.passed):
                    self._on_trees[entry.check, tree.after] = entry.passed, now()
            case entries.TurnClosed():
                self.closed = entry
                self.written.update(self.root / path for path in entry.changed)
                if entry.verification == "unvalidated_mutation":
                    self.checks = {name: False for name, ok in self.checks.items() if not ok}
                    self._on_trees = {on: got for on, got in self._on_trees.items() if not got[0]}

    def checks_of_trees(self, run_id: str) -> tuple[entries.WorkerCheck, ...]:
        """A pass speaks for a tree only if that stayed the same while the check ran."""
        return tuple(
            entries.WorkerCheck(run_id, check, passed, at, tree)
            for (check, tree), (passed, at) in self._on_trees.items()
        )

    def places_read(self, most: int) -> list[str]:
        spans = ((path, lines) for path, every in self.lines_read.items() for lines in every)
        return [f"{shown(self.root, p)}:{r.start}-{r.stop - 1}" for p, r in spans][-most:]

    def _returned(self, entry: entries.ToolReturned) -> None:
        paths = [Path(each.path) for each in entry.effects if isinstance(each, Writes)]
        if entry.outcome != "ok":
            self.refused.update(paths)
        elif paths:
            self.written.update(paths)
            self.checks.clear()
        elif (call := self._calls.get(entry.message.tool_call_id)) and call.name == "read":
            for each in (each for each in entry.effects if isinstance(each, Reads)):
                self.lines_read[Path(each.path)].append(_lines(call, entry))


def _lines(call: ToolCall, entry: entries.ToolReturned) -> range:
    seen = entry.details.get("observation", {})
    count, offset = seen.get("shownCount", 0), str(call.arguments.get("offset") or 1)
    first = int(offset) if offset.isdecimal() else 1
    if call.arguments.get("tail"):
        first = seen.get("totalCount", count) - count + 1
    return range(first, first + count)
