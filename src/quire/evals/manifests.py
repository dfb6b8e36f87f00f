"""Change manifests: what a change to the agent is for, what it may break, and how that is known."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from quire.core.errors import UsageError
from quire.core.records import now
from quire.core.schema import SchemaError, convert_user_input
from quire.core.text import format_list
from quire.settings.paths import Paths
from quire.settings.schema import Section
from quire.storage.documents import read_mapping

FORMAT_VERSION = 1
EXPLORATORY = "exploratory-1"

_LOW_RISK_LEVELS = ("prompt", "tool-description", "memory")


class Impact(Section, frozen=True):
    """The expected effect of a change on risk, tokens and time."""

    risk: Literal["lower", "same", "higher"]
    token_delta: float | None = None
    wall_time_delta_ms: float | None = None


class ManifestChange(Section, frozen=True, kw_only=True):
    """One change to the agent, with its cause, its evidence and its predicted effects."""

    id: str
    component_ids: list[str] = []
    files_changed: list[str] = []
    authority_level: Literal[
        "prompt",
        "tool-description",
        "memory",
        "tool-implementation",
        "middleware",
        "runtime",
        "safety",
        "schema",
        "cli",
    ]
    evidence_refs: list[str] = []
    root_cause: str
    targeted_fix: str
    predicted_fixes: list[str] = []
    predicted_regressions: list[str] = []
    validation_plan: list[str] | str
    rollback_plan: str
    expected_budget_impact: Impact | None = None


class ChangeManifest(Section, frozen=True):
    """The changes of one iteration."""

    version: Literal[1]
    iteration_id: str
    base_git_sha: str
    created_at: str
    changes: Annotated[list[ManifestChange], Meta(min_length=1)]


def blank_manifest(head: str | None) -> ChangeManifest:
    change = ManifestChange(
        id="change-1",
        authority_level="prompt",
        root_cause="",
        targeted_fix="",
        validation_plan=[],
        rollback_plan="",
    )
    return ChangeManifest(1, EXPLORATORY, head or "", now(), [change])


def read_manifest(path: Path) -> ChangeManifest:
    values = read_mapping(path, newest=FORMAT_VERSION)
    try:
        return convert_user_input(values, ChangeManifest)
    except SchemaError as error:
        raise UsageError(f"{path}: {error}") from None


def manifest_faults(
    manifest: ChangeManifest, paths: Paths, components: Collection[str]
) -> Iterator[str]:
    stored = {path.stem for folder in (paths.evidence, paths.evals) for path in folder.glob("*")}
    names = [change.id for change in manifest.changes]
    for change in manifest.changes:
        required = {
            "rootCause": change.root_cause,
            "targetedFix": change.targeted_fix,
            "validationPlan": "".join(change.validation_plan),
            "rollbackPlan": change.rollback_plan,
        }
        faults = [f"`{key}` is empty." for key, text in required.items() if not text.strip()]
        if names.count(change.id) > 1:
            faults.append("Another change has its `id`.")
        if not (change.component_ids or change.files_changed):
            faults.append("Name one of `componentIds` or `filesChanged`.")
        for name in (name for name in change.component_ids if name not in components):
            faults.append(f"There is no component `{name}`. See `quire components list`.")
        if not (change.predicted_regressions or change.authority_level in _LOW_RISK_LEVELS):
            faults.append(f"At the level {change.authority_level}, give `predictedRegressions`.")
        if not (change.evidence_refs or manifest.iteration_id == EXPLORATORY):
            faults.append(f"Only the iteration {EXPLORATORY} may have no `evidenceRefs`.")
        for name in (name for name in change.evidence_refs if name not in stored):
            faults.append(f"`{name}` is no eval, and no bundle of `quire evidence list`.")
        yield from (f"{change.id}: {fault}" for fault in faults)


def summary_rows(manifest: ChangeManifest) -> list[list[str]]:
    rows = [["CHANGE", "LEVEL", "TOUCHES", "SHOULD FIX", "MAY BREAK"]]
    for each in manifest.changes:
        touched = [*each.component_ids, *each.files_changed]
        lists = touched, each.predicted_fixes, each.predicted_regressions
        rows.append([each.id, each.authority_level, *(format_list(names, 3) for names in lists)])
    return rows
