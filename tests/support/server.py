"""An OpenAI-compatible server on loopback that plays a script, faults included."""

import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, pairwise

_ids = count()


@dataclass
class Response:
    """`parts` are sent in turn: a dict as an event, a str as it stands, a number as a pause."""

    parts: list
    status: int = 200
    headers: dict = field(default_factory=lambda: {"Content-Type": "text/event-stream"})


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def call_delta(name=None, arguments=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def usage(prompt, output, **more):
    return {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": output, **more}}


def stream(*parts, finish="stop"):
    return Response([*parts, delta(finish), "data: [DONE]\n\n"])


def says(text):
    return stream(delta(content=text), usage(100, 10))


def calls(name, /, **arguments):
    made = call_delta(name, json.dumps(arguments), index=0, id=f"call{next(_ids):05}")
    return stream(made, usage(100, 10), finish="tool_calls")


def refuses(status, message, headers=None, **error):
    body = json.dumps({"error": {"message": message, **error}})
    return Response([body], status, {"Content-Type": "application/json", **(headers or {})})


@dataclass
class Received:
    path: str
    headers: dict
    body: dict
    at: float

    @property
    def messages(self):
        return self.body["messages"]

    @property
    def results(self):
        return [m["content"] for m in self.messages if m["role"] == "tool"]


def check_as_a_strict_server_would(messages):
    """Return what a chat template or a cloud API would refuse in these messages."""
    roles = [message["role"] for message in messages]
    if roles[0] != "system" or "system" in roles[1:]:
        return "there must be one leading system message"
    if any(a == b != "tool" for a, b in pairwise(roles)):
        return "roles must alternate"
    owed = []
    for message in messages:
        if message["role"] == "tool":
            if not owed or owed.pop(0) != message["tool_call_id"]:
                return "a result has no call"
            continue
        if owed:
            break
        for call in message.get("tool_calls", ()):
            owed.append(call["id"])
            if "type" in call:  # Ollama's own protocol has none, and takes an object
                json.loads(call["function"]["arguments"])
    return "a call has no result" if owed else None


class Server:
    """A step of the script is a `Response`, or a function from the request to one."""

    def __init__(self, *script, tls=None, port=0, address="127.0.0.1"):
        self.script, self.requests, self.pages = list(script), [], {}
        self._http = ThreadingHTTPServer((address, port), _Handler)
        self._http.owner = self
        self._http.handle_error = lambda *_: None  # clients are killed on purpose
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self.port = self._http.server_port
        self.url = f"{'https' if tls else 'http'}://{address}:{self.port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def last(self):
        return self.requests[-1]

    def answer(self, request):
        self.requests.append(request)
        if fault := check_as_a_strict_server_would(request.messages):
            return refuses(400, fault)
        if not self.script:
            return refuses(400, "the script has ended")
        step = self.script.pop(0)
        return step(request) if callable(step) else step

    def elsewhere(self, path, body):
        """Return the status and JSON for what is not a completion."""
        page = self.pages.get(path)
        return 404 if page is None else 200, page() if callable(page) else page

    def close(self):
        self._http.shutdown()
        self._http.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._elsewhere(None)

    def _elsewhere(self, body):
        status, page = self.server.owner.elsewhere(self.path, body)
        data = json.dumps(page).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])).decode())
        if self.path.endswith(("/apply-template", "tokenize")):
            self._elsewhere(body)
            return
        request = Received(self.path, dict(self.headers), body, time.monotonic())
        response = self.server.owner.answer(request)
        self.send_response(response.status)
        for name, value in {**response.headers, "Transfer-Encoding": "chunked"}.items():
            self.send_header(name, value)
        self.end_headers()
        for part in response.parts:
            if part is None:  # drop the connection
                self.close_connection = True
                return
            if isinstance(part, int | float):
                time.sleep(part)
                continue
            data = (part if isinstance(part, str) else f"data: {json.dumps(part)}\n\n").encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
