"""Batches and runs in words."""

from collections import Counter

from quire.core.text import clip_line, duration, one_line
from quire.core.work import LOCAL, RunJudgement, WorkerRun
from quire.dispatch.board import rendered
from quire.dispatch.records import BatchRecord, StepRecord

MAX_ANSWER = 20_000
MAX_SHOWN = 8_000
"""Of an answer in the terminal or in a shared note. A receipt holds that much."""
GLYPHS = {"user": "◇", "agent": "◆"}


def run_line(run: WorkerRun) -> str:
    facts = [run.commission.agent, f"run {run.id}", run.state, run.route]
    facts += filter(None, [where(run), spending(run)])
    if end := run.settlement:
        facts += filter(None, [contract_state(end), end.code])
    return " · ".join(filter(None, (*facts, _attempt(run))))


def _attempt(run: WorkerRun) -> str:
    return f"attempt {run.commission.attempt + 1}" if run.commission.attempt else ""


def heading(run: WorkerRun) -> str:
    asked = run.commission
    names = " ".join(dict.fromkeys((asked.role, asked.step)))
    gate = f" · gate {names}" if asked.role in ("reviewer", "judge") else ""
    if asked.topology == "compete" and not gate:
        gate = f" · candidate {asked.step}"
    facts = filter(None, (asked.agent, run.route, f"run {run.id}{gate}", where(run), _attempt(run)))
    return f"{GLYPHS[asked.origin]} {' · '.join(facts)}"


def where(run: WorkerRun) -> str:
    """Say nothing of a run that has only ever been on this machine."""
    left = [hop.from_node for hop in run.commission.reroutes]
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


def spending(run: WorkerRun) -> str:
    tokens = run.usage.prompt + run.usage.output
    return f"{f'{tokens / 1000:.1f}k' if tokens >= 1000 else tokens} tok · {duration(run.seconds)}"


def tool_line(run: WorkerRun) -> str:
    counts = Counter(run.tools).items()
    return ", ".join(f"{name} ×{count}" if count > 1 else name for name, count in counts)


def run_report(run: WorkerRun, most: int = MAX_ANSWER) -> str:
    why = one_line(run.settlement.detail or "", 600) if run.settlement else ""
    hops = (hop.files for hop in run.commission.reroutes)
    return "\n".join(filter(None, (run_line(run), *hops, why, clip_line(run.answer.strip(), most))))


def failures(record: BatchRecord) -> int:
    """If a batch failed before it began, so did all its steps."""
    states = [each.runs[-1].state for each in record.assignments if each.runs]
    unborn = len(record.assignments) if record.failed and not states else 0
    return unborn + sum(state != "succeeded" for state in states)


def batch_report(record: BatchRecord, room: int) -> str:
    """Share `room` characters among the answers. A batch that is not over has lost its owner."""
    ran = [each for each in record.assignments if each.runs or record.topology != "review"]
    most = min(MAX_ANSWER, max(200, room // max(1, len(ran)) - 300))
    totals = f"dispatch ({record.topology}) total={len(ran)} failed={failures(record)}"
    parts = [f"{totals} batch={record.id}", record.conclusion]
    parts += (f"[{each.step}] {_assigned(each, most)}" for each in ran)
    if record.board:
        parts.append(rendered(record.board))
    return "\n".join(filter(None, parts))


def _assigned(assigned: StepRecord, most: int) -> str:
    if not assigned.runs:
        return f"{assigned.agent} · skipped"
    *earlier, last = assigned.runs
    if last.settlement is None:
        return f"{assigned.agent} · run {last.id} · interrupted, as its orchestrator was killed"
    tried = f"\nEarlier attempts: {', '.join(run.id for run in earlier)}" if earlier else ""
    return run_report(last, most) + tried
