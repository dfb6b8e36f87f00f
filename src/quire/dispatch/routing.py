"""Choosing the target and the model for a worker."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from msgspec.structs import replace

from quire.core.errors import QuireError, UsageError
from quire.core.records import Record
from quire.core.text import did_you_mean
from quire.core.work import LOCAL
from quire.dispatch.context import DispatchContext, ParentPermissions
from quire.dispatch.nodes import NodeCandidates
from quire.dispatch.request import WorkerTask
from quire.models.route import ModelChoice, Route, choose_model, choose_target, resolve_route
from quire.models.runtimes import RUNTIMES, runtime_id
from quire.models.servers import last_survey
from quire.settings.paths import Paths
from quire.settings.schema import ModelRole, Profile, Target

CAPABILITIES = ("tools", "vision", "reasoning", "local")
ACP = "acp"
"""The target that is recorded for a delegate, which chooses its own model."""


class WorkerRoute(Record, frozen=True):
    """The model that a worker uses and the nodes that it may run on."""

    models: tuple[ModelRole, ...]
    """The first is used. With failover, the next stands in if its target fails."""
    is_priced: bool = False
    skipped: tuple[str, ...] = ()
    """Why each preferred route was not taken."""
    node_candidates: NodeCandidates = NodeCandidates()

    @property
    def target(self) -> str | None:
        return self.models[0].target

    @property
    def may_be_remote(self) -> bool:
        return self.node_candidates.nodes != (LOCAL,)

    def __str__(self) -> str:
        names = ("/".join(filter(None, (each.target, each.model))) for each in self.models)
        nodes = f" (node {self.node_candidates})" if self.may_be_remote else ""
        return " or else ".join(names) + nodes


def choose_route(
    context: DispatchContext,
    agent: str,
    task: WorkerTask,
    *,
    max_cost_usd: float | None,
    failover: bool = False,
    on_cooldown: Collection[str] = (),
) -> WorkerRoute:
    """Return the first route that suits a task, or raise `UsageError`.

    The task's `target` is a pin, which never falls back. A cost limit rules out unknown prices.
    The `on_cooldown` targets have just failed, and are skipped.
    """
    permissions = context.permissions()
    settings = permissions.settings
    for name in set(task.requires or ()).difference(CAPABILITIES):
        raise UsageError(f"There is no capability `{name}`. {did_you_mean(name, CAPABILITIES)}")
    pin = task.node
    skipped: list[str] = []
    by_target: dict[str, WorkerRoute] = {}
    for label, role in _candidates(permissions, agent, task):
        try:
            if role is None:
                raise UsageError("there is no such profile.")
            choice = ModelChoice(role.target or permissions.route.target, task.model or role.model)
            target = choose_target(settings, choice)
            model = choose_model(settings, choice, target)
            known = _known_route(context.paths, permissions, target, model)
            _require_fit(target, known, task, max_cost_usd is not None, on_cooldown)
        except UsageError as error:
            skipped.append(f"{label}: {error}")
            continue
        if isinstance(role, Profile) and not by_target:
            pin = pin or role.node
        chosen = ModelRole(target.id, model, task.thinking_level or role.thinking_level)
        is_priced = bool(known and known.pricing)
        by_target.setdefault(target.id, WorkerRoute((chosen,), is_priced, tuple(skipped)))
        if not failover:
            break
    if not (routes := list(by_target.values())):
        raise UsageError(f"No route will do for `{agent}`. {' '.join(skipped)}")
    return replace(
        routes[0],
        models=tuple(route.models[0] for route in routes),
        is_priced=any(route.is_priced for route in routes),
        node_candidates=context.pool.node_candidates(
            settings.fleet, pin or settings.workers.default.node, routes[0].target, failover
        ),
    )


def _candidates(
    permissions: ParentPermissions, agent: str, task: WorkerTask
) -> Iterator[tuple[str, ModelRole | None]]:
    """Yield the models to try, best first, each with a label. A missing profile is None."""
    workers = permissions.settings.workers
    if task.target:
        yield f"Target {task.target}", ModelRole(task.target)
        return
    for name in filter(None, (task.profile, workers.agent_bindings.get(agent))):
        yield f"Profile {name}", workers.profiles.get(name)
    if task.requires or task.runtime:
        yield from ((f"Profile {name}", role) for name, role in workers.profiles.items())
    default = workers.default
    yield "The default", default if default.target or default.model else permissions.route


def _known_route(
    paths: Paths, permissions: ParentPermissions, target: Target, model: str | None
) -> Route | None:
    """Return what is known without asking the server. The worker will find out the rest."""
    with suppress(QuireError):
        served = last_survey(target, paths) or ()
        return resolve_route(
            permissions.settings, ModelChoice(model=model, api_key=""), target, paths, served
        )
    return None


def _require_fit(
    target: Target,
    route: Route | None,
    task: WorkerTask,
    needs_price: bool,
    on_cooldown: Collection[str],
) -> None:
    runtime = RUNTIMES[target.runtime.lower()]
    has = {
        "tools": target.capabilities.tools,
        "vision": route is not None and route.info.vision,
        "reasoning": target.capabilities.reasoning is True,
        "local": not runtime.is_cloud,
    }
    is_unpriced = runtime.is_cloud and not (route and route.pricing)
    faults = [f"is not known to have `{name}`" for name in task.requires or () if not has[name]]
    if task.runtime and runtime_id(task.runtime) != runtime.id:
        faults.append("is of another runtime")
    if needs_price and is_unpriced:
        faults.append("has no known price")
    if target.id in on_cooldown:
        faults.append("has just failed, and rests for workers.resilienceCooldownMs")
    if faults:
        raise UsageError(f"`{target.id}` {faults[0]}.")
