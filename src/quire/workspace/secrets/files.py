"""Finding a project's `.env` files and their like, and reading the secrets in them."""

import os
import re
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from quire.workspace.secrets import names
from quire.workspace.secrets.shapes import shape_spans

_SECRET_FILE = re.compile(
    r"(?i)(?!.*[._-](example|sample|template|dist)\b)"
    r"(\.env(rc)?([._-].*)?|.*\.env(\.\w+)?|\.flaskenv|\.dev\.vars|\.Renviron|env\.(c?sh|local)"
    r"|\.?(secrets?|credentials)(\.(sh|ya?ml|toml|json|ini))?|\.(npm|pypi|net|cdsapi)rc|\.pgpass"
    r"|\.git-credentials)"
)
_KEY_FILE = re.compile(r"id_[a-z0-9_]+|.*\.(pem|key)")
_MAY_HOLD = re.compile(r"env|secret|credentials|rc/|\.pgpass|\.vars|id_|\.pem|\.key")
_SKIPPED_FOLDERS = frozenset({".git", "node_modules", "site-packages", "__pycache__", "CMakeFiles"})
_CLOCK_SLACK_NS = 2 * 10**9

_SETTING = re.compile(
    r"""(?mx) ^[ \t#]*+ (?:(?:export|setenv|set|declare[ ]-x)[ \t]++)?
    ["']?([\w.-]++)["']? (?:[ \t]*+[=:][ \t]*+|[ \t]++)
    (?: "((?:\\.|[^"\\]){0,8192}+)" | '([^']{0,8192}+)' | ([^\n]*+) )"""
)
_NETRC_OR_PGPASS = re.compile(r"(?m)\bpassword[ \t]++(\S++)|^(?:[^:\s]++:){4}(\S++)$")


def is_secret_file(name: str) -> bool:
    """Tell whether a file of this name is where secrets are kept."""
    return bool(_SECRET_FILE.fullmatch(name) or _KEY_FILE.fullmatch(name))


def secrets_in_file(name: str, text: str) -> set[str]:
    """Return the secrets of a file that can be hidden wherever they occur.

    In a file that is not for secrets, those are the generated values among the shapes.
    """
    found = {text[start:end] for start, end in shape_spans(text)}
    if not _SECRET_FILE.fullmatch(name):
        return {value for value in found if len(value) >= 16 and names.is_random(value)}
    for variable, double, single, bare in _SETTING.findall(text):
        value = double or single or re.split(r"\s#", bare)[0].strip()
        found.update(_secrets_of_setting(variable, value))
    if name in (".netrc", ".pgpass"):
        found.update(map("".join, _NETRC_OR_PGPASS.findall(text)))
    return set(filter(names.is_distinctive, found))


def _secrets_of_setting(name: str, value: str) -> Iterator[str]:
    """Yield what a secret's name holds, and under any other name what looks generated."""
    if "PRIVATE KEY-----" in value:  # its lines are among the shapes, and its header is no secret
        return
    yield from names.secrets_of_variable(name, value)
    if "://" in value:
        runs = re.findall(r"[A-Za-z0-9]{20,}", value)
    elif names.is_path(value) or value.startswith("$") or names.describes_only(name):
        return
    else:
        runs = [word for word in value.split() if re.search(r"[A-Za-z0-9+]{16}", word)]
    yield from filter(names.is_random, runs)


class _FolderListing(NamedTuple):
    changed_ns: int | None
    folders: list[str]
    files: list[str]


class SecretFileFinder:
    """A search of the shallowest folders, which lists one again only when it has changed."""

    def __init__(self) -> None:
        self._listings: dict[str, _FolderListing] = {}

    def find(self, root: Path, most_folders: int) -> Iterator[str]:
        pending = deque([str(root)])
        while pending and most_folders:
            most_folders -= 1
            try:
                listing = self._list(pending.popleft())
            except OSError:
                continue
            pending += listing.folders[:most_folders]
            yield from listing.files

    def _list(self, folder: str) -> _FolderListing:
        changed = os.lstat(folder).st_ctime_ns
        if (known := self._listings.get(folder)) and known.changed_ns == changed:
            return known
        is_settled = time.time_ns() - changed > _CLOCK_SLACK_NS  # or a change might not show
        with os.scandir(folder) as scanning:
            entries = list(scanning)
        folders = [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
        has_any = _MAY_HOLD.search("/".join([entry.name for entry in entries]).lower() + "/")
        listing = self._listings[folder] = _FolderListing(
            changed if is_settled else None,
            [entry.path for entry in folders if entry.name not in _SKIPPED_FOLDERS],
            [entry.path for entry in entries if is_secret_file(entry.name)] if has_any else [],
        )
        return listing
