"""The workers with no model: one runs a command on a node, and one probes the node."""

import asyncio
import os
from contextlib import aclosing, closing
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from quire.agent.sandboxing import confined_runner, intercepted, open_sandbox, uncopied_paths
from quire.core.process import Launch, ignore
from quire.dispatch import protocol
from quire.settings.paths import Paths
from quire.worker.service import Service, send_output
from quire.workspace.processes import Processes
from quire.workspace.undo.recorder import ChangeRecorder
from quire.workspace.undo.store import UndoStore

_CONNECT_SECONDS = 3


class CommandService(Service):
    """Runs one command in a sandbox that is built here, since machines differ."""

    def __init__(self, command: protocol.Command, digest: str) -> None:
        super().__init__(digest)
        self._command = command

    async def work(self) -> None:
        command = self._command
        root = Path(self._command.root)
        roots = None if command.write_roots is None else list(map(Path, command.write_roots))
        async with (
            aclosing(Processes(root)) as runner,
            aclosing(await open_sandbox(root, command.sandbox, runner)) as sandbox,
        ):
            store = UndoStore(Paths.from_environment(), root, runner, command.undo)
            fault = await sandbox.interception_fault()
            await self.attest(sandbox=sandbox.backend and sandbox.backend.name)
            with closing(
                ChangeRecorder(store, command.session, ignore, command.parent)
            ) as recorder:
                async with recorder.span(scan=bool(fault)) as span:
                    guarded = [
                        *map(Path, command.guarded),
                        *uncopied_paths(span, store, command.argv[-1:]),
                    ]
                    inside = await confined_runner(sandbox, Path(command.project), guarded, roots)
                    if not fault:
                        inside = intercepted(span, store, sandbox, inside, backend=sandbox.backend)
                    launch = Launch(command.argv, Path(command.cwd), env=command.env)
                    status = await inside.run(
                        launch, lambda data: send_output(protocol.Printed(data))
                    )
            for reason in span.refusals:
                send_output(protocol.Printed(os.fsencode(f"[undo] {reason}\n")))
        send_output(protocol.Exited(status))


class ProbeService(Service):
    """Reports which of the orchestrator's files and servers this machine can see."""

    def __init__(self, probe: protocol.Probe, digest: str) -> None:
        super().__init__(digest)
        self._probe = probe

    async def work(self) -> None:
        probe = self._probe
        async with aclosing(Processes(Path(probe.root))) as runner:
            backend = (await open_sandbox(Path(probe.root), probe.sandbox, runner)).backend
        await self.attest(sandbox=backend and backend.name)
        reachable = await asyncio.gather(*map(_is_any_reachable, probe.urls.values()))
        send_output(
            protocol.Probed(
                tuple(file for file in probe.files if not Path(file).exists()),
                tuple(name for name, is_up in zip(probe.urls, reachable, strict=True) if not is_up),
                os.access(Paths.from_environment().state, os.W_OK),
                psutil.virtual_memory().total,
            )
        )


async def _is_any_reachable(urls: str) -> bool:
    """Tell whether any of these space-separated urls accepts a connection.

    A target with no url of its own has all of its runtime's defaults.
    """
    return any(await asyncio.gather(*map(_is_reachable, urls.split())))


async def _is_reachable(url: str) -> bool:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port = parts.port or (443 if parts.scheme == "https" else 80)
        async with asyncio.timeout(_CONNECT_SECONDS):
            (await asyncio.open_connection(parts.hostname, port))[1].close()
    except (OSError, ValueError):
        return False
    return True
