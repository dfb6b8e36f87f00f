"""`quire fleet run`: the plan, the progress and the summary."""

import asyncio
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import to_builtins

from quire.cli.headless import SignalHandler
from quire.cli.output import complain, complain_of, show, show_json
from quire.cli.progress import ProgressReport
from quire.core.errors import QuireError
from quire.core.events import Event, Notice, WorkerChanged
from quire.core.text import counted, dollars, listed, one_line, table
from quire.dispatch.reports import run_line
from quire.receipts.index import read_receipt, receipt_path
from quire.receipts.receipt import RunReceipt
from quire.session.dispatching import open_dispatcher
from quire.settings.layers import load_configuration
from quire.settings.paths import Paths
from quire.workflows import log
from quire.workflows.code_steps import CodeRecord
from quire.workflows.contract import FleetContract, WorkflowTask, find_contract
from quire.workflows.prepared import PreparedWorkflow
from quire.workflows.running import FleetRun, WorkflowSummary

_MARKS = {"succeeded": "✓", "rejected": "✗", "failed": "✗", "canceled": "!"}
_LOOP_ENDS = {
    "resolved": "resolved",
    "loop_bound_exhausted": "still failing",
    "loop_step_failed": "broken off",
}


async def run_fleet(name: str, variables: Mapping[str, str], options: Mapping[str, Any]) -> int:
    stopper, paths, root = SignalHandler(), Paths.from_environment(), Path.cwd()
    configuration = load_configuration(paths, root)
    if options["autonomy"]:
        configuration.override({"autonomy": options["autonomy"]}, "a flag")
    complain_of(configuration.warnings)
    contract, watcher = find_contract(root, name), _Watcher(paths, stopper, options["as_json"])
    if unknown := variables.keys() - contract.variables:
        complain(f"{contract.path} has no use for --var {min(unknown)}.")
    resumed, earlier = (
        log.resumable(paths, root, contract.name) if options["resume"] else (None, {})
    )
    settings, key = configuration.settings, options["api_key"]
    async with open_dispatcher(paths, root, settings, key, watcher.hear) as dispatcher:
        prepared = PreparedWorkflow(paths, root, contract, dispatcher.recipes(), settings)
        run = FleetRun(dispatcher.host, prepared, {**earlier, **variables}, resumed)
        if options["dry_run"]:
            _show_plan(contract, run, options["as_json"])
            return 0
        watcher.described = run.descriptions
        plan = (
            f"plan={run.plan.digest[:12]} steps={len(run.plan.steps)} loops={len(contract.loops)}"
        )
        watcher.status.line(f"fleet {contract.name}: root={run.id} {plan}")
        summary = await _completed(run, watcher)
    if summary:
        watcher.put({"type": "summary", **to_builtins(summary)}, _summary_text(summary))
    if watcher.has_begun and not (summary and summary.succeeded):
        level = f" --autonomy {options['autonomy']}" if options["autonomy"] else ""
        if summary and summary.needs_decision:
            complain("No repairs are left, so mend what the check names yourself.")
        complain(f"To go on from here: quire fleet run {contract.name}{level} --resume")
    return stopper.signalled or (int(not summary.succeeded) if summary else 2)


async def _completed(run: FleetRun, watcher: "_Watcher") -> WorkflowSummary | None:
    task = asyncio.create_task(run.complete(watcher.report))
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        run.interrupt()
    try:
        return await task
    except QuireError as error:
        watcher.status.line(f"quire: The run cannot go on: {error}")
        return None


class _Watcher:
    """Results go to standard output, and what is under way to standard error."""

    def __init__(self, paths: Paths, stopper: SignalHandler, as_json: bool) -> None:
        self._paths, self._stopper, self._as_json = paths, stopper, as_json
        self.status = ProgressReport(live=sys.stderr.isatty())
        self.described: dict[str, str] = {}
        self.has_begun = False
        self._doing: dict[str, str] = {}
        self._states: dict[str, str] = {}

    def hear(self, event: Event) -> None:
        if isinstance(event, Notice):
            self.status(event)
        elif isinstance(event, WorkerChanged):
            run, step = event.run, event.run.commission.step
            if run.settlement and run.digest:
                receipt, _ = read_receipt(receipt_path(self._paths, run.id))
                self.put({"type": "receipt", **to_builtins(receipt)}, None)
                if receipt.safety.blocked:
                    self.status.line(f"  {step}: {_refusals(receipt)}")
            if self._states.get(run.id) != run.state and run.state != "succeeded":
                self.status.line(f"  {step}: {run_line(run)}")
            self._states[run.id] = run.state
            self._doing[step] = " ".join((step, *run.tools[-1:], f"({run.state})"))
            self._redraw()

    def report(self, news: WorkflowTask | CodeRecord | log.Line) -> None:
        self.has_begun = True
        match news:
            case WorkflowTask():
                self._doing[news.id] = news.id
                self.status.line(f"… {news.id}: {one_line(self.described[news.id], 200)}")
            case CodeRecord():
                self.put({"type": "code_step", "codeStep": news}, None)
            case log.TaskEnded():
                self._doing.pop(news.task, None)
                facts = f"{_MARKS.get(news.state, '·')} {news.task} {news.state}"
                run = f", run {news.run}" if news.run else ""
                self.put(None, ": ".join(filter(None, (facts + run, news.reason[:2_000]))))
            case log.WindowJudged(violated=True):
                self.put(None, f"✗ {', '.join(news.failed_step_ids)} failed: {news.detail}")
        self._redraw()

    def put(self, value: object, text: str | None) -> None:
        self.status.redraw("")
        try:
            if self._as_json and value is not None:
                show_json(value)
            elif text:
                self.status.line(text) if self._as_json else show(text)
        except BrokenPipeError:
            self._stopper.lose_output()

    def _redraw(self) -> None:
        self.status.redraw(" · ".join(self._doing.values()))


def _refusals(run: RunReceipt) -> str:
    """Nobody is asked, so a step may succeed without having done its work."""
    calls = listed([f"`{one_line(call, 60)}`" for call in run.safety.blocked], 3)
    changed = counted(run.tree.changed_count, "file")
    return f"refused {calls}; {changed} changed, at autonomy {run.safety.autonomy}"


def _show_plan(contract: FleetContract, run: FleetRun, as_json: bool) -> None:
    terms = contract.terms
    described = run.descriptions
    tasks = [task for wave in run.plan.waves.values() for task in wave]
    if as_json:
        steps = [
            {"id": t.id, "wave": t.wave, "kind": t.work.kind, "runs": described[t.id]}
            | {"scope": t.work.scope, "writes": t.work.writes, "after": t.after}
            for t in tasks
        ]
        about = {"type": "plan", "fleet": contract.name, "planHash": run.plan.digest}
        return show_json({**about, "steps": steps})
    rows = [
        [str(t.wave), t.id, " ".join(t.work.writes) or t.work.scope, described[t.id]] for t in tasks
    ]
    facts = [f"{counted(run.plan.width, 'step')} at a time", f"on a failure {terms.on_failure}"]
    if terms.budget_usd:
        facts.append(f"at most {dollars(terms.budget_usd)}")
    return show(f"{table([['WAVE', 'STEP', 'WRITES', 'RUNS'], *rows])}\n{', '.join(facts)}")


def _summary_text(summary: WorkflowSummary) -> str:
    lines = [
        f"loop {each.loop_id}: {_LOOP_ENDS[each.reason]} after {counted(each.attempts, 'check')}"
        for each in summary.loops
        if each.reason != "loop_not_reached"
    ]
    cost = f", for {dollars(summary.cost_usd)}" if summary.cost_usd else ""
    ending = "succeeded" if summary.succeeded else "did not succeed"
    return "\n".join([*lines, f"fleet {summary.fleet} {ending}{cost}"])
