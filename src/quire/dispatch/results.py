"""The shape of each kind of answer that a worker may owe."""

from typing import Annotated, Literal

from msgspec import Meta

from quire.dispatch.recipes import ContractKind
from quire.settings.schema import Positive, Section

Brief = Annotated[str, Meta(max_length=1_000)]


class Check(Section, frozen=True):
    name: str
    passed: bool
    evidence: str


Checks = Annotated[list[Check], Meta(min_length=1)]


class Mutation(Section, frozen=True):
    mutated_paths: list[str]
    validations: Checks
    commit_message: Brief = ""
    summary: Brief = ""


class Verdict(Section, frozen=True):
    verdict: Literal["pass", "fail"]
    checks: Checks


class Judgement(Section, frozen=True):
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


class Survey(Section, frozen=True):
    findings: list[Citation] = []
    needs_split: bool = False
    proposed_subtasks: Annotated[list[Subtask], Meta(max_length=4)] = []


class Diagnosis(Section, frozen=True):
    diagnosis: str
    reproduction: Literal["reproduced", "not-reproduced", "unknown"]
    evidence: list[str]


class Sourced(Section, frozen=True):
    claim: str
    evidence: str


class Research(Section, frozen=True):
    source: Literal["local", "external"]
    findings: list[Sourced]


class Provenance(Section, frozen=True):
    confirmed_facts: list[str]
    missing_evidence: list[str]
    next_inspections: list[str]


class Passage(Section, frozen=True):
    title: str
    body: str


class Handbook(Section, frozen=True):
    project_name: str
    identity: str
    conventions: list[str]
    invariants: list[str]
    sections: list[Passage]


_CHECKS = '[{"name":"…","passed":true,"evidence":"what you saw"}]'

SHAPES: dict[ContractKind, tuple[type[Section], str]] = {
    "mutation-report": (
        Mutation,
        f'{{"mutatedPaths":["…"],"validations":{_CHECKS},"summary":"…"}}',
    ),
    "verifier-report": (Verdict, f'{{"verdict":"pass or fail","checks":{_CHECKS}}}'),
    "judge-report": (Judgement, f'{{"winner":1,"checks":{_CHECKS}}}'),
    "scout-report": (
        Survey,
        '{"findings":[{"claim":"…","path":"…","line":1}]} or '
        '{"needsSplit":true,"proposedSubtasks":[{"id":"a","task":"…","dependencies":[]}]}',
    ),
    "debugger-report": (
        Diagnosis,
        '{"diagnosis":"…","reproduction":"reproduced, not-reproduced or unknown","evidence":["…"]}',
    ),
    "research-report": (
        Research,
        '{"source":"local or external","findings":[{"claim":"…","evidence":"…"}]}',
    ),
    "provenance-report": (
        Provenance,
        '{"confirmedFacts":["…"],"missingEvidence":["…"],"nextInspections":["…"]}',
    ),
    "context-handbook": (
        Handbook,
        '{"projectName":"…","identity":"…","conventions":["…"],"invariants":["…"],'
        '"sections":[{"title":"…","body":"…"}]}',
    ),
}
"""With an example for the model. The other kinds take any text."""
