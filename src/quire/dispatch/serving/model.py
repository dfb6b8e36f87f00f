"""The `Model` of a served target, which outlasts its jobs and its tunnels."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass

from msgspec.structs import replace

from quire.core.errors import ModelError, QuireError
from quire.core.events import Delta, Listener, Notice, Retracted
from quire.core.messages import AssistantMessage
from quire.core.model import Model, ModelInfo, Request
from quire.core.process import Runner
from quire.dispatch.serving.job import JobWaiter, LaunchedJob, check_serve
from quire.dispatch.serving.tunnel import Tunnel
from quire.models.adapt.model import SavedAdaptations
from quire.models.connect import open_model, warn_of_unsupported, warn_of_window
from quire.models.route import ModelChoice, choose_model, resolve_route
from quire.models.servers import last_survey, survey
from quire.settings.paths import Paths
from quire.settings.schema import Settings, Target

_MAX_LOSSES = 3
_CLOSING_SECONDS = 2  # a server that is ended breaks its connections just before the gateway does


@dataclass(frozen=True, slots=True)
class _OpenServer:
    job: LaunchedJob
    tunnel: Tunnel
    model: Model


class JobModel:
    """A model whose job is started by the first request, and again whenever it has ended."""

    info: ModelInfo

    def __init__(
        self,
        settings: Settings,
        choice: ModelChoice,
        target: Target,
        paths: Paths,
        runner: Runner,
        emit: Listener,
        worker_job: str,
    ) -> None:
        self._worker_job = worker_job
        self._settings = settings
        self._choice = choice
        self._target = target
        self._paths = paths
        self._runner = runner
        self._emit = emit
        self._stack = AsyncExitStack()
        self._connecting = asyncio.Lock()
        self._server: _OpenServer | None = None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Model]:
        """Open it for a block. The job starts now only if it must give the name or the window."""
        settings = self._settings
        target = self._target
        check_serve(settings, target)
        served = last_survey(target, self._paths)
        has_window = self._choice.window or target.capabilities.context_window
        async with aclosing(self):
            if served or (has_window and choose_model(settings, self._choice, target)):
                keyless = replace(self._choice, api_key="")
                self.info = resolve_route(settings, keyless, target, self._paths, served or []).info
            else:
                await self._connect(None)
            yield self

    async def aclose(self) -> None:
        await self._stack.aclose()

    async def reply(self, request: Request, emit: Callable[[Delta], None]) -> AssistantMessage:
        lost = None
        for _ in range(_MAX_LOSSES):
            server = await self._connect(lost)
            try:
                with server.tunnel.in_use():
                    return await server.model.reply(request, emit)
            except ModelError as error:
                is_refusal = error.status is not None and error.status < 500
                if is_refusal or not await server.tunnel.closes_within(_CLOSING_SECONDS):
                    raise
            lost = server.job
            emit(Retracted())
            self._emit(Notice("warning", f"The connection to `{self._target.id}` was lost."))
        log = ""
        with suppress(QuireError):
            _, log = await server.job.read_ending()
        raise ModelError(
            f"`{self._target.id}` was lost {_MAX_LOSSES} times in one request, last as "
            f"{server.job}. {log}".strip()
        )

    async def _connect(self, lost: LaunchedJob | None) -> _OpenServer:
        async with self._connecting:
            if self._server is None or self._server.tunnel.is_closed:
                await self._stack.aclose()
                try:
                    self._server = await self._open_server(lost)
                except ModelError:
                    raise
                except QuireError as error:  # `reply` may raise no other kind
                    raise ModelError(str(error)) from None
            return self._server

    async def _open_server(self, lost: LaunchedJob | None) -> _OpenServer:
        settings = self._settings
        paths = self._paths
        waiter = JobWaiter(
            settings, self._target, paths, self._runner, self._emit, self._worker_job
        )
        job, tunnel = await waiter.wait(self._stack, lost, was_reached=bool(self._server))
        target = replace(self._target, url=tunnel.url)
        served = []
        with suppress(ModelError), tunnel.in_use():  # a server need not have a list
            served = await survey(target, paths, tunnel.key)
        choice = replace(self._choice, api_key=tunnel.key)
        route = resolve_route(settings, choice, target, paths, served)
        if self._server is None:
            warn_of_window(route, self._emit)
            warn_of_unsupported(route, settings, self._emit)
        self.info = route.info
        saved = SavedAdaptations(paths, target, route.info.name)
        opening = open_model(route, saved, settings.retry, self._emit)
        return _OpenServer(job, tunnel, await self._stack.enter_async_context(opening))
