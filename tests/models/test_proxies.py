"""The proxy variables, and proxies that refuse. Every proxy here is on loopback."""

import asyncio
import os
import socket
from contextlib import asynccontextmanager, closing

import httpx2
import pytest
from support.server import Response, refuses, says

from quire.core.errors import UsageError
from quire.settings.proxies import normalise_proxy_variables, proxy_for

FAR = {"url": "http://model.invalid"}


@asynccontextmanager
async def listening(handle):
    async def serve(reader, writer):
        with closing(writer):
            await handle(reader, writer)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


def socks_to(port, asked):
    """A SOCKS 5 proxy that notes the name that it is given, and connects to `port` for any."""

    async def copy(reader, writer):
        with closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def handle(reader, writer):
        await reader.readexactly(3)
        writer.write(b"\5\0")
        length = (await reader.readexactly(5))[-1]
        asked.append((await reader.readexactly(length + 2))[:-2].decode())
        writer.write(b"\5\0\0\1" + bytes(6))
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    return handle


@pytest.mark.parametrize(
    ("entry", "url", "is_direct"),
    [
        ("*", "http://a.test", True),
        ("x, LAB.test", "http://a.lab.test", True),
        (".lab.test", "http://lab.test", True),
        ("*.lab.test", "https://a.b.lab.test", True),
        ("lab.test", "http://mylab.test", False),
        ("node*", "http://node12:8000", True),
        ("a.test:8000", "http://a.test:8000", True),
        ("a.test:8000", "http://a.test", False),
        ("https://a.test", "http://a.test", False),
        ("192.0.2.0/24", "http://192.0.2.7:8000", True),
        ("192.0.2.1", "http://192.0.2.11", False),
        ("2001:db8::1", "http://[2001:db8::1]:8000", True),
        ("[2001:db8::1]:8000", "http://[2001:db8::1]:8000", True),
        ("2001:db8::/32", "http://[2001:db8::1]", True),
        ("[, ::, /, a:b, .", "http://a.test", False),
        ("", "http://localhost:1", True),
    ],
)
def test_no_proxy(rig, entry, url, is_direct):
    os.environ |= {"all_proxy": "http://proxy.invalid", "no_proxy": entry}
    assert (proxy_for(url) is None) == is_direct


@pytest.mark.parametrize("unusable", ["socks4://me:SECRET@proxy.invalid", "me:SECRET@host:port"])
async def test_an_unusable_proxy_matters_only_where_it_applies(rig, unusable):
    proxy = rig.serve(says("Proxied."), target=FAR)
    os.environ |= {"all_proxy": unusable, "https_proxy": unusable, "http_proxy": proxy.url}
    assert (await rig.run()).text == "Proxied."
    del os.environ["http_proxy"]
    with pytest.raises(UsageError, match="all_proxy cannot be used") as raised:
        await rig.run()
    assert "SECRET" not in str(raised.value)
    assert "all_proxy cannot be used" in await rig.use("web_fetch", url="http://far.test/")


@pytest.mark.parametrize("scheme", ["socks", "socks5", "socks5h"])
async def test_a_target_and_a_page_are_reached_through_socks(rig, scheme):
    server = rig.serve(says("Ok."), target=FAR)
    server.pages["/"] = "A far page"
    asked = []
    async with listening(socks_to(server.port, asked)) as address:
        os.environ["ALL_PROXY"] = f"{scheme}://{address}/"
        assert (await rig.run()).text == "Ok."
        assert "A far page" in await rig.use("web_fetch", url="http://far.test/")
    assert asked == ["model.invalid", "far.test"]


@pytest.mark.parametrize(
    ("proxy", "target", "status", "told"),
    [
        ("socks", "http", 400, "does not answer as SOCKS 5"),
        ("http", "http", 403, "refused: 403"),
        ("http", "http", 407, "refused: 407"),
        ("http", "https", 403, "refused: 403"),
        ("http", "https", 407, "refused: 407"),
    ],
)
@pytest.mark.parametrize("runtime", ["openai-compat", "anthropic-compat"])
async def test_a_proxys_refusal_is_not_a_bad_key(rig, runtime, proxy, target, status, told):
    async def refuse(reader, writer):
        await reader.read(1)
        writer.write(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % status)
        await reader.read()

    rig.serve(target={"url": f"{target}://model.invalid", "runtime": runtime})
    async with listening(refuse) as address:
        os.environ |= {"all_proxy": f"{proxy}://{address}"}
        reason = (await rig.run()).reason
    assert f"the proxy {address} (all_proxy) {told}" in reason
    assert "NO_PROXY" in reason
    assert "quire auth" not in reason


async def test_a_proxy_that_is_down_is_named(rig):
    rig.serve(target=FAR)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        os.environ |= {"http_proxy": f"me:SECRET@127.0.0.1:{unused.getsockname()[1]}"}
        reason = (await rig.run()).reason
    assert "(http_proxy) cannot be reached" in reason
    assert "SECRET" not in reason


async def test_a_servers_own_403_through_a_proxy_is_about_the_key(rig):
    os.environ |= {"http_proxy": rig.serve(refuses(403, "Forbidden"), target=FAR).url}
    assert "quire auth login" in (await rig.run()).reason


async def test_a_firewalls_page_is_not_about_the_key(rig):
    rig.serve(Response(["<html>Access denied</html>"], 403, {}))
    assert "A proxy or a firewall" in (await rig.run()).reason


def test_a_library_that_builds_every_proxy_gets_only_usable_ones(rig):
    os.environ |= {"ALL_PROXY": "socks://all.invalid", "HTTPS_PROXY": "safe.invalid:3128"}
    normalise_proxy_variables()
    assert proxy_for("http://a.test").url == "socks5://all.invalid:1080"
    assert proxy_for("https://a.test").url == "http://safe.invalid:3128"
    httpx2.Client().close()
