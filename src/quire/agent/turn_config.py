"""What a turn runs with. It may change between turns, and never within one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from quire.core.model import Model
from quire.core.records import Record
from quire.core.tool import Tool
from quire.settings.layers import Configuration


class TurnConfig(Record, frozen=True):
    """The model and the settings that a turn runs with.

    `route` is the target and the model as they were asked for.
    """

    model: Model
    route: tuple[str | None, str | None]
    configuration: Configuration


class WorkerLimits(Record, frozen=True):
    """What bounds a worker. The last `reserve` of its `calls` are kept for reading and writing.

    With `synthesis`, it may still answer once they are spent. `complaint` says what is wrong with
    an answer, if anything is.
    """

    persona: str
    calls: int
    reserve: int
    synthesis: bool
    complaint: Callable[[str], str | None]


class Toolset(Record, frozen=True):
    """Every tool that may be called, and the names of those that the prompt offers."""

    tools: Mapping[str, Tool]
    offered: Sequence[str]
    worker_limits: WorkerLimits | None = None


class TurnConfigSource(Protocol):
    """Where a session's setup comes from."""

    async def current(self) -> TurnConfig:
        """Read the settings again. If they cannot be used, warn and keep the last setup."""

    async def change(self, values: Mapping[str, Any]) -> TurnConfig:
        """Lay values, by dotted key, over the settings for this session, or raise `QuireError`."""
