"""A YAML parser that gives up as soon as a document, with its aliases expanded, is too large."""

from functools import lru_cache
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer, MaxDepthExceededError
from ruamel.yaml.events import AliasEvent


class TooLargeError(Exception):
    """A document that passes a limit on its size or depth."""


def load(source: bytes, *, values: int, characters: int, depth: int) -> Any:
    """Return a copy of the data, or raise `TooLargeError` before aliases have multiplied it."""
    return _copy_plain(_parse(source, values, characters, depth), depth)


@lru_cache(maxsize=16)
def _parse(source: bytes, values: int, characters: int, depth: int) -> Any:
    """Parse within the limits. It is cached, since settings are read before each turn."""

    class CountingComposer(Composer):
        def __init__(self, loader: Any = None) -> None:
            super().__init__(loader)
            self.warn_double_anchors = False  # YAML allows them
            self.total = 0, 0
            self.sizes: dict[object, tuple[int, int]] = {}

        def compose_node(self, parent: Any, index: Any) -> Any:
            before = self.total
            is_alias = self.parser.check_event(AliasEvent)
            node = super().compose_node(parent, index)
            if is_alias and node not in self.sizes:  # an alias inside its own anchor
                raise TooLargeError
            own = 1, len(node.value) if isinstance(node.value, str) else 0
            more = self.sizes[node] if is_alias else own
            self.total = self.total[0] + more[0], self.total[1] + more[1]
            self.sizes.setdefault(node, (self.total[0] - before[0], self.total[1] - before[1]))
            if self.total[0] > values or self.total[1] > characters:
                raise TooLargeError
            return node

    parser = YAML(typ="safe", pure=True)
    parser.Composer = CountingComposer
    parser.max_depth = depth
    try:
        return parser.load(source)
    except MaxDepthExceededError:
        raise TooLargeError from None


def _copy_plain(value: Any, depth: int) -> Any:
    """Copy with keys as text, and without keys that have no value. Aliases add to the depth."""
    if depth < 0:
        raise TooLargeError
    if isinstance(value, dict):
        given = ((key, each) for key, each in value.items() if each is not None)
        return {_join_pairs(str(key)): _copy_plain(each, depth - 1) for key, each in given}
    if isinstance(value, list):
        return [_copy_plain(item, depth - 1) for item in value]
    return _join_pairs(value) if isinstance(value, str) else value


def _join_pairs(text: str) -> str:
    """Join the two escapes that JSON has for a character beyond U+FFFF. A lone one stays."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
