"""Fetching a URL, with every host on the way judged before it is contacted."""

import asyncio
import socket
from collections.abc import Mapping
from contextlib import aclosing, suppress
from ipaddress import ip_address

import httpx2

from quire.core.errors import ToolError, UsageError
from quire.core.fetch_scope import FetchScope
from quire.core.hosts import HostPattern, hosts_to_ask_for
from quire.core.records import Record
from quire.settings.proxies import Proxy, proxy_for
from quire.settings.proxy_transport import create_transport
from quire.workspace.addresses import SETTING, Address, AddressRule, parse_address

MAX_REDIRECTS = 10

_NEXT_ADDRESS_SECONDS = 5
_PORTS = {"http": 80, "https": 443}


class WebPage(Record, frozen=True):
    """The final response to a fetch. `url` is its source, and `cut` says that `data` is partial."""

    url: str
    status: int
    reason: str
    media_type: str
    encoding: str
    data: bytes
    cut: bool
    location: str | None


class _Request(Record, frozen=True):
    method: str
    url: httpx2.URL
    headers: Mapping[str, str]
    body: str | None


def unnamed_hosts(url: str, rule: AddressRule, scope: FetchScope) -> tuple[str, ...]:
    """Return a URL's host, and those that come with it, unless the user has named it."""
    try:
        parsed = httpx2.URL(url)
        name = parsed.raw_host.decode()
    except (httpx2.InvalidURL, ValueError):  # then it cannot be fetched
        return ()
    port = parsed.port or _PORTS.get(parsed.scheme)
    if not (name and port) or rule.lists(name) or scope.has_host(name, port):
        return ()
    if (address := parse_address(name)) and rule.refusal(name, [address]):
        return ()  # no approval would open it
    host = str(HostPattern(name, port).without_web_port())
    with suppress(ToolError):
        return hosts_to_ask_for([host]) if "," not in host else (host,)
    return (host,)


async def fetch(
    url: str,
    rule: AddressRule,
    scope: FetchScope,
    *,
    method: str,
    headers: Mapping[str, str],
    body: str | None,
    max_bytes: int,
) -> WebPage:
    """Follow redirects to the last reply, or raise `ToolError`. The caller sets the deadline.

    A redirect can pass on what the request held, so it may leave its host only within the `scope`.
    """
    try:
        request = _Request(method, httpx2.URL(url), headers, body)
        for _ in range(MAX_REDIRECTS + 1):
            page = await _send_checked(request, rule, max_bytes)
            if page.location is None:
                return page
            target = request.url.join(page.location)
            if target.netloc != request.url.netloc and unnamed_hosts(str(target), rule, scope):
                raise ToolError(
                    f"The server redirects to {target}, whose host the user has not named. "
                    "Fetch that URL to ask for it."
                )
            request = _follow_redirect(request, page.status, target)
    except UsageError as error:
        raise ToolError(str(error)) from None
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
        reason = (str(error) or "the connection was lost").rstrip(".")
        advice = " Set SSL_CERT_FILE to trust another authority." if "CERTIFICATE" in reason else ""
        raise ToolError(f"The fetch failed: {reason}.{advice}") from None
    raise ToolError(f"The fetch was given up after {MAX_REDIRECTS} redirects, at {page.url}.")


def _follow_redirect(request: _Request, status: int, url: httpx2.URL) -> _Request:
    """Build the request for a redirect. Headers and a body never go to another origin."""
    old = request.url
    same_origin = (url.scheme, url.host, url.port) == (old.scheme, old.host, old.port)
    headers = request.headers if same_origin else {}
    if request.method != "HEAD" and (status == 303 or (status < 303 and request.method == "POST")):
        kept = {k: v for k, v in headers.items() if not k.lower().startswith("content-")}
        return _Request("GET", url, kept, None)
    if not same_origin and (request.body or request.method not in ("GET", "HEAD")):
        raise ToolError(
            f"The server redirects this {request.method} to another origin, {url}. "
            "It was not sent there. Fetch that URL if you mean to."
        )
    return _Request(request.method, url, headers, request.body)


async def _send_checked(request: _Request, rule: AddressRule, max_bytes: int) -> WebPage:
    """Check one request's host against the rule, and send the request."""
    url = request.url
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise ToolError(f"`{url}` cannot be fetched. Give a full http:// or https:// URL.")
    host = url.raw_host.decode()
    literal_address = parse_address(host)
    addresses = [literal_address] if literal_address else await _resolve(host)
    proxy = None if any(address.is_loopback for address in addresses) else proxy_for(str(url))
    if not addresses and not proxy:
        raise ToolError(f"The name {host} cannot be resolved. Check its spelling.")
    if refusal := rule.refusal(host, addresses):
        raise ToolError(f"Refused: {refusal}. The user can allow it in the setting `{SETTING}`.")
    # A proxy's own rules are about names, so it gets the name. A direct connection goes to an
    # address that was judged, because a second look-up could give another.
    *others, last = [str(literal_address or host)] if proxy else map(str, addresses)
    for address in others:
        with suppress(httpx2.ConnectError, httpx2.ConnectTimeout):
            return await _send(request, address, proxy, max_bytes, _NEXT_ADDRESS_SECONDS)
    return await _send(request, last, proxy, max_bytes, None)


async def _resolve(host: str) -> list[Address]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return []
    return list(dict.fromkeys(ip_address(entry[4][0]) for entry in found))


def _open_client(proxy: Proxy | None, connect_seconds: float | None) -> httpx2.AsyncClient:
    try:
        transport = create_transport(proxy)
    except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
        # The error's own text can quote the proxy's URL, with its password.
        raise ToolError(
            f"Cannot set up a connection ({type(error).__name__}). "
            "Check SSL_CERT_FILE and the proxy variables."
        ) from None
    timeout = httpx2.Timeout(None, connect=connect_seconds)
    return httpx2.AsyncClient(transport=transport, timeout=timeout, trust_env=False)


async def _send(
    request: _Request, host: str, proxy: Proxy | None, max_bytes: int, connect_seconds: float | None
) -> WebPage:
    """Send one request to `host`, while `Host` and the certificate check keep the URL's name."""
    url = request.url
    headers = httpx2.Headers(request.headers)
    headers["Host"] = url.netloc.decode()
    async with (
        _open_client(proxy, connect_seconds) as client,
        client.stream(
            request.method,
            url.copy_with(host=host),
            headers=headers,
            content=request.body,
            extensions={"sni_hostname": url.raw_host.decode().removesuffix(".")},
        ) as response,
    ):
        location = response.headers["Location"] if response.has_redirect_location else None
        data = await _read_prefix(response, max_bytes + 1) if location is None else b""
    media_type = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    if media_type.endswith(("html", "xml")):
        response.default_encoding = _declared_charset(data)
    return WebPage(
        url=str(url.copy_with(userinfo=b"")),
        status=response.status_code,
        reason=response.reason_phrase,
        media_type=media_type,
        encoding=response.encoding or "utf-8",
        data=data[:max_bytes],
        cut=len(data) > max_bytes,
        location=location,
    )


def _declared_charset(markup: bytes) -> str:
    """Return the charset that a page names itself. The one in its headers comes before that."""
    from bs4.dammit import EncodingDetector

    with suppress(LookupError, ValueError):
        name = EncodingDetector.find_declared_encoding(markup, is_html=True)
        if name and b"<meta".decode(name) == "<meta":  # as it was legible in ASCII
            return name
    return "utf-8"


async def _read_prefix(response: httpx2.Response, size: int) -> bytes:
    """Read until there are `size` decompressed bytes. httpx2 inflates a megabyte at a time."""
    if "," in response.headers.get("Content-Encoding", ""):
        # An inner layer can expand to padding without end, and never yield a byte to count.
        raise ToolError("The reply is compressed more than once, so it was not read.")
    data = bytearray()
    async with aclosing(response.aiter_bytes()) as chunks:
        async for chunk in chunks:
            data += chunk
            if len(data) >= size:
                break
    return bytes(data)
