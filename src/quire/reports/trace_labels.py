"""The words for the trace's runs and steps, which its pages and its commands share."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from quire.core.text import format_dollars
from quire.project.diagnosis import diagnose
from quire.receipts.display import VERIFICATION_LABELS
from quire.receipts.trace import TraceRow
from quire.reports.trace import TraceDatabase

Tone = Literal["good", "bad", "warn", "busy", "plain", "dim"]


class TraceLabel(NamedTuple):
    """Some words, and the tone that a page colours them by."""

    text: str
    tone: Tone


_UNVERIFIED = TraceLabel("not verified", "bad")
_LESSER_PASSES = {"partial": "checked in part", "untested": "not tested"}
_CALL_STATES = {
    "error": TraceLabel("failed", "bad"),
    "blocked": TraceLabel("blocked", "warn"),
    "interrupted": TraceLabel("interrupted", "warn"),
    "running": TraceLabel("running", "busy"),
    "waiting": TraceLabel("waiting", "dim"),
}

_FAILED_CALL_QUERY = """SELECT error FROM events
    WHERE run_id = ?1 AND seq BETWEEN ?2 - 50 AND ?2 + 50 AND parent_id IS ?3
    AND type = 'tool_call' AND outcome = 'error' AND (name IN ('verify', 'jobs')
        OR exit_code AND label != '' AND (instr(?4, label) OR instr(coalesce(text, label), ?4)))
    ORDER BY label != ?4, seq > ?2, abs(seq - ?2) LIMIT 1"""


def outcome_of(run: TraceRow) -> TraceLabel:
    """Say how a run ended. It is good only if its changes and its checks leave no doubt."""
    if run["integrity"] == "failed":
        return _UNVERIFIED
    text = (run["worker_outcome"] or run["outcome"]).replace("_", " ")
    if run["status"] == "success":
        return TraceLabel(text, "good" if changes_of(run).tone in ("good", "dim") else "plain")
    return TraceLabel(text, "busy" if run["status"] == "running" else "bad")


def changes_of(run: TraceRow) -> TraceLabel:
    """Say what a run's checks make of its changes."""
    status = run["check_status"]
    verification = run["verification"]
    if run["integrity"] == "failed":
        return TraceLabel("unknown", "dim")
    if status == "failed":
        return TraceLabel("check failed", "bad")
    text = VERIFICATION_LABELS.get(verification, "unknown")
    if verification == "validation_evidence":
        lesser = _LESSER_PASSES.get(status)
        return TraceLabel(lesser, "warn") if lesser else TraceLabel(text, "good")
    return TraceLabel(text, "warn" if verification == "unvalidated_mutation" else "dim")


def state_of(event: TraceRow) -> TraceLabel | None:
    """Say how a step went, unless it is a request or a call that went well."""
    if (event["type"], event["outcome"]) != ("check", "ok"):
        return _CALL_STATES.get(event["outcome"])
    return TraceLabel("passed in part", "warn") if event["caveat"] else TraceLabel("passed", "good")


def notes_on(event: TraceRow, trace: TraceDatabase) -> Iterator[TraceLabel]:
    """Yield a step's exit status, and a check's tally, caveat and first error."""
    status = event["exit_code"]
    has_failed = event["outcome"] == "error"
    if status:
        yield TraceLabel(f"Exit status {status}", "bad" if has_failed else "dim")
    if event["type"] != "check":
        return
    if has_failed and status == 0:
        yield TraceLabel("It failed, although the command's exit status was 0", "bad")
    if event["summary"]:
        yield TraceLabel(event["summary"], "dim")
    if event["caveat"]:
        yield TraceLabel(f"Not the whole suite, as {event['caveat']}", "warn")
    if has_failed and (error := event["error"] or _error_of_call(event, trace)):
        yield TraceLabel(error, "plain")


def _error_of_call(check: TraceRow, trace: TraceDatabase) -> str:
    """Return the first error of the call that ran a check, for a check that has none itself."""
    place = (check["run_id"], check["seq"], check["parent_id"], check["text"] or check["label"])
    found = trace.query(_FAILED_CALL_QUERY, *place)
    return _first_error(found[0]["error"] or "") if found else ""


@lru_cache(maxsize=256)
def _first_error(output: str) -> str:
    diagnosis = diagnose(output)
    return diagnosis.errors[0] if diagnosis.errors else "\n".join(output.splitlines()[-8:])


def cost_of(row: TraceRow) -> str:
    """Format the cost of a run, a phase or a total."""
    return format_dollars(row["total_cost_usd"], bool(row["cost_estimated"]))


def format_number(count: float | None) -> str:
    return "" if count is None else f"{round(count):,}"
