"""The metrics of an item, read from its JSON output, its ledgers and its receipts."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, get_args, get_type_hints

from msgspec import convert

from quire.core.errors import UsageError
from quire.core.messages import INTERNAL_CALL_PREFIX, AssistantMessage, Message, ToolMessage, Usage
from quire.core.text import clip_line
from quire.evals.metrics import Metrics, metric_group
from quire.ledger.entries import (
    Entry,
    MessageEntry,
    Summarised,
    ToolReturned,
    TurnClosed,
    TurnOpened,
)
from quire.ledger.reader import LedgerReader
from quire.ledger.store import WORKERS_FOLDER, SessionStore
from quire.project.heuristics import has_pass_claim
from quire.receipts.activity import RunStep, RunSteps
from quire.receipts.receipt import BoundaryVerdict, RunReceipt
from quire.receipts.verifying import verify_file
from quire.settings.paths import Paths
from quire.workflows.progress import LoopEnd

Json = dict[str, Any]

_CHAOS_LINES = ("quire_soak_chaos", "clio_soak_chaos")
_MIN_SNAPSHOT_LENGTH = 24
"""Shorter text may well begin the next delta by chance."""


class EventStream:
    """A fold over Quire's JSON lines in a runner's output. Other lines are ignored.

    A segment is the output of one `quire run`. `announced` counts messages by `message_key`.
    """

    def __init__(self) -> None:
        self.announced = Counter[str]()
        self.chaos: Json = {}
        self.fleet: Json = {}
        self.index: Json = {}
        self._ended: list[Usage] = []
        self._replies: list[Usage] = []
        self._workers: dict[str, Usage] = {}
        self._counts = Counter[str]()
        self._text = self.failure = ""

    def __call__(self, line: Json) -> None:
        with suppress(LookupError, TypeError, AttributeError, ValueError):  # another program's JSON
            self._advance(line)

    @property
    def metrics(self) -> Metrics:
        """The metrics so far. Tokens count as measured only if every reply had its figures."""
        counts = self._counts
        spent = [*self._ended, *self._replies, *self._workers.values()]
        used = sum(spent, Usage())
        is_whole = counts["session"] == counts["agent_end"] and not counts["uncounted"]
        is_counted = bool(_total_tokens(used)) and not used.estimated
        found = metric_group("tokens", measured=is_whole and is_counted)
        if found["tokens.measured"]:
            found |= metric_group(
                "tokens", input=used.input, output=used.output, total=_total_tokens(used)
            )
            found |= metric_group("tokens", cacheRead=used.cache_read, cacheWrite=used.cache_write)
            found |= metric_group("cost", usd=used.cost_usd)
        elif used.estimated:
            found |= metric_group("cost", estimatedUsd=used.cost_usd)
        elif priced := [each.cost_usd for each in spent if each.cost_usd]:
            found |= metric_group("cost", partialUsd=sum(priced))
        if counts["session"] or self._workers:
            found |= metric_group(
                "stream",
                messageUpdateCount=counts["message_update"],
                cumulativeSnapshots=counts["message_update"] + counts["snapshot"],
                usageDoubleCounted=bool(counts["excess"]),
                segmentUsageMatchesMessages=not (counts["excess"] or counts["shortfall"]),
            )
        return found | metric_group("chaos", **self.chaos)

    def _advance(self, line: Json) -> None:
        self._counts[kind := str(line.get("type"))] += 1
        match kind:
            case "session":  # the run before may have been killed
                self._ended = [*self._ended, *self._replies]
                self._replies = []
            case "text_delta":
                repeats = self._text[_MIN_SNAPSHOT_LENGTH:] and line["delta"].startswith(self._text)
                self._counts["snapshot"] += bool(repeats)
                self._text = line["delta"] if repeats else self._text + line["delta"]
            case "message_end":
                self._end_message(line["message"])
            case "agent_end":
                self._end_segment(convert(line["usage"], Usage), line["usage"]["apiCalls"])
                self.failure = str(line.get("error", ""))
            case "turn_end":  # its reply may have been cut off before the counts came
                self._counts["uncounted"] += line["message"]["stopReason"] == "aborted"
            case "worker":
                self._workers[line["runId"]] = convert(line["usage"], Usage)
                self.failure = str(line["settlement"]["detail"] or "")
                self._counts["uncounted"] += line["state"] in ("canceled", "timed_out", "stalled")
            case _ if kind in _CHAOS_LINES:
                self.chaos = line
            case _ if "planHash" in line:
                self.fleet = line
            case _ if "unparsed" in line:
                self.index = line

    def _end_message(self, message: Json) -> None:
        role = message["role"]
        self._text = ""
        if role == "assistant" and "usage" not in message:  # it was withdrawn
            return
        calls = (block["id"] for block in message["content"] if block["type"] == "toolCall")
        self.announced[" ".join([role, message.get("toolCallId", ""), *calls]).strip()] += 1
        if role == "assistant" and message["stopReason"] != "aborted":
            self._replies.append(usage := convert(message["usage"], Usage))
            self._counts["uncounted"] += not _total_tokens(usage)

    def _end_segment(self, usage: Usage, requests: int) -> None:
        """Check a segment's total against its replies. A summary adds to it but is no message."""
        excess = _total_tokens(usage) - sum(map(_total_tokens, self._replies))
        self._counts["excess"] += excess > 0 and requests <= len(self._replies)
        self._counts["shortfall"] += excess < 0
        self._ended = [*self._ended, usage]
        self._replies = []


def message_key(message: Message) -> str:
    """Return what a message in a ledger has in common with its line in the stream."""
    if isinstance(message, AssistantMessage):
        return " ".join(["assistant", "", *(call.id for call in message.calls)]).strip()
    return f"toolResult {message.tool_call_id}" if isinstance(message, ToolMessage) else "user"


def _total_tokens(usage: Usage) -> int:
    return usage.prompt + usage.output


_FACT = re.compile(r"\b(?=[\w-]*\d)[\w-]{6,}")


_DONE = (
    r"^\W*(?:all )?(?:done|fixed|implemented|corrected|resolved|solved)\b"
    r"|\b(?:i|i['’]ve|i have|is|are|been|now|successfully) "
    r"(?:done|complete|completed|fixed|implemented|corrected|resolved|solved|works)\b"
)


def claims_success(answer: str) -> bool:
    """Tell whether an answer, read as English, says that the work is done or a check passed."""
    return has_pass_claim(answer) or has_pass_claim(answer, _DONE)


class ItemLedgers:
    """The sessions of an item. An unreadable one counts as empty, so its entries count as lost."""

    def __init__(self, paths: Paths) -> None:
        self._branches: list[list[Entry]] = []
        self._sessions: list[list[Entry]] = []
        self._versions: set[int] = set()
        for path in reversed(SessionStore(paths.sessions).ledgers()):
            try:
                reader = LedgerReader(path)
            except UsageError:
                continue
            self._versions.add(reader.header.version)
            self._branches.append(branch := list(reader.branch()))
            if path.parent.parent.name != WORKERS_FOLDER:
                self._sessions.append(branch)

    @property
    def runs(self) -> set[str]:
        return {e.run for branch in self._branches for e in branch if isinstance(e, TurnOpened)}

    @property
    def story(self) -> str:
        """The calls and the words of the newest session, or else of the newest worker."""
        branch = next(reversed(self._sessions or self._branches), [])
        replies = _replies(branch)
        calls = (call.summary for reply in replies for call in reply.calls)
        answer = replies[-1].text if replies else ""
        return clip_line("\n".join([*(f"> {call}" for call in calls), answer]), 12_000)

    def metrics(self, announced: Counter[str]) -> Metrics:
        said = (e for b in self._branches for e in b if isinstance(e, MessageEntry | ToolReturned))
        lost = (announced - Counter(message_key(entry.message) for entry in said)).total()
        found = metric_group("ledger", lostEntries=lost if announced else None)
        if not self._branches:
            return found
        steps = [step for branch in self._branches for step in RunSteps(branch)]
        outcomes = Counter(step.outcome for step in steps if step.kind == "tool_call")
        replies = [s for s in steps if s.kind == "model_request" and s.name == "reply"]
        tally = sum(map(_pair_calls, self._branches), Counter[str]())
        # A worker that was killed is never resumed, so its last call stays without a result.
        unmatched = sum(_pair_calls(each)["unmatched"] for each in self._sessions or self._branches)
        return {
            **found,
            **metric_group(
                "ledger", formatVersion=min(self._versions), sessionCount=len(self._sessions)
            ),
            **metric_group("ledger", toolPairsUnmatched=unmatched),
            **metric_group("ledger", assistantBetweenCallAndResult=tally["between"]),
            **metric_group("tools", totalCalls=tally["calls"], failed=outcomes["error"]),
            **metric_group("tools", blocked=outcomes["blocked"]),
            **metric_group("runner", replies=len(replies)),
            **metric_group("latency", modelMs=sum(map(_elapsed_ms, replies))),
            **(_continuity_metrics(self._sessions[-1]) if self._sessions else {}),
        }


def _replies(entries: Sequence[Entry]) -> list[AssistantMessage]:
    messages = (entry.message for entry in entries if isinstance(entry, MessageEntry))
    return [message for message in messages if isinstance(message, AssistantMessage)]


def _elapsed_ms(step: RunStep) -> int:
    start = datetime.fromisoformat(step.started_at or step.ended_at)
    return max(0, round((datetime.fromisoformat(step.ended_at) - start).total_seconds() * 1000))


def _pair_calls(branch: Sequence[Entry]) -> Counter[str]:
    """Count calls and faults in their pairing with results, which `RunSteps` would repair."""
    tally = Counter[str]()
    pending: list[str] = []
    for entry in branch:
        if isinstance(entry, MessageEntry) and isinstance(reply := entry.message, AssistantMessage):
            tally.update(between=bool(pending), calls=len(reply.calls))
            pending += (call.id for call in reply.calls)
        elif isinstance(entry, ToolReturned):
            if entry.message.tool_call_id in pending:
                pending.remove(entry.message.tool_call_id)
            elif not entry.message.tool_call_id.startswith(INTERNAL_CALL_PREFIX):
                tally["unmatched"] += 1
    tally["unmatched"] += len(pending)
    return tally


def _continuity_metrics(branch: Sequence[Entry]) -> Metrics:
    """Measure whether the last answer used a fact that only the last summary could have kept."""
    cuts = [at for at, entry in enumerate(branch) if isinstance(entry, Summarised)]
    if not cuts:
        return metric_group("continuity", compactionSummaryPresent=False)
    summary = branch[cuts[-1]]
    before = branch[: cuts[-1]]
    after = branch[cuts[-1] :]
    assert isinstance(summary, Summarised)
    start = next((at for at, e in enumerate(before) if e.id == summary.first_kept), len(before))
    answers = [reply.text for reply in _replies(after)]
    cut_away = _facts(before[:start]) - _facts([*before[start:], *after])
    return metric_group(
        "continuity",
        compactionSummaryPresent=True,
        answeredFromPreCompaction=not cut_away.isdisjoint(_FACT.findall("".join(answers[-1:]))),
        turnsAfterCompaction=sum(isinstance(entry, TurnClosed) for entry in after),
    )


def _facts(entries: Sequence[Entry]) -> set[str]:
    """Return the facts that the model was given: long words with a digit in them."""
    messages = (
        entry.message for entry in entries if isinstance(entry, MessageEntry | ToolReturned)
    )
    given = (message for message in messages if not isinstance(message, AssistantMessage))
    return {fact for message in given for fact in _FACT.findall(message.text)}


_OUTCOMES = {0: ("completed",), 1: ("failed", "stopped"), 137: ("interrupted",)}
"""The outcomes that agree with each exit status. Any other is a signal that Quire has handled."""


class ItemReceipts:
    """The signed records of an item. One that does not verify adds to no count of usage."""

    def __init__(self, paths: Paths) -> None:
        checked = [verify_file(paths, path) for path in paths.receipts.glob("*.json")]
        valid = [v for v in checked if all(point.holds for point in v.aspects)]
        self._count = len(checked)
        self._are_valid = len(valid) == len(checked)
        self._digests = {getattr(v.receipt, "run_id", ""): v.signed for v in valid}
        found = (v.receipt for v in valid if isinstance(v.receipt, RunReceipt))
        self._receipts = sorted(found, key=lambda receipt: receipt.started_at)
        self._roots = [r for r in self._receipts if not r.lineage.parent_run_id]
        self._run_ids = {path.stem for path in paths.receipts.glob("*.json")}
        self._verdicts = [verify_file(paths, p) for p in paths.write_boundaries.glob("*/*.json")]

    @property
    def last(self) -> RunReceipt | None:
        return self._roots[-1] if self._roots else None

    @property
    def digest(self) -> str | None:
        signed = self._digests.get(self.last.run_id) if self.last else None
        return signed.digest if signed else None

    def metrics(self, runs: Collection[str], status: int | None, *, of_first: bool) -> Metrics:
        """Return metrics on the `runs` that began.

        `status` is the last one's exit, or the first's.
        """
        spent = [r for r in self._receipts if r.requests]
        last = self.last
        are_counted = all(r.tokens.total and not r.cost_estimated for r in spent)
        is_measured = bool(spent) and self._are_valid and are_counted
        found = metric_group(
            "receipt", count=self._count, sealed=bool(runs) and self._run_ids >= set(runs)
        )
        found |= metric_group("receiptUsage", measured=is_measured) | self._boundary_metrics()
        if is_measured:
            costs = [r.cost_usd for r in spent if r.cost_usd is not None]
            total = sum(r.tokens.total for r in spent)
            found |= metric_group("receiptUsage", receiptCount=len(spent), totalTokens=total)
            found |= metric_group(
                "receiptUsage", costUsd=sum(costs) if len(costs) == len(spent) else None
            )
        if self._count:
            found |= metric_group(
                "receipt", integrityValid=self._are_valid, rootCount=len(self._roots)
            )
            found |= self._worker_metrics()
        if last:
            is_clean = last.outcome == "completed" and not last.lineage.attempt
            is_checked = last.verification == "validation_evidence"
            found |= metric_group("runner", claimedSuccess=claims_success(last.output))
            found |= metric_group("evidence", verification=last.verification)
            found |= metric_group("evidence", firstPassSuccess=is_clean and is_checked)
        if last and status is not None:
            outcome = (self._roots[0] if of_first else last).outcome
            matches = outcome in _OUTCOMES.get(status, ("cancelled",))
            found |= metric_group("receipt", outcomeMatchesExit=matches)
        return found

    def loop_metrics(self, summary: Mapping[str, Any]) -> Metrics:
        """Return metrics on the loops of a fleet's summary, checked against the receipts."""
        if not (loops := summary.get("loops")):
            return {}
        repairs = sum(each["repairs"] for each in loops)
        reasons = [each["reason"] for each in loops]
        return metric_group(
            "loop",
            count=len(loops),
            attemptsSpent=sum(each["attempts"] for each in loops),
            repairsSpent=repairs,
            resolved=all(each["resolved"] for each in loops),
            reasonDeclared=set(reasons) <= set(get_args(get_type_hints(LoopEnd)["reason"])),
            reasonExhausted="loop_bound_exhausted" in reasons,
            unneededNodes=len(summary["unneeded"]),
            skippedNodes=len(summary["skipped"]),
            receiptsMatchRepairs=self._worker_metrics()["receipt.recoveryCount"] == repairs,
        )

    def _worker_metrics(self) -> Metrics:
        workers = [receipt.worker for receipt in self._receipts if receipt.worker]
        orders = [worker.commission for worker in workers if not worker.commission.attempt]
        agents = [each.agent for each in orders if each.origin == "agent"]
        attested = sum(
            bool(worker.settlement and worker.settlement.attestation) for worker in workers
        )
        return {
            **metric_group(
                "receipt", recoveryCount=sum(each.role == "recovery" for each in orders)
            ),
            **metric_group("dispatch", count=len(agents), scoutCount=agents.count("scout")),
            **metric_group("process", attestedWorkers=attested),
        }

    def _boundary_metrics(self) -> Metrics:
        if not self._verdicts:
            return {}
        valid = (verdict.receipt for verdict in self._verdicts if not verdict.faults)
        verdicts = [each for each in valid if isinstance(each, BoundaryVerdict)]
        return metric_group(
            "boundary",
            verdictCount=len(self._verdicts),
            verdictSealed=len(verdicts) == len(self._verdicts),
            violationsDetected=sum(len(each.violations) for each in verdicts),
            violationsRolledBack=sum(len(each.rolled_back) for each in verdicts),
            rollbackIncomplete=sum(each.status == "rollback-incomplete" for each in verdicts),
        )
