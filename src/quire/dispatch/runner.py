"""The one runner of plans, for dispatches and fleet contracts alike."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Generic

from msgspec.structs import replace

from quire.core.events import Notice
from quire.core.fetch_scope import FetchScope
from quire.core.records import new_id
from quire.core.work import Origin, ParentSpan, Role, TextDigest, WorkOrder
from quire.dispatch import protocol
from quire.dispatch.assignment import Assignment
from quire.dispatch.board import Board
from quire.dispatch.cancelling import unless_cancelled
from quire.dispatch.context import DispatchContext
from quire.dispatch.plan import AgentStep, Plan, StepT
from quire.dispatch.slots import Reservation


class PlanRunner(Generic[StepT]):
    """Holds a plan's slots, schedules its steps, starts its workers and cancels them.

    What a step means is the caller's business: see `Batch` and `workflows`. Stop a run with
    `cancel` and never by cancelling its task, so that each worker still gets its receipt.
    """

    def __init__(
        self, context: DispatchContext, plan: Plan[StepT], origin: Origin, run_id: str
    ) -> None:
        self.context = context
        self.plan = plan
        self.id = run_id
        self.assignments: dict[str, Assignment] = {}
        """By the id of their step."""
        self.cancelled = asyncio.Event()
        self.is_interrupted = False
        """Whether the user stopped the whole run, with a signal or from another terminal."""
        self._origin = origin
        self._parent = context.permissions()
        self.slots = Reservation(
            context.paths, self._parent.settings, origin, plan.width, plan.is_queued, run_id
        )

    @asynccontextmanager
    async def hold_slots(self) -> AsyncIterator[None]:
        """Wait for the plan's slots and hold them. Raise `QuireError` if they are not granted."""
        async with AsyncExitStack() as stack:
            stack.callback(asyncio.create_task(self.slots.watch_cancels(self._obey_cancel)).cancel)
            await unless_cancelled(self.cancelled, stack.enter_async_context(self.slots.held()))
            yield

    async def run(
        self,
        perform: Callable[[StepT], Awaitable[None]],
        around_wave: Callable[[Sequence[StepT]], AbstractAsyncContextManager[None]] | None = None,
    ) -> None:
        """Call `perform` for each step, as soon as those before it are over and a slot is free.

        With `around_wave`, run one wave at a time, each within the context that it returns.
        """
        if around_wave is None:
            return await self._schedule(self.plan.steps, perform)
        for wave in self.plan.waves.values():
            async with around_wave(wave):
                await self._schedule(wave, perform)
        return None

    def cancel(self) -> None:
        self.cancelled.set()
        for assignment in self.assignments.values():
            assignment.cancel()

    def interrupt(self) -> None:
        self.is_interrupted = True
        self.cancel()

    def assign(self, step: AgentStep) -> Assignment:
        """Make the assignment through which a step's worker is run, steered or cancelled."""
        self.assignments[step.id] = assignment = Assignment(step, self._cancel_if_every_step_is)
        if self.cancelled.is_set():
            assignment.cancel()
        return assignment

    async def run_agent(
        self,
        assignment: Assignment,
        *,
        prompt: Callable[[], str],
        subjects: dict[str, str],
        share_usd: float | None,
        parent: ParentSpan | None,
        on_attempt: Callable[[], object],
        board: Board | None = None,
        worktree: Path | None = None,
        may_run_commands: bool = True,
    ) -> None:
        """Run a worker through all its attempts, each with a spec and a `prompt` made afresh.

        `share_usd` is for all the attempts together. `subjects` is as in `WorkOrder`, and `parent`
        as in `protocol.Spec`.
        """
        withheld = set() if may_run_commands else set(self.context.command_tools)
        if board is None:
            withheld.add("ledger")

        def make_spec() -> protocol.Spec:
            root = worktree or self.context.root
            ceiling = assignment.remaining(share_usd)
            spec = _build_spec(self.context, assignment.step, prompt(), root, withheld, ceiling)
            return replace(spec, parent=parent, fetch_scope=self._fetch_scope(step, spec))

        step = assignment.step
        order = self.work_order(step.id, step.recipe.id, step.role, step.worker_task.task, subjects)
        order = replace(
            order, assignment=assignment.id, briefing=_digest(step.worker_task.briefing)
        )
        await assignment.run(self.context, self.slots, make_spec, order, board, on_attempt)

    def work_order(
        self, step: str, agent: str, role: Role, task: str, subjects: dict[str, str]
    ) -> WorkOrder:
        """Return what a receipt records of why a step was run."""
        return WorkOrder(
            agent=agent,
            role=role,
            origin=self._origin,
            is_internal=self.plan.is_internal,
            task=task,
            assignment=new_id(),
            batch=self.id,
            topology=self.plan.topology,
            plan=self.plan.digest,
            step=step,
            attempt=0,
            parent_session=self._parent.session,
            parent_run=self._parent.run if self._origin == "agent" else None,
            briefing=None,
            subjects=subjects,
        )

    async def _schedule(
        self, steps: Sequence[StepT], perform: Callable[[StepT], Awaitable[None]]
    ) -> None:
        """Run these steps, and raise the first error only once all of them are over.

        A step that is waited for and is not among these counts as over.
        """
        free = asyncio.Semaphore(self.slots.width)
        tasks: dict[str, asyncio.Task[None]] = {}

        async def run_when_ready(step: StepT) -> None:
            for earlier in filter(None, map(tasks.get, step.after)):
                await earlier
            async with free:
                await perform(step)

        for step in steps:
            tasks[step.id] = asyncio.create_task(run_when_ready(step))
        for result in await asyncio.gather(*tasks.values(), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    def _fetch_scope(self, step: AgentStep, spec: protocol.Spec) -> FetchScope:
        """Return what a worker may fetch unasked: what its parent may, and what the user asked."""
        if "web_fetch" not in spec.recipe.tools:
            return FetchScope()
        if self.context.permissions().settings.autonomy == "full-auto":
            return FetchScope(is_open=True)
        scope = self.context.fetch_scope().for_prompt(spec.prompt)
        return scope.with_message(step.worker_task.task) if self._origin == "user" else scope

    def _obey_cancel(self, name: str) -> None:
        """Cancel the assignment of this id, or else the whole run."""
        found = {each.id: each for each in self.assignments.values()}.get(name)
        what = f"Run {found.last.id}" if found and found.last else self.id
        self.context.emit(Notice("warning", f"{what} is stopped by `quire fleet cancel`."))
        if found:
            found.cancel()
        if not found or self.cancelled.is_set():
            self.interrupt()

    def _cancel_if_every_step_is(self) -> None:
        if sum(each.is_cancelled for each in self.assignments.values()) == len(self.plan.steps):
            self.cancelled.set()


def _digest(text: str | None) -> TextDigest | None:
    data = (text or "").encode(errors="replace")
    return TextDigest(len(data), hashlib.sha256(data).hexdigest()) if data else None


def _build_spec(
    context: DispatchContext,
    step: AgentStep,
    prompt: str,
    root: Path,
    withheld: set[str],
    ceiling_usd: float | None,
) -> protocol.Spec:
    """Return a worker's spec, which never allows more than its parent may do now.

    `root` is the project, or a worktree to which the parent's limits on the project carry over.
    """
    parent = context.permissions()
    project = context.root
    settings = parent.settings
    recipe = step.recipe

    def relocate(path: str) -> str:
        is_inside = Path(path).is_relative_to(project)
        return str(root / Path(path).relative_to(project)) if is_inside else path

    calls = min(recipe.budget.tool_calls, settings.guardrails.worker_tool_call_cap)
    reserve = min(recipe.budget.read_reserve or 0, calls - 1)
    if not settings.web.enabled:
        withheld = withheld | {"web_fetch"}
    grants = (g for g in parent.grants if root == project or g.kind not in ("outside", "line"))
    write_roots = parent.write_roots
    if write_roots is None and root != project:
        write_roots = (str(project),)
    if ceiling_usd is None:
        ceiling_usd = settings.budget.session_ceiling_usd
    return protocol.Spec(
        version=protocol.VERSION,
        root=str(root),
        recipe=replace(
            recipe,
            tools=tuple(tool for tool in recipe.tools if tool not in withheld),
            budget=replace(recipe.budget, tool_calls=calls, read_reserve=reserve),
        ),
        prompt=prompt,
        settings=replace(
            settings,
            autonomy="read-only" if step.is_read_only else settings.autonomy,
            orchestrator=step.route.models[0],
            budget=replace(settings.budget, session_ceiling_usd=ceiling_usd),
        ),
        project=str(project),
        api_key=parent.api_key if parent.key_target in (None, step.route.target) else None,
        grants=tuple(grants),
        protected=tuple(replace(each, path=relocate(each.path)) for each in parent.protected),
        write_roots=None if write_roots is None else tuple(map(relocate, write_roots)),
    )
