"""Plans, which are steps and the steps that each waits for, and compiling a dispatch to one."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable
from typing import Generic, Literal, TypeVar

from msgspec.structs import replace

from quire.core.errors import UsageError
from quire.core.records import Record, to_json
from quire.core.text import format_dollars, format_list
from quire.core.work import Role
from quire.dispatch.recipes import LOCAL_READING_TOOLS, Recipe, Recipes, ResultContract
from quire.dispatch.request import MAX_TASKS, DispatchRequest, ReviewerOptions, WorkerTask
from quire.dispatch.routing import ACP, WorkerRoute
from quire.settings.schema import ModelRole

StepKind = Literal["work", "follow", "continue", "review", "revise", "compete", "judge"]
"""A step's part in its topology. `follow` waits for a step, and `continue` also gets its answer."""

_PROFILES = {
    "minimal-local": LOCAL_READING_TOOLS,
    "science-local": (*LOCAL_READING_TOOLS, "verify"),
}
_AGENT_BY_WORDING = {
    "tester": r"(add|write|extend)\b[^.]{0,30}\btests?",
    "documenter": r"document|(write|update|fix)\b[^.]{0,30}\b(docs?|documentation|readme)",
    "coder": r"implement|fix|add|change|refactor|rename|remove|port|create|make|write|optimi[sz]e",
    "verifier": r"verify|check|review|validate|run",
    "researcher": r"research|look up",
}
"""The agent for `auto`, by how the task begins. Any other task goes to the scout."""
_ROLE_BY_CLASS: dict[str, Role] = {"read-only": "researcher", "verification": "verifier"}
_ROLE_BY_KIND: dict[str, Role] = {"review": "reviewer", "judge": "judge"}


class PlanStep(Record, frozen=True, kw_only=True):
    """One unit of work in a plan."""

    id: str
    after: tuple[str, ...] = ()
    """The steps that must be over before it starts."""
    wave: int = 0
    """Its group, in a plan that is run one group at a time."""


class AgentStep(PlanStep, frozen=True, kw_only=True):
    """A step that a worker does: its task, with the recipe and the route chosen for it."""

    kind: StepKind
    role: Role
    recipe: Recipe
    route: WorkerRoute
    worker_task: WorkerTask
    is_read_only: bool


StepT = TypeVar("StepT", bound=PlanStep)


class Plan(Record, Generic[StepT], frozen=True):
    """What a dispatch or a fleet contract compiles to, and what a `PlanRunner` runs."""

    topology: str
    steps: tuple[StepT, ...]
    """In an order in which they could run."""
    digest: str
    """The hash of what is approved, and of what a run must keep in order to be resumed."""
    width: int
    """The most steps that run at a time."""
    is_queued: bool = False
    """Whether all of its workers wait in a scheduler's queue, so that it takes no slots."""
    setup: str = ""
    """A command to run in each candidate's worktree."""
    ceiling_usd: float | None = None
    """The most that all the steps may spend. It is not hashed, as it falls with other spending."""
    is_internal: bool = False
    """Whether Quire made the plan for its own ends, such as drafting a handbook."""

    @property
    def waves(self) -> dict[int, list[StepT]]:
        waves: dict[int, list[StepT]] = {}
        for step in sorted(self.steps, key=lambda step: step.wave):
            waves.setdefault(step.wave, []).append(step)
        return waves

    @property
    def works_in_project(self: "Plan[AgentStep]") -> bool:
        """Whether a dispatch may change the project's own files while it runs."""
        return self.topology != "compete" and not all(step.is_read_only for step in self.steps)

    def describe(self: "Plan[AgentStep]") -> str:
        """Return the line by which a person approves a dispatch."""
        counts = Counter(f"{step.recipe.id} on {step.route}" for step in self.steps)
        steps = format_list([f"{who} ×{n}" if n > 1 else who for who, n in counts.items()], 12)
        setup = f", after `{self.setup}`" if self.setup else ""
        ceiling = (
            "" if self.ceiling_usd is None else f", for at most {format_dollars(self.ceiling_usd)}"
        )
        return f"{self.topology}: {steps}{setup}{ceiling}"


def compile_dispatch(
    request: DispatchRequest, recipes: Recipes, route: Callable[[str, WorkerTask], WorkerRoute]
) -> Plan[AgentStep]:
    """Turn a request into a plan, or raise `UsageError` if any part of it is invalid."""
    _validate(request)

    def step(name: str, kind: StepKind, task: WorkerTask, *after: str) -> AgentStep:
        recipe = narrow_recipe(recipes, task, kind)
        is_delegate = recipe.source == "acp"
        return AgentStep(
            id=name,
            after=after,
            kind=kind,
            role=_ROLE_BY_KIND.get(kind) or role_of(recipe),
            recipe=recipe,
            route=WorkerRoute((ModelRole(ACP, recipe.id),))
            if is_delegate
            else route(recipe.id, task),
            worker_task=task,
            is_read_only=recipes.reading_tools(recipe) == recipe.tools,
        )

    topology, steps = _lay_out(request, step)
    return Plan(
        topology=topology,
        steps=tuple(steps),
        digest=hashlib.sha256(to_json((topology, steps, request.setup))).hexdigest(),
        width=sum(not step.after for step in steps),
        is_queued=all(step.route.node_candidates.is_queued for step in steps),
        setup=request.setup,
    )


def _lay_out(
    request: DispatchRequest, step: Callable[..., AgentStep]
) -> tuple[str, list[AgentStep]]:
    """Return the topology of a request, and its steps."""
    first = request.worker_tasks[0]
    if request.mode == "compete":
        steps = [step(str(n + 1), "compete", first) for n in range(request.candidates)]
        judge = step(
            "judge", "judge", _reviewer_task(request.judge, first), *(each.id for each in steps)
        )
        return "compete", [*steps, judge]
    if options := request.review:
        steps = []
        for cycle in range(1, options.max_cycles + 1):
            before = [each.id for each in steps[-1:]]
            steps.append(step(f"build{cycle}", "revise" if before else "work", first, *before))
            steps.append(
                step(f"review{cycle}", "review", _reviewer_task(options, first), f"build{cycle}")
            )
        return "review", steps
    chained = {"sequential": "follow", "pipeline": "continue"}.get(request.mode)
    steps = [
        step(str(n + 1), chained, task, str(n)) if chained and n else step(str(n + 1), "work", task)
        for n, task in enumerate(request.worker_tasks)
    ]
    return (request.mode if chained else "parallel") if steps[1:] else "single", steps


def role_of(recipe: Recipe) -> Role:
    return _ROLE_BY_CLASS.get(recipe.capability_class, "builder")


def _validate(request: DispatchRequest) -> None:
    tasks = request.worker_tasks
    is_gated = request.review or request.mode == "compete"
    faults = {
        "Give a task, or tasks, with words in each.": not (
            tasks and all(e.task.strip() for e in tasks)
        ),
        f"Give at most {MAX_TASKS} tasks.": len(tasks) > MAX_TASKS,
        "Review and compete each take one task.": is_gated and len(tasks) > 1,
        "The mode singular takes one task.": request.mode == "singular" and len(tasks) > 1,
        "Choose review or compete, not both.": request.review and request.mode == "compete",
        "Only parallel work can be detached.": request.detach
        and (is_gated or request.mode in ("sequential", "pipeline")),
        "A set-up command is only for compete.": request.setup and request.mode != "compete",
    }
    for fault in (fault for fault, holds in faults.items() if holds):
        raise UsageError(fault)


def _reviewer_task(options: ReviewerOptions, work: WorkerTask) -> WorkerTask:
    agent = options.agent or options.reviewer or "verifier"
    own = WorkerTask(work.task, agent, timeout_ms=work.timeout_ms)
    return replace(own, target=options.target, model=options.model, node=options.node)


def narrow_recipe(recipes: Recipes, task: WorkerTask, kind: StepKind) -> Recipe:
    """Return a task's recipe with the tools that it may use.

    A judge only reads, and a reviewer may also run checks.
    """
    name = task.agent or "coder"
    recipe = recipes.get(_agent_for(task.task) if name.lower() == "auto" else name)
    if task.persona and not recipe.is_for_users:
        raise UsageError(f"The persona of `{recipe.id}` cannot be replaced.")
    overrides = (
        task.persona,
        task.tool_profile,
        task.target,
        task.model,
        task.node,
    )
    if recipe.source == "acp" and (any(overrides) or kind in ("review", "judge", "compete")):
        raise UsageError(
            f"`{recipe.id}` is another program, so Quire cannot choose its model, persona, tools "
            "or node, or have it review, judge or compete."
        )
    allowed = _PROFILES.get(task.tool_profile or "", recipe.tools)
    if kind in ("review", "judge"):
        contract = ResultContract("verifier-report" if kind == "review" else "judge-report")
        recipe = replace(recipe, result_contract=contract)
        allowed = (
            recipes.checking_tools(recipe) if kind == "review" else recipes.reading_tools(recipe)
        )
    tools = tuple(tool for tool in recipe.tools if tool in allowed)
    return replace(recipe, tools=tools, persona=task.persona or recipe.persona)


def _agent_for(task: str) -> str:
    fits = (
        a
        for a, words in _AGENT_BY_WORDING.items()
        if re.match(rf"(?i)\W*(please )?({words})\b", task)
    )
    return next(fits, "scout")
