"""Proposing a lesson from evidence, and deciding on one."""

from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from quire.core.errors import UsageError
from quire.core.records import new_id
from quire.core.text import one_line
from quire.memory.lessons import MAX_TEXT, Lesson, edit_lessons
from quire.receipts.archive import RunArchive, receipts_of_session
from quire.receipts.evidence import RunEvidence
from quire.settings.paths import Paths
from quire.settings.project_ids import ProjectRegistry

_ADVICE = {
    "missing-dependency": "Check for this before you build.",
    "build-failure": "Build early.",
    "test-failure": "Run that check before you finish.",
    "no-validation": "Run a check after your last change.",
    "proxy-validation": "Run the tests too.",
    "timeout": "Allow it more time, or run it as a job.",
    "cwd-missing": "Check where you are first.",
    "protected-artifact": "Leave that as it is.",
    "destructive-cleanup": "Do not clean up in that way.",
    "tool-loop": "When a call gives the same result again, try something else.",
}
"""Advice for each finding that the model could have avoided, the most telling first."""


def propose_lesson(paths: Paths, evidence: str, text: str | None, *, is_global: bool) -> Lesson:
    """Store a lesson for approval, or add the evidence to the same one if it exists.

    Without `text`, the lesson is made from a finding of the evidence.
    """
    runs = RunArchive(paths)
    ref, records = _load_evidence(runs, evidence)
    every = (each for record in records for each in record.findings)
    found = {each.tag: each.message for each in every if each.severity != "info"}
    from_findings = (
        f"An earlier run: {found[tag]} {advice}" for tag, advice in _ADVICE.items() if tag in found
    )
    if not (text := one_line(runs.redact(text or next(from_findings, "")), MAX_TEXT + 1)):
        raise UsageError(f"Nothing went wrong in {ref}. Say what it teaches with --lesson.")
    if len(text) > MAX_TEXT:
        raise UsageError(f"A lesson has at most {MAX_TEXT} characters. Shorten it.")
    run = next(record.receipt for record in records if record.receipt)
    project = str(ProjectRegistry(paths.state).locate(run.project, run.started_at) or run.project)
    new = Lesson(
        new_id(), "global" if is_global else "repo", project, text, [ref], datetime.now(UTC)
    )
    with edit_lessons(paths) as lessons:
        for at, old in enumerate(lessons):
            if (old.lesson, old.scope, old.project) == (text, new.scope, project):
                lessons[at] = replace(old, evidence_refs=sorted({*old.evidence_refs, ref}))
                return lessons[at]
        lessons.append(new)
    return new


def review_lesson(paths: Paths, name: str, *, approved: bool) -> Lesson:
    """Approve or reject a lesson. Approval verifies the evidence again, and resets the age."""
    prefix = name.strip().lower()
    decided_at = datetime.now(UTC)
    with edit_lessons(paths) as lessons:
        found = [at for at, each in enumerate(lessons) if prefix and each.id.startswith(prefix)]
        if len(found) != 1:
            raise UsageError(f"`{name}` does not name one lesson. `quire memory list` shows them.")
        lesson = replace(lessons[found[0]], approved=False, rejected_at=decided_at)
        if approved:
            for ref in lesson.evidence_refs[-1:]:
                _load_evidence(RunArchive(paths), ref)
            lesson = replace(lesson, approved=True, rejected_at=None, last_verified_at=decided_at)
        lessons[found[0]] = lesson
    return lesson


def _load_evidence(runs: RunArchive, name: str) -> tuple[str, list[RunEvidence]]:
    """Load and verify the evidence that a run's id or a bundle's name stands for.

    The bundle need not have been built.
    """
    kind, _, rest = name.strip().lower().rpartition("-")
    files: list[Path]
    if kind == "session":
        rest, files = receipts_of_session(runs, rest)
    else:
        kind = "run"
        files = [runs.find(rest)]
        rest = files[0].stem
    records = [RunEvidence.load(runs.paths, path) for path in files]
    for fault in (fault for record in records for fault in record.verdict.faults):
        raise UsageError(f"That evidence does not verify. {fault}")
    return f"{kind}-{rest}", records
