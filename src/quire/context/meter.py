"""The size of the next request: the server's last count, and an estimate of the rest."""

from msgspec import Struct

_PLAUSIBLE = (0.4, 5.0)


class TokenMeter(Struct):
    """`scale` is the server's tokens for each estimated one. Tables of numbers can double it."""

    estimate: int = 0
    scale: float = 1.0
    anchor: int | None = None
    """The server's count of the last request, while that is still a prefix of the next."""
    _counted: int = 0

    @property
    def tokens(self) -> int:
        return round(self._counted * self.scale + self.uncounted * max(1.0, self.scale))

    @property
    def uncounted(self) -> int:
        """The estimate of what has been added since the count."""
        return self.estimate - self._counted

    def count(self, tokens: int) -> None:
        """Take the server's figure for the request as it stands, unless it cannot be right."""
        if _PLAUSIBLE[0] * self.estimate <= tokens <= _PLAUSIBLE[1] * self.estimate and tokens:
            self.anchor, self.scale, self._counted = tokens, tokens / self.estimate, self.estimate

    def invalidate(self) -> None:
        """Earlier bytes have changed, so the count is void. What it showed of scale is not."""
        self.anchor, self._counted = None, self.estimate
