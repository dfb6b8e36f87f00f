"""The effective settings as a flat list, safe to show."""

import re
from typing import Any

import msgspec

from quire.core.records import Record
from quire.core.text import redact_userinfo
from quire.settings.inert import is_inert
from quire.settings.layers import Configuration, flatten

BUILT_IN = "built-in"

_HIDDEN = "[hidden]"
_LISTED_BY_ID = ("targets", "delegation.agents", "fleet.nodes")


class SettingValue(Record, frozen=True):
    """One effective setting. `used` is false for a key that is accepted and does nothing."""

    key: str
    value: Any
    origin: str
    used: bool


def effective_values(configuration: Configuration) -> list[SettingValue]:
    """List every key that was given or has an effect. What may be a secret is hidden."""
    origins = configuration.origins
    merged = dict(flatten(msgspec.to_builtins(configuration.settings)))
    given = dict(flatten(configuration.given))
    merged |= {key: value for key, value in given.items() if key not in merged}
    for section in _LISTED_BY_ID:
        del merged[section]
    values = [
        SettingValue(key, value, origins.get(key, BUILT_IN), not is_inert(key))
        for key, value in merged.items()
        if key in origins or not is_inert(key)
    ]
    for section in _LISTED_BY_ID:
        for entry in given.get(section, ()):
            for key, value in flatten(entry):
                name = f"{section}.{entry['id']}.{key}"
                used = not is_inert(f"{section}.{key}")
                values.append(SettingValue(name, _redact(key, value), origins[section], used))
    return values


def _redact(key: str, value: Any) -> Any:
    if key == "url":
        return redact_userinfo(re.sub(r"([?&][^=&]*=)[^&]+", rf"\1{_HIDDEN}", value))
    return _HIDDEN if key.startswith(("auth.headers.", "env.")) else value
