"""Where to ask the server to cache, given how the working set changes.

The server writes an entry only at a breakpoint, and looks for one only 20 blocks back from each.
"""

from collections.abc import Collection, Sequence

from quire.core.messages import EVICTED
from quire.models.anthropic.transcript import THOUGHTS, RequestBlock

_EVICTABLE_CHARACTERS = 800  # policies leave a smaller result alone, by default


def breakpoints(pieces: Sequence[RequestBlock], written: Collection[bytes]) -> tuple[int, ...]:
    """Choose at most three pieces; the fourth breakpoint is the fixed prompt's.

    `written` holds the digests of those that the last request chose. The furthest that is
    still intact is chosen again, so that it is found however much was added or evicted.
    """
    intact = [at for at, piece in enumerate(pieces) if piece.digest in written]
    known = intact[-1] if intact else _previous_tail(pieces)
    return tuple(sorted({_settled(pieces), known, len(pieces) - 1} - {-1}))


def _previous_tail(pieces: Sequence[RequestBlock]) -> int:
    """Guess where the last request ended, which another process may have sent."""
    ends = range(len(pieces) - 1)
    return max((at for at in ends if pieces[at].role == "user" != pieces[at + 1].role), default=-1)


def _settled(pieces: Sequence[RequestBlock]) -> int:
    """Find the last piece before anything that the next eviction is likely to take.

    That is past the newest marker, or else past the task and any summary.
    """
    start = max((at for at, piece in enumerate(pieces) if _is_marker(piece)), default=0)
    later = range(start + 1, len(pieces))
    return next((at for at in later if _is_evictable(pieces[at])), len(pieces)) - 1


def _is_marker(piece: RequestBlock) -> bool:
    parts = piece.block.get("content", ())
    return any(part.get("text", "").startswith(EVICTED) for part in parts)


def _is_evictable(piece: RequestBlock) -> bool:
    parts = piece.block.get("content", ())
    return piece.block["type"] in THOUGHTS or any(
        "text" not in part or len(part["text"]) >= _EVICTABLE_CHARACTERS for part in parts
    )
