"""What the agent of a task is told, and what the agents have given as a commit's message."""

import json
from contextlib import suppress

from quire.core.schema import MisfitError
from quire.core.text import clip_line, listed, printable
from quire.dispatch.briefs import MAX_HANDED_ON, REVIEW, as_data
from quire.dispatch.contracts import parsed
from quire.dispatch.recipes import ResultContract
from quire.workflows.contract import MAX_WRITES
from quire.workflows.graph import WorkflowTask
from quire.workflows.progress import WorkflowProgress

MAX_INPUTS = 16
MAX_EXCERPT = 8_000

_OPENINGS = {
    "check": REVIEW,
    "repair": "This task was attempted, and a check of it fails. Mend what the check names.",
}


def prompt_for(task: WorkflowTask, body: str, progress: WorkflowProgress) -> str:
    inputs = [ended for ended in progress.inputs(task) if ended.output][:MAX_INPUTS]
    room = MAX_HANDED_ON // max(1, len(inputs))
    bounds = f"Change only {listed(task.work.writes, MAX_WRITES)}. Anything else is rolled back."
    parts = [_OPENINGS.get(task.duty), body, bounds if task.work.writes else ""]
    parts += (as_data(f"The result of {e.task}", clip_line(e.output, room)) for e in inputs)
    return "\n\n".join(filter(None, parts))


def code_report(command: str, passed: bool, status: int, output: str, log: str) -> str:
    """The end of the output comes last, as it is, for a model to read."""
    checks = [{"name": command, "passed": passed, "evidence": f"exit {status}"}]
    facts = {"passed": passed, "exitCode": status, "checks": checks, "artifactPaths": [log]}
    return f"{json.dumps(facts)}\n{output[-MAX_EXCERPT:]}"


def commit_message(task: WorkflowTask, progress: WorkflowProgress, fleet: str, root_id: str) -> str:
    reports = []
    for ended in (ended for name in task.step.commit_from for ended in progress.ran(name)):
        with suppress(MisfitError):
            reports.append(parsed(ResultContract("mutation-report"), ended.output))
    offers = [report.commit_message.strip() for report in reports]
    offers += (f"quire({root_id}): {r.summary.strip()}" for r in reports if r.summary.strip())
    return printable(next(filter(None, offers), f"quire({root_id}): {fleet} {task.id}"))
