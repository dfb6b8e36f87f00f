"""What Quire and its model server say to each other: an order in, and reports out as lines."""

from quire.core.events import Notice, Progress
from quire.core.records import Record


class ServeRequest(Record, frozen=True):
    """Sent on standard input, where other users cannot see the key."""

    model: str | None
    folder: str
    key: str
    window: int | None
    kv_cache: str | None


class Ready(Record, frozen=True, tag=True):
    """The server is listening, with this model loaded."""

    url: str
    model: str
    window: int
    parameters: int
    has_gpu: bool


class Failed(Record, frozen=True, tag=True):
    reason: str


Report = Notice | Progress | Ready | Failed
