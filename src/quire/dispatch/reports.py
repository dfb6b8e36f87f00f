"""Batches and runs as text, for models and people."""

from collections import Counter

from quire.core.text import clip_line, format_duration, one_line
from quire.core.work import LOCAL, RunJudgement, WorkerRun
from quire.dispatch.board import render_board
from quire.dispatch.records import BatchRecord, StepRecord

MAX_ANSWER = 20_000
MAX_SHOWN = 8_000
"""The most of an answer that the terminal or a shared note shows. A receipt holds that much."""
ORIGIN_MARKS = {"user": "◇", "agent": "◆", "quire": "·"}


def run_line(run: WorkerRun) -> str:
    """Return one line on a run: its agent, state, route, node and spending."""
    facts = [run.commission.agent, f"run {run.id}", run.state, run.route]
    facts += filter(None, [_location(run), describe_spending(run)])
    if end := run.settlement:
        facts += filter(None, [contract_state(end), end.code])
    return " · ".join(filter(None, (*facts, _attempt(run))))


def _attempt(run: WorkerRun) -> str:
    return f"attempt {run.commission.attempt + 1}" if run.commission.attempt else ""


def run_heading(run: WorkerRun) -> str:
    """Return the line that introduces a run in the terminal."""
    order = run.commission
    names = " ".join(dict.fromkeys((order.role, order.step)))
    gate = f" · gate {names}" if order.role in ("reviewer", "judge") else ""
    if order.topology == "compete" and not gate:
        gate = f" · candidate {order.step}"
    facts = filter(
        None, (order.agent, run.route, f"run {run.id}{gate}", _location(run), _attempt(run))
    )
    return f"{ORIGIN_MARKS[order.started_by]} {' · '.join(facts)}"


def _location(run: WorkerRun) -> str:
    """Name a run's node and job, unless it has only ever been on this machine."""
    left = [reroute.from_node for reroute in run.commission.reroutes]
    job = run.settlement and run.settlement.slurm_job
    about = (
        f"node {run.node}"
        + (f" job {job}" if job else "")
        + (f" after {', '.join(left)}" if left else "")
    )
    return about if run.node != LOCAL or bool(left) else ""


def contract_state(end: RunJudgement) -> str:
    if (end.conformance, end.quality) == ("pass", "fail"):
        return "its checks fail"
    return f"contract {end.quality if end.conformance == 'pass' else end.conformance}"


def describe_spending(run: WorkerRun) -> str:
    tokens = run.usage.prompt + run.usage.output
    return (
        f"{'about ' if run.usage.estimated else ''}"
        f"{f'{tokens / 1000:.1f}k' if tokens >= 1000 else tokens} "
        f"tok · {format_duration(run.seconds)}"
    )


def tool_line(run: WorkerRun) -> str:
    counts = Counter(run.tools).items()
    return ", ".join(f"{name} ×{count}" if count > 1 else name for name, count in counts)


def run_report(run: WorkerRun, most: int = MAX_ANSWER) -> str:
    """Return a run's line, why it ended, and at most `most` characters of its answer."""
    why = one_line(run.settlement.detail or "", 600) if run.settlement else ""
    reroutes = (reroute.file_summary for reroute in run.commission.reroutes)
    return "\n".join(
        filter(None, (run_line(run), *reroutes, why, clip_line(run.answer.strip(), most)))
    )


def count_failures(record: BatchRecord) -> int:
    """Count the steps that failed. If a batch failed before it began, all of them did."""
    states = [each.runs[-1].state for each in record.assignments if each.runs]
    unstarted = len(record.assignments) if record.failed and not states else 0
    return unstarted + sum(state != "succeeded" for state in states)


def batch_report(record: BatchRecord, room: int) -> str:
    """Return a batch's report, whose answers share `room` characters.

    A run with no settlement is reported as interrupted, since its batch has lost its owner.
    """
    ran = [each for each in record.assignments if each.runs or record.topology != "review"]
    most = min(MAX_ANSWER, max(200, room // max(1, len(ran)) - 300))
    totals = f"dispatch ({record.topology}) total={len(ran)} failed={count_failures(record)}"
    parts = [f"{totals} batch={record.id}", record.conclusion]
    parts += (f"[{each.step}] {_step_report(each, most)}" for each in ran)
    if record.board:
        parts.append(render_board(record.board))
    return "\n".join(filter(None, parts))


def _step_report(step: StepRecord, most: int) -> str:
    if not step.runs:
        return f"{step.agent} · skipped"
    *earlier, last = step.runs
    if last.settlement is None:
        return f"{step.agent} · run {last.id} · interrupted, as its orchestrator was killed"
    tried = f"\nEarlier attempts: {', '.join(run.id for run in earlier)}" if earlier else ""
    return run_report(last, most) + tried
