"""`quire trace ui`: a server of read-only pages."""

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

from quire.core.errors import QuireError, UsageError, describe_error
from quire.reports.trace import TraceDatabase
from quire.reports.trace_ui.pages import SCRIPT_HASH, render_run, render_runs

_HOST = "127.0.0.1"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; "
    f"script-src '{SCRIPT_HASH}'; connect-src 'self'; form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}


class TraceServer(ThreadingHTTPServer):
    """Serves the trace's pages on loopback.

    It answers only under a secret path, since a login node has other users.
    """

    def __init__(self, open_trace: Callable[[], TraceDatabase], port: int) -> None:
        self.token = secrets.token_urlsafe(24)
        self._open_trace = open_trace
        self._lock = threading.Lock()
        try:
            super().__init__((_HOST, port), _TraceHandler)
        except OSError as error:
            raise UsageError(
                f"Cannot use port {port}: {describe_error(error)}. Leave out --port."
            ) from None

    @property
    def url(self) -> str:
        return f"http://{_HOST}:{self.server_port}/{self.token}/"

    def page(self, run: str, number: int) -> str:
        with self._lock:
            trace = self._open_trace()
        return render_run(trace, run, number) if run else render_runs(trace, number)


class _TraceHandler(BaseHTTPRequestHandler):
    server: TraceServer
    timeout = 30

    def do_GET(self) -> None:
        with suppress(ConnectionError):
            status, text = self._answer()
            body = text.encode()
            kind = "html" if status == HTTPStatus.OK else "plain"
            self.send_response(status)
            own = {"Content-Type": f"text/{kind}; charset=utf-8", "Content-Length": str(len(body))}
            for name, value in (_HEADERS | own).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def _answer(self) -> tuple[HTTPStatus, str]:
        path, _, query = self.path.partition("?")
        token, slash, run = path[1:].partition("/")
        if not (slash and secrets.compare_digest(token.encode(), self.server.token.encode())):
            return HTTPStatus.FORBIDDEN, "Open the whole address that `quire trace ui` printed."
        number = parse_qs(query).get("page", ["1"])[0]
        try:
            is_number = number.isdecimal() and len(number) < 10
            return HTTPStatus.OK, self.server.page(run, max(1, int(number)) if is_number else 1)
        except UsageError as error:
            return HTTPStatus.NOT_FOUND, str(error)
        except QuireError as error:
            return HTTPStatus.INTERNAL_SERVER_ERROR, str(error)

    def log_message(self, *_: object) -> None:
        """Log nothing, since a request's line holds the token."""
