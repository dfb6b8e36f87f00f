"""Checking a contract against a project, and finding its agents, routes, commands and nodes."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from quire.core.errors import QuireError, ToolError, UsageError
from quire.core.text import did_you_mean, format_dollars
from quire.core.work import LOCAL, Role
from quire.dispatch.context import DispatchContext
from quire.dispatch.nodes import find_node
from quire.dispatch.plan import AgentStep, Plan, StepKind, narrow_recipe, role_of
from quire.dispatch.recipes import Recipes
from quire.dispatch.request import WorkerTask
from quire.dispatch.routing import choose_route
from quire.project.check_commands import commands_for_check
from quire.project.evidence.runners import find_runner
from quire.project.validation.contract import PinnedContract
from quire.safety.invocations import parse_command_line
from quire.settings.paths import Paths
from quire.settings.safety_file import load_safety_files
from quire.settings.schema import Settings
from quire.settings.trust import is_trusted
from quire.tools.common.check_steps import TIMEOUT_MS
from quire.workflows import registry
from quire.workflows.contract import DeclaredStep, FleetContract, StepWork, WorkflowTask
from quire.workflows.registry import RegisteredCommand
from quire.workspace.git import git_folder

_ROLES: dict[str, Role] = {"check": "reviewer", "repair": "recovery"}
_COMMIT = RegisteredCommand(
    (
        "sh",
        "-c",
        'export GIT_LITERAL_PATHSPECS=1; git ls-files -oz -- "$@" | xargs -0 git add -N -- && '
        'git commit --quiet --no-gpg-sign -m "$0" -- "$@"',
        registry.MESSAGE,
    ),
    description="the files that the run has changed",
)
"""The built-in commit. Files follow the message, and it is signed later, outside the sandbox."""


class ProjectSetupError(UsageError):
    """An error for a valid contract that needs something which this project lacks."""


class PreparedWorkflow:
    """A contract whose agents, commands and nodes all exist in this project.

    Making one raises `UsageError` for any fault, with the file, the step and the key.
    """

    def __init__(
        self,
        paths: Paths,
        root: Path,
        contract: FleetContract,
        recipes: Recipes,
        settings: Settings,
    ) -> None:
        self._paths = paths
        self._root = root
        self._recipes = recipes
        self.contract = contract
        has_code = any(task.work.kind == "code" for task in self.contract.tasks.values())
        self._registered = registry.read_registry(root) if has_code else {}
        self._is_trusted = is_trusted(paths, root)
        budget = contract.header.budget_usd
        ceiling = settings.budget.session_ceiling_usd
        if budget and budget > (ceiling or budget):
            raise ProjectSetupError(
                f"{contract.path}: `budgetUsd` is over budget.sessionCeilingUsd, which is "
                f"{format_dollars(ceiling)}. Change one."
            )
        for step in contract.steps.values():
            for prefix, work in step.work_by_prefix.items():
                with _naming_key(contract, step, f"{prefix}writes"):
                    self._check_writes(work)
                with _naming_key(contract, step, f"{prefix}node"):
                    find_node(settings.fleet, work.node or LOCAL)
                if work.kind == "agent":
                    with _naming_key(contract, step, f"{prefix}agent"):
                        self._check_agent(work)
                else:
                    with _naming_key(contract, step, f"{prefix}command"):
                        self._check_code(step, work)

    def command(self, name: str, *, in_copy: bool = False) -> RegisteredCommand:
        """Return a command by name. The built-in `test` is looked for afresh each time."""
        name = name.lower()
        if found := self._registered.get(name):
            return found
        if name == "commit":
            return _COMMIT
        if name != "test":
            known = [*self._registered, *registry.BUILT_IN]
            raise (UsageError if self._registered else ProjectSetupError)(
                f"`{name}` is not in {registry.FILE}. {did_you_mean(name, known)}"
            )
        files = load_safety_files(self._paths, self._root)
        with suppress(ToolError):
            plan = commands_for_check(
                name,
                (),
                self._root,
                files,
                PinnedContract(self._root, self._paths),
                in_copy=in_copy,
            )
            script = " && ".join(f"( {command}\n)" for command in plan.commands)
            argv = "bash", "-c", script if plan.commands[1:] else plan.commands[0]
            limit = plan.timeout_ms or TIMEOUT_MS
            description = " && ".join(plan.commands)
            return RegisteredCommand(argv, str(plan.folder), limit, description=description)
        raise ProjectSetupError(f"No tests were found here. Add a `test` to {registry.FILE}.")

    def is_built_in(self, name: str) -> bool:
        return name.lower() not in self._registered

    def command_text(self, name: str) -> str:
        """Return a command for people. The project's own is shown as it is, not described."""
        command = self.command(name)
        return command.description if self.is_built_in(name) else shlex.join(command.argv)

    def node_of(self, task: WorkflowTask, context: DispatchContext) -> str | None:
        """Return the node of a code step, or None for this machine."""
        fleet = context.permissions().settings.fleet
        work = task.work
        command = self.command(work.command)
        is_a_check = task.part == "check" or is_test(work.command, command)
        default = fleet.checks_node if is_a_check else None
        node = context.pool.require_online(fleet, work.node or command.node or default or LOCAL)
        return node.id if node else None

    def agent_step(self, task: WorkflowTask, context: DispatchContext, body: str) -> AgentStep:
        """Choose the recipe and the route of an agent's task, by how the nodes stand now."""
        worker_task = WorkerTask(body, task.work.agent)
        kind: StepKind = "review" if task.part == "check" else "work"
        recipe = narrow_recipe(self._recipes, worker_task, kind)
        reading_tools = self._recipes.reading_tools(recipe)
        may_check = kind == "review" or recipe.capability_class == "verification"
        if task.work.scope == "readonly" and not may_check:
            recipe = replace(recipe, tools=reading_tools)
        worker_task = replace(worker_task, node=task.work.node)
        budget = self.contract.header.budget_usd
        return AgentStep(
            id=task.id,
            kind=kind,
            role=_ROLES.get(task.part) or role_of(recipe),
            recipe=recipe,
            route=choose_route(context, recipe.id, worker_task, max_cost_usd=budget),
            worker_task=worker_task,
            is_read_only=reading_tools == recipe.tools,
        )

    def plan(self, context: DispatchContext, body: str) -> Plan[WorkflowTask]:
        """Return the contract's plan, with what this project's settings add to it."""
        agents = (task for task in self.contract.tasks.values() if task.work.kind == "agent")
        routes = [self.agent_step(task, context, body).route for task in agents]
        session_ceiling = context.permissions().settings.budget.session_ceiling_usd
        return replace(
            self.contract.compile(body),
            is_queued=bool(routes) and all(route.node_candidates.is_queued for route in routes),
            ceiling_usd=self.contract.header.budget_usd or session_ceiling or None,
        )

    def describe(self, context: DispatchContext) -> dict[str, str]:
        """Say what each task would run, and where. This tries the routes and nodes too."""
        settings = context.permissions().settings
        described = {}
        for task in self.contract.tasks.values():
            try:
                if task.work.scope == "workspace" and settings.autonomy == "read-only":
                    raise UsageError("`scope` is workspace, and autonomy is read-only.")
                described[task.id] = self._description(task, context)
            except QuireError as error:
                raise self.contract.fault(task.step.id, error) from None
        return described

    def _description(self, task: WorkflowTask, context: DispatchContext) -> str:
        if task.work.kind == "agent":
            step = self.agent_step(task, context, "")
            return f"{step.recipe.id} on {step.route}"
        words = self.command_text(task.work.command)
        node = self.node_of(task, context)
        return f"{task.work.command}: {words}" + (f" (node {node})" if node else "")

    def _check_writes(self, work: StepWork) -> None:
        for entry in work.writes:
            if entry[-1] != "/" and (self._root / entry).is_dir():
                raise UsageError(f"`{entry}` is a folder. Write `{entry}/`.")

    def _check_agent(self, work: StepWork) -> None:
        kind = self._recipes.get(work.agent).capability_class
        if kind in ("orchestration", "internal"):
            raise UsageError(f"An agent of the class {kind} cannot be a step.")

    def _check_code(self, step: DeclaredStep, work: StepWork) -> None:
        commits = registry.MESSAGE in self.command(work.command).argv
        if step.commit_from and not commits:
            raise UsageError(f"`commitFrom` needs a command with {registry.MESSAGE} in its argv.")
        if commits and not git_folder(self._root):
            raise ProjectSetupError("There is no git repository to commit to. Run `git init`.")
        if not (self.is_built_in(work.command) or self._is_trusted):
            raise ProjectSetupError(
                f"{registry.FILE} is not trusted as it stands. Read it, then run `quire trust`."
            )


@contextmanager
def _naming_key(contract: FleetContract, step: DeclaredStep, key: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise type(error)(*contract.fault(step.id, f"`{key}`: {error}").args) from None


def is_test(name: str, command: RegisteredCommand) -> bool:
    """Tell whether a command is a test. A passing formatter or linter is not evidence."""
    parts = parse_command_line(shlex.join(command.argv)).invocations
    calls = (find_runner(each.texts) for each in parts)
    return name.lower().startswith("test") or any(call and call.kind == "test" for call in calls)
