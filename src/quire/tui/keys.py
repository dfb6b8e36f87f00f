"""Key bindings by id, as the user's `keybindings` setting changes them."""

import re
from collections.abc import Callable, Iterable, Mapping

from prompt_toolkit.filters import FilterOrBool
from prompt_toolkit.input.ansi_escape_sequences import ANSI_SEQUENCES
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys

from quire.core.records import Record
from quire.core.text import did_you_mean

_NAMES = {"esc": "escape", "return": "enter", "space": " "}

# Terminals that tell Shift+Enter from Enter do so in one of two ways.
ANSI_SEQUENCES["\x1b[13;2u"] = ANSI_SEQUENCES["\x1b[27;2;13~"] = Keys.ControlJ


class Action(Record, frozen=True):
    """`keys` are the default ones, parted by blanks."""

    id: str
    keys: str
    does: str
    run: Callable[[], object]
    when: FilterOrBool = True

    def handle(self, _: KeyPressEvent) -> None:
        self.run()


class Keymap:
    """A key that the user gives to one action is taken from any other that had it by default."""

    def __init__(self, actions: Iterable[Action], wishes: Mapping[str, str | list[str]]) -> None:
        self.actions = {action.id: action for action in actions}
        self.warnings: list[str] = []
        own = self._wished(wishes)
        taken = {sequence(key) for keys in own.values() for key in keys}
        self.keys = {
            name: own.get(name, [key for key in action.keys.split() if sequence(key) not in taken])
            for name, action in self.actions.items()
        }

    def bindings(self, after_leader: FilterOrBool) -> KeyBindings:
        """After the leader key, a key alone does what it does with Alt."""
        bindings = KeyBindings()
        for name, action in self.actions.items():
            for keys in map(sequence, self.keys[name]):
                bindings.add(*keys, filter=action.when)(action.handle)
        for name, action in self.actions.items():
            for keys in (each for each in map(sequence, self.keys[name]) if len(each) == 2):
                bindings.add(keys[1], filter=after_leader)(action.handle)
        return bindings

    def label(self, name: str) -> str:
        return " or ".join(key.title() for key in self.keys[name]) or "unbound"

    def _wished(self, wishes: Mapping[str, str | list[str]]) -> dict[str, list[str]]:
        by_fold = {name.casefold(): name for name in self.actions}
        wished = {}
        for given, value in wishes.items():
            short = re.sub(r"^(clio|quire)\.", "", given.casefold())
            keys = [value] if isinstance(value, str) else value
            unusable = [key for key in keys if not _is_usable(key)]
            if short not in by_fold:
                self.warnings.append(
                    f"keybindings: there is no `{given}`. {did_you_mean(short, self.actions)}"
                )
            elif unusable:
                self.warnings.append(
                    f"keybindings: `{unusable[0]}` is no key like ctrl+t, alt+up or f2."
                )
            else:
                wished[by_fold[short]] = keys
        return wished


def sequence(key: str) -> tuple[str, ...]:
    """Turn `ctrl+alt+o` into the keys that prompt_toolkit sees."""
    *held, name = (part.strip() for part in key.lower().split("+"))
    name = _NAMES.get(name, name)
    if name == "enter" and held == ["shift"]:
        return ("c-j",)
    others = "".join(
        {"ctrl": "c-", "shift": "s-"}.get(each, "?") for each in sorted(set(held) - {"alt"})
    )
    return (("escape",) if "alt" in held else ()) + (others + name,)


def _is_usable(key: str) -> bool:
    keys = sequence(key)
    try:
        KeyBindings().add(*keys)
    except ValueError:
        return False
    # Neither a letter nor a key of the composer's own can be spared.
    return len("".join(keys)) > 1 and keys not in [("enter",), ("tab",), ("up",), ("down",)]
