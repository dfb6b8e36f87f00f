"""The registry of slash commands, footer items and panels, which `chat/commands` defines."""

from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from typing import TypeVar

from quire.chat.controller import ChatCommand, ChatController
from quire.core.discovery import definitions
from quire.core.errors import UsageError
from quire.core.records import Record
from quire.core.screen import StyledText
from quire.core.text import did_you_mean

_T = TypeVar("_T")
Action = Callable[[ChatController, str], Awaitable[None]]


class KeyBinding(Record, frozen=True):
    """A key that runs a command with an `argument`. `id` names it under `keybindings`."""

    id: str
    default: str
    description: str
    argument: str = ""


class SlashCommand(ChatCommand, frozen=True):
    """A command with its help and its keys. `words` are suggested after its name."""

    usage: str
    summary: str
    words: Sequence[str]
    keys: Sequence[KeyBinding]


class FooterItem(Record, frozen=True):
    """A short text for the footer, ordered by `place`. If room is scarce, low `rank`s stay."""

    read: Callable[[ChatController], StyledText | None]
    rank: int
    place: int


class Panel(Record, frozen=True):
    """Lines that stay above the composer for as long as `read` gives any, for a given width."""

    read: Callable[[ChatController, int], Sequence[StyledText]]


def command(
    usage: str,
    *,
    anytime: bool = False,
    words: Sequence[str] = (),
    keys: Sequence[KeyBinding] = (),
    gives_way: bool = False,
) -> Callable[[Action], SlashCommand]:
    """Make a command of a function. `usage` starts with its name; the docstring is its help."""
    name = usage.split()[0]
    return lambda action: SlashCommand(
        name, action, anytime, gives_way, usage, action.__doc__ or "", words, keys
    )


def gauge(
    *, rank: int, place: int
) -> Callable[[Callable[[ChatController], StyledText | None]], FooterItem]:
    """Make a `FooterItem` of a function."""
    return lambda read: FooterItem(read, rank, place)


def commands() -> dict[str, SlashCommand]:
    """Return every slash command, by name and in order."""
    return {each.name: each for each in sorted(registered(SlashCommand), key=lambda c: c.name)}


def registered(kind: type[_T]) -> list[_T]:
    """Return all that the command modules define of one type."""
    return [each for each in _definitions() if isinstance(each, kind)]


@cache
def _definitions() -> list[object]:
    return list(definitions("quire.chat.commands", SlashCommand, FooterItem, Panel))


def split_action(argument: str, name: str, actions: Sequence[str]) -> tuple[str, str]:
    """Split the argument of the command `name` into one of its `actions`, if any, and the rest."""
    action, _, rest = argument.partition(" ")
    if action and action.lower() not in actions:
        raise UsageError(f"/{name} has no `{action}`. {did_you_mean(action, actions)}")
    return action.lower(), rest.strip()
