"""The workers that have no model: one runs a command on a node, and one looks the node over."""

import asyncio
import os
from contextlib import aclosing
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from quire.agent.sandboxing import confined_runner, open_sandbox
from quire.core.process import Launch
from quire.dispatch import protocol
from quire.settings.paths import Paths
from quire.worker.service import Service, output
from quire.workspace.processes import Processes

_CONNECT_SECONDS = 3


class CommandService(Service):
    """The walls are built here, since what there is to hide differs from machine to machine."""

    def __init__(self, command: protocol.Command, digest: str) -> None:
        super().__init__(digest)
        self._command = command

    async def work(self) -> None:
        asked, root = self._command, Path(self._command.root)
        roots = None if asked.write_roots is None else list(map(Path, asked.write_roots))
        async with aclosing(Processes(root)) as runner:
            sandbox = await open_sandbox(root, asked.sandbox, runner)
            inside = await confined_runner(
                sandbox, Path(asked.project), map(Path, asked.guarded), roots
            )
            await self.attest(sandbox=sandbox.backend and sandbox.backend.name)
            launch = Launch(asked.argv, Path(asked.cwd), env=asked.env)
            status = await inside.run(launch, lambda data: output(protocol.Printed(data)))
        output(protocol.Exited(status))


class ProbeService(Service):
    def __init__(self, probe: protocol.Probe, digest: str) -> None:
        super().__init__(digest)
        self._probe = probe

    async def work(self) -> None:
        probe = self._probe
        async with aclosing(Processes(Path(probe.root))) as runner:
            backend = (await open_sandbox(Path(probe.root), probe.sandbox, runner)).backend
        await self.attest(sandbox=backend and backend.name)
        answering = await asyncio.gather(*map(_any_answers, probe.urls.values()))
        output(
            protocol.Probed(
                tuple(file for file in probe.files if not Path(file).exists()),
                tuple(name for name, does in zip(probe.urls, answering, strict=True) if not does),
                os.access(Paths.from_environment().state, os.W_OK),
                psutil.virtual_memory().total,
            )
        )


async def _any_answers(urls: str) -> bool:
    """A target with no url of its own has all its runtime's defaults, with spaces between."""
    return any(await asyncio.gather(*map(_answers, urls.split())))


async def _answers(url: str) -> bool:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port = parts.port or (443 if parts.scheme == "https" else 80)
        async with asyncio.timeout(_CONNECT_SECONDS):
            (await asyncio.open_connection(parts.hostname, port))[1].close()
    except (OSError, ValueError):
        return False
    return True
