"""The verdict on how much of a request the server's prefix cache held."""

from quire.context.working_set import WorkingSet
from quire.core.messages import Usage
from quire.ledger.entries import PromptCache

_LARGE_MISS = 2_000  # uncached tokens


def cache_verdict(view: WorkingSet, usage: Usage) -> PromptCache:
    """Classify the cache use of the request that `view` has just made."""
    reasons = tuple(view.cold_reasons)
    if usage.cache_read:
        return PromptCache("partial" if usage.input >= _LARGE_MISS else "hot", reasons)
    return PromptCache("cold" if usage.input >= _LARGE_MISS else "small", reasons)
