"""The site's limit on the jobs that a user's Quire has with a scheduler."""

from quire.dispatch.transports import Transport


async def require_room_for_job(transport: Transport) -> None:
    """Raise `QuireError` if the site's rules allow no further job on this node."""
