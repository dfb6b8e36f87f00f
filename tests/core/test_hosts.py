"""The names by which hosts are asked for and allowed."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quire.core.errors import ToolError
from quire.core.hosts import hosts_to_ask_for, is_host_allowed, parse_host


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        (" Data.Example.ORG. ", "data.example.org"),
        ("https://me:made-up@example.org:443/a@b?c#d", "example.org"),
        ("git+https://example.org/a.git@v1", "example.org"),
        ("HTTP://example.org:8080", "example.org:8080"),
        ("example.org/simple", "example.org"),
        ("a.org, b.org,a.org", "a.org b.org"),
        ("*.Example.org", "*.example.org"),
        ("bücher.example", "xn--bcher-kva.example"),
        ("mirror", "mirror"),
        ("10.0.0.1:81", "10.0.0.1:81"),
        ("http://[FD00:0::1]:81/", "[fd00::1]:81"),
        ("::1", "[::1]"),
        ("https://pypi.org/simple", "pypi.org files.pythonhosted.org"),
        ("pypi.org:8443", "pypi.org:8443"),
    ],
)
def test_what_a_model_writes_becomes_plain_hosts(written, plain):
    assert hosts_to_ask_for([written]) == tuple(plain.split())


@pytest.mark.parametrize(
    "written",
    [
        *("", "*", "*.org", "a.*.org", "*a.org", ".a.org", "a..org", "-a.org", "the internet"),
        *("a.org:0", "a.org:65536", "a.org:x", "0x7f.1", "2130706433", "1.2.3", "010.0.0.1"),
        *("*.0.0.1", "[fe80::1%lo]", "[a.org]", "a.org\nb.org", "a\x1b.org", "a" * 64, "https://"),
        *("ssh://a.org", "git@a.org:b/c.git", "file:///etc", "10.0.0.0/8", "a.org\\@b.org"),
    ],
)
def test_nonsense_is_refused(written):
    with pytest.raises(ToolError, match=r"is not a host|Only HTTP"):
        hosts_to_ask_for([written])


@pytest.mark.parametrize(
    ("host", "allowed", "is_allowed"),
    [
        ("a.org", "not/one A.org.", True),
        ("a.org:443", "a.org", True),
        ("a.org", "a.org:443", False),
        ("a.org", "a.org:443 a.org:80", True),
        ("a.org:81", "a.org", False),
        ("b.a.org", "a.org", False),
        ("b.a.org", "*.a.org", False),
        ("*.b.a.org", "*.a.org", True),
        ("*.a.org", "*.b.a.org a.org", False),
        ("*.ba.org", "*.a.org", False),
        ("not/one", "not/one", False),
    ],
)
def test_a_list_includes_a_host_only_if_asking_would_add_nothing(host, allowed, is_allowed):
    assert is_host_allowed(host, allowed.split()) == is_allowed


_PIECES = [*"aZ19.:*-[]/@,% \n\0ü。", "org", "::", "https://", "0x", "443", "pypi.org"]


@given(st.lists(st.sampled_from(_PIECES), max_size=8).map("".join))
def test_what_is_asked_for_is_plain_and_allows_itself(text):
    hosts = ()
    with suppress(ToolError):
        hosts = hosts_to_ask_for([text])
    assert hosts_to_ask_for(hosts) == hosts
    for host in hosts:
        assert str(parse_host(host)) == host
        assert is_host_allowed(host, hosts)
