"""Every topology as one kind of plan: steps, and the steps that each must wait for."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from quire.core.errors import UsageError
from quire.core.records import Record, to_json
from quire.core.text import dollars, listed
from quire.core.work import Role
from quire.dispatch.recipes import LOCAL_READING_TOOLS, Recipe, Recipes, ResultContract
from quire.dispatch.request import MAX_TASKS, DispatchRequest, ReviewerOptions, WorkerTask
from quire.dispatch.routing import ACP, RouteRequest, WorkerRoute
from quire.settings.schema import Role as Route

Duty = Literal["work", "follow", "continue", "review", "revise", "compete", "judge"]
"""`follow` only waits for the step before, and `continue` is also given its answer."""

_PROFILES = {
    "minimal-local": LOCAL_READING_TOOLS,
    "science-local": (*LOCAL_READING_TOOLS, "verify"),
}
_BY_WORDING = {
    "tester": r"(add|write|extend)\b[^.]{0,30}\btests?",
    "documenter": r"document|(write|update|fix)\b[^.]{0,30}\b(docs?|documentation|readme)",
    "coder": r"implement|fix|add|change|refactor|rename|remove|port|create|make|write|optimi[sz]e",
    "verifier": r"verify|check|review|validate|run",
    "researcher": r"research|look up",
}
"""The agent for `auto`, by how the task begins. Any other task goes to the scout."""
_ROLES: dict[str, Role] = {"read-only": "researcher", "verification": "verifier"}


class PlanStep(Record, frozen=True):
    id: str
    duty: Duty
    role: Role
    recipe: Recipe
    way: WorkerRoute
    worker_task: WorkerTask
    only_looks: bool
    after: tuple[str, ...] = ()


class Plan(Record, frozen=True):
    """The steps are in an order in which they could run. `ceiling_usd` is for them all."""

    topology: str
    steps: tuple[PlanStep, ...]
    setup: str = ""
    ceiling_usd: float | None = None

    @property
    def digest(self) -> str:
        """Identify what is approved. The ceiling may fall meanwhile, as other work is paid for."""
        return hashlib.sha256(to_json(replace(self, ceiling_usd=None))).hexdigest()

    @property
    def width(self) -> int:
        return sum(not step.after for step in self.steps)

    @property
    def works_in_project(self) -> bool:
        """If not, what changes in the project while it runs is somebody else's doing."""
        return self.topology != "compete" and not all(step.only_looks for step in self.steps)

    def __str__(self) -> str:
        counts = Counter(f"{step.recipe.id} on {step.way}" for step in self.steps)
        steps = listed([f"{who} ×{n}" if n > 1 else who for who, n in counts.items()], 12)
        ceiling = (
            f", for at most {dollars(self.ceiling_usd)}" if self.ceiling_usd is not None else ""
        )
        after = f", after `{self.setup}`" if self.setup else ""
        return f"{self.topology}: {steps}{after}{ceiling}"


def compile_plan(
    request: DispatchRequest, recipes: Recipes, route: Callable[[str, RouteRequest], WorkerRoute]
) -> Plan:
    """Raise `UsageError` before anything starts if any part of the request will not do."""
    _require_sense(request)

    def step(name: str, duty: Duty, worker_task: WorkerTask, *after: str) -> PlanStep:
        recipe = fitted(recipes, worker_task, duty)
        route_request = RouteRequest(
            *(
                worker_task.target,
                worker_task.model,
                worker_task.thinking_level,
                worker_task.profile,
                worker_task.runtime,
            ),
            requires=worker_task.requires or (),
            max_cost_usd=request.max_cost_usd,
            failover=request.failover,
            node=worker_task.node,
        )
        usual = role_of(recipe)
        role: Role = "reviewer" if duty == "review" else "judge" if duty == "judge" else usual
        is_foreign = recipe.source == "acp"
        way = (
            WorkerRoute(Route(ACP, recipe.id), False)
            if is_foreign
            else route(recipe.id, route_request)
        )
        return PlanStep(
            name,
            duty,
            role,
            recipe,
            way,
            worker_task,
            recipes.reading_tools(recipe) == recipe.tools,
            after,
        )

    first = request.worker_tasks[0]
    if request.mode == "compete":
        steps = [step(str(n + 1), "compete", first) for n in range(request.candidates)]
        judge = step("judge", "judge", _gated(request.judge, first), *(each.id for each in steps))
        return Plan("compete", (*steps, judge), request.setup)
    if gate := request.review:
        steps = []
        for cycle in range(1, gate.max_cycles + 1):
            before = [each.id for each in steps[-1:]]
            steps.append(step(f"build{cycle}", "revise" if before else "work", first, *before))
            steps.append(step(f"review{cycle}", "review", _gated(gate, first), f"build{cycle}"))
        return Plan("review", tuple(steps))
    duties: dict[str, Duty] = {"sequential": "follow", "pipeline": "continue"}
    duty = duties.get(request.mode)
    steps = [
        step(str(n + 1), duty, worker_task, str(n))
        if duty and n
        else step(str(n + 1), "work", worker_task)
        for n, worker_task in enumerate(request.worker_tasks)
    ]
    return Plan(request.mode if steps[1:] else "single", tuple(steps))


def role_of(recipe: Recipe) -> Role:
    return _ROLES.get(recipe.capability_class, "builder")


def _require_sense(request: DispatchRequest) -> None:
    worker_tasks, is_gated = request.worker_tasks, request.review or request.mode == "compete"
    faults = {
        "Give a task, or tasks, with words in each.": not (
            worker_tasks and all(e.task.strip() for e in worker_tasks)
        ),
        f"Give at most {MAX_TASKS} tasks.": len(worker_tasks) > MAX_TASKS,
        "Review and compete each take one task.": is_gated and len(worker_tasks) > 1,
        "Choose review or compete, not both.": request.review and request.mode == "compete",
        "Only parallel work can be detached.": request.detach
        and (is_gated or request.mode != "parallel"),
        "A set-up command is only for compete.": request.setup and request.mode != "compete",
    }
    for fault in (fault for fault, holds in faults.items() if holds):
        raise UsageError(fault)


def _gated(gate: ReviewerOptions, work: WorkerTask) -> WorkerTask:
    agent = gate.agent or gate.reviewer or "verifier"
    own = WorkerTask(work.task, agent, timeout_ms=work.timeout_ms)
    return replace(own, target=gate.target, model=gate.model, node=gate.node)


def fitted(recipes: Recipes, worker_task: WorkerTask, duty: Duty) -> Recipe:
    """Narrow a recipe to its task. A reviewer or a judge can only look."""
    name = worker_task.agent or "coder"
    recipe = recipes.get(_agent_for(worker_task.task) if name.lower() == "auto" else name)
    if worker_task.persona and not recipe.is_for_users:
        raise UsageError(f"The persona of `{recipe.id}` cannot be replaced.")
    bounds = (
        worker_task.persona,
        worker_task.tool_profile,
        worker_task.target,
        worker_task.model,
        worker_task.node,
    )
    if recipe.source == "acp" and (any(bounds) or duty in ("review", "judge", "compete")):
        raise UsageError(
            f"`{recipe.id}` is another program, so Quire cannot choose its model, persona, tools "
            "or node, or have it review, judge or compete."
        )
    allowed = _PROFILES.get(worker_task.tool_profile or "", recipe.tools)
    if duty in ("review", "judge"):
        contract = ResultContract("verifier-report" if duty == "review" else "judge-report")
        recipe, allowed = replace(recipe, result_contract=contract), recipes.reading_tools(recipe)
    tools = tuple(tool for tool in recipe.tools if tool in allowed)
    return replace(recipe, tools=tools, persona=worker_task.persona or recipe.persona)


def _agent_for(task: str) -> str:
    fits = (
        a for a, words in _BY_WORDING.items() if re.match(rf"(?i)\W*(please )?({words})\b", task)
    )
    return next(fits, "scout")
