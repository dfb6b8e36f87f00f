"""Keeping a session's settings and model up to date."""

from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from quire.agent.turn_config import TurnConfig
from quire.core.errors import QuireError
from quire.core.events import Listener, warning_once
from quire.core.model import Model
from quire.core.process import Runner
from quire.models.connect import connect
from quire.models.route import ModelChoice, choose_model, choose_target
from quire.settings.layers import Configuration
from quire.settings.paths import Paths
from quire.settings.schema import Settings

SESSION = "this session"

_TARGET, _MODEL = "orchestrator.target", "orchestrator.model"


class ConfigReloader:
    """A session keeps the target and model that it began with until it is told otherwise.

    A model that is given as an object is kept whatever the settings say.
    """

    def __init__(
        self,
        paths: Paths,
        load: Callable[[], Configuration],
        runner: Runner,
        emit: Listener,
        choice: ModelChoice,
        given: Model | None,
    ) -> None:
        self._paths, self._load, self._runner, self._emit = paths, load, runner, emit
        self._choice, self._given = choice, given
        self._left: dict[str | None, ModelChoice] = {}
        self._overrides: dict[str, Any] = {}
        self._connection = AsyncExitStack()
        self._connected_by: object = None
        self._setup: TurnConfig | None = None
        self._warn = warning_once(emit)

    @property
    def latest(self) -> TurnConfig:
        assert self._setup
        return self._setup

    @property
    def api_key(self) -> str | None:
        """The key that was given for the present target."""
        return self._choice.api_key

    async def current(self) -> TurnConfig:
        try:
            return await self.change({})
        except QuireError as error:
            if self._setup is None:
                raise
            self._warn(f"The earlier settings stay in force. {error}")
            return self._setup

    async def change(self, values: Mapping[str, Any]) -> TurnConfig:
        overrides = self._overrides | {
            k: v for k, v in values.items() if k not in (_TARGET, _MODEL)
        }
        configuration = self._load()
        configuration.override(overrides, SESSION)
        for warning in configuration.warnings:
            self._warn(warning)
        choice = self._choice
        if values.get(_TARGET, choice.target) != choice.target:  # these were meant for the other
            self._left[choice.target] = choice
            fresh = replace(choice, target=values[_TARGET], api_key=None, window=None)
            choice = replace(self._left.get(fresh.target, fresh), model=None)
        choice = replace(choice, model=values.get(_MODEL, choice.model))
        model = self._given or await self._connected(configuration.settings, choice)
        self._overrides, self._setup = overrides, self._made(model, configuration)
        return self._setup

    async def aclose(self) -> None:
        await self._connection.aclose()

    async def _connected(self, settings: Settings, choice: ModelChoice) -> Model:
        target = choose_target(settings, choice)
        choice = replace(choice, target=target.id, model=choose_model(settings, choice, target))
        thinking = settings.orchestrator.thinking_level
        by = (choice, target, thinking, settings.defaults, settings.retry)
        if self._setup and by == self._connected_by:
            return self._setup.model
        # The old connection is given up only once the new one works.
        old, new = self._connection, AsyncExitStack()
        opening = connect(settings, choice, self._paths, self._runner, self._emit)
        model = await new.enter_async_context(opening)
        self._connection, self._connected_by, self._choice = new, by, choice
        await old.aclose()
        return model

    def _made(self, model: Model, configuration: Configuration) -> TurnConfig:
        setup = TurnConfig(model, (self._choice.target, self._choice.model), configuration)
        return self._setup if self._setup and setup == self._setup else setup
