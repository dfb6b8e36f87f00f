"""The shape of each kind of answer that a worker may owe."""

from typing import Annotated, Literal

from msgspec import Meta

from quire.dispatch.recipes import ContractKind
from quire.settings.schema import Positive, Section

Brief = Annotated[str, Meta(max_length=1_000)]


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


_CHECKS = '[{"name":"…","passed":true,"evidence":"what you saw"}]'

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
