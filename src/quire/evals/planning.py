"""Preparation of a suite: applying flags, and checking that it can run here."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from quire.agent.sandboxing import open_sandbox
from quire.core.errors import UsageError
from quire.core.process import Launch, Runner
from quire.core.text import did_you_mean, one_line
from quire.dispatch.channel import QUIRE_ARGV
from quire.evals import suite as files
from quire.evals.answers import hidden_paths
from quire.evals.artifact import ItemResult
from quire.evals.components import Component, ComponentSnapshot, list_components
from quire.evals.item import EvalEnvironment
from quire.evals.suite import Suite, SuiteTarget
from quire.evals.workspaces import workspace_digest
from quire.models.route import ModelChoice, choose_model, choose_target
from quire.models.runtimes import EMBEDDED
from quire.settings.layers import load_configuration
from quire.settings.paths import Paths
from quire.settings.schema import Settings
from quire.workspace.capture import OutputCapture
from quire.workspace.files import resolve
from quire.workspace.sandbox.confinement import Sandbox
from quire.workspace.sandbox.rules import is_under

MAX_DEFAULT_JOBS = 4


def eval_environment(suite: Suite, entry: Sequence[str] = ()) -> EvalEnvironment:
    """Return a suite's environment. Only user settings count, as items run in other folders."""
    paths = Paths.from_environment()
    settings = load_configuration(paths, paths.config).settings
    return EvalEnvironment(paths, settings, tuple(entry or QUIRE_ARGV), suite.folder)


def select_tasks(suite: Suite, only: Collection[str], repeats: int | None) -> Suite:
    known = {name for task in suite.tasks for name in (task.id, *task.tags)}
    for name in (name for name in only if name not in known):
        raise UsageError(f"No task has the id or tag `{name}`. {did_you_mean(name, sorted(known))}")
    tasks = [task for task in suite.tasks if not only or {task.id, *task.tags} & set(only)]
    matrix = replace(suite.matrix, repeats=repeats or suite.matrix.repeats)
    return replace(suite, tasks=tasks, matrix=matrix)


def resolve_targets(
    suite: Suite, settings: Settings, names: Sequence[str | None], models: Sequence[str | None]
) -> Suite:
    """Apply the flags, and name in full each target that an agent will use."""
    given = [SuiteTarget(name) for name in names if name] or suite.matrix.targets or [SuiteTarget()]
    targets = [replace(t, model=model or t.model) for t in given for model in models or [None]]
    if any(task.runner.is_agent for task in suite.tasks):
        targets = [_resolve_target(each, settings) for each in targets]
    return replace(suite, matrix=replace(suite.matrix, targets=list(dict.fromkeys(targets))))


def default_jobs(suite: Suite, settings: Settings) -> int:
    """Return how many items run at once: one on the embedded model, which uses every core."""
    own = {each.id for each in settings.targets if each.runtime.lower() == EMBEDDED} | {EMBEDDED}
    is_embedded = any(each.id in own for each in suite.matrix.targets)
    return 1 if is_embedded else min(MAX_DEFAULT_JOBS, max(2, os.cpu_count() or 1))


def solution_trials(suite: Suite) -> Suite:
    """Return a suite in which each task's checks are run untouched, and after its solution."""

    def pair(task: files.SuiteTask) -> Iterator[files.SuiteTask]:
        verify = files.TaskVerifier(commands=task.verify.every_command)
        workspace = task.workspace
        if workspace.kind == "local":
            workspace = replace(workspace, kind="temp-copy")
        for name, commands in (("before", ["true"]), ("after", task.solution)):
            runner = files.TaskRunner("external-command", commands=commands)
            yield replace(
                task, id=f"{task.id}.{name}", workspace=workspace, runner=runner, verify=verify
            )

    tasks = [each for task in suite.tasks if task.solution for each in pair(task)]
    if not tasks:
        raise UsageError("No task has a `solution`.")
    return Suite(suite.id, suite.folder, tasks, is_trial=True)


def solution_faults(results: Sequence[ItemResult]) -> list[str]:
    faults = []
    for before, after in zip(results[::2], results[1::2], strict=True):
        name = before.task_id.removesuffix(".before")
        if before.failure_class != "verifier_failed":
            faults.append(f"{name}: its checks do not fail before the solution. {before.detail}")
        if not after.passed:
            faults.append(f"{name}: it does not pass after the solution. {after.detail}")
    return faults


async def preflight(suite: Suite, environment: EvalEnvironment, runner: Runner) -> list[Component]:
    """Check that a suite can run here, and return the components of Quire and the workspaces."""
    sandbox = await open_sandbox(Path.cwd(), environment.settings.sandbox, runner)
    has_agent = any(task.runner.is_agent for task in suite.tasks)
    answers = [task.answer for task in suite.tasks if task.answer]
    if (has_agent or answers) and not sandbox.backend and sandbox.settings.backend != "off":
        what = "The agent would run full-auto" if has_agent else "Old commits' code would run"
        raise UsageError(
            f"{what} with no sandbox. Install bubblewrap or, in a machine "
            "that you can throw away, set sandbox.backend to off."
        )
    if has_agent and answers and sandbox.backend:
        names = {name for answer in answers for name in answer.hide}
        hidden = hidden_paths(names, suite.folder, environment.paths)
        for leak in _leaks(sandbox, hidden):
            raise UsageError(f"The agent could reach the answers, since {leak}.")
    copied = {t.workspace.path: t.workspace for t in suite.tasks if t.workspace.kind == "temp-copy"}
    places = [
        Component(f"workspace:{path}", "workspace", path, workspace_digest(each, suite.folder))
        for path, each in copied.items()
    ]
    return [*await _components(environment, runner), *places]


def _leaks(sandbox: Sandbox, hidden: Collection[Path]) -> Iterator[str]:
    """Yield why this sandbox would not keep a command from the `hidden` places."""
    if sandbox.settings.network:
        yield "sandbox.network is on. Turn it off, and list what the build needs in sandbox.hosts"
    opened = [resolve(sandbox.root, os.path.expandvars(p)) for p in sandbox.settings.readable]
    is_weak = sandbox.backend and sandbox.backend.name == "landlock"
    for path in sorted(hidden):
        if is_under(path, opened):
            yield f"sandbox.readable opens {path}. Take that out of the setting"
        if is_weak and is_under(path, sandbox.scratch):
            yield f"Landlock cannot hide {path} in a writable folder. Install bubblewrap"


async def _components(environment: EvalEnvironment, runner: Runner) -> list[Component]:
    if environment.entry == QUIRE_ARGV:
        return list_components(environment.paths, None)
    out = bytearray()
    err = OutputCapture()
    try:
        launch = Launch((*environment.entry, "components", "list", "--json"), Path("/"), 60)
        await runner.run(launch, out.extend, err)
        return msgspec.json.decode(out, type=ComponentSnapshot).components
    except (OSError, ValueError) as error:
        why = one_line(err.text or str(error), 200)
        raise UsageError(f"`{environment.entry[0]}` is not a Quire that runs: {why}") from None


def _resolve_target(target: SuiteTarget, settings: Settings) -> SuiteTarget:
    found = choose_target(settings, choice := ModelChoice(target.id, target.model))
    return replace(target, id=found.id, model=choose_model(settings, choice, found))
