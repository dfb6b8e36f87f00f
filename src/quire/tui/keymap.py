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
_MODIFIERS = {"ctrl": "c-", "shift": "s-"}

# Terminals that tell Shift+Enter from Enter do so in one of two ways.
ANSI_SEQUENCES["\x1b[13;2u"] = ANSI_SEQUENCES["\x1b[27;2;13~"] = Keys.ControlJ


class Action(Record, frozen=True):
    """Something that a key can do. `keys` are the default ones, separated by blanks."""

    id: str
    keys: str
    description: str
    run: Callable[[], object]
    when: FilterOrBool = True

    def handle(self, _: KeyPressEvent) -> None:
        self.run()


class Keymap:
    """The keys of each action. A key that the user assigns is taken from its default action."""

    def __init__(self, actions: Iterable[Action], overrides: Mapping[str, str | list[str]]) -> None:
        self.actions = {action.id: action for action in actions}
        self.warnings: list[str] = []
        assigned = self._validate(overrides)
        taken = {_parse_key(key) for keys in assigned.values() for key in keys}
        self.keys: dict[str, list[str]] = {}
        for name, action in self.actions.items():
            defaults = [key for key in action.keys.split() if _parse_key(key) not in taken]
            self.keys[name] = assigned.get(name, defaults)

    def bindings(self, after_leader: FilterOrBool) -> KeyBindings:
        """Build the bindings. After the leader key, a key alone does what it does with Alt."""
        bindings = KeyBindings()
        for name, action in self.actions.items():
            for keys in map(_parse_key, self.keys[name]):
                bindings.add(*keys, filter=action.when)(action.handle)
        for name, action in self.actions.items():
            for keys in (each for each in map(_parse_key, self.keys[name]) if len(each) == 2):
                bindings.add(keys[1], filter=after_leader)(action.handle)
        return bindings

    def label(self, name: str) -> str:
        return " or ".join(key.title() for key in self.keys[name]) or "unbound"

    def _validate(self, overrides: Mapping[str, str | list[str]]) -> dict[str, list[str]]:
        """Return the user's valid overrides by action, and note a warning for each other one."""
        by_folded_name = {name.casefold(): name for name in self.actions}
        valid = {}
        for given, value in overrides.items():
            short = re.sub(r"^(clio|quire)\.", "", given.casefold())
            keys = [value] if isinstance(value, str) else value
            unusable = [key for key in keys if not _is_usable(key)]
            if short not in by_folded_name:
                advice = did_you_mean(short, self.actions)
                self.warnings.append(f"keybindings: there is no `{given}`. {advice}")
            elif unusable:
                fault = f"`{unusable[0]}` is no key like ctrl+t, alt+up or f2"
                self.warnings.append(f"keybindings: {fault}.")
            else:
                valid[by_folded_name[short]] = keys
        return valid


def _parse_key(key: str) -> tuple[str, ...]:
    """Turn `ctrl+alt+o` into the keys that prompt_toolkit sees."""
    *held, name = (part.strip() for part in key.lower().split("+"))
    name = _NAMES.get(name, name)
    if name == "enter" and held == ["shift"]:
        return ("c-j",)
    others = "".join(_MODIFIERS.get(each, "?") for each in sorted(set(held) - {"alt"}))
    return (("escape",) if "alt" in held else ()) + (others + name,)


def _is_usable(key: str) -> bool:
    keys = _parse_key(key)
    try:
        KeyBindings().add(*keys)
    except ValueError:
        return False
    # Typing needs the letters and the composer's own keys, so those cannot be rebound.
    return len("".join(keys)) > 1 and keys not in [("enter",), ("tab",), ("up",), ("down",)]
