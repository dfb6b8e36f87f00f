"""What an item's sessions show."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise

from quire.core.errors import UsageError
from quire.core.messages import OWN_CALL, AssistantMessage
from quire.core.text import clip_line
from quire.evals.metrics import Metrics, under
from quire.evals.stream import key_of
from quire.ledger.entries import Entry, Said, Summarised, ToolReturned, TurnClosed, TurnOpened
from quire.ledger.reader import LedgerReader
from quire.ledger.store import WORKERS, SessionStore
from quire.settings.paths import Paths

_FACT = re.compile(r"\b(?=[\w-]*\d)[\w-]{6,}")


class ItemLedgers:
    """One that cannot be read counts as empty, so that its entries count as lost."""

    def __init__(self, paths: Paths) -> None:
        self._branches: list[list[Entry]] = []
        self._mains: list[list[Entry]] = []
        self._versions: set[int] = set()
        for path in reversed(SessionStore(paths.sessions).ledgers()):
            try:
                reader = LedgerReader(path)
            except UsageError:
                continue
            self._versions.add(reader.header.version)
            self._branches.append(branch := list(reader.branch()))
            if path.parent.parent.name != WORKERS:
                self._mains.append(branch)

    @property
    def runs(self) -> set[str]:
        return {e.run for branch in self._branches for e in branch if isinstance(e, TurnOpened)}

    @property
    def story(self) -> str:
        """The calls and the words of the newest session, or else of the newest worker."""
        branch = next(reversed(self._mains or self._branches), [])
        replies = [e.message for e in branch if _is_reply(e) and isinstance(e, Said)]
        calls = (c.summary for r in replies if isinstance(r, AssistantMessage) for c in r.calls)
        answer = replies[-1].text if replies else ""
        return clip_line("\n".join([*(f"> {call}" for call in calls), answer]), 12_000)

    def metrics(self, announced: Counter[str]) -> Metrics:
        said = (e for b in self._branches for e in b if isinstance(e, Said | ToolReturned))
        lost = (announced - Counter(key_of(entry.message) for entry in said)).total()
        found = under("ledger", lostEntries=lost if announced else None)
        if not self._branches:
            return found
        tally = sum(map(_tally, self._branches), Counter[str]())
        # A worker that was killed is never resumed, so its last call stays without a result.
        unmatched = sum(_tally(each)["unmatched"] for each in self._mains or self._branches)
        return {
            **found,
            **under("ledger", formatVersion=min(self._versions), sessionCount=len(self._mains)),
            **under("ledger", toolPairsUnmatched=unmatched),
            **under("ledger", assistantBetweenCallAndResult=tally["between"]),
            **under("tools", totalCalls=tally["calls"], failed=tally["error"]),
            **under("tools", blocked=tally["blocked"]),
            **under("runner", replies=tally["replies"]),
            **under("latency", modelMs=tally["ms"]),
            **(_continuity(self._mains[-1]) if self._mains else {}),
        }


def _is_reply(entry: Entry) -> bool:
    return isinstance(entry, Said) and isinstance(entry.message, AssistantMessage)


def _tally(branch: Sequence[Entry]) -> Counter[str]:
    tally, owed = Counter[str](), list[str]()
    for before, entry in pairwise(branch):
        if isinstance(entry, Said) and isinstance(reply := entry.message, AssistantMessage):
            waited = datetime.fromisoformat(entry.at) - datetime.fromisoformat(before.at)
            tally.update(between=bool(owed), calls=len(reply.calls), replies=1)
            tally["ms"] += max(0, round(waited.total_seconds() * 1000))
            owed += (call.id for call in reply.calls)
        elif isinstance(entry, ToolReturned):
            tally[entry.outcome] += 1
            if entry.message.tool_call_id in owed:
                owed.remove(entry.message.tool_call_id)
            elif not entry.message.tool_call_id.startswith(OWN_CALL):
                tally["unmatched"] += 1
    tally["unmatched"] += len(owed)
    return tally


def _continuity(branch: Sequence[Entry]) -> Metrics:
    """A fact is a long word with a digit in it, which the model was given and did not make up."""
    cuts = [at for at, entry in enumerate(branch) if isinstance(entry, Summarised)]
    if not cuts:
        return under("continuity", compactionSummaryPresent=False)
    summary, before, after = branch[cuts[-1]], branch[: cuts[-1]], branch[cuts[-1] :]
    assert isinstance(summary, Summarised)
    start = next((at for at, e in enumerate(before) if e.id == summary.first_kept), len(before))
    answers = [e.message.text for e in after if isinstance(e, Said) and _is_reply(e)]
    cut_away = _facts(before[:start]) - _facts([*before[start:], *after])
    return under(
        "continuity",
        compactionSummaryPresent=True,
        answeredFromPreCompaction=not cut_away.isdisjoint(_FACT.findall("".join(answers[-1:]))),
        turnsAfterCompaction=sum(isinstance(entry, TurnClosed) for entry in after),
    )


def _facts(entries: Sequence[Entry]) -> set[str]:
    given = (e for e in entries if isinstance(e, Said | ToolReturned) and not _is_reply(e))
    return {fact for entry in given for fact in _FACT.findall(entry.message.text)}
