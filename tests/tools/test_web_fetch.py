"""The tool meets only servers on loopback, and names are looked up in a table."""

import asyncio
import gzip
import os
import socket
import ssl
import subprocess
import sys
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

import pytest
import trustme
from support.rig import PATIENCE, answering, wait_for
from support.server import calls, says
from support.workers import asked_by_workers, ledgers_of_workers, serve_dispatcher

from quire import events
from quire.core.effects import Grant
from quire.core.errors import UsageError
from quire.core.fetch_scope import FetchScope
from quire.core.messages import WORKER_RESULT
from quire.dispatch.lazy import LazyDispatcher
from quire.dispatch.request import WorkerTask
from quire.testing import ScriptedModel, call, say
from quire.tools.web_fetch import make_web_fetch
from quire.workspace.addresses import AddressRule, parse_address, private_kind
from quire.workspace.markup import to_markdown

HTML = {"Content-Type": "text/html"}


class Site(ThreadingHTTPServer):
    """Serves `pages`, each a status, headers and a body, and counts its connections."""

    def __init__(self, pages, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.pages, self.requests, self.connections = pages, [], 0
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def verify_request(self, *_):
        self.connections += 1
        return True

    def handle_error(self, *_):
        pass  # the client hangs up on purpose

    def close(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        status, headers, body = self.server.pages[self.path]
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if body is None:  # stall until the client leaves
            self.rfile.read()
        else:
            self.wfile.write(body)

    do_POST = do_CONNECT = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Map a name to its answers, each a list of addresses, which are given out in turn."""
    table = {}

    def look_up(host, port, *_, **__):
        if not table.get(host):
            raise socket.gaierror(socket.EAI_NONAME, "unknown name")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (a, port)) for a in table[host].pop(0)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return table


def serve(rig, pages=None, tls=None):
    rig.servers.append(Site(pages or {"/": (200, {}, b"hello")}, tls))
    return rig.servers[-1]


def moved(location, status=302):
    return status, {"Location": location}, b""


async def fetch(rig, url, allowed=("127.0.0.1",), fails=False, **options):
    tools = [make_web_fetch(allowed, lambda: FetchScope(is_open=True))]
    (ended,) = await rig.play(call("web_fetch", url=url, options=options), tools=tools)
    assert "traceback" not in ended.details, ended.details["traceback"]
    assert ended.message.is_error == fails, ended.message.text
    return ended.message.text


@pytest.mark.parametrize(
    ("kind", "hosts"),
    [
        ("loopback", "127.0.0.1 ::1 ::ffff:127.0.0.1 2130706433 0177.0.0.1 0x7f.1 127.0.0.1."),
        ("unspecified", "0.0.0.0 0 ::"),
        ("link-local", "169.254.169.254 fe80::1%eth0 64:ff9b::a9fe:a9fe 2002:a9fe:a9fe::"),
        ("private", "10.1.2.3 172.16.0.1 192.168.1.1 100.64.0.1 fd00::1 fec0::1 ::ffff:a00:1"),
        ("private", "2001:0:808:808::1 198.18.0.1"),
        ("multicast", "224.0.0.1 ff0e::1"),
        ("reserved", "255.255.255.255 ::10.0.0.1 64:ff9b:1::1 192.0.0.192 168.63.129.16"),
        (None, "8.8.8.8 172.32.0.1 2606:4700::1 ::ffff:8.8.8.8 64:ff9b::808:808 134744072"),
    ],
)
def test_addresses_are_judged_however_they_are_spelled(kind, hosts):
    assert {host: private_kind(parse_address(host)) for host in hosts.split()} == dict.fromkeys(
        hosts.split(), kind
    )


@pytest.mark.parametrize(
    ("host", "addresses", "refused"),
    [
        ("a.org", "8.8.8.8 10.1.9.9 ::ffff:10.1.0.1 fd00::1", False),
        ("a.org", "8.8.8.8 10.2.0.1", True),
        ("wiki.lab.", "192.168.0.1", False),
        ("x.wiki.lab", "192.168.0.1", True),
        ("a.org", "", False),
        ("intranet", "", True),
        ("%31%30.0.0.%31", "", True),
        ("db.internal.", "", True),
    ],
)
def test_every_address_must_be_public_or_listed(host, addresses, refused):
    rule = AddressRule(["10.1.0.0/16", "[fd00::1]", "Wiki.Lab"])
    assert bool(rule.refusal(host, map(ip_address, addresses.split()))) == refused


@pytest.mark.parametrize("entry", ["10.0.0.0/33", "http://wiki", "wiki:80", "*.lab"])
def test_an_entry_that_could_never_match_is_an_error(entry):
    with pytest.raises(UsageError, match=r"web\.allowPrivate"):
        make_web_fetch([entry], FetchScope)


@pytest.mark.parametrize("host", ["127.0.0.1", "2130706433", "[::ffff:127.0.0.1]", "site.test"])
async def test_a_private_address_is_refused_with_no_connection(rig, names, host):
    site, names["site.test"] = serve(rig), [["127.0.0.1"]]
    told = await fetch(rig, f"http://{host}:{site.server_port}/", allowed=(), fails=True)
    assert "(loopback). The user can allow it in the setting `web.allowPrivate`" in told
    assert site.connections == 0


async def test_a_redirect_to_a_private_address_is_refused_with_no_connection(rig, names):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        site = serve(rig, {"/": moved(f"http://127.0.0.1:{listener.getsockname()[1]}/")})
        names["site.test"] = [["127.0.0.1"]]
        url = f"http://site.test:{site.server_port}/"
        assert "Refused: 127.0.0.1" in await fetch(rig, url, ["site.test"], fails=True)
        assert site.connections == 1
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


async def test_a_name_is_resolved_once_and_still_names_the_host(rig, names):
    site, names["site.test"] = serve(rig), [["127.0.0.1"], ["127.0.0.1"]]
    url = f"http://site.test:{site.server_port}/"
    assert await fetch(rig, url) == f"200 OK from {url}\n\nhello"
    assert site.requests[0].headers["Host"] == f"site.test:{site.server_port}"
    assert len(names["site.test"]) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
async def test_the_next_address_is_tried_when_one_refuses(rig, names):
    site, names["site.test"] = serve(rig), [["127.0.0.2", "127.0.0.1"]]
    with socket.socket() as closed:
        closed.bind(("127.0.0.2", site.server_port))
        assert "hello" in await fetch(rig, f"http://site.test:{site.server_port}", ["127.0.0.0/8"])


async def test_tls_verifies_the_name_against_ssl_cert_file(rig, names):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("site.test").configure_cert(tls)
    port = serve(rig, tls=tls).server_port
    names |= {"site.test": [["127.0.0.1"]] * 3, "other.test": [["127.0.0.1"]]}
    url = f"https://site.test:{port}/"
    assert "Set SSL_CERT_FILE" in await fetch(rig, url, fails=True)
    os.environ["SSL_CERT_FILE"] = str(rig.root / "ca.pem")
    assert "Check SSL_CERT_FILE" in await fetch(rig, url, fails=True)
    authority.cert_pem.write_to_path(rig.root / "ca.pem")
    assert "hello" in await fetch(rig, url)
    assert "mismatch" in await fetch(rig, f"https://other.test:{port}/", fails=True)


async def test_a_proxy_gets_the_names_that_only_it_can_resolve(rig):
    pages = {"http://far.test/": (200, {}, b"relayed"), "far.test:443": (403, {}, b"")}
    proxy, site = serve(rig, pages), serve(rig)
    os.environ |= {"HTTP_PROXY": proxy.url, "https_proxy": proxy.url, "NO_PROXY": ".near.test"}
    assert "relayed" in await fetch(rig, "http://far.test/", allowed=())
    assert "403" in await fetch(rig, "https://far.test/", fails=True)
    assert "cannot be resolved" in await fetch(rig, "http://a.near.test/", fails=True)
    assert "Refused" in await fetch(rig, "http://intranet/", fails=True)
    assert "Refused" in await fetch(rig, site.url, allowed=(), fails=True)
    assert "hello" in await fetch(rig, site.url)
    assert [request.path for request in proxy.requests] == list(pages)


async def test_credentials_and_headers_stay_with_their_origin(rig):
    other = serve(rig)
    site = serve(rig, {"/": moved("next"), "/next": moved(other.url)})
    url = site.url.replace("//", "//me:word@")
    assert f"from {other.url}" in await fetch(rig, url, headers={"X-Key": "k"})
    sent = [request.headers for request in site.requests + other.requests]
    assert [headers["X-Key"] for headers in sent] == ["k", "k", None]
    assert ["Authorization" in headers for headers in sent] == [True, True, False]


async def test_a_body_follows_only_a_redirect_that_keeps_the_method_and_origin(rig):
    other = serve(rig)
    pages = {"/a": moved("/b", 307), "/b": moved("/c", 303), "/c": (200, {}, b"")}
    site = serve(rig, pages | {"/away": moved(other.url, 308)})
    assert "(no content)" in await fetch(rig, f"{site.url}/a", method="post", body="é")
    sent = [(request.command, request.body.decode()) for request in site.requests]
    assert sent == [("POST", "é"), ("POST", "é"), ("GET", "")]
    told = await fetch(rig, f"{site.url}/away", method="POST", body="x", fails=True)
    assert "another origin" in told
    assert other.connections == 0


@pytest.mark.parametrize(
    ("page", "told"),
    [
        (moved("/"), "after 10 redirects"),
        (moved("file:///notes.txt"), "Give a full http"),
        (moved("http://site.test:port"), "The fetch failed"),
        ((404, HTML, b"<h1>Gone</h1>" + b"x" * 9000), "404 Not Found from"),
        ((200, {"Content-Type": "text/plain"}, b"%PDF-1.7"), "not text"),
        ((200, {"Content-Type": "video/mp4"}, b"abc"), "It is video/mp4"),
        ((200, {"Content-Encoding": "gzip"}, b"abc"), "The fetch failed"),
        ((200, {"Content-Encoding": "gzip, gzip"}, b"abc"), "more than once"),
        ((200, {"Content-Length": "9"}, b"abc"), "The fetch failed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_reply_is_a_short_error(rig, page, told):
    text = await fetch(rig, serve(rig, {"/": page}).url, fails=True)
    assert told in text
    assert len(text) < 2100


async def test_an_http_error_shows_the_start_of_its_body(rig):
    site = serve(rig, {"/": (500, HTML, b"<h1>Disk full</h1>")})
    assert (await fetch(rig, site.url, fails=True)).endswith("\n\n# Disk full")


async def test_a_malformed_request_is_not_sent(rig):
    site = serve(rig)
    for url in ("site.test/page", "http://", "http://site.test:99999", "ftp://site.test"):
        assert "Give a full http" in await fetch(rig, url, fails=True)
    assert "header" in await fetch(rig, site.url, headers={"A": "b\r\nC: d"}, fails=True)
    assert not site.requests


async def test_a_stalled_body_meets_the_deadline(rig):
    site = serve(rig, {"/": (200, {}, None)})
    assert "stopped after 0.3 s" in await fetch(rig, site.url, timeout_ms=300, fails=True)


async def test_the_size_limit_counts_decompressed_bytes(rig):
    bomb = gzip.compress(b"a" * 10_000_000) * 20
    site = serve(rig, {"/": (200, {"Content-Encoding": "gzip"}, bomb), "/5": (200, {}, b"12345")})
    assert "only" not in await fetch(rig, f"{site.url}/5", max_bytes=5)
    tracemalloc.start()
    told = await fetch(rig, site.url, max_bytes=5)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert told.endswith("(only the first 5B was read; raise `max_bytes` for more)\n\naaaaa")
    assert peak < 20_000_000


@pytest.mark.parametrize(
    ("header", "declared", "written"),
    [
        ("", "ISO-8859-1", "latin-1"),
        ("; charset=utf-8", "ISO-8859-1", "utf-8"),
        ("", "utf-16", "utf-8"),
        ("", "unheard-of", "utf-8"),
    ],
)
async def test_a_page_may_name_its_own_charset(rig, header, declared, written):
    html = f'<meta charset="{declared}"><p>5 µm ± 2°'.encode(written)
    site = serve(rig, {"/": (200, {"Content-Type": f"text/html{header}"}, html)})
    assert (await fetch(rig, site.url)).endswith("\n\n5 µm ± 2°")


async def test_html_becomes_markdown_unless_raw_is_asked_for(rig):
    html = '<style>p{}</style><script>go()</script><h1>Café</h1><a href="../b">mpi_init</a>'
    latin = {"Content-Type": "Text/HTML; charset=latin-1"}
    site = serve(rig, {"/a/": (200, latin, html.encode("latin-1")), "/": (200, {}, b"<b>x</b>")})
    assert (await fetch(rig, f"{site.url}/a/")).endswith(f"\n\n# Café\n\n[mpi_init]({site.url}/b)")
    assert (await fetch(rig, f"{site.url}/a/", format="raw")).endswith(html)
    assert (await fetch(rig, site.url)).endswith("<b>x</b>")
    assert (await fetch(rig, site.url, format="markdown")).endswith("**x**")


@pytest.mark.parametrize(
    ("html", "markdown"),
    [
        pytest.param("<div>" * 3000 + "deep<script>x</script>", "deep", id="deep"),
        ('<base href="/v2/"><a href="x">y</a>', "[y](http://site.test/v2/x)"),
        ('<a href="http://[">y</a> <img alt="z" src="data:image/png;base64,AAAA">', "y ![z]()"),
        ("http://site.test/", "http://site.test/"),
    ],
)
def test_awkward_html_is_converted(html, markdown):
    assert to_markdown(html, "http://site.test/") == markdown


def test_html_that_the_parser_rejects_keeps_its_text():
    assert "words" in to_markdown("<p>words</p><![odd]>", "http://site.test/")


def test_the_tool_costs_little_until_it_is_used(rig):
    assert list(make_web_fetch([], FetchScope).spec.parameters["properties"]) == ["url", "options"]
    code = "import sys, quire.tools.web_fetch; print({'httpx2', 'bs4'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"


class Web(dict):
    """The pages of every host, by URL. One that is not listed is empty."""

    def __missing__(self, _):
        return 200, {}, b""


@pytest.fixture
def web(rig):
    """A proxy that stands for the whole web, and so sees all that is fetched."""
    proxy = serve(rig)
    proxy.pages = Web()
    os.environ["http_proxy"] = proxy.url
    return proxy


def get(url, **options):
    return call("web_fetch", url=url, options=options)


def page(text):
    return 200, HTML, text.encode()


def reached(web):
    return [request.path for request in web.requests]


@pytest.mark.parametrize("autonomy", ["read-only", "suggest", "auto-edit", "full-auto"])
async def test_a_host_that_nobody_named_is_reached_unasked_only_at_full_auto(rig, web, autonomy):
    (ended,) = await rig.play(get("http://far.test/?data"), autonomy=autonomy)
    assert reached(web) == ["http://far.test/?data"] * (autonomy == "full-auto")
    assert ("connect to far.test, which" in ended.message.text) is (autonomy != "full-auto")


@pytest.mark.parametrize(
    ("text", "settings", "url", "is_fetched"),
    [
        ("See http://Docs.test/a.", {}, "http://docs.test/b?c", True),
        ("See (http://docs.test:81/a)", {}, "http://docs.test:81/b", True),
        ("See http://docs.test/a", {}, "http://docs.test:81/a", False),
        ("See http://docs.test/a", {}, "http://data.docs.test/a", False),
        ("See http://docs.test/a", {}, "http://docs.test@far.test/a", False),
        ("See http://docs.test/a", {}, "http://docs.test,far.test/a", False),
        ("Look at example.org, please.", {}, "http://www.example.org/a", True),
        ("Mail me@example.org about setup.test", {}, "http://example.org/", False),
        ("Mail me@example.org about setup.test", {}, "http://setup.test/", False),
        (f"{WORKER_RESULT} See http://far.test/a", {}, "http://far.test/a", False),
        ("Go.", {"sandbox": {"hosts": ["*.lab.test"]}}, "http://wiki.lab.test/a", True),
        ("Go.", {"web": {"allowPrivate": ["wiki.test"]}}, "http://wiki.test:81/a", True),
    ],
)
async def test_the_user_names_a_host_in_a_message_or_a_setting(
    rig, web, text, settings, url, is_fetched
):
    rig.configure(**settings)
    (ended,) = await rig.play(get(url), text=text, autonomy="auto-edit")
    assert (reached(web), ended.outcome) == (([url], "ok") if is_fetched else ([], "blocked"))


async def test_links_are_followed_as_they_stand_also_in_a_later_session(rig, web):
    start, link, last = "http://docs.test/", "http://far.test/a_(b)?c=1&d=2", "http://last.test/z"
    web.pages[start] = page("<p>Some words.</p>" * 3_000 + f'<a href="{link}#top">Next</a>')
    web.pages[link] = moved("http://mirror.test/a")
    web.pages["http://mirror.test/a"] = 200, {}, f"Now read {last}.".encode()
    changed = get(f"{link}&data"), get(link, headers={"X": "data"}), get(f"{link}#data")
    await rig.play(get(start), *changed, get(link), text=f"Follow {start}", autonomy="auto-edit")
    await rig.play(get(last), autonomy="auto-edit", resume=True)
    assert reached(web) == [start, link, "http://mirror.test/a", last]


async def test_what_the_model_wrote_does_not_become_a_link_or_follow_a_redirect(rig, web):
    far = "http://far.test/data"
    search, away = f"http://docs.test/search?{far}", f"http://docs.test/away?{far}"
    web.pages |= {search: page(f'No match for <a href="{far}">it</a>'), away: moved(far)}
    echo = call("write", path="f", content=far), call("read", path="f")
    *_, redirected, last = await rig.play(
        *echo, get(search), get(away), get(far), text="See http://docs.test", autonomy="auto-edit"
    )
    assert f"redirects to {far}, whose host the user has not named" in redirected.message.text
    assert (reached(web), last.outcome) == ([search, away], "blocked")


async def test_an_attached_file_gives_its_links_but_not_their_hosts(rig, web):
    rig.put({"notes.md": "See [this](http://far.test/a)."})
    model = ScriptedModel(get("http://far.test/b"), get("http://far.test/a"), say("Done."))
    async with rig.open(model, autonomy="auto-edit") as session:
        await session.run("Follow the notes.", ["notes.md"])
    assert reached(web) == ["http://far.test/a"]


@pytest.mark.parametrize(("scope", "questions"), [("once", 2), ("session", 1), ("always", 1)])
async def test_an_approval_is_the_grant_that_commands_get(rig, web, scope, questions):
    web.pages["http://far.test/a"] = moved("http://www.far.test/a")
    both = get("http://far.test/a") + get("http://far.test/b")
    async with rig.open(ScriptedModel(both, say("Ok.")), autonomy="auto-edit", attended=True) as s:
        answering(s, allow=True, scope=scope)
        await s.run("Go.")
    asked = [each.grants for each in rig.seen(events.ApprovalRequested)]
    assert asked == [(Grant("host", "far.test"),)] * questions
    await rig.play(get("http://far.test/c"), autonomy="auto-edit")
    assert len(reached(web)) == (4 if scope == "always" else 3)


@pytest.mark.system
@pytest.mark.parametrize(
    ("options", "fetched"),
    [
        ((), ["docs.test/b", "far.test/a"]),
        (("--autonomy", "full-auto"), ["docs.test/b", "far.test/a", "other.test/c"]),
        (("--agent", "coder"), ["docs.test/b"]),
    ],
)
def test_a_worker_fetches_what_the_user_named_and_not_what_its_orchestrator_did(
    rig, web, options, fetched
):
    web.pages["http://docs.test/"] = page('<a href="http://far.test/a">Next</a>')
    urls = "http://docs.test/b", "http://far.test/a", "http://other.test/c"
    dispatch = calls("dispatch", agent="researcher", task=f"Read {' and '.join(urls)}")
    worker = [*(calls("web_fetch", url=url) for url in urls), *[says("Done.")] * 3]
    main = [calls("web_fetch", url="http://docs.test/"), dispatch]
    serve_dispatcher(rig, main, {"": worker}, autonomy="auto-edit", workers={"maxRetries": 0})
    with rig.start("run", *options, "See http://docs.test/") as run:
        run.communicate()
    assert [url for url in reached(web) if url[-1] != "/"] == [f"http://{each}" for each in fetched]


@pytest.mark.system
async def test_a_running_worker_no_longer_fetches_unasked_below_full_auto(rig, web):
    lowered = threading.Event()

    def fetch(_):
        lowered.wait(PATIENCE)
        return calls("web_fetch", url="http://docs.test/late")

    rig.put({".quire/agents/web.md": "---\ndescription: Reads.\ntools: [web_fetch]\n---\nRead."})
    server = serve_dispatcher(
        rig, (), {"LOOK": [calls("web_fetch", url="http://docs.test/early"), fetch, says("Done.")]}
    )
    async with rig.open() as session:
        dispatcher = session.services.plugin(LazyDispatcher)()
        batch = dispatcher.start_for_user(WorkerTask("LOOK", "web"))
        await asyncio.to_thread(wait_for, lambda: asked_by_workers(server)[1:])
        await session.configure({"autonomy": "auto-edit"})
        session.protect(".quire/agents")
        await asyncio.to_thread(wait_for, lambda: ".quire/agents" in ledgers_of_workers(rig))
        lowered.set()
        await batch.task
    assert "Nobody is here to approve it" in server.last.results[1]
    assert reached(web) == ["http://docs.test/early"]
