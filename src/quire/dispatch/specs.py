"""Writing a worker's spec, which never allows more than its parent's authority does."""

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from quire.core.errors import QuireError
from quire.dispatch import protocol
from quire.dispatch.context import ParentPermissions
from quire.dispatch.plan import PlanStep
from quire.models.keys import required_key
from quire.settings.paths import Paths
from quire.settings.schema import Fleet


def spec_for(
    step: PlanStep,
    authority: ParentPermissions,
    project: Path,
    root: Path,
    prompt: str,
    *,
    allowance: float | None,
    has_board: bool,
    may_run: bool,
    covered: bool,
) -> protocol.Spec:
    """`root` is the project, or a worktree to which the parent's bounds on it are carried over."""
    settings, recipe = authority.settings, step.recipe

    def moved(path: str) -> str:
        is_inside = Path(path).is_relative_to(project)
        return str(root / Path(path).relative_to(project)) if is_inside else path

    calls = min(recipe.budget.tool_calls, settings.guardrails.worker_tool_call_cap)
    reserve = min(recipe.budget.read_reserve or 0, calls - 1)
    withheld = {"ledger": not has_board, "web_fetch": not settings.web.enabled}
    withheld |= dict.fromkeys(("bash", "verify", "jobs"), not may_run)
    grants = (g for g in authority.grants if root == project or g.kind not in ("outside", "line"))
    roots = authority.write_roots
    if roots is None and root != project:
        roots = (str(project),)
    ceiling = settings.budget.session_ceiling_usd if allowance is None else allowance
    return protocol.Spec(
        version=protocol.VERSION,
        root=str(root),
        recipe=replace(
            recipe,
            tools=tuple(tool for tool in recipe.tools if not withheld.get(tool)),
            budget=replace(recipe.budget, tool_calls=calls, read_reserve=reserve),
        ),
        prompt=prompt,
        settings=replace(
            settings,
            autonomy="read-only" if step.only_looks else settings.autonomy,
            orchestrator=step.way.route,
            budget=replace(settings.budget, session_ceiling_usd=ceiling),
        ),
        project=str(project),
        api_key=authority.api_key
        if authority.key_target in (None, step.way.route.target)
        else None,
        grants=tuple(grants),
        protected=tuple(replace(each, path=moved(each.path)) for each in authority.protected),
        write_roots=None if roots is None else tuple(map(moved, roots)),
        covered=covered,
    )


def for_a_node(spec: protocol.Spec, paths: Paths) -> protocol.Spec:
    """A node has none of this environment, so it is sent its key. It places no work further."""
    settings, key = spec.settings, spec.api_key
    for target in (each for each in settings.targets if each.id == settings.orchestrator.target):
        with suppress(QuireError):  # the worker will say what is wrong
            key = required_key(target, paths, key)
    return replace(spec, api_key=key, settings=replace(settings, fleet=Fleet()))
