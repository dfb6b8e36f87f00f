"""Reading one HTTP response from the bytes of a connection, as they arrive."""

import re
import zlib
from collections import deque

import httptools

from quire.core.text import KB
from quire.models.http.exchange import HttpError, ProtocolError

_MAX_HEAD_BYTES = 100 * KB
_ANY_ZLIB_HEADER = 32 + zlib.MAX_WBITS
_HEAD_END = re.compile(rb"\n\r?\n")


class ResponseParser:
    """The state of one response. The methods named `on_*` are called by httptools.

    The `status` is 0 until the head is whole. The body gathers in `pieces`.
    """

    def __init__(self) -> None:
        self.status = 0
        self.headers: list[tuple[str, str]] = []
        self.pieces = deque[bytes]()
        self.is_complete = False
        self.keeps_alive = False
        self._head = bytearray()
        self._head_bytes = 0
        self._unzip: zlib._Decompress | None = None
        self._parser: httptools.HttpResponseParser | None = self._new_parser()

    def feed(self, data: bytes) -> None:
        """Take the next bytes, or nothing at the connection's end. It may raise `HttpError`."""
        if not data:
            return self._end_of_input()
        while data and not self.status:
            data = self._take_head(data)
        if data:
            self._parse(data)
        if self.is_complete:
            self._parser = None  # which refers back to this
        return None

    def _take_head(self, data: bytes) -> bytes:
        """Gather a head, parse it once it is whole, and return what follows it."""
        head = self._head
        searched = max(0, len(head) - 2)
        head += data
        end = _HEAD_END.search(head, searched)
        if self._head_bytes + (end.end() if end else len(head)) > _MAX_HEAD_BYTES:
            raise ProtocolError("the answer's headers are too long")
        if not b"HTTP/".startswith(head.lstrip(b"\r\n")[:5]):
            raise ProtocolError("the answer is not HTTP")
        if not end:
            return b""
        self._head = bytearray()
        self._head_bytes += end.end()
        try:
            self._parse(bytes(head[: end.end()]))
        except ProtocolError:
            self._parser = self._new_parser()
            self._parse(_strict_head(bytes(head[: end.end()])))
        return bytes(head[end.end() :])

    def _new_parser(self) -> httptools.HttpResponseParser:
        parser = httptools.HttpResponseParser(self)
        parser.set_dangerous_leniencies(
            lenient_chunked_length=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )
        return parser

    def _parse(self, data: bytes) -> None:
        assert self._parser
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if isinstance(error.__context__, zlib.error):
                raise HttpError("the answer is compressed, and cannot be unpacked") from None
            if not self.is_complete:
                raise ProtocolError(f"the answer is not HTTP ({error})") from None
            self.keeps_alive = False

    def _end_of_input(self) -> None:
        if not self.status:
            raise ProtocolError("the server closed it without an answer")
        if any(name in ("content-length", "transfer-encoding") for name, _ in self.headers):
            raise ProtocolError("the server closed it before the end of its answer")
        self.is_complete = True

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise ProtocolError("it answers no request")
        self.headers.clear()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # or it is a trailer
            self.headers.append((name.decode().lower(), value.decode("latin-1").strip()))

    def on_headers_complete(self) -> None:
        assert self._parser
        if (status := self._parser.get_status_code()) >= 200:  # unlike `100 Continue`
            self.status = status
        encodings = [value.lower() for name, value in self.headers if name == "content-encoding"]
        if set(encodings) & {"gzip", "x-gzip", "deflate"}:  # against the request's wish
            self._unzip = zlib.decompressobj(_ANY_ZLIB_HEADER)

    def on_body(self, data: bytes) -> None:
        self.pieces.append(self._unzip.decompress(data) if self._unzip else data)

    def on_message_complete(self) -> None:
        assert self._parser
        self.is_complete = bool(self.status)
        self.keeps_alive = self._parser.should_keep_alive()


def _strict_head(head: bytes) -> bytes:
    """Return a head with folded lines joined and each length given once, as httptools needs it."""
    lines = []
    lengths = set()
    for line in re.sub(rb"\n[ \t]+", b" ", head.replace(b"\r\n", b"\n")).split(b"\n"):
        name, _, values = line.partition(b":")
        if name.lower() != b"content-length":
            lines.append(line)
            continue
        for value in map(bytes.strip, values.split(b",")):
            if value not in lengths:
                lengths.add(value)
                lines.append(b"%b: %b" % (name, value))
    return b"\r\n".join(lines)
