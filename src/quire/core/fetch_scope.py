"""What may be fetched unasked: where nothing that a model wrote can reach a stranger."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from quire.core.errors import ToolError
from quire.core.hosts import hosts_to_ask_for, valid_hosts
from quire.core.patterns import lazy_pattern
from quire.core.records import Record

_LINK = lazy_pattern(
    r"""(?i)https?://(?:\[[0-9a-f:]+\])?(?:[^\s<>"`()\[\]]|\([^\s()]{0,200}\))*+"""
)
# `setup.py` and `run.sh` are domains too, so a name with no scheme needs a familiar ending.
_BARE_HOST = lazy_pattern(
    r"(?i)(?<![\w@./=-])(?:[a-z0-9-]++\.){1,8}(?:com|org|net|edu|gov|io|dev)(?![\w@-]|\.\w)"
)
_PUNCTUATION = ".,;:!?'*_\u2019\u201d"


class FetchScope(Record, frozen=True):
    """The `hosts` that the user has named, and the `urls` that may be fetched as they stand.

    A scope that `is_open` allows everything.
    """

    hosts: tuple[str, ...] = ()
    urls: tuple[str, ...] = ()
    is_open: bool = False

    def has_host(self, name: str, port: int) -> bool:
        name = name.removesuffix(".")
        spellings = name, name.removeprefix("www.")
        listed = valid_hosts(self.hosts)
        return self.is_open or any(h.matches(each, port) for h in listed for each in spellings)

    def has_url(self, url: str) -> bool:
        return url.removesuffix("/") in self.urls

    def with_hosts(self, hosts: Iterable[str]) -> "FetchScope":
        return replace(self, hosts=tuple(dict.fromkeys((*self.hosts, *hosts))))

    def with_links(self, text: str) -> "FetchScope":
        """Add the URLs in a text that no model wrote."""
        return replace(self, urls=tuple(dict.fromkeys((*self.urls, *_links(text)))))

    def with_message(self, text: str) -> "FetchScope":
        """Add the URLs and the hosts in the user's own words."""
        hosts: list[str] = []
        for each in dict.fromkeys((*_links(text), *_BARE_HOST.findall(text))):
            with suppress(ToolError):
                hosts += hosts_to_ask_for([each.partition(",")[0]])
        return self.with_links(text).with_hosts(hosts)

    def for_prompt(self, prompt: str) -> "FetchScope":
        """Leave out the URLs that a worker with this prompt is not told of."""
        return replace(self, urls=tuple(sorted(set(_links(prompt)).intersection(self.urls))))


def _links(text: str) -> Iterator[str]:
    """Yield each URL in a text, also without its fragment, or what may end its sentence."""
    for link in _LINK.findall(text):
        for each in (link, link.rstrip(_PUNCTUATION), link.partition("#")[0]):
            yield each.removesuffix("/")
