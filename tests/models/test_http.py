"""Quire's own client, against servers that speak HTTP badly or hang up, and beside httpx2."""

import asyncio
import base64
import gzip
import os
import socket
import ssl
import struct
from contextlib import ExitStack, aclosing, asynccontextmanager

import httpx2
import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st
from support.server import says

from quire.core.errors import UsageError
from quire.models.http import create_client
from quire.models.http.direct import DirectClient
from quire.models.http.events import EventSplitter
from quire.models.http.exchange import (
    ConnectError,
    HttpError,
    ProtocolError,
    api_root,
)
from quire.models.http.general import HttpxClient
from quire.models.http.response_parser import ResponseParser

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
either_client = pytest.mark.parametrize("kind", [DirectClient, HttpxClient])


async def fetch(client, url, body=None, headers=()):
    async with client.request(url, dict(headers), None if body is None else [body]) as response:
        return response.status, await response.text()


async def settle():
    """Give the server, which shares this loop, many turns however busy the machine is."""
    for _ in range(10):
        await asyncio.sleep(0.01)


@asynccontextmanager
async def serving(*connections, kind=DirectClient, reset=False, farewell=b"", tls=None, heard=None):
    """Each connection gives its answers, one for each request's head, and then ends."""
    waiting = list(connections)

    async def handle(reader, writer):
        try:
            for answer in waiting.pop(0):
                head = await reader.readuntil(b"\r\n\r\n")
                if heard is not None:
                    heard.append(head)
                writer.write(answer)
            if farewell:
                await asyncio.sleep(0.02)
                writer.write(farewell)
        finally:
            if reset:
                no_linger = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(*no_linger)
            writer.close()

    async with await asyncio.start_server(handle, "127.0.0.1", ssl=tls) as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        url = api_root(f"https://{address}" if tls else address, "lab")
        async with aclosing(kind(url)) as client:
            yield client, url
    assert not waiting


@either_client
async def test_a_connection_is_used_again_until_the_server_ends_it(kind):
    async with serving([OK, OK], [OK], kind=kind) as (client, url):
        for _ in range(3):
            assert await fetch(client, url) == (200, "ok")
            await settle()


async def test_a_reply_that_was_left_unread_spoils_no_later_one():
    endless = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n"
    async with serving([endless, b""], [OK]) as (client, url):
        async with client.request(url, {}, None):
            pass
        assert await fetch(client, url) == (200, "ok")


@pytest.mark.parametrize("answer", [b"HTTP/1.1 100 Continue\r\n\r\n" + OK, b"HTTP/1.0 200\n\nok"])
async def test_an_interim_answer_and_a_body_with_no_length(answer):
    async with serving([answer]) as (client, url):
        assert await fetch(client, url) == (200, "ok")


@either_client
async def test_a_refusal_is_read_although_the_server_then_resets(kind):
    async with serving([OK.replace(b"200", b"413")], kind=kind, reset=True) as (client, url):
        assert await fetch(client, url, bytes(100_000)) == (413, "ok")


@either_client
async def test_plain_http_needs_no_trust_store(kind, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "/nowhere/ca.pem")
    async with serving([OK], kind=kind) as (client, url):
        assert await fetch(client, url) == (200, "ok")


@either_client
async def test_a_header_that_is_not_ascii_is_borne(kind):
    odd = OK.replace(b"OK", b"OK\r\nSet-Cookie: route=\xe9")
    async with serving([odd, OK], kind=kind) as (client, url):
        assert [await fetch(client, url) for _ in range(2)] == [(200, "ok")] * 2


@pytest.fixture
def authority(tmp_path, monkeypatch):
    """Return a function that makes a server's TLS context, under an authority that is trusted."""
    trusted = trustme.CA()
    trusted.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

    def context_for(name, issuer=trusted):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        issuer.issue_cert(name).configure_cert(context)
        return context

    return context_for


async def test_tls_connections_are_used_again(authority):
    async with serving([OK, OK], [OK], tls=authority("127.0.0.1")) as (client, url):
        for _ in range(3):
            assert await fetch(client, url) == (200, "ok")
            await settle()


@pytest.mark.parametrize("fault", ["name", "issuer", "system's store"])
async def test_a_wrong_certificate_is_refused(authority, fault, monkeypatch):
    issuer = {"issuer": trustme.CA()} if fault == "issuer" else {}
    tls = authority("other.invalid" if fault == "name" else "127.0.0.1", **issuer)
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR") if fault == "system's store" else ():
        monkeypatch.delenv(name, raising=False)
    async with serving(tls=tls) as (client, url):
        with pytest.raises(ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            await fetch(client, url)


async def test_a_load_balancers_cookie_is_returned_until_it_is_cleared():
    cookies = (b"route=a; Path=/", b"route=b\r\nSet-Cookie: lab=1", b"route=no; Max-Age=0", b"x")
    answers = [OK.replace(b"OK", b"OK\r\nSet-Cookie: " + each) for each in cookies]
    async with serving(answers, heard=(heads := [])) as (client, url):
        for _ in answers:
            await fetch(client, url)
    sent = [head.partition(b"Cookie: ")[2].partition(b"\r")[0] for head in heads]
    assert sent == [b"", b"route=a", b"route=b; lab=1", b"lab=1"]


@given(st.lists(st.binary(min_size=1), max_size=5), st.integers(1, 40), st.booleans())
def test_a_chunked_answer_reads_the_same_however_it_arrives(chunks, size, is_zipped):
    sent = [gzip.compress(b"".join(chunks))] if is_zipped else chunks
    whole = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n"
    whole += b"Content-Encoding: gzip\r\n" * is_zipped + b"\r\n"
    whole += b"".join(b"%x\r\n%b\r\n" % (len(each), each) for each in (*sent, b""))
    parser = ResponseParser()
    for start in range(0, len(whole), size):
        assert not parser.is_complete
        parser.feed(whole[start : start + size])
    assert (parser.status, b"".join(parser.pieces)) == (200, b"".join(chunks))
    assert parser.is_complete


@pytest.mark.parametrize("length", [2, 12])
def test_chunks_overrule_a_length_that_a_gateway_has_left_in(length):
    parser = ResponseParser()
    parser.feed(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n" % length)
    parser.feed(b"Transfer-Encoding: chunked\r\n\r\n5\r\nwhole\r\n0\r\n\r\n")
    assert (b"".join(parser.pieces), parser.is_complete) == (b"whole", True)


@pytest.mark.parametrize("size", [1, 1_000])
@pytest.mark.parametrize(
    "headers",
    [
        b"Via: a,\r\n b\r\nContent-Length: 2",
        b"Via: a,\n\t b\nContent-Length:\r\n\t2",
        b"Via: a, b\r\nContent-Length: 2\r\ncontent-length:2",
        b"Via: a, b\r\nContent-Length: 2, 2",
    ],
)
def test_a_folded_header_or_a_repeated_length_is_read_as_one(headers, size):
    whole = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\n%b\r\n\r\nok" % headers
    parser = ResponseParser()
    for start in range(0, len(whole), size):
        parser.feed(whole[start : start + size])
    assert parser.headers == [("via", "a, b"), ("content-length", "2")]
    assert (b"".join(parser.pieces), parser.is_complete, parser.keeps_alive) == (b"ok", True, True)


@either_client
@pytest.mark.parametrize("lengths", [b"2, 1", b"2\r\nContent-Length: 1"])
async def test_lengths_that_differ_are_refused(lengths, kind):
    async with serving([OK.replace(b": 2", b": " + lengths)], kind=kind) as (client, url):
        with pytest.raises(HttpError, match="Content-Length"):
            await fetch(client, url)


def test_another_protocol_is_refused_without_waiting_for_more():
    with pytest.raises(ProtocolError, match="not HTTP"):
        ResponseParser().feed(b"SSH-2.0-OpenSSH\r\n")


async def test_an_encoding_that_is_no_compression_is_passed_over():
    async with serving([OK.replace(b"OK", b"OK\r\nContent-Encoding: utf-8")]) as (client, url):
        assert await fetch(client, url) == (200, "ok")


async def test_endless_headers_are_refused():
    async with serving([b"HTTP/1.1 200 OK\r\n" + b"A: b\r\n" * 50_000, b""]) as (client, url):
        with pytest.raises(ProtocolError, match="too long"):
            await fetch(client, url)


@either_client
async def test_an_answer_that_cannot_be_unpacked_is_named_as_such(kind):
    squeezed = OK.replace(b"OK", b"OK\r\nContent-Encoding: gzip")
    async with serving([squeezed], kind=kind) as (client, url):
        with pytest.raises(HttpError, match="is compressed"):
            await fetch(client, url)


@either_client
@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("answer", [b"", b"SSH-2.0-OpenSSH\r\n\r\n", OK[:20], OK[:-1]])
async def test_a_broken_answer_is_an_error(answer, reset, kind):
    async with serving([answer], kind=kind, reset=reset) as (client, url):
        with pytest.raises(HttpError):
            await fetch(client, url)


async def test_a_reset_is_not_the_end_of_a_body():
    async with serving([b"HTTP/1.0 200\n\npart"], reset=True) as (client, url):
        with pytest.raises(HttpError):
            await fetch(client, url)


async def test_a_farewell_on_an_idle_connection_answers_no_request():
    async with serving([OK], [OK], farewell=OK.replace(b"200", b"408")) as (client, url):
        for _ in range(2):
            assert await fetch(client, url) == (200, "ok")
            await settle()


async def test_what_follows_an_answer_in_its_packet_answers_no_request():
    async with serving([OK + OK.replace(b"200", b"408"), b""], [OK]) as (client, url):
        for _ in range(2):
            assert await fetch(client, url) == (200, "ok")


@pytest.mark.parametrize("fault", ["closed with no turn of the loop", "stopped reading"])
async def test_a_connection_is_not_used_again_after_the_server_has(fault):
    def answer_once():
        connection = stack.enter_context(server.accept()[0])
        connection.recv(4096)
        connection.sendall(OK)
        return connection

    body = bytes(20_000_000 if fault == "stopped reading" else 0)
    with socket.create_server(("127.0.0.1", 0)) as server, ExitStack() as stack:
        server.settimeout(30)
        url = api_root(f"127.0.0.1:{server.getsockname()[1]}", "lab")
        async with aclosing(DirectClient(url)) as client, asyncio.timeout(30):
            for _ in range(2):
                answered = asyncio.get_running_loop().run_in_executor(None, answer_once)
                assert await fetch(client, url, body) == (200, "ok")
                if not body:
                    (await answered).close()


@either_client
@pytest.mark.parametrize("reset", [False, True])
async def test_a_request_that_crosses_the_end_of_a_kept_connection_is_sent_again(kind, reset):
    heard = []
    async with serving([OK, b""], [OK], kind=kind, reset=reset, heard=heard) as (client, url):
        for _ in range(2):
            assert await fetch(client, url, b"") == (200, "ok")
    assert heard == [heard[0]] * 3


@pytest.mark.parametrize("connections", [([OK, OK[:5]],), ([OK, b""], [b""])])
async def test_a_request_is_not_sent_again_once_answered_or_on_a_new_connection(connections):
    async with serving(*connections) as (client, url):
        assert await fetch(client, url) == (200, "ok")
        with pytest.raises(ProtocolError, match="without an answer"):
            await fetch(client, url)


async def test_closing_the_client_ends_a_request_in_flight():
    async with serving([OK, b"", b""]) as (client, url):
        await fetch(client, url)
        waiting = asyncio.create_task(fetch(client, url))
        await settle()
        await client.aclose()
        with pytest.raises(ProtocolError):
            await waiting


@either_client
async def test_a_bad_header_is_not_quoted(kind):
    async with serving(kind=kind) as (client, url):
        with pytest.raises(ProtocolError, match=r"^a header holds a character that HTTP forbids$"):
            await fetch(client, url, headers={"Authorization": "made-up\n"})


@either_client
async def test_a_closed_port_is_a_failure_to_connect(kind):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = api_root(f"127.0.0.1:{deaf.getsockname()[1]}", "lab")
        async with aclosing(kind(url)) as client:
            with pytest.raises(ConnectError):
                await fetch(client, url)


@pytest.mark.parametrize(
    ("address", "proxy", "kind"),
    [
        ("model.invalid:8000", "", DirectClient),
        ("HTTP://[::1]:8000/api/v1?key=a%20b", "http_proxy", DirectClient),
        ("model.invalid:8000", "HTTPS_PROXY", DirectClient),
        ("model.invalid:8000", "http_proxy", HttpxClient),
        ("model.invalid:8000", "ALL_PROXY", HttpxClient),
        ("127.0.0.1/a/../v1", "", HttpxClient),
        ("127.0.0.1/{x}", "", HttpxClient),
        ("https://127.0.0.1", "https_proxy", DirectClient),
        ("https://model.invalid", "http_proxy", DirectClient),
        ("https://model.invalid", "HTTPS_PROXY", HttpxClient),
        ("me:word@127.0.0.1", "", HttpxClient),
        ("größe.invalid", "", HttpxClient),
        ("127.0.0.1/my models", "", HttpxClient),
    ],
)
async def test_only_what_needs_httpx2_goes_through_it(rig, address, proxy, kind):
    os.environ.update({proxy: "http://proxy.invalid"} if proxy else {})
    async with aclosing(create_client(api_root(address, "lab"))) as client:  # none is contacted
        assert type(client) is kind


@pytest.mark.parametrize(
    "address", ["me:pass/word@host", "host:99999", "host:0", "[::1", "http://", "ho\nst"]
)
def test_an_unusable_address_is_refused_and_not_quoted(address):
    with pytest.raises(UsageError, match="url of target `lab` cannot be used") as raised:
        api_root(address, "lab")
    assert "pass" not in str(raised.value)


@pytest.mark.parametrize("user", ["", "me:[p%40ss@"])
async def test_either_client_sends_the_same_request(rig, user):
    server = rig.serve(says("Ok."))
    url = f"http://{user}127.0.0.1:{server.port}/v1/?team=a%20b#top"
    rig.serve(target={"url": url, "auth": {"headers": {"user-agent": "ours", "X-LAB": "7"}}})
    assert (await rig.run()).text == "Ok."
    sent = server.last
    assert sent.path == "/v1/chat/completions?team=a%20b"
    assert [v for name, v in sent.headers.items() if name.lower() == "user-agent"] == ["ours"]
    assert (sent.headers["Host"], sent.headers["X-LAB"]) == (f"127.0.0.1:{server.port}", "7")
    assert sent.headers["Accept-Encoding"] == "identity"
    basic = f"Basic {base64.b64encode(b'me:[p@ss').decode()}"
    assert sent.headers.get("Authorization") == (basic if user else None)


BITS = ["data:", "data: ", "data", "event: e", ": ", "id: 1", " ", "é", "\x85", "\n", "\r", "\r\n"]
ENDINGS = [".", ".\n", "\n\n", "\r\r"]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(BITS), max_size=30), st.sampled_from(ENDINGS), st.integers(1, 9))
def test_events_are_read_as_httpx2_reads_them(bits, ending, size):
    whole, headers = "".join([*bits, ending]).encode(), {"content-type": "text/event-stream"}
    request = httpx2.Request("GET", "http://model.invalid")
    theirs = httpx2.Response(200, headers=headers, content=whole, request=request)
    expected = [(event.event, event.data) for event in httpx2.EventSource(theirs) if event.data]
    splitter = EventSplitter(headers["content-type"])
    pieces = (whole[start : start + size] for start in range(0, len(whole), size))
    ours = [*(event for piece in pieces for event in splitter.feed(piece)), *splitter.finish()]
    assert [(name or "message", data) for name, data in ours if data] == expected


@pytest.mark.parametrize("kind", ["text/event-stream", "application/json"])
def test_a_byte_order_mark_is_passed_over(kind):
    splitter = EventSplitter(kind)
    ((_, piece),) = [*splitter.feed("\ufeffdata: 1\n\n".encode()), *splitter.finish()]
    assert piece == ("1" if "stream" in kind else "data: 1\n\n")


@pytest.mark.parametrize("length", [b"", b"Content-Length: 1000000\r\n"])
async def test_a_long_answer_over_tls_is_whole_though_the_server_hangs_up(authority, length):
    answer = b"HTTP/1.1 200 OK\r\n%b\r\n%b" % (length, b"x" * 1_000_000)
    async with (
        serving([answer], tls=authority("127.0.0.1")) as (client, url),
        client.request(url, {}, None) as response,
    ):
        size = 0
        async for piece in response.body:
            size += len(piece)
            await asyncio.sleep(0.02)
    assert size == 1_000_000
