"""Slash commands, gauges and panels. A module in `chat/commands` has only to define them."""

from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from quire.core.discovery import definitions
from quire.core.records import Record
from quire.core.screen import StyledText

if TYPE_CHECKING:
    from quire.chat.controller import ChatController

_T = TypeVar("_T")
Action = Callable[["ChatController", str], Awaitable[None]]


class KeyBinding(Record, frozen=True):
    """A key that runs a command with an `argument`. `id` names it under `keybindings`."""

    id: str
    default: str
    does: str
    argument: str = ""


class SlashCommand(Record, frozen=True):
    """`words` are offered after its name. One that is not `anytime` waits for the turn's end."""

    name: str
    usage: str
    summary: str
    action: Action
    anytime: bool
    words: Sequence[str]
    keys: Sequence[KeyBinding]


class FooterItem(Record, frozen=True):
    """A short reading for the footer. Where room is scarce, the lowest `rank` is kept."""

    read: Callable[["ChatController"], StyledText | None]
    rank: int
    place: int


class Panel(Record, frozen=True):
    """Lines that stay above the composer for as long as there are any, drawn to a width."""

    read: Callable[["ChatController", int], Sequence[StyledText]]


def command(
    usage: str, *, anytime: bool = False, words: Sequence[str] = (), keys: Sequence[KeyBinding] = ()
) -> Callable[[Action], SlashCommand]:
    """Make a command of a function. `usage` starts with its name; the docstring is its help."""
    name = usage.split()[0]
    return lambda action: SlashCommand(
        name, usage, action.__doc__ or "", action, anytime, words, keys
    )


def gauge(
    *, rank: int, place: int
) -> Callable[[Callable[["ChatController"], StyledText | None]], FooterItem]:
    return lambda read: FooterItem(read, rank, place)


def commands() -> dict[str, SlashCommand]:
    return {each.name: each for each in sorted(registered(SlashCommand), key=lambda c: c.name)}


def registered(kind: type[_T]) -> list[_T]:
    return [each for each in _definitions() if isinstance(each, kind)]


@cache
def _definitions() -> list[object]:
    return list(definitions("quire.chat.commands", SlashCommand, FooterItem, Panel))
