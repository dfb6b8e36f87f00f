"""Dividing the body of a reply into its JSON texts."""

import codecs
import io
from collections.abc import AsyncGenerator, AsyncIterable

from quire.models.http.exchange import HttpResponse


async def pieces_of(response: HttpResponse) -> AsyncGenerator[tuple[str, str]]:
    """Yield the name and text of each server-sent event, each line of JSON, or the whole."""
    kind = response.headers.get("content-type", "").lower()
    if "text/event-stream" in kind:
        name, data = "", list[str]()
        async for line in _lines(response.body):
            field, _, value = line.partition(":")
            if field == "event":
                name = value.removeprefix(" ")
            elif field == "data":
                data.append(value.removeprefix(" "))
            elif not line:
                yield name, "\n".join(data)
                name, data = "", []
    elif "ndjson" in kind:
        async for line in _lines(response.body):
            yield "", line
    else:
        yield "", await response.text()


async def _lines(body: AsyncIterable[bytes]) -> AsyncGenerator[str]:
    """Only CR and LF end a line. `str.splitlines` would also divide at U+0085 and its like."""
    utf8 = codecs.getincrementaldecoder("utf-8-sig")("replace")
    decoder, line = io.IncrementalNewlineDecoder(utf8, translate=True), ""
    async for data in body:
        rest, *later = decoder.decode(data).split("\n")
        line += rest
        for start in later:
            yield line
            line = start
    if line := line + decoder.decode(b"", final=True):
        yield line.removesuffix("\n")
