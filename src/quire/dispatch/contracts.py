"""Judging an answer: has it the shape that was asked for, and did the run do what it says?"""

import json
import re
from graphlib import CycleError, TopologicalSorter
from typing import Any

from quire.core.errors import ToolError
from quire.core.records import Record
from quire.core.schema import MisfitError, checked
from quire.core.work import Quality
from quire.dispatch import results
from quire.dispatch.observer import RunObserver
from quire.dispatch.recipes import ResultContract
from quire.workspace.files import resolve

_PLACES_SHOWN = 12


class Conformance(Record, frozen=True):
    """With a `fault`, the answer does not conform."""

    fault: str | None = None
    quality: Quality = "unmeasured"


def duty(contract: ResultContract) -> str:
    """Tell a worker what it owes."""
    if shape := results.SHAPES.get(contract.kind):
        return f"Your final message must be only a JSON object like this: {shape[1]}"
    if contract.kind == "architect-plan":
        return f"Save your plan as {contract.path}."
    return "End with a brief answer."


def complaint(contract: ResultContract, answer: str, observer: RunObserver) -> str | None:
    """Return what to tell a worker whose answer must be repaired."""
    if (fault := judge(contract, answer, observer).fault) is None:
        return None
    places = observer.places_read(_PLACES_SHOWN) if contract.kind == "scout-report" else []
    read = f" You have read: {', '.join(places)}." if places else ""
    return f"Your answer cannot be accepted: {fault} {duty(contract)}{read}"


def parsed(contract: ResultContract, answer: str) -> Any:
    """Return an answer as its contract's type, or raise `MisfitError`."""
    kind = results.SHAPES[contract.kind][0]
    return checked(_object_in(answer), kind)


def judge(contract: ResultContract, answer: str, observer: RunObserver) -> Conformance:
    if contract.kind == "architect-plan":
        plan = resolve(observer.root, contract.path)
        is_saved = plan in observer.written and plan.is_file() and plan.stat().st_size > 0
        return Conformance(None if is_saved else f"this run has not written {contract.path}.")
    if contract.kind not in results.SHAPES:
        return Conformance()
    try:
        result = parsed(contract, answer)
    except MisfitError as error:
        has_leads = contract.kind == "scout-report" and re.search(r'"claim"\s*:\s*"\w', answer)
        return Conformance(None if has_leads else str(error))
    try:
        return Conformance(quality=_grounded(result, observer))
    except (MisfitError, ToolError) as error:
        return Conformance(str(error), "fail")


def _object_in(answer: str) -> Any:
    fenced = re.findall(r"^```\w*\s*\n(.*?)^```", answer, re.DOTALL | re.MULTILINE)
    try:
        found = json.loads(fenced[-1] if fenced and answer.lstrip()[:1] != "{" else answer)
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise MisfitError("the answer is not a JSON object.")
    return found


def _grounded(result: object, observer: RunObserver) -> Quality:
    """Raise `MisfitError` for a claim that the run's own entries contradict."""
    match result:
        case results.MutationReport():
            return _mutation(result, observer)
        case results.VerifierReport():
            return _verdict(result, observer)
        case results.ScoutReport():
            return _survey(result, observer)
        case _:
            return "unmeasured"


def _mutation(report: results.MutationReport, observer: RunObserver) -> Quality:
    paths = {resolve(observer.root, name): name for name in report.mutated_paths}
    unseen = {path: name for path, name in paths.items() if path not in observer.written}
    # What a command changed is known only once the run has closed.
    is_known = observer.closed is not None or "bash" not in observer.tools
    for path, name in unseen.items() if is_known else ():
        if path in observer.refused:
            raise MisfitError(f"the write to {name} was refused, so it was not changed.")
        if not path.exists():
            raise MisfitError(f"{name} was never written, and does not exist.")
    if not all(observer.checks.values()):
        return "fail"
    return "pass" if observer.checks and not unseen else "unmeasured"


def _verdict(report: results.VerifierReport, observer: RunObserver) -> Quality:
    passes = report.verdict == "pass"
    if passes != all(check.passed for check in report.checks):
        raise MisfitError("the verdict must be `pass` exactly when every check passed.")
    if passes and (failed := [name for name, passed in observer.checks.items() if not passed]):
        raise MisfitError(f"`{failed[0]}` failed in this run, so the verdict cannot be `pass`.")
    return "pass" if passes and observer.checks else "unmeasured" if passes else "fail"


def _survey(report: results.ScoutReport, observer: RunObserver) -> Quality:
    tasks = {each.id: each.dependencies for each in report.proposed_subtasks}
    if bool(report.findings) == bool(tasks):
        raise MisfitError("give either findings or one to four subtasks.")
    try:
        ordered = list(TopologicalSorter(tasks).static_order())
    except CycleError:
        ordered = []
    if sorted(ordered) != sorted(each.id for each in report.proposed_subtasks):
        raise MisfitError(
            "subtasks need distinct ids, and may depend only on each other, in no circle."
        )
    for finding in report.findings:
        path = resolve(observer.root, finding.path)
        was_read = any(finding.line in lines for lines in observer.lines_read.get(path, ()))
        if not (was_read and path.is_relative_to(observer.root)):
            raise MisfitError(f"you did not read {finding.path}:{finding.line} in the project.")
    return "pass" if report.findings else "unmeasured"
