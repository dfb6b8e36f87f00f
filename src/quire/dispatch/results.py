"""The shape of each kind of answer that a worker may owe."""

from typing import Annotated, Literal

from msgspec import Meta

from quire.dispatch.recipes import ContractKind
from quire.settings.schema import Positive, Section

Brief = Annotated[str, Meta(max_length=1_000)]


class ReportedCheck(Section, frozen=True):
    name: str
    passed: bool
    evidence: str


Checks = Annotated[list[ReportedCheck], Meta(min_length=1)]


class MutationReport(Section, frozen=True):
    mutated_paths: list[str]
    validations: Checks
    commit_message: Brief = ""
    summary: Brief = ""


class VerifierReport(Section, frozen=True):
    verdict: Literal["pass", "fail"]
    checks: Checks


class JudgeReport(Section, frozen=True):
    winner: Positive
    checks: Checks


class Citation(Section, frozen=True):
    claim: str
    path: str
    line: Positive


class Subtask(Section, frozen=True):
    id: str
    task: str
    dependencies: list[str] = []
    expected_result_contract: str = ""
    requested_authority: str = ""


class ScoutReport(Section, frozen=True):
    findings: list[Citation] = []
    needs_split: bool = False
    proposed_subtasks: Annotated[list[Subtask], Meta(max_length=4)] = []


class DebuggerReport(Section, frozen=True):
    diagnosis: str
    reproduction: Literal["reproduced", "not-reproduced", "unknown"]
    evidence: list[str]


class SourcedClaim(Section, frozen=True):
    claim: str
    evidence: str


class ResearchReport(Section, frozen=True):
    source: Literal["local", "external"]
    findings: list[SourcedClaim]


class ProvenanceReport(Section, frozen=True):
    confirmed_facts: list[str]
    missing_evidence: list[str]
    next_inspections: list[str]


class HandbookSection(Section, frozen=True):
    title: str
    body: str


class HandbookReport(Section, frozen=True):
    project_name: str
    identity: str
    conventions: list[str]
    invariants: list[str]
    sections: list[HandbookSection]


_CHECKS = '[{"name":"…","passed":true,"evidence":"what you saw"}]'

SHAPES: dict[ContractKind, tuple[type[Section], str]] = {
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
"""With an example for the model. The other kinds take any text."""
