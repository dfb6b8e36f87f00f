"""Choosing the target and the model for a worker."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from msgspec.structs import replace

from quire.core.errors import QuireError, UsageError
from quire.core.model import ThinkingLevel
from quire.core.records import Record
from quire.core.text import did_you_mean
from quire.core.work import LOCAL
from quire.dispatch.context import DispatchContext, ParentPermissions
from quire.dispatch.nodes import NodeCandidates
from quire.models.route import ModelChoice, Route, choose_model, choose_target, route_to
from quire.models.runtimes import RUNTIMES, runtime_id
from quire.models.servers import remembered
from quire.settings.paths import Paths
from quire.settings.schema import Profile, Role, Target

CAPABILITIES = ("tools", "vision", "reasoning", "local")
ACP = "acp"
"""Stands for the target of a delegate, whose model is its own affair."""


class RouteRequest(Record, frozen=True):
    """A `target` is a pin, which never falls back. A cost limit rules out unknown prices."""

    target: str | None = None
    model: str | None = None
    thinking: ThinkingLevel | None = None
    profile: str | None = None
    runtime: str | None = None
    requires: tuple[str, ...] = ()
    max_cost_usd: float | None = None
    failover: bool = False
    node: str | None = None


class WorkerRoute(Record, frozen=True):
    """`passed_over` says why each preferred route was not taken. `spares` stand in if it fails."""

    route: Role
    is_priced: bool
    passed_over: tuple[str, ...] = ()
    spares: tuple[Role, ...] = ()
    node_candidates: NodeCandidates = NodeCandidates()

    @property
    def may_be_remote(self) -> bool:
        return self.node_candidates.nodes != (LOCAL,)

    def __str__(self) -> str:
        routes = (self.route, *self.spares)
        models = " or else ".join("/".join(filter(None, (r.target, r.model))) for r in routes)
        return models + (f" (node {self.node_candidates})" if self.may_be_remote else "")


def choose_way(
    host: DispatchContext, agent: str, route_request: RouteRequest, resting: Collection[str] = ()
) -> WorkerRoute:
    """Take the first route that will do. The `resting` targets have failed a moment ago."""
    paths, authority, pin = host.paths, host.authority(), route_request.node
    settings, reasons = authority.settings, list[str]()
    fitting: dict[str, WorkerRoute] = {}
    for name in set(route_request.requires).difference(CAPABILITIES):
        raise UsageError(f"There is no capability `{name}`. {did_you_mean(name, CAPABILITIES)}")
    for label, role in _candidates(authority, agent, route_request):
        try:
            if role is None:
                raise UsageError("there is no such profile.")
            choice = ModelChoice(
                role.target or authority.route.target, route_request.model or role.model
            )
            target = choose_target(settings, choice)
            model = choose_model(settings, choice, target)
            route = _known_route(paths, authority, target, model)
            _require_fit(target, route, route_request, resting)
        except UsageError as error:
            reasons.append(f"{label}: {error}")
            continue
        taken = Role(target.id, model, route_request.thinking or role.thinking_level)
        if isinstance(role, Profile) and not fitting:
            pin = pin or role.node
        fitting.setdefault(
            target.id, WorkerRoute(taken, bool(route and route.pricing), tuple(reasons))
        )
        if not route_request.failover:
            break
    if ways := list(fitting.values()):
        spares = tuple(way.route for way in ways[1:])
        pin, first = pin or settings.workers.default.node, ways[0].route.target
        node_candidates = host.roster.node_candidates(
            settings.fleet, pin, first, route_request.failover
        )
        is_priced = any(way.is_priced for way in ways)
        return replace(ways[0], is_priced=is_priced, spares=spares, node_candidates=node_candidates)
    raise UsageError(f"No route will do for `{agent}`. {' '.join(reasons)}")


def _candidates(
    authority: ParentPermissions, agent: str, route_request: RouteRequest
) -> Iterator[tuple[str, Role | None]]:
    workers = authority.settings.workers
    if route_request.target:
        yield f"Target {route_request.target}", Role(route_request.target)
        return
    for name in filter(None, (route_request.profile, workers.agent_bindings.get(agent))):
        yield f"Profile {name}", workers.profiles.get(name)
    if route_request.requires or route_request.runtime:
        yield from ((f"Profile {name}", role) for name, role in workers.profiles.items())
    default = workers.default
    yield "The default", default if default.target or default.model else authority.route


def _known_route(
    paths: Paths, authority: ParentPermissions, target: Target, model: str | None
) -> Route | None:
    """Return what is known without asking the server. The worker will find out the rest."""
    with suppress(QuireError):
        served = remembered(target, paths) or ()
        return route_to(
            authority.settings, ModelChoice(model=model, api_key=""), target, paths, served
        )
    return None


def _require_fit(
    target: Target, route: Route | None, route_request: RouteRequest, resting: Collection[str]
) -> None:
    runtime = RUNTIMES[target.runtime.lower()]
    has = {
        "tools": target.capabilities.tools,
        "vision": route is not None and route.info.vision,
        "reasoning": target.capabilities.reasoning is True,
        "local": not runtime.is_cloud,
    }
    is_unpriced = runtime.is_cloud and not (route and route.pricing)
    faults = [f"is not known to have `{name}`" for name in route_request.requires if not has[name]]
    if route_request.runtime and runtime_id(route_request.runtime) != runtime.id:
        faults.append("is of another runtime")
    if route_request.max_cost_usd is not None and is_unpriced:
        faults.append("has no known price")
    if target.id in resting:
        faults.append("has just failed, and rests for workers.resilienceCooldownMs")
    if faults:
        raise UsageError(f"`{target.id}` {faults[0]}.")
