"""Evidence bundles: a folder with everything about a run or a session, with secrets redacted."""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from quire.core.errors import QuireError, UsageError
from quire.core.records import map_strings, new_id, now, to_json
from quire.core.text import escape_controls, repair_unicode
from quire.ledger.reader import LedgerReader
from quire.receipts.activity import NO_DETAIL, RunSteps
from quire.receipts.archive import RunArchive
from quire.receipts.evidence import EvidenceFinding, RunEvidence
from quire.receipts.receipt import ReceiptPart, RunReceipt
from quire.receipts.redaction import ReceiptRedactor
from quire.reports.export import render_session
from quire.settings.paths import Paths

FORMAT_VERSION = 1

BundleKind = Literal["run", "session"]


class Totals(ReceiptPart, frozen=True):
    """Sums over a bundle's runs. The cost is None unless every run has one."""

    runs: int
    tool_calls: int
    tokens: int
    cost_usd: float | None
    cost_estimated: bool = False


class BundleOverview(ReceiptPart, frozen=True):
    """A bundle's `overview.json`.

    `intact` says that every receipt verified. `statuses` gives each run's outcome.
    """

    version: int
    evidence_id: str
    generated_at: str
    intact: bool
    session_ids: list[str]
    statuses: dict[str, str]
    totals: Totals
    tags: list[str]
    files: list[str]


class _Findings(ReceiptPart, frozen=True):
    version: int
    findings: list[EvidenceFinding]


def build_bundle(runs: RunArchive, kind: BundleKind, name: str, receipts: Sequence[Path]) -> Path:
    """Write the bundle, in place of an earlier one, and return its folder."""
    evidence = [RunEvidence.load(runs.paths, path) for path in receipts]
    folder = runs.paths.evidence / f"{kind}-{name}"
    files = _render_files(evidence, runs.redact)
    files["transcript.md"] = runs.redact(_render_transcript(runs.paths, evidence, kind))
    files["overview.json"] = _pretty_json(
        _build_overview(folder.name, evidence, [*files, "overview.json"])
    )
    draft = folder.with_name(f".{new_id()}")
    draft.mkdir(mode=0o700, parents=True)
    try:
        for file, text in files.items():
            (draft / file).write_text(repair_unicode(text), "utf-8")
        shutil.rmtree(folder, ignore_errors=True)
        return draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def bundle_folders(paths: Paths) -> list[Path]:
    return [folder for kind in ("run", "session") for folder in paths.evidence.glob(f"{kind}-*")]


def find_bundle(paths: Paths, name: str) -> Path:
    """Find a bundle by the start of its id, or of its run's or session's."""
    start = name.strip().lower()
    found = [
        folder
        for folder in bundle_folders(paths)
        if any(each.startswith(start) for each in (folder.name, folder.name.partition("-")[2]))
    ]
    if len(found) != 1:
        fits = "fits several bundles" if found else "names no bundle"
        raise UsageError(f"`{name}` {fits}. `quire evidence list` lists them.")
    return found[0]


def read_bundle(folder: Path) -> tuple[BundleOverview, list[EvidenceFinding]]:
    try:
        overview = msgspec.json.decode((folder / "overview.json").read_bytes(), type=BundleOverview)
        found = msgspec.json.decode((folder / "findings.json").read_bytes(), type=_Findings)
    except (OSError, ValueError, RecursionError):
        raise QuireError(f"{folder} is damaged. `quire evidence build` makes it again.") from None
    return overview, found.findings


def _render_files(evidence: Sequence[RunEvidence], redact: ReceiptRedactor) -> dict[str, str]:
    def redact_value(value: object) -> Any:
        return map_strings(msgspec.to_builtins(value), redact)

    def lines(values: Iterable[object]) -> str:
        return "".join(f"{to_json(redact_value(value)).decode()}\n" for value in values)

    spans = {each.path.stem: each.span for each in evidence if each.span}
    steps = [
        {"runId": run, **msgspec.to_builtins(msgspec.structs.replace(step, detail=NO_DETAIL))}
        for run, span in spans.items()
        for step in RunSteps(span)
    ]
    receipts = _readable_receipts(evidence)
    findings = [finding for each in evidence for finding in each.findings]
    listed = (f"- **{f.tag}** ({f.severity}, run {f.run_id}): {f.message}\n" for f in findings)
    raw = (msgspec.json.decode(line) for span in spans.values() for line, _ in span.lines())
    checks = [{"runId": run.run_id, "checks": run.checks} for run in receipts if run.checks]
    protected = [{"runId": run.run_id, "path": p} for run in receipts for p in run.safety.protected]
    return {
        "trace.raw.jsonl": lines(entry for entry in raw if entry.get("kind") != "shell"),
        "trace.cleaned.jsonl": lines(steps),
        "tool-events.jsonl": lines(step for step in steps if step["kind"] == "tool_call"),
        "audit-linked.jsonl": lines(decision for each in evidence for decision in each.decisions),
        "receipt.json": _versioned_json(
            receipts=[_read_envelope(d.path) for d in evidence if d.receipt]
        ),
        "gate-decisions.json": _versioned_json(decisions=checks),
        "protected-artifacts.json": _versioned_json(artifacts=protected),
        "findings.json": _versioned_json(findings=redact_value(findings)),
        "findings.md": escape_controls(redact(f"# Findings\n\n{''.join(listed)}")),
    }


def _render_transcript(paths: Paths, evidence: Sequence[RunEvidence], kind: BundleKind) -> str:
    """Render the session as Markdown. A run's has the earlier turns, since the model saw those."""
    for run in _readable_receipts(evidence)[-1:]:
        with suppress(OSError, QuireError):
            ledger = LedgerReader(paths.sessions / run.ledger.path)
            if kind == "run":
                earlier = (
                    i for i, at in ledger.locations.newest_first() if at.offset < run.ledger.end
                )
                ledger.leaf = next(earlier, None)
            return render_session(ledger, paths, "md", command_diffs=False)
    return "There is no transcript. findings.md says why.\n"


def _build_overview(name: str, evidence: Sequence[RunEvidence], files: list[str]) -> BundleOverview:
    receipts = _readable_receipts(evidence)
    costs = [run.cost_usd for run in receipts if run.cost_usd is not None]
    return BundleOverview(
        version=FORMAT_VERSION,
        evidence_id=name,
        generated_at=now(),
        intact=not any(each.verdict.faults for each in evidence),
        session_ids=sorted({run.lineage.session_id for run in receipts}),
        statuses={d.path.stem: d.receipt.outcome if d.receipt else "unknown" for d in evidence},
        totals=Totals(
            runs=len(evidence),
            tool_calls=sum(tool.count for run in receipts for tool in run.tools),
            tokens=sum(run.tokens.total for run in receipts),
            cost_usd=sum(costs) if len(costs) == len(evidence) else None,
            cost_estimated=any(run.cost_estimated for run in receipts),
        ),
        tags=sorted({finding.tag for each in evidence for finding in each.findings}),
        files=sorted(files),
    )


def _readable_receipts(evidence: Sequence[RunEvidence]) -> list[RunReceipt]:
    return [each.receipt for each in evidence if each.receipt]


def _read_envelope(path: Path) -> Any:
    return msgspec.json.decode(path.read_text("utf-8-sig"))


def _versioned_json(**content: object) -> str:
    return _pretty_json({"version": FORMAT_VERSION, **content})


def _pretty_json(value: object) -> str:
    return f"{msgspec.json.format(to_json(value)).decode()}\n"
