"""A session's crew, which is loaded only if a worker is ever asked for."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from quire.fleet.crew import Crew


class LazyCrew:
    def __init__(self, make: Callable[[], "Crew"]) -> None:
        self._make = make
        self.made: Crew | None = None

    def __call__(self) -> "Crew":
        self.made = self.made or self._make()
        return self.made

    async def aclose(self) -> None:
        if self.made:
            await self.made.aclose()
