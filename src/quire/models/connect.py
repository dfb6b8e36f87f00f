"""Opening the model that the settings and flags choose."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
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
from quire.core.events import Listener, Notice
from quire.core.model import Model
from quire.core.process import Runner
from quire.models.adapt.model import AdaptingModel, SavedAdaptations
from quire.models.chat.client import ChatClient, OllamaClient
from quire.models.failures import UnreachableError, wait_until_loaded
from quire.models.keys import require_key
from quire.models.ollama_switch import OllamaSwitch, as_known_ollama
from quire.models.residency import is_managed, models_to_unload
from quire.models.route import (
    ASSUMED_WINDOW,
    SMALL_MODEL_PARAMETERS,
    ModelChoice,
    Route,
    check_headers,
    choose_model,
    resolve_route,
    target_address,
)
from quire.models.runtimes import EMBEDDED, RUNTIMES
from quire.models.servers import ServedModel, cache_age, last_survey, survey, unload
from quire.models.streaming import StreamingClient
from quire.models.text_calls import TextCallModel
from quire.settings.paths import Paths
from quire.settings.schema import Retry, Settings, Target
from quire.settings.site import local_site

if TYPE_CHECKING:
    from quire.models.embedded.launch import EmbeddedModel

_CLOUDS_OF_OPEN_MODELS = ("openrouter", "groq")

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
        target = await as_known_ollama(target, paths, key) or target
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
    may_unload = is_managed(target)
    served: list[ServedModel] | None

    async def fetch_when_loaded() -> list[ServedModel]:
        return await wait_until_loaded(
            partial(survey, target, paths, key), target.id, settings.retry, emit, is_new=True
        )

    async with AsyncExitStack() as stack:
        if may_unload:  # what is unloaded is never decided from a cache
            served = await fetch_when_loaded()
        else:
            served = await stack.enter_async_context(
                _served_models(target, paths, key, is_named, fetch_when_loaded)
            )
        route = resolve_route(settings, choice, target, paths, served or [])
        name = route.info.name
        if served and may_unload and (evicted := models_to_unload(settings, target, served, name)):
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
