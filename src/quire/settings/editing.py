"""Changing the user's settings file, keeping its comments and layout."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from quire.core.errors import UsageError
from quire.settings.layers import read_settings
from quire.settings.paths import Paths
from quire.settings.schema import VERSION
from quire.storage.documents import parse_mapping
from quire.storage.saving import file_lock, save_atomically
from quire.storage.splicing import splice_yaml


class SettingsDraft:
    """An editable mapping of a settings file. Keys are dotted paths, in any letter case."""

    def __init__(self, values: dict[Any, Any]) -> None:
        self.values = values

    def get(self, key: str) -> Any:
        found: Any = self.values
        for name in key.split("."):
            found = found.get(_match_key(found, name)) if isinstance(found, dict) else None
        return found

    def section(self, key: str) -> "SettingsDraft":
        """Return a mapping, which is made if it is missing."""
        section = self.values
        for name in filter(None, key.split(".")):
            name = _match_key(section, name)
            if isinstance(short := section.get(name), list):
                section[name] = {"writable": short}  # the short form of `sandbox`
            if not section.get(name):
                section[name] = {}
            section = section[name]
        return SettingsDraft(section)

    def set(self, key: str, value: Any) -> None:
        """Set a key, or remove it if the value is None."""
        parent, _, last = key.rpartition(".")
        if value is not None:
            section = self.section(parent).values
            section[_match_key(section, last)] = value
        elif self.get(key) is not None:
            section = self.section(parent).values
            del section[_match_key(section, last)]


@contextmanager
def edit_settings(path: Path) -> Iterator[SettingsDraft]:
    """Yield a draft of a settings file, under its lock. It is saved only if the result is valid."""
    with file_lock(path):
        source = b""
        if path.exists():
            read_settings(path)
            source = path.read_bytes()
        draft = SettingsDraft(parse_mapping(source, path, newest=VERSION) or {"version": VERSION})
        yield draft
        save_atomically(
            path, _render(source, draft, path), check=lambda new: read_settings(new, path)
        )


def save_setting(paths: Paths, key: str, value: Any) -> None:
    with edit_settings(paths.settings) as draft:
        draft.set(key, value)


def _render(source: bytes, draft: SettingsDraft, path: Path) -> bytes:
    encoding = json.detect_encoding(source)
    old = source.decode(encoding)
    new = None
    with suppress(UsageError):  # such as an alias whose anchor has gone
        new = splice_yaml(
            old.replace("\r\n", "\n"),
            draft.values,
            lambda text: parse_mapping(text.encode(), path, newest=VERSION),
        )
    if new is None:
        raise UsageError(
            f"{path} is unchanged, because that would break it: other lines may use an anchor "
            "in what was to go. Make the change in an editor."
        )
    return (new.replace("\n", "\r\n") if "\r\n" in old else new).encode(encoding)


def _match_key(section: dict[Any, Any], name: str) -> str:
    return next((str(key) for key in section if str(key).casefold() == name.casefold()), name)
