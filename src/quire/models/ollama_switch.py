"""Moving an `openai-compat` target to Ollama's own protocol, once it proves to be Ollama."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec.structs import replace

from quire.core.errors import ModelError
from quire.core.events import Delta, Listener, Notice
from quire.core.messages import AssistantMessage
from quire.core.model import Model, ModelInfo, Request
from quire.models.chat.client import OllamaFoundError
from quire.models.route import Route
from quire.models.runtimes import RUNTIMES
from quire.models.servers import last_survey, survey
from quire.settings.paths import Paths
from quire.settings.schema import Target

_OLLAMA = "ollama-native"


async def as_known_ollama(target: Target, paths: Paths, key: str | None) -> Target | None:
    """Return the target with Ollama's runtime, if Ollama was found there before and still is."""
    is_known = last_survey(replace(target, runtime=_OLLAMA), paths) is not None
    return await _as_ollama(target, paths, key) if is_known else None


async def _as_ollama(target: Target, paths: Paths, key: str | None) -> Target | None:
    native = replace(target, runtime=_OLLAMA)
    with suppress(ModelError):
        await survey(native, paths, key)
        return native
    return None


class OllamaSwitch:
    """A `Model` that drops the first reply with Ollama's mark, and asks in Ollama's protocol.

    Ollama's OpenAI route cannot set the window, and cuts a longer prompt without saying so.
    """

    def __init__(
        self,
        route: Route,
        target: Target,
        paths: Paths,
        open_on: Callable[[Route, Target], Awaitable[Model]],
        notify: Listener,
    ) -> None:
        self._route = route
        self._target = target
        self._paths = paths
        self._open_on = open_on
        self._notify = notify
        self._model: Model

    async def open(self) -> Model:
        self._model = await self._open_on(replace(self._route, rejects_ollama=True), self._target)
        return self

    @property
    def info(self) -> ModelInfo:
        return self._route.info

    async def reply(self, request: Request, emit: Callable[[Delta], None]) -> AssistantMessage:
        try:
            return await self._model.reply(request, emit)
        except OllamaFoundError:
            await self._switch()
        return await self._model.reply(request, emit)

    async def _switch(self) -> None:
        route = self._route
        name = self._target.id
        if native := await _as_ollama(self._target, self._paths, route.key):
            route = replace(route, runtime=RUNTIMES[_OLLAMA])
            text = f"`{name}` is Ollama, so Quire uses Ollama's protocol, which cuts no prompt."
            self._notify(Notice("info", text, "adaptation"))
        else:
            text = (
                f"`{name}` is a proxy for Ollama, which cuts a prompt that is over its window. Set "
                "capabilities.contextWindow to that window, or give the target Ollama's own url."
            )
            self._notify(Notice("warning", text))
        self._model = await self._open_on(route, native or self._target)
