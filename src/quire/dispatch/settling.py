"""Deciding how a run ended, from what the orchestrator saw and not from what the worker says."""

import re

from msgspec.structs import replace

from quire.core.events import TurnStatus
from quire.core.work import LOCAL, RunJudgement, WorkerRun
from quire.dispatch.contracts import judge
from quire.dispatch.link import WorkerConnection
from quire.dispatch.nodes import blames_node
from quire.dispatch.observer import RunObserver
from quire.dispatch.recipes import ResultContract
from quire.ledger.entries import TurnClosed
from quire.workspace.jobs import ending

_STOPS = {
    "worker_tool_call_cap_exhausted": r"has used its \d+ calls|tools are closed",
    "loop_guard_tools_disabled_exhausted": r"kept repeating",
    "budget_exhausted": r"its ceiling is",
    "worker_final_output_missing": "",
}
"""By the reason that the worker's loop gave for stopping."""
_STATUSES: dict[str, TurnStatus] = {"succeeded": "completed", "canceled": "cancelled"}
_RETRIED = ("failed", "timed_out", "stalled", "spawn_failed")


def settle(
    link: WorkerConnection,
    status: int | None,
    observer: RunObserver,
    answer: str,
    contract: ResultContract,
) -> RunJudgement:
    closed = observer.closed
    if link.cause and not (closed and closed.status == "completed"):
        return RunJudgement(link.cause[0], detail=link.cause[1])
    if link.refusal:
        code = "vram_capacity_fit_failure" if "will-not-fit" in link.refusal else "bad_setup"
        return RunJudgement("spawn_failed", code, link.refusal)
    if closed is None or closed.status == "cancelled":
        how = f"the worker ended early ({ending(status or 0)}) {link.last_words}".strip()
        return RunJudgement("failed" if link.attestation else "spawn_failed", detail=how)
    if closed.status != "completed":
        reason = closed.reason or ""
        stops = (code for code, sign in _STOPS.items() if re.search(sign, reason))
        return RunJudgement("failed", next(stops) if closed.status == "stopped" else None, reason)
    judged = judge(contract, answer, observer)
    if judged.fault:
        code = "result_contract_exhausted"
        return RunJudgement(
            "failed", code, judged.fault, conformance="fail", quality=judged.quality
        )
    return RunJudgement("succeeded", conformance="pass", quality=judged.quality)


def closing_entry(settlement: RunJudgement, own: TurnClosed | None) -> TurnClosed:
    """Return the worker's own last entry, if it gave one, with the orchestrator's verdict."""
    status: TurnStatus = _STATUSES.get(settlement.outcome, "failed")
    return replace(own or TurnClosed(status), status=status, reason=settlement.detail)


def was_lost(run: WorkerRun) -> bool:
    """Tell whether a run ended through its node, so that it may begin again from its start."""
    end = run.settlement
    return bool(end and run.node != LOCAL and (blames_node(end) or end.outcome == "preempted"))


def may_be_retried(settlement: RunJudgement, observer: RunObserver) -> bool:
    return settlement.outcome in _RETRIED and not (settlement.code or observer.may_have_changed)


def blames_target(settlement: RunJudgement | None, target: str | None) -> bool:
    """A failure is a target's if its error names it, unless it was the request that was refused."""
    sign = rf"`{re.escape(target or '')}`(?! answered (400|413|422))"
    return bool(settlement and not settlement.code and re.search(sign, settlement.detail or ""))
