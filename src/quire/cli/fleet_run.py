"""`quire fleet run`: the plan, the progress and the summary."""

import asyncio
import sys
from collections.abc import Mapping
from typing import Any

from msgspec import to_builtins

from quire.cli.environment import env
from quire.cli.headless import SignalHandler
from quire.cli.output import show, show_error, show_errors, show_json
from quire.cli.progress import ProgressReport
from quire.core.errors import QuireError
from quire.core.events import Event, Notice, WorkerChanged
from quire.core.text import format_count, format_dollars, format_list, format_table, one_line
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
    """Run, resume or show a contract, and return the exit status."""
    signals = SignalHandler()
    paths = env.paths
    root = env.root
    configuration = load_configuration(paths, root)
    configuration.require_no_lapse()
    if options["autonomy"]:
        configuration.override({"autonomy": options["autonomy"]}, "a flag")
    show_errors(configuration.warnings)
    contract = find_contract(root, name)
    printer = _RunPrinter(paths, signals, options["as_json"])
    if unknown := variables.keys() - contract.variables:
        show_error(f"{contract.path} has no use for --var {min(unknown)}.")
    resumed, earlier = (
        log.find_resumable_run(paths, root, contract.name) if options["resume"] else (None, {})
    )
    settings = configuration.settings
    key = options["api_key"]
    async with open_dispatcher(paths, root, settings, key, printer.on_event) as dispatcher:
        prepared = PreparedWorkflow(paths, root, contract, dispatcher.recipes(), settings)
        run = FleetRun(dispatcher.context, prepared, {**earlier, **variables}, resumed)
        if options["dry_run"]:
            _show_plan(contract, run, options["as_json"])
            return 0
        printer.descriptions = run.descriptions
        plan = (
            f"plan={run.plan.digest[:12]} steps={len(run.plan.steps)} loops={len(contract.loops)}"
        )
        printer.status.print_line(f"fleet {contract.name}: root={run.id} {plan}")
        summary = await _run_to_end(run, printer)
    if summary:
        printer.emit({"type": "summary", **to_builtins(summary)}, _summary_text(summary))
    if printer.has_begun and not (summary and summary.succeeded):
        level = f" --autonomy {options['autonomy']}" if options["autonomy"] else ""
        if summary and summary.needs_decision:
            show_error("No repairs are left, so mend what the check names yourself.")
        show_error(f"To go on from here: quire fleet run {contract.name}{level} --resume")
    return signals.signal_status or (int(not summary.succeeded) if summary else 2)


async def _run_to_end(run: FleetRun, printer: "_RunPrinter") -> WorkflowSummary | None:
    task = asyncio.create_task(run.complete(printer.report))
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        run.interrupt()
    try:
        return await task
    except QuireError as error:
        printer.status.print_line(f"quire: The run cannot go on: {error}")
        return None


class _RunPrinter:
    """Prints a run's results to standard output, and its progress to standard error."""

    def __init__(self, paths: Paths, signals: SignalHandler, as_json: bool) -> None:
        self._paths = paths
        self._signals = signals
        self._as_json = as_json
        self.status = ProgressReport(live=sys.stderr.isatty())
        self.descriptions: dict[str, str] = {}
        self.has_begun = False
        self._activity: dict[str, str] = {}
        self._states: dict[str, str] = {}

    def on_event(self, event: Event) -> None:
        if isinstance(event, Notice):
            self.status(event)
        elif isinstance(event, WorkerChanged):
            run = event.run
            step = event.run.commission.step
            if run.settlement and run.digest:
                receipt, _ = read_receipt(receipt_path(self._paths, run.id))
                self.emit({"type": "receipt", **to_builtins(receipt)}, None)
                if receipt.safety.blocked:
                    self.status.print_line(f"  {step}: {_refusals(receipt)}")
            if self._states.get(run.id) != run.state and run.state != "succeeded":
                self.status.print_line(f"  {step}: {run_line(run)}")
            self._states[run.id] = run.state
            self._activity[step] = " ".join((step, *run.tools[-1:], f"({run.state})"))
            self._redraw()

    def report(self, update: WorkflowTask | CodeRecord | log.Line) -> None:
        self.has_begun = True
        match update:
            case WorkflowTask():
                self._activity[update.id] = update.id
                self.status.print_line(
                    f"… {update.id}: {one_line(self.descriptions[update.id], 200)}"
                )
            case CodeRecord():
                self.emit({"type": "code_step", "codeStep": update}, None)
            case log.TaskEnded():
                self._activity.pop(update.task, None)
                facts = f"{_MARKS.get(update.state, '·')} {update.task} {update.state}"
                run = f", run {update.run}" if update.run else ""
                self.emit(None, ": ".join(filter(None, (facts + run, update.reason[:2_000]))))
            case log.BoundaryJudged(violated=True):
                self.emit(None, f"✗ {', '.join(update.failed_step_ids)} failed: {update.detail}")
        self._redraw()

    def emit(self, value: object, text: str | None) -> None:
        self.status.set_status("")
        try:
            if self._as_json and value is not None:
                show_json(value)
            elif text:
                self.status.print_line(text) if self._as_json else show(text)
        except BrokenPipeError:
            self._signals.stop_on_closed_output()

    def _redraw(self) -> None:
        self.status.set_status(" · ".join(self._activity.values()))


def _refusals(run: RunReceipt) -> str:
    """Describe a run's refused calls. Nobody is asked, so it may succeed with work undone."""
    calls = format_list([f"`{one_line(call, 60)}`" for call in run.safety.blocked], 3)
    changed = format_count(run.tree.changed_count, "file")
    return f"refused {calls}; {changed} changed, at autonomy {run.safety.autonomy}"


def _show_plan(contract: FleetContract, run: FleetRun, as_json: bool) -> None:
    terms = contract.header
    descriptions = run.descriptions
    tasks = [task for wave in run.plan.waves.values() for task in wave]
    if as_json:
        steps = [
            {"id": t.id, "wave": t.wave, "kind": t.work.kind, "runs": descriptions[t.id]}
            | {"scope": t.work.scope, "writes": t.work.writes, "after": t.after}
            for t in tasks
        ]
        about = {"type": "plan", "fleet": contract.name, "planHash": run.plan.digest}
        return show_json({**about, "steps": steps})
    rows = [
        [str(t.wave), t.id, " ".join(t.work.writes) or t.work.scope, descriptions[t.id]]
        for t in tasks
    ]
    facts = [
        f"{format_count(run.plan.width, 'step')} at a time",
        f"on a failure {terms.on_failure}",
    ]
    if terms.budget_usd:
        facts.append(f"at most {format_dollars(terms.budget_usd)}")
    return show(f"{format_table([['WAVE', 'STEP', 'WRITES', 'RUNS'], *rows])}\n{', '.join(facts)}")


def _summary_text(summary: WorkflowSummary) -> str:
    lines = [
        f"loop {each.loop_id}: {_LOOP_ENDS[each.reason]} after "
        f"{format_count(each.attempts, 'check')}"
        for each in summary.loops
        if each.reason != "loop_not_reached"
    ]
    dollars = format_dollars(summary.cost_usd, summary.cost_estimated)
    cost = f", for {dollars}" if summary.cost_usd else ""
    ending = "succeeded" if summary.succeeded else "did not succeed"
    return "\n".join([*lines, f"fleet {summary.fleet} {ending}{cost}"])
