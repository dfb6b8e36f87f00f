"""Running commands on a node, in a sandbox that is built there, since machines differ."""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing
from pathlib import Path

from quire.agent.sandboxing import confined_runner, intercepted, open_sandbox, uncopied_paths
from quire.core.process import Launch, Sink, ignore
from quire.core.records import Record
from quire.dispatch import protocol
from quire.settings.paths import Paths
from quire.worker.steps.broker import WorkerScope, open_job
from quire.workspace.processes import Processes
from quire.workspace.sandbox.confinement import JobView, Sandbox
from quire.workspace.undo.recorder import ChangeRecorder
from quire.workspace.undo.store import UndoStore


class ConfinedRunner(Record, frozen=True):
    """Runs programs within the limits of a `Command`, and records their changes for undo."""

    limits: protocol.Command
    sandbox: Sandbox
    store: UndoStore
    recorder: ChangeRecorder
    records: bool = True
    """False where another process records the changes, by snapshots."""

    @property
    def sandbox_name(self) -> str | None:
        return self.sandbox.backend.name if self.sandbox.backend else None

    async def run(self, launch: Launch, out: Sink, err: Sink | None = None) -> int:
        limits = self.limits
        sandbox, project = self.sandbox, Path(limits.project)
        roots = None if limits.write_roots is None else list(map(Path, limits.write_roots))
        if not self.records:
            guarded = list(map(Path, limits.guarded))
            inside = await confined_runner(sandbox, project, guarded, roots, sent=limits.rules)
            return await inside.run(launch, out, err)
        fault = await sandbox.interception_fault()
        async with self.recorder.span(scan=bool(fault)) as span:
            uncopied = uncopied_paths(span, self.store, launch.argv[-1:])
            guarded = [*map(Path, limits.guarded), *uncopied]
            inside = await confined_runner(sandbox, project, guarded, roots, sent=limits.rules)
            if not fault:
                inside = intercepted(span, self.store, sandbox, inside, backend=sandbox.backend)
            status = await inside.run(launch, out, err)
        for reason in span.refusals:
            (err or out)(os.fsencode(f"[undo] {reason}\n"))
        return status


@asynccontextmanager
async def open_confined(
    limits: protocol.Command, job: JobView | None = None
) -> AsyncIterator[ConfinedRunner]:
    """Yield a runner. In a scheduler's job, its commands can start tasks on that job's nodes."""
    root = Path(limits.root)
    paths = Paths.from_environment()
    scope = WorkerScope(
        paths,
        Path(limits.project),
        limits.undo,
        limits.session,
        lambda: limits.parent,
        limits.rules,
    )
    async with (
        aclosing(Processes(root)) as runner,
        open_job(root, runner, scope) as own_job,
        aclosing(await open_sandbox(root, limits.sandbox, runner)) as sandbox,
    ):
        sandbox.job = job or own_job
        store = UndoStore(paths, root, runner, limits.undo)
        with closing(ChangeRecorder(store, limits.session, ignore, limits.parent)) as recorder:
            yield ConfinedRunner(limits, sandbox, store, recorder)
