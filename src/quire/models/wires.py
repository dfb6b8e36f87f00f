"""Opening a route with the client of its wire protocol. All but chat are imported on demand."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

from quire.core.errors import UsageError
from quire.core.events import Listener
from quire.core.model import Model
from quire.models.adapt.model import AdaptingModel
from quire.models.adapt.saved import SavedAdaptations
from quire.models.chat.client import ChatClient, OllamaClient
from quire.models.route import Route
from quire.models.streaming import StreamingClient
from quire.models.text_calls import TextCalls
from quire.settings.schema import Retry

_CLOUDS_OF_OPEN_MODELS = ("openrouter", "groq")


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
        yield TextCalls(model, notify) if may_write_calls else model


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
