"""The worker that probes a node."""

import asyncio
import os
from contextlib import aclosing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from quire.agent.sandboxing import open_sandbox
from quire.dispatch import protocol
from quire.dispatch.build import build_id
from quire.settings.paths import Paths
from quire.worker.service import Service, send_output
from quire.workspace.capture import OutputCapture
from quire.workspace.git import git_launch
from quire.workspace.processes import Processes

_CONNECT_SECONDS = 3


class ProbeService(Service):
    """Reports which of the orchestrator's files and servers this machine can see."""

    def __init__(self, probe: protocol.Probe, digest: str) -> None:
        super().__init__(digest)
        self._probe = probe

    async def work(self) -> None:
        probe = self._probe
        state = Paths.from_environment().state
        git = OutputCapture()
        async with aclosing(Processes(Path.cwd())) as runner:
            backend = (await open_sandbox(Path.cwd(), probe.sandbox, runner)).backend
            with suppress(OSError):
                await runner.run(git_launch(Path.cwd(), "version"), git)
        await self.attest(sandbox=backend and backend.name)
        reachable = await asyncio.gather(*map(_is_any_reachable, probe.urls.values()))
        send_output(
            protocol.Probed(
                tuple(file for file in probe.files if not Path(file).exists()),
                tuple(name for name, is_up in zip(probe.urls, reachable, strict=True) if not is_up),
                os.access(state if state.exists() else state.parent, os.W_OK),
                psutil.virtual_memory().total,
                build_id(),
                git.text.strip(),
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
