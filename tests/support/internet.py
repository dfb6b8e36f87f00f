"""A little internet in a network namespace with no way out, and sessions that run inside it.

In a child process, `serve FOLDER` sets it up, and `play` runs the calls on its input.
"""

import asyncio
import json
import os
import select
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from base64 import b64encode
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import trustme

from support.folders import TESTS

PUBLIC = "11.0.0.1"
NAMES = {
    "127.0.0.1": f"localhost {socket.gethostname()} loop.wild.test",
    PUBLIC: "files.test other.test a.wild.test pypi.org files.pythonhosted.org",
    "10.9.0.1": "mirror.lab.test inner.wild.test proxy.lab.test",
    "169.254.9.9": "link.test",
}
BEHIND_PROXY = "far.test"
"""A name that only the site's proxies can resolve."""
PASSWORD = "made-up p@ss"


class _Site(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        if self.path == "/endless":
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nfirst\n")
            self.rfile.read(1)
        elif self.path == "/silent":
            self.close_connection = True
        elif self.path == "/headers":
            self._reply(str(self.headers).encode())
        else:
            super().do_GET()

    def do_POST(self):
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        while "Transfer-Encoding" in self.headers:
            size = int(self.rfile.readline(), 16)
            body += self.rfile.read(size + 2)[:-2]
            if not size:
                break
        self._reply(b"got %d" % len(body))

    def _reply(self, body):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))


class _SiteProxy(BaseHTTPRequestHandler):
    """An HTTP and SOCKS 5 proxy that wants a password, and leads to `BEHIND_PROXY` alone."""

    rbufsize = 0

    def log_message(self, *_):
        pass

    def parse_request(self):
        if not super().parse_request():
            return False
        expected = f"Basic {b64encode(f'me:{PASSWORD}'.encode()).decode()}"
        url = urlsplit(self.path if "://" in self.path else f"//{self.path}")
        if self.headers["Proxy-Authorization"] != expected:
            self.send_error(407)
        elif url.hostname != BEHIND_PROXY or (self.command, url.port) == ("CONNECT", 80):
            self.send_error(403)
        elif self.command == "CONNECT":
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            self._relay(url.port)
        else:
            self._relay(80, f"{self.command} {url.path} HTTP/1.0\r\n\r\n".encode())
        return False

    def handle(self):
        if self.server.server_port != 1080:
            return super().handle()
        self._field(1)
        self.wfile.write(b"\5\2")
        is_known = (self._field(1), self._field()) == (b"me", PASSWORD.encode())
        self.wfile.write(b"\1\0" if is_known else b"\1\1")
        if is_known:
            assert self._field(4) == BEHIND_PROXY.encode()
            port = int.from_bytes(self.rfile.read(2))
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            self._relay(port)
        return None

    def _field(self, skipped=0):
        return self.rfile.read(self.rfile.read(skipped + 1)[-1])

    def _relay(self, port, first=b""):
        with socket.create_connection((PUBLIC, port)) as far, suppress(OSError):
            far.sendall(first)
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)


def _serve(folder):
    addresses = [f"addr add {each}/32 dev lo" for each in list(NAMES)[1:]]
    batch = "\n".join(["link set lo up", *addresses])
    subprocess.run(["ip", "-batch", "-"], input=batch, text=True, check=True)
    (folder / "hosts").write_text("".join(f"{each} {names}\n" for each, names in NAMES.items()))
    (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    for name in ("hosts", "nsswitch.conf"):
        subprocess.run(["mount", "--bind", folder / name, f"/etc/{name}"], check=True)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "authority.crt")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(BEHIND_PROXY, *" ".join(NAMES.values()).split()).configure_cert(tls)
    site = partial(_Site, directory=folder / "site")
    ThreadingHTTPServer.request_queue_size = 512
    proxies = dict.fromkeys((3128, 3129, 1080), _SiteProxy)
    for port, handler in (dict.fromkeys((80, 443, 8080), site) | proxies).items():
        server = ThreadingHTTPServer(("", port), handler)
        if port in (443, 3129):
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
    print("up", flush=True)
    sys.stdin.read()


async def _play(calls):
    from quire import events, open_session
    from quire.testing import ScriptedModel, call, say
    from support.rig import answering

    seen = []
    model = ScriptedModel(*(call("bash", **each) for each in calls), *[say("Done.")] * 2)
    options = {"autonomy": "auto-edit", "attended": True, "on_event": seen.append}
    async with open_session(".", model=model, **options) as session:
        answering(session, allow=True)
        await session.run("Do the task.")
    print(json.dumps([each.message.text for each in seen if isinstance(each, events.ToolEnded)]))


class Internet:
    def __init__(self, folder, pid):
        self.site = folder / "site"
        self.authority = str(folder / "authority.crt")
        self._entering = [
            shutil.which("nsenter"),
            "-U",
            "-n",
            "-m",
            "--preserve-credentials",
            f"-t{pid}",
        ]

    def play(self, rig, *calls, **variables):
        """Run commands, or `bash`'s arguments, as a user who approves all. Return the results."""
        trust = ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT")
        kept = {name: os.environ[name] for name in ("PATH", "HOME", "QUIRE_HOME", "LANG")}
        ordinary_user = ["unshare", "--map-user=1000", "--map-group=1000", "--wd", rig.project]
        done = subprocess.run(
            [*self._entering, *ordinary_user, *_script("play")],
            input=json.dumps([{"command": c} if isinstance(c, str) else c for c in calls]),
            env=kept | dict.fromkeys(trust, self.authority) | variables,
            capture_output=True,
            text=True,
            timeout=280,
        )
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return json.loads(done.stdout)


def _script(*arguments):
    start = (
        f"import sys; sys.path.insert(0, {str(TESTS)!r}); import support.internet as i; i.main()"
    )
    return [sys.executable, "-W", "error", "-c", start, *arguments]


@contextmanager
def open_internet(folder):
    (folder / "site").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["unshare", "-rnm", *_script("serve", folder)], **pipes) as holder:
        assert holder.stdout.readline() == b"up\n"
        yield Internet(folder, holder.pid)


def main():
    if sys.argv[1] == "serve":
        _serve(Path(sys.argv[2]))
    else:
        asyncio.run(_play(json.load(sys.stdin)))
