"""Splitting the body of a response into events."""

import codecs
import io
from collections.abc import AsyncGenerator, AsyncIterable

from quire.models.http.exchange import HttpResponse

RawEvent = tuple[str, str]
"""An event's name and text."""


async def split_events(response: HttpResponse) -> AsyncGenerator[list[RawEvent]]:
    """Yield the server-sent events or the lines of JSON that arrive together, or else the whole."""
    kind = response.headers.get("content-type", "").lower()
    if "text/event-stream" in kind:
        name = ""
        data = list[str]()
        async for lines in _split_lines(response.body):
            events = []
            for line in lines:
                field, _, value = line.partition(":")
                if field == "event":
                    name = value.removeprefix(" ")
                elif field == "data":
                    data.append(value.removeprefix(" "))
                elif not line:
                    events.append((name, "\n".join(data)))
                    name = ""
                    data = []
            yield events
    elif "ndjson" in kind:
        async for lines in _split_lines(response.body):
            yield [("", line) for line in lines]
    else:
        yield [("", await response.text())]


async def _split_lines(body: AsyncIterable[bytes]) -> AsyncGenerator[list[str]]:
    """Yield the lines, which only CR and LF end. `str.splitlines` also splits at U+0085."""
    utf8 = codecs.getincrementaldecoder("utf-8-sig")("replace")
    decoder = io.IncrementalNewlineDecoder(utf8, translate=True)
    unfinished = ""
    async for data in body:
        *lines, rest = decoder.decode(data).split("\n")
        if lines:
            lines[0] = unfinished + lines[0]
            unfinished = ""
            yield lines
        unfinished += rest
    if last := unfinished + decoder.decode(b"", final=True):
        yield [last.removesuffix("\n")]
