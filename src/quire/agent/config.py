"""The model and the settings that a turn runs with. They change only between turns."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any

from msgspec.structs import replace

from quire.core.errors import QuireError
from quire.core.events import Listener, warn_once
from quire.core.model import Model
from quire.core.records import Record
from quire.models.route import ModelChoice, choose_model, choose_target
from quire.settings.layers import Configuration, LapsedTrustError
from quire.settings.schema import Settings

SESSION = "this session"

_TARGET = "orchestrator.target"
_MODEL = "orchestrator.model"


class TurnConfig(Record, frozen=True):
    """The model and the settings that a turn runs with.

    `route` is the target and the model as they were asked for.
    """

    model: Model
    route: tuple[str | None, str | None]
    configuration: Configuration

    @property
    def settings(self) -> Settings:
        return self.configuration.settings


class ConfigReloader:
    """Keeps a session's `TurnConfig` up to date with the settings files.

    A session keeps the target and model that it began with until it is told otherwise.
    A model that is given as an object is kept whatever the settings say.
    """

    def __init__(
        self,
        load: Callable[[], Configuration],
        connect: Callable[[Settings, ModelChoice], AbstractAsyncContextManager[Model]],
        emit: Listener,
        choice: ModelChoice,
        given: Model | None,
    ) -> None:
        self._load = load
        self._open = connect
        self._choice = choice
        self.given_model = given
        self._earlier_choices: dict[str | None, ModelChoice] = {}
        self._overrides: dict[str, Any] = {}
        self._connection = AsyncExitStack()
        self._connection_key: object = None
        self._config: TurnConfig | None = None
        self._warn = warn_once(emit)

    @property
    def latest(self) -> TurnConfig:
        assert self._config
        return self._config

    @property
    def api_key(self) -> str | None:
        """The key that was given for the present target."""
        return self._choice.api_key

    async def current(self) -> TurnConfig:
        """Read the settings again. If they are faulty, warn and keep the earlier ones."""
        try:
            return await self.change({})
        except QuireError as error:
            if self._config is None or isinstance(error, LapsedTrustError):
                raise
            self._warn(f"The earlier settings stay in force. {error}")
            return self._config

    async def change(self, values: Mapping[str, Any]) -> TurnConfig:
        """Lay values, by dotted key, over the settings for this session, or raise `QuireError`."""
        overrides = self._overrides | {
            k: v for k, v in values.items() if k not in (_TARGET, _MODEL)
        }
        configuration = self._load()
        configuration.require_no_lapse()
        configuration.override(overrides, SESSION)
        for warning in configuration.warnings:
            self._warn(warning)
        choice = self._choice
        if values.get(_TARGET, choice.target) != choice.target:  # these were meant for the other
            self._earlier_choices[choice.target] = choice
            fresh = replace(choice, target=values[_TARGET], api_key=None, window=None)
            choice = replace(self._earlier_choices.get(fresh.target, fresh), model=None)
        choice = replace(choice, model=values.get(_MODEL, choice.model))
        model = self.given_model or await self._connect(configuration.settings, choice)
        config = TurnConfig(model, (self._choice.target, self._choice.model), configuration)
        self._overrides = overrides
        self._config = self._config if self._config and config == self._config else config
        return self._config

    async def aclose(self) -> None:
        await self._connection.aclose()

    async def _connect(self, settings: Settings, choice: ModelChoice) -> Model:
        target = choose_target(settings, choice)
        choice = replace(choice, target=target.id, model=choose_model(settings, choice, target))
        thinking = settings.orchestrator.thinking_level
        nodes = settings.fleet.nodes if target.serve else None
        key = (choice, target, thinking, settings.defaults, settings.retry, nodes)
        if self._config and key == self._connection_key:
            return self._config.model
        # The old connection is given up only once the new one works.
        old, new = self._connection, AsyncExitStack()
        model = await new.enter_async_context(self._open(settings, choice))
        self._connection = new
        self._connection_key = key
        self._choice = choice
        await old.aclose()
        return model
