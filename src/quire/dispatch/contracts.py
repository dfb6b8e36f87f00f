"""Result contracts: the shape of each kind of answer, and checking an answer against its run."""

import json
import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from quire.core.checks import standing_results
from quire.core.effects import Writes
from quire.core.errors import ToolError
from quire.core.messages import AssistantMessage, ToolCall, Usage
from quire.core.records import Record, now
from quire.core.schema import SchemaError, convert_user_input
from quire.core.text import one_line
from quire.core.work import Quality
from quire.dispatch.recipes import ContractKind, ResultContract
from quire.dispatch.shown_lines import ShownLines
from quire.ledger import entries
from quire.settings.schema import Positive, Section
from quire.workspace.files import resolve

Brief = Annotated[str, Meta(max_length=1_000)]

_CHECKS = '[{"name":"…","passed":true,"evidence":"what you saw"}]'

_PLACES_SHOWN = 12
_DENIED = "Denied: "


class ReportedCheck(Section, frozen=True):
    """A check that a worker says it made."""

    name: str
    passed: bool
    evidence: str


Checks = Annotated[list[ReportedCheck], Meta(min_length=1)]


class MutationReport(Section, frozen=True):
    """The answer of a worker that changes files."""

    mutated_paths: list[str]
    validations: Checks
    commit_message: Brief = ""
    summary: Brief = ""


class VerifierReport(Section, frozen=True):
    """The answer of a verifier or a reviewer."""

    verdict: Literal["pass", "fail"]
    checks: Checks


class JudgeReport(Section, frozen=True):
    """The answer of a competition's judge."""

    winner: Positive
    checks: Checks


class Citation(Section, frozen=True):
    """A scout's claim, with the line that supports it."""

    claim: str
    path: str
    line: Positive


class Subtask(Section, frozen=True):
    """A part into which a scout proposes to split its task."""

    id: str
    task: str
    dependencies: list[str] = []
    expected_result_contract: str = ""
    requested_authority: str = ""


class ScoutReport(Section, frozen=True):
    """The answer of a scout: findings, or else subtasks."""

    findings: list[Citation] = []
    needs_split: bool = False
    proposed_subtasks: Annotated[list[Subtask], Meta(max_length=4)] = []


class DebuggerReport(Section, frozen=True):
    """The answer of a debugger."""

    diagnosis: str
    reproduction: Literal["reproduced", "not-reproduced", "unknown"]
    evidence: list[str]


class SourcedClaim(Section, frozen=True):
    """A researcher's claim, with its evidence."""

    claim: str
    evidence: str


class ResearchReport(Section, frozen=True):
    """The answer of a researcher."""

    source: Literal["local", "external"]
    findings: list[SourcedClaim]


class ProvenanceReport(Section, frozen=True):
    """The answer of the provenance agent."""

    confirmed_facts: list[str]
    missing_evidence: list[str]
    next_inspections: list[str]


class HandbookSection(Section, frozen=True):
    """A section of a drafted handbook."""

    title: str
    body: str


class HandbookReport(Section, frozen=True):
    """The answer of the agent that drafts a handbook."""

    project_name: str
    identity: str
    conventions: list[str]
    invariants: list[str]
    sections: list[HandbookSection]


ANSWER_TYPES: dict[ContractKind, tuple[type[Section], str]] = {
    "mutation-report": (
        MutationReport,
        f'{{"mutatedPaths":["…"],"validations":{_CHECKS},"summary":"…"}}',
    ),
    "verifier-report": (VerifierReport, f'{{"verdict":"pass or fail","checks":{_CHECKS}}}'),
    "judge-report": (JudgeReport, f'{{"winner":1,"checks":{_CHECKS}}}'),
    "scout-report": (
        ScoutReport,
        '{"findings":[{"claim":"…","path":"…","line":1}]} or '
        '{"needsSplit":true,"proposedSubtasks":[{"id":"a","task":"…","dependencies":[]}]}',
    ),
    "debugger-report": (
        DebuggerReport,
        '{"diagnosis":"…","reproduction":"reproduced, not-reproduced or unknown","evidence":["…"]}',
    ),
    "research-report": (
        ResearchReport,
        '{"source":"local or external","findings":[{"claim":"…","evidence":"…"}]}',
    ),
    "provenance-report": (
        ProvenanceReport,
        '{"confirmedFacts":["…"],"missingEvidence":["…"],"nextInspections":["…"]}',
    ),
    "context-handbook": (
        HandbookReport,
        '{"projectName":"…","identity":"…","conventions":["…"],"invariants":["…"],'
        '"sections":[{"title":"…","body":"…"}]}',
    ),
}
"""The type of each kind of answer, with an example for the model. Other kinds take any text."""


class RunObserver:
    """A fold over the entries of a worker's run. Its paths are resolved.

    `results` are the standing ones of the checks since the last write. A run that ends unverified
    keeps only its failures, since a command may have undone a pass.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.shown = ShownLines(root)
        self.denials: list[str] = []
        """Each call that was denied, with the reason."""
        self.written: set[Path] = set()
        self.written_by_tools: set[Path] = set()
        self.refused: set[Path] = set()
        self.results: list[entries.Checked] = []
        self.tools: list[str] = []
        self.usage = Usage()
        self.last_text = ""
        self.context = 0.0
        self.may_have_changed = False
        self.closed: entries.TurnClosed | None = None
        self._calls: dict[str, ToolCall] = {}
        self._checks_by_tree: dict[tuple[str, str], tuple[entries.Checked, str]] = {}
        """The latest result of each, with the time here, since a node's clock may differ."""
        self._window = 0
        self._every_check: list[entries.Checked] = []

    def advance(self, entry: entries.Entry) -> None:
        self.usage += entries.usage_in(entry) or Usage()
        match entry:
            case entries.ModelSet():
                self._window = entry.model.window
            case entries.MessageEntry(message=AssistantMessage() as reply):
                self._calls = {c.id: c for c in reply.calls}
                self.last_text = reply.text or self.last_text
                self.tools += (call.name for call in reply.calls)
                if reply.usage and self._window:
                    self.context = reply.usage.prompt / self._window
            case entries.ToolReturned():
                self._note_result(entry)
            case entries.Checked():
                self._every_check.append(entry)
                self.results = standing_results([*self.results, entry])
                tree = entry.tree if entry.facts.scope != "none" else None
                if tree and (tree.before == tree.after or not entry.passed):
                    self._checks_by_tree[entry.check, tree.after] = entry, now()
            case entries.TurnClosed():
                self.closed = entry
                self.written.update(self.root / path for path in entry.changed)
                if entry.verification == "unvalidated_mutation":
                    self.results = [each for each in self.results if not each.passed]
                    self._checks_by_tree = {
                        on: got for on, got in self._checks_by_tree.items() if not got[0].passed
                    }

    @property
    def checks(self) -> dict[str, bool]:
        return {each.check: each.passed for each in self.results}

    def worker_checks(self, run_id: str) -> tuple[entries.WorkerCheck, ...]:
        """Return the checks by tree. A pass counts only if the tree stayed the same meanwhile."""
        return tuple(
            entries.WorkerCheck(run_id, check, result.passed, at, tree, result.facts)
            for (check, tree), (result, at) in self._checks_by_tree.items()
        )

    @property
    def final_checks(self) -> list[entries.Checked]:
        """The latest result of each check that began or ended on the files as the run left them."""
        final = self.closed and self.closed.tree
        fresh = (c for c in self._every_check if c.tree and final in (c.tree.before, c.tree.after))
        return list({each.check: each for each in fresh}.values())

    def _note_result(self, entry: entries.ToolReturned) -> None:
        paths = [Path(each.path) for each in entry.effects if isinstance(each, Writes)]
        if entry.outcome != "ok":
            self.refused.update(paths)
        elif paths:
            self.written.update(paths)
            self.written_by_tools.update(paths)
            self.results.clear()
        if not (call := self._calls.get(entry.message.tool_call_id)):
            return
        if entry.outcome == "ok":
            self.shown.add(call, entry)
        elif entry.outcome == "blocked" and (said := entry.message.text).startswith(_DENIED):
            reason = said.removeprefix(_DENIED).partition(" The call did not run.")[0]
            self.denials.append(f"`{one_line(call.summary, 80)}` ({one_line(reason, 160)})")


class Conformance(Record, frozen=True):
    """The judgement of an answer. With a `fault`, it does not conform."""

    fault: str | None = None
    quality: Quality = "unmeasured"


def instructions(contract: ResultContract) -> str:
    """Return the sentence that tells a worker what form its answer must have."""
    if shape := ANSWER_TYPES.get(contract.kind):
        return f"Your final message must be only a JSON object like this: {shape[1]}"
    if contract.kind == "architect-plan":
        return f"Save your plan as {contract.path}."
    return "End with a brief answer."


def repair_request(contract: ResultContract, answer: str, observer: RunObserver) -> str | None:
    """Return what to tell a worker whose answer must be repaired."""
    if (fault := judge_answer(contract, answer, observer).fault) is None:
        return None
    places = observer.shown.latest(_PLACES_SHOWN) if contract.kind == "scout-report" else []
    read = f" You have read: {', '.join(places)}." if places else ""
    return f"Your answer cannot be accepted: {fault} {instructions(contract)}{read}"


def parse_answer(contract: ResultContract, answer: str) -> Any:
    """Return an answer as its contract's type, or raise `SchemaError`."""
    kind = ANSWER_TYPES[contract.kind][0]
    return convert_user_input(_json_object(answer), kind)


def judge_answer(contract: ResultContract, answer: str, observer: RunObserver) -> Conformance:
    """Check that an answer has its contract's shape, and that the run did what it says."""
    if contract.kind == "architect-plan":
        plan = resolve(observer.root, contract.path)
        is_saved = plan in observer.written and plan.is_file() and plan.stat().st_size > 0
        return Conformance(None if is_saved else f"this run has not written {contract.path}.")
    if contract.kind not in ANSWER_TYPES:
        return Conformance()
    try:
        result = parse_answer(contract, answer)
    except SchemaError as error:
        has_leads = contract.kind == "scout-report" and re.search(r'"claim"\s*:\s*"\w', answer)
        return Conformance(None if has_leads else str(error))
    try:
        return Conformance(quality=_check_claims(result, observer))
    except (SchemaError, ToolError) as error:
        return Conformance(str(error), "fail")


def _json_object(answer: str) -> Any:
    fenced = re.findall(r"^```\w*\s*\n(.*?)^```", answer, re.DOTALL | re.MULTILINE)
    try:
        found = json.loads(fenced[-1] if fenced and answer.lstrip()[:1] != "{" else answer)
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise SchemaError("the answer is not a JSON object.")
    return found


def _check_claims(result: object, observer: RunObserver) -> Quality:
    """Return a result's quality. Raise `SchemaError` if the run's entries contradict it."""
    match result:
        case MutationReport():
            return _check_mutation(result, observer)
        case VerifierReport():
            return _check_verdict(result, observer)
        case ScoutReport():
            return _check_survey(result, observer)
        case _:
            return "unmeasured"


def _check_mutation(report: MutationReport, observer: RunObserver) -> Quality:
    paths = {resolve(observer.root, name): name for name in report.mutated_paths}
    unseen = {path: name for path, name in paths.items() if path not in observer.written}
    # What a command changed is known only once the run has closed.
    is_known = observer.closed is not None or "bash" not in observer.tools
    for path, name in unseen.items() if is_known else ():
        if path in observer.refused:
            raise SchemaError(f"the write to {name} was refused, so it was not changed.")
        if not path.exists():
            raise SchemaError(f"{name} was never written, and does not exist.")
    if not all(observer.checks.values()):
        return "fail"
    return "pass" if observer.checks and not unseen else "unmeasured"


def _check_verdict(report: VerifierReport, observer: RunObserver) -> Quality:
    passes = report.verdict == "pass"
    if passes != all(check.passed for check in report.checks):
        raise SchemaError("the verdict must be `pass` exactly when every check passed.")
    if passes and (failed := [name for name, passed in observer.checks.items() if not passed]):
        raise SchemaError(f"`{failed[0]}` failed in this run, so the verdict cannot be `pass`.")
    return "pass" if passes and observer.checks else "unmeasured" if passes else "fail"


def _check_survey(report: ScoutReport, observer: RunObserver) -> Quality:
    tasks = {each.id: each.dependencies for each in report.proposed_subtasks}
    if bool(report.findings) == bool(tasks):
        raise SchemaError("give either findings or one to four subtasks.")
    try:
        ordered = list(TopologicalSorter(tasks).static_order())
    except CycleError:
        ordered = []
    if sorted(ordered) != sorted(each.id for each in report.proposed_subtasks):
        raise SchemaError(
            "subtasks need distinct ids, and may depend only on each other, in no circle."
        )
    for finding in report.findings:
        path = resolve(observer.root, finding.path)
        if not (observer.shown.includes(path, finding.line) and path.is_relative_to(observer.root)):
            raise SchemaError(f"you did not read {finding.path}:{finding.line} in the project.")
    return "pass" if report.findings else "unmeasured"
