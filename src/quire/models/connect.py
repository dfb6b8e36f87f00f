"""Opening the model that the settings and flags choose, and making room for it on its server."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    aclosing,
    asynccontextmanager,
    suppress,
)
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from quire.core.errors import ModelError, QuireError, UsageError
from quire.core.events import Delta, Listener, Notice
from quire.core.messages import AssistantMessage
from quire.core.model import Model, ModelInfo, Request
from quire.core.process import Runner
from quire.models.adapt.model import AdaptingModel, SavedAdaptations
from quire.models.catalog import LLAMA_SWAP
from quire.models.chat.client import ChatClient, OllamaClient, OllamaFoundError
from quire.models.failures import UnreachableError, wait_until_loaded
from quire.models.keys import require_key
from quire.models.route import (
    ASSUMED_WINDOW,
    SMALL_MODEL_PARAMETERS,
    ModelChoice,
    Route,
    check_headers,
    choose_model,
    default_model,
    resolve_route,
    server_name,
    target_address,
)
from quire.models.runtimes import EMBEDDED, RUNTIMES
from quire.models.servers import ServedModel, cache_age, can_unload, last_survey, survey, unload
from quire.models.streaming import StreamingClient
from quire.models.text_calls import TextCallModel
from quire.settings.paths import Paths
from quire.settings.schema import Retry, Settings, Target
from quire.settings.site import local_site

if TYPE_CHECKING:
    from quire.models.embedded.launch import EmbeddedModel

_CLOUDS_OF_OPEN_MODELS = ("openrouter", "groq")

_OLLAMA = "ollama-native"

_SMALL_WINDOW = 8_192
_WAIT_SECONDS = 1

_CLOUD_FRESH_SECONDS = 24 * 3600
_CLOSING_SECONDS = 0.2


@asynccontextmanager
async def open_model(
    route: Route, saved: SavedAdaptations, retry: Retry, notify: Listener
) -> AsyncIterator[Model]:
    """Yield the model at a route: its wire's client, wrapped to adapt to the server."""
    if route.runtime.wire == "responses" and not route.native_tools:
        raise UsageError(
            f"Target `{route.info.target}` has capabilities.tools set to false, but the runtime "
            f"`{route.runtime.id}` works only with tool calls. Remove that setting, or use the "
            "runtime `openai-compat` if the server has Chat Completions."
        )
    async with aclosing(_create_client(route, retry)) as client:
        model = AdaptingModel(client, route, saved, retry, notify)
        may_write_calls = not route.runtime.is_cloud or route.runtime.id in _CLOUDS_OF_OPEN_MODELS
        yield TextCallModel(model, notify) if may_write_calls else model


def _create_client(route: Route, retry: Retry) -> StreamingClient[Any]:
    match route.runtime.wire:
        case "openai_chat":
            return ChatClient(route, retry)
        case "ollama":
            return OllamaClient(route, retry)
        case "anthropic" if route.runtime.id == "bedrock":
            try:
                from quire.models.anthropic.bedrock import BedrockClient
            except ImportError:
                raise UsageError(
                    f"Target `{route.info.target}` needs the `bedrock` extra. "
                    'In a checkout of Quire, run: pip install ".[bedrock]"'
                ) from None
            return BedrockClient(route, retry)
        case "anthropic":
            from quire.models.anthropic.client import MessagesClient

            return MessagesClient(route, retry)
        case "responses":
            from quire.models.responses import ResponsesClient

            return ResponsesClient(route, retry)


@asynccontextmanager
async def connect_directly(
    settings: Settings,
    choice: ModelChoice,
    target: Target,
    paths: Paths,
    runner: Runner,
    emit: Listener,
) -> AsyncIterator[Model]:
    """Open the model of a target with no `serve` for a block, with any embedded server."""
    _require_allowed(target)
    if target.runtime.lower() == EMBEDDED:
        embedded = await _embedded_model(settings, choice, target, paths, runner, emit)
        async with embedded.opened() as model:
            yield model
        return
    if choice.kv_cache:
        emit(Notice("warning", "--kv-cache-mode applies only to the embedded model."))
    if target.runtime.lower() == "openai-compat":
        key = check_headers(target, require_key(target, paths, choice.api_key))
        target = await _as_known_ollama(target, paths, key) or target
    async with (
        _remote_route(settings, choice, target, paths, emit) as route,
        AsyncExitStack() as stack,
    ):

        async def open_on(route: Route, target: Target) -> Model:
            saved = SavedAdaptations(paths, target, route.info.name)
            return await stack.enter_async_context(open_model(route, saved, settings.retry, emit))

        if route.runtime.id == "openai-compat":
            yield await OllamaSwitch(route, target, paths, open_on, emit).open()
        else:
            yield await open_on(route, target)


async def _as_known_ollama(target: Target, paths: Paths, key: str | None) -> Target | None:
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


def _require_allowed(target: Target) -> None:
    """Raise `UsageError` unless the site's rules allow the place where a target's model runs."""
    if (site := local_site()).rules:
        runtime = target.runtime.lower()
        address = runtime != EMBEDDED and target_address(target)
        site.require_target(target.id, address or runtime)


@asynccontextmanager
async def _remote_route(
    settings: Settings, choice: ModelChoice, target: Target, paths: Paths, emit: Listener
) -> AsyncIterator[Route]:
    """Yield the route to a server that is already running, unloading other models if need be."""
    key = require_key(target, paths, choice.api_key)
    is_named = choose_model(settings, choice, target) is not None
    is_managed = _is_managed(target)
    served: list[ServedModel] | None

    async def fetch_when_loaded() -> list[ServedModel]:
        return await wait_until_loaded(
            partial(survey, target, paths, key), target.id, settings.retry, emit, is_new=True
        )

    async with AsyncExitStack() as stack:
        if is_managed:  # what is unloaded is never decided from a cache
            served = await fetch_when_loaded()
        else:
            served = await stack.enter_async_context(
                _served_models(target, paths, key, is_named, fetch_when_loaded)
            )
        route = resolve_route(settings, choice, target, paths, served or [])
        name = route.info.name
        if served and is_managed and (evicted := _models_to_unload(settings, target, served, name)):
            await unload(target, key, evicted)
            names = ", ".join(f"`{model.name}`" for model in evicted)
            emit(Notice("info", f"Unloaded {names} from `{target.id}` to make room."))
        if _may_serve_model(route, served):  # otherwise the failure that follows says what to do
            warn_of_window(route, emit)
        warn_of_unsupported(route, settings, emit)
        yield route


@asynccontextmanager
async def _served_models(
    target: Target,
    paths: Paths,
    key: str | None,
    is_named: bool,
    fetch_when_loaded: Callable[[], Awaitable[list[ServedModel]]],
) -> AsyncIterator[list[ServedModel] | None]:
    """Yield a server's cached models while fetching them anew, or None if it cannot be reached.

    A local server's answer is waited for if nothing is cached, or if it must name the model.
    """
    runtime = RUNTIMES[target.runtime]
    served = last_survey(target, paths)
    if runtime.is_cloud:
        is_due = served is None or cache_age(target, paths) > _CLOUD_FRESH_SECONDS
    else:  # a server of no known kind may have no list, so it is not asked without cause
        is_due = runtime.url is not None or served is not None or not is_named
    if not is_due:
        yield served or []
        return

    async def refresh() -> list[ServedModel] | ModelError:
        if runtime.is_cloud:  # loading the trust store again would hold up the first request
            await asyncio.sleep(_WAIT_SECONDS)
        try:
            return await survey(target, paths, key)
        except ModelError as error:
            return error

    task = asyncio.create_task(refresh())
    try:
        answer: list[ServedModel] | ModelError = served or []
        if not (runtime.is_cloud or (is_named and served is not None)):
            await asyncio.wait([task], timeout=_WAIT_SECONDS if is_named else None)
            answer = task.result() if task.done() else []
        if isinstance(answer, ModelError) and answer.status == 503:
            answer = await fetch_when_loaded()
        if isinstance(answer, list):
            yield answer
        elif served or is_named:
            yield served or (None if isinstance(answer, UnreachableError) else [])
        else:
            raise UsageError(f"Target `{target.id}` names no model, and gave none. {answer}")
    finally:
        # An outdated survey can fail a run at once, and would then never be replaced.
        grace = 0 if runtime.is_cloud else _CLOSING_SECONDS
        with suppress(TimeoutError, QuireError):
            await asyncio.wait_for(task, grace)


def _may_serve_model(route: Route, served: list[ServedModel] | None) -> bool:
    return served == [] or any(model.matches_name(route.info.name) for model in served or ())


def warn_of_unsupported(route: Route, settings: Settings, emit: Listener) -> None:
    """Warn of sampling flags that the runtime lacks, and of a ceiling that has no prices."""
    runtime = route.runtime
    for flag in route.sampling:
        if runtime.dialect.sampling_field(flag) is None:
            option = flag.replace("_", "-")
            emit(Notice("warning", f"{runtime.id} has no --{option}, so it is left out."))
    if runtime.is_cloud and route.pricing is None and settings.budget.session_ceiling_usd:
        message = f"The price of {route.info.name} is unknown, so the ceiling may not hold."
        emit(Notice("warning", f"{message} Give the target its `pricing`."))


def warn_of_window(route: Route, emit: Listener) -> None:
    info = route.info
    runtime = route.runtime
    should_report = runtime.url and not runtime.is_cloud and runtime.wire != "ollama"
    if should_report and info.window_origin == "runtime-default":
        message = f"`{info.target}` did not give its window, so {info.window:,} tokens is assumed."
        emit(Notice("warning", f"{message} Set capabilities.contextWindow to be sure."))
    if info.window < _SMALL_WINDOW:
        message = f"`{info.target}` has a window of only {info.window:,} tokens."
        emit(Notice("warning", f"{message} Coding work wants 32,768 or more."))


async def _embedded_model(
    settings: Settings,
    choice: ModelChoice,
    target: Target,
    paths: Paths,
    runner: Runner,
    emit: Listener,
) -> "EmbeddedModel":
    from quire.models.embedded.catalog import EMBEDDED_MODELS
    from quire.models.embedded.fetching import obtain_weights
    from quire.models.embedded.launch import EmbeddedModel
    from quire.models.embedded.registry import Ready, ServeOptions

    model = choose_model(settings, choice, target)
    name, weights = await obtain_weights(model, paths.models, runner, emit)
    window = choice.window or target.capabilities.context_window
    usual_window = EMBEDDED_MODELS[name].window if name in EMBEDDED_MODELS else ASSUMED_WINDOW
    kv_cache = "f16" if choice.kv_cache in (None, "none", "false") else str(choice.kv_cache)
    options = ServeOptions(str(weights.resolve()), window or usual_window, kv_cache.lower())

    def open_on(ready: Ready) -> AbstractAsyncContextManager[Model]:
        # Small models wander at llama.cpp's default temperature of 0.8.
        sampling = {"temperature": 0.2 if ready.parameters < SMALL_MODEL_PARAMETERS else 0.7}
        chosen = replace(
            choice,
            model=name,
            window=window and ready.window,
            api_key=ready.key,
            sampling={**sampling, **choice.sampling},
        )
        served = [ServedModel(name, ready.window, vision=False, parameters=ready.parameters)]
        route = resolve_route(settings, chosen, replace(target, url=ready.url), paths, served)
        if route.thinking == "default" and not ready.has_gpu:
            route = replace(route, thinking="off")  # a thousand tokens of it would take minutes
        return open_model(route, SavedAdaptations(paths, target, name), settings.retry, emit)

    return EmbeddedModel(options, paths.state / "embedded-servers", open_on, emit)


def _is_managed(target: Target) -> bool:
    """Return whether the settings let Quire unload this target's models, and its server can."""
    forced = os.environ.get("QUIRE_RESIDENCY", "").strip().lower()
    if forced not in ("", "observe", "off", "manage"):
        raise UsageError(
            f"QUIRE_RESIDENCY is `{forced}`. Set it to manage, observe or off, or unset it."
        )
    lifecycle = (target.lifecycle or "").lower()
    implied = forced == "manage" or lifecycle in ("clio-managed", "quire-managed")
    is_asked = target.residency == "manage" if target.residency else implied
    return is_asked and can_unload(target) and forced not in ("observe", "off")


def _models_to_unload(
    settings: Settings, target: Target, served: Sequence[ServedModel], name: str
) -> list[ServedModel]:
    """Return the fewest models that must go for `name` to load, or decline before any has gone."""
    wanted = next((model for model in served if model.matches_name(name)), None)
    if wanted is None or wanted.loaded:  # a slip in the name must not cost a loaded model
        return []
    # llama-swap does not publish its groups. Without any, it holds one model.
    allowed = target.max_loaded or (1 if wanted.owner == LLAMA_SWAP else None)
    limit = min(filter(None, (allowed, wanted.capacity)), default=None)
    loaded = [model for model in served if model.loaded]
    if limit is None or len(loaded) < limit:
        return []
    protected = list(_protected_models(settings, target))
    kept = {model.name: why for model in loaded if (why := _reason_to_keep(model, protected))}
    if len(kept) >= limit:
        staying = ", ".join(f"`{model}` is {why}" for model, why in kept.items())
        raise ModelError(
            f"will-not-fit: `{name}` needs a place on `{target.id}`, which holds {limit} at a "
            f"time, and {staying}. Nothing was unloaded. Release one or raise the limit, or "
            f"choose a loaded model from `quire models --target {target.id}`."
        )
    return [model for model in loaded if model.name not in kept][: len(loaded) + 1 - limit]


def _reason_to_keep(model: ServedModel, protected: Sequence[tuple[str, str]]) -> str | None:
    if model.pinned:
        return "pinned by the server"
    return next((why for name, why in protected if model.matches_name(name)), None)


def _protected_models(settings: Settings, target: Target) -> Iterator[tuple[str, str]]:
    """Yield each model that must stay loaded, and why. Several targets may share the server."""
    server = server_name(target)
    on_server = {t.id: t for t in (target, *settings.targets) if server_name(t) == server}
    yield from ((name, "pinned") for each in on_server.values() for name in each.pinned)
    roles = {
        "orchestrator": settings.orchestrator,
        "background": settings.background,
        "workers.default": settings.workers.default,
        **{f"workers.profiles.{key}": role for key, role in settings.workers.profiles.items()},
    }
    for key, role in roles.items():
        name = role.model if role.target is None else None
        if role.target and (role_target := on_server.get(role.target)):
            name = role.model or default_model(role_target)
        if name:
            yield name, f"named by {key}"
