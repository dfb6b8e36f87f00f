"""Evidence bundles: a folder that has all about a run or a session, with secrets struck out."""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from quire.core.errors import QuireError
from quire.core.records import new_id, now, to_json
from quire.core.text import printable, well_formed
from quire.ledger.reader import LedgerReader
from quire.receipts.activity import RunSteps
from quire.receipts.archive import RunArchive
from quire.receipts.dossier import RunEvidence
from quire.receipts.findings import EvidenceFinding
from quire.receipts.receipt import ReceiptPart, RunReceipt
from quire.receipts.redaction import Redactor
from quire.reports.export import render_session
from quire.settings.paths import Paths

FORMAT_VERSION = 1

Kind = Literal["run", "session"]


class Totals(ReceiptPart, frozen=True):
    runs: int
    tool_calls: int
    tokens: int
    cost_usd: float | None


class BundleOverview(ReceiptPart, frozen=True):
    """`intact` says that every receipt verified. `statuses` gives each run's outcome."""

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


def build_bundle(runs: RunArchive, kind: Kind, name: str, receipts: Sequence[Path]) -> Path:
    """Write the bundle, in place of an earlier one, and return its folder."""
    dossiers = [RunEvidence.of(runs.paths, path) for path in receipts]
    folder = runs.paths.evidence / f"{kind}-{name}"
    files = _files(dossiers, runs.redact)
    files["transcript.md"] = runs.redact(_transcript(runs.paths, dossiers, kind))
    files["overview.json"] = _pretty(_overview(folder.name, dossiers, [*files, "overview.json"]))
    draft = folder.with_name(f".{new_id()}")
    draft.mkdir(mode=0o700, parents=True)
    try:
        for file, text in files.items():
            (draft / file).write_text(well_formed(text), "utf-8")
        shutil.rmtree(folder, ignore_errors=True)
        return draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def bundle_folders(paths: Paths) -> list[Path]:
    return [folder for kind in ("run", "session") for folder in paths.evidence.glob(f"{kind}-*")]


def read_bundle(folder: Path) -> tuple[BundleOverview, list[EvidenceFinding]]:
    try:
        overview = msgspec.json.decode((folder / "overview.json").read_bytes(), type=BundleOverview)
        found = msgspec.json.decode((folder / "findings.json").read_bytes(), type=_Findings)
    except (OSError, ValueError, RecursionError):
        raise QuireError(f"{folder} is damaged. `quire evidence build` makes it again.") from None
    return overview, found.findings


def _files(dossiers: Sequence[RunEvidence], redact: Redactor) -> dict[str, str]:
    def clean(value: object) -> Any:
        return redact.within(msgspec.to_builtins(value))

    def lines(values: Iterable[object]) -> str:
        return "".join(f"{to_json(clean(value)).decode()}\n" for value in values)

    spans = {each.path.stem: each.span for each in dossiers if each.span}
    steps = [
        {"runId": run, **msgspec.to_builtins(step)}
        for run, span in spans.items()
        for step in RunSteps(span)
    ]
    sound = _sound(dossiers)
    findings = [finding for each in dossiers for finding in each.findings]
    listed = (f"- **{f.tag}** ({f.severity}, run {f.run_id}): {f.message}\n" for f in findings)
    raw = (msgspec.json.decode(line) for span in spans.values() for line, _ in span.lines())
    checks = [{"runId": run.run_id, "checks": run.checks} for run in sound if run.checks]
    protected = [{"runId": run.run_id, "path": p} for run in sound for p in run.safety.protected]
    return {
        "trace.raw.jsonl": lines(raw),
        "trace.cleaned.jsonl": lines(steps),
        "tool-events.jsonl": lines(step for step in steps if step["kind"] == "tool_call"),
        "audit-linked.jsonl": lines(decision for each in dossiers for decision in each.decisions),
        "receipt.json": _versioned(receipts=[_envelope(d.path) for d in dossiers if d.receipt]),
        "gate-decisions.json": _versioned(decisions=checks),
        "protected-artifacts.json": _versioned(artifacts=protected),
        "findings.json": _versioned(findings=clean(findings)),
        "findings.md": printable(redact(f"# Findings\n\n{''.join(listed)}")),
    }


def _transcript(paths: Paths, dossiers: Sequence[RunEvidence], kind: Kind) -> str:
    """A run's transcript has the turns that led up to it, since the model saw those."""
    for run in _sound(dossiers)[-1:]:
        with suppress(OSError, QuireError):
            ledger = LedgerReader(paths.sessions / run.ledger.path)
            if kind == "run":
                earlier = (
                    i for i, at in ledger.places.newest_first() if at.offset < run.ledger.end
                )
                ledger.leaf = next(earlier, None)
            return render_session(ledger, paths.blobs, "md")
    return "There is no transcript. findings.md says why.\n"


def _overview(name: str, dossiers: Sequence[RunEvidence], files: list[str]) -> BundleOverview:
    sound = _sound(dossiers)
    costs = [run.cost_usd for run in sound if run.cost_usd is not None]
    return BundleOverview(
        version=FORMAT_VERSION,
        evidence_id=name,
        generated_at=now(),
        intact=not any(each.verdict.faults for each in dossiers),
        session_ids=sorted({run.lineage.session_id for run in sound}),
        statuses={d.path.stem: d.receipt.outcome if d.receipt else "unknown" for d in dossiers},
        totals=Totals(
            runs=len(dossiers),
            tool_calls=sum(tool.count for run in sound for tool in run.tools),
            tokens=sum(run.tokens.total for run in sound),
            cost_usd=sum(costs) if len(costs) == len(dossiers) else None,
        ),
        tags=sorted({finding.tag for each in dossiers for finding in each.findings}),
        files=sorted(files),
    )


def _sound(dossiers: Sequence[RunEvidence]) -> list[RunReceipt]:
    return [each.receipt for each in dossiers if each.receipt]


def _envelope(path: Path) -> Any:
    return msgspec.json.decode(path.read_text("utf-8-sig"))


def _versioned(**content: object) -> str:
    return _pretty({"version": FORMAT_VERSION, **content})


def _pretty(value: object) -> str:
    return f"{msgspec.json.format(to_json(value)).decode()}\n"
