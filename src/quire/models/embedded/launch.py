"""The `Model` on the shared server, which is started by whoever first finds none running."""

import asyncio
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import IO

from quire.core.errors import ModelError, describe_error
from quire.core.events import Delta, Listener, Notice, Retracted
from quire.core.messages import AssistantMessage
from quire.core.model import Model, ModelInfo, Request
from quire.core.records import to_json
from quire.core.text import KB
from quire.models.embedded.registry import Ready, ServeOptions, ServerRegistry, server_id

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 3


class EmbeddedModel:
    """A model that keeps its server running while it is open, and replaces one that has ended."""

    info: ModelInfo

    def __init__(
        self,
        options: ServeOptions,
        folder: Path,
        open_on: Callable[[Ready], AbstractAsyncContextManager[Model]],
        emit: Listener,
    ) -> None:
        self._options = options
        self._registry = ServerRegistry(folder, server_id(options))
        self._open_on = open_on
        self._emit = emit
        self._stack = AsyncExitStack()
        self._connecting = asyncio.Lock()
        self._current: tuple[Ready, Model] | None = None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Model]:
        async with self._stack:
            self._stack.callback(self._registry.leave)
            await self._connect()
            yield self

    async def reply(self, request: Request, emit: Callable[[Delta], None]) -> AssistantMessage:
        ready, model = await self._connect()
        try:
            return await model.reply(request, emit)
        except ModelError as error:
            if not await self._has_ended(ready, 0 if error.status else _EXIT_SECONDS):
                raise
        emit(Retracted())
        _, model = await self._connect()
        return await model.reply(request, emit)

    async def _has_ended(self, ready: Ready, seconds: float) -> bool:
        """Tell whether a server is gone within some time. Its connections close before it is."""
        deadline = time.monotonic() + seconds
        while self._registry.find_ready() == ready:
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(_POLL_SECONDS)
        return True

    async def _connect(self) -> tuple[Ready, Model]:
        async with self._connecting:
            try:
                ready = await _find_or_start(self._registry, self._options)
            except OSError as error:
                raise _not_started(f"{describe_error(error)}.") from None
            if self._current is None or self._current[0] != ready:
                if self._current:
                    message = "The embedded model's server had ended, and was started again."
                    self._emit(Notice("warning", message))
                model = await self._stack.enter_async_context(self._open_on(ready))
                self.info = model.info
                self._current = ready, model
            return self._current


async def _find_or_start(registry: ServerRegistry, options: ServeOptions) -> Ready:
    """Wait for the server. Of several that start at once, all but one exit with status 0."""
    registry.join()
    if ready := registry.find_ready():
        return ready
    with tempfile.TemporaryFile() as log:
        started = None
        while not (ready := registry.find_ready()):
            if started and started.returncode:
                log.seek(max(0, log.seek(0, os.SEEK_END) - KB))
                tail = log.read().decode(errors="replace").strip()
                raise _not_started(f"It exited with {started.returncode}.\n{tail}")
            if (started is None or started.returncode == 0) and not registry.has_server():
                registry.join()  # the folder may have been emptied
                started = _start(registry, options, log)
            await asyncio.sleep(_POLL_SECONDS)
        return ready


def _start(
    registry: ServerRegistry, options: ServeOptions, log: IO[bytes]
) -> subprocess.Popen[bytes]:
    """Start a server that can outlive this process, which the child of a `Runner` cannot."""
    arguments = registry.folder, registry.server, to_json(options)
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "quire.models.embedded.serve", *arguments],
        cwd="/",
        # One of Quire's variables would mark it as a process that must end with a worker.
        env={name: value for name, value in os.environ.items() if not name.startswith("QUIRE_")},
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )
    threading.Thread(target=process.wait, name="wait", daemon=True).start()
    return process


def _not_started(reason: str) -> ModelError:
    return ModelError(f"The embedded model did not start. {reason}".strip())
