"""Splitting the body of a response into events."""

from quire.storage.reading import decode_text

RawEvent = tuple[str, str]
"""An event's name and text."""


class EventSplitter:
    """A splitter of server-sent events, or of lines of JSON. Any other body is one event."""

    def __init__(self, content_type: str) -> None:
        self._has_fields = "text/event-stream" in content_type.lower()
        self._has_lines = self._has_fields or "ndjson" in content_type.lower()
        self._pending = bytearray()
        self._name = ""
        self._data: list[str] = []

    def feed(self, data: bytes) -> list[RawEvent]:
        """Take the next bytes, and return the events that they complete."""
        start = max(0, len(self._pending) - 1)
        self._pending += data
        # A CR at the end may be the first half of a CRLF.
        last = max(self._pending.rfind(b"\n", start), self._pending.rfind(b"\r", start, -1))
        return self._take(last + 1) if self._has_lines else []

    def finish(self) -> list[RawEvent]:
        """Return the events that the body's end completes."""
        if self._has_lines:
            return self._take(len(self._pending))
        return [("", decode_text(bytes(self._pending)))]

    def _take(self, size: int) -> list[RawEvent]:
        # Only CR and LF end a line. `str.splitlines` would also split at U+0085.
        text = decode_text(bytes(self._pending[:size])).replace("\r\n", "\n").replace("\r", "\n")
        lines = text.removesuffix("\n").split("\n") if text else []
        del self._pending[:size]
        if not self._has_fields:
            return [("", line) for line in lines]
        events = []
        for line in lines:
            field, _, value = line.partition(":")
            if field == "event":
                self._name = value.removeprefix(" ")
            elif field == "data":
                self._data.append(value.removeprefix(" "))
            elif not line:
                events.append((self._name, "\n".join(self._data)))
                self._name, self._data = "", []
        return events
