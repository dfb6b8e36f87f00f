"""The worker that runs commands on a node, with no model."""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from msgspec.structs import replace

from quire.core.errors import QuireError
from quire.core.process import Launch, Runner
from quire.dispatch import protocol
from quire.worker.confined import ConfinedRunner, open_confined
from quire.worker.service import Service, send_output
from quire.workspace.capture import OutputCapture
from quire.workspace.git import git_launch, git_output, split_fields


class CommandService(Service):
    """Runs commands in the node's sandbox, one after another, until it is told to stop.

    The first command's limits hold for all.
    """

    def __init__(self, opening: protocol.Commands, digest: str) -> None:
        super().__init__(digest)
        self._is_in_copy = not Path(opening.root).is_absolute()
        self._orders: asyncio.Queue[protocol.Execute | protocol.Assess] = asyncio.Queue()

    def handle_order(self, order: protocol.Order) -> None:
        if isinstance(order, protocol.Execute | protocol.Assess):
            self._orders.put_nowait(order)

    async def work(self) -> None:
        if self._is_in_copy:  # while the source is still on its way
            import_module("quire.project.evidence.assessor")
        order = await self._orders.get()
        assert isinstance(order, protocol.Execute)
        async with open_confined(order.command) as runner:
            await self.attest(sandbox=runner.sandbox_name)
            if self._is_in_copy:  # where no session does it
                from quire.workspace.undo.pruning import prune

                with suppress(QuireError, OSError):
                    await prune(runner.store)
            while True:
                ran = _CommandRun(order, runner)
                send_output(await ran.run())
                while isinstance(order := await self._orders.get(), protocol.Assess):
                    send_output(await ran.assess(order))


class _CommandRun:
    """One command, whose output is kept for its assessment."""

    def __init__(self, order: protocol.Execute, runner: ConfinedRunner) -> None:
        command = order.command
        self._launch = Launch(command.argv, Path(command.cwd), order.timeout, command.env)
        self._runner = runner
        self._output = OutputCapture()
        self._status: int | None = None
        self._started = time.time_ns()

    async def run(self) -> protocol.Exited:
        with suppress(TimeoutError):
            self._status = await self._runner.run(self._launch, self._print)
        return protocol.Exited(self._status)

    async def assess(self, order: protocol.Assess) -> protocol.Assessed:
        from quire.project.evidence.assessor import CheckAssessor, EndedCommand, program_of
        from quire.project.evidence.staleness import Build
        from quire.project.evidence.suites import Declaration
        from quire.project.evidence.variables import inherited_variables

        store, folder = self._runner.store, self._launch.cwd
        run = EndedCommand(
            order.argv,
            folder,
            self._status,
            self._output.text,
            self._started,
            time.time_ns(),
            inherited_variables(),
            program_of(order.argv[0], folder),
        )
        declared = {
            name: Declaration(text, Path(at)) for name, (text, at) in order.declared.items()
        }
        builds = {Path(place): Build(*times) for place, times in order.builds.items()}
        assessor = CheckAssessor(
            store.root, store.runner, declared, lambda: _sent(store.root, store.runner), builds
        )
        found = await assessor.judge(run, order.name, order.added)
        known = {str(place): (build.started, build.ended) for place, build in builds.items()}
        return protocol.Assessed(
            bool(found and found.passed), found.facts if found else None, known
        )

    def _print(self, data: bytes) -> None:
        self._output(data)
        send_output(protocol.Printed(data))


async def _sent(root: Path, runner: Runner) -> Collection[str]:
    """List a copy's source files, from the index beside it, which no command can write."""
    launch = git_launch(root, f"--git-dir={root.parent.parent / 'git'}", "ls-files", "-z")
    launch = replace(launch, env={**launch.env, "GIT_INDEX_FILE": str(root.parent / "index")})
    return dict.fromkeys(split_fields(await git_output(runner, launch)))
