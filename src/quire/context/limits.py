"""The sizes at which a context window is compacted."""

from quire.core.records import Record
from quire.settings.schema import WorkingSetSettings


class WindowLimits(Record, frozen=True):
    """The thresholds and reserves of one context window, in tokens. Each scales with it."""

    window: int
    threshold: float
    settings: WorkingSetSettings

    @property
    def trigger(self) -> int:
        """The size at which compaction starts."""
        return min(int(self.window * self.threshold), self.ceiling)

    @property
    def target(self) -> int:
        """The size that an eviction aims for, which lies below the trigger."""
        return int(min(self.window * self.settings.target, self.trigger * 0.9))

    @property
    def ceiling(self) -> int:
        """The largest request that leaves room for a reply."""
        return self.window - min(4_096, self.window // 12)

    @property
    def reserve(self) -> int:
        """Room for asking for a summary and for writing it."""
        return min(16_384, self.window // 6)

    @property
    def recent(self) -> int:
        """How much of the end of the conversation a summary leaves as it is."""
        return min(20_000, self.window // 6)

    def scaled(self, scale: float) -> "WindowLimits":
        """Return these limits in estimated tokens, given the server's tokens for each."""
        return WindowLimits(int(self.window / scale), self.threshold, self.settings)
