"""Paths that look like one on disk but are spelled with other characters."""

import json
import os
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from os.path import commonprefix
from pathlib import Path

from quire.core.errors import ToolError
from quire.workspace.files import display_path, real_path

_MOST_ENTRIES = 100_000
# Cyrillic letters, Greek letters and marks that are drawn as the ASCII ones below them.
_PLAIN = str.maketrans(
    "аеорсухіјѕАВЕКМНОРСТХІЈЅ" + "οΑΒΕΖΗΙΚΜΝΟΡΤΥΧ" + "‘’ʼ′“”−",
    "aeopcyxijsABEKMHOPCTXIJS" + "oABEZHIKMNOPTYX" + "''''\"\"-",
)


def appearance(text: str) -> str:
    """Return one spelling for all texts that look the same."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", "".join(map(_plain, text)))


def _plain(char: str) -> str:
    category = unicodedata.category(char)
    if category == "Cf" or "\ufe00" <= char <= "\ufe0f":
        return ""
    if category == "No":  # a superscript does not look like its digit
        return char
    stand_in = {"Pd": "-", "Cs": "\ufffd"}.get(category)
    return stand_in or unicodedata.normalize("NFKD", char).translate(_PLAIN)


def check_spelling(root: Path, wanted: Path, hidden: Callable[[Path], bool], creates: bool) -> str:
    """Do the work of `check_path`, for a path that does not exist."""
    found = _nearest(wanted, hidden)
    if found == wanted or not (creates or os.path.lexists(found)):
        return ""
    given, real = display_path(root, wanted), display_path(root, found)
    if creates and _look(str(wanted)) != _look(str(found)):
        return f" Its name differs only in case from {real}." if found.exists() else ""
    remedy = " To make both, use bash." if creates else ""
    raise ToolError(
        f"{given} does not exist, but looks like {real}. {_difference(given, real)} "
        f"Use that path, which in JSON is {json.dumps(real)}.{remedy}"
    )


def _look(name: str) -> str:
    return "/".join(part.strip() for part in appearance(name).split("/"))


def _nearest(wanted: Path, hidden: Callable[[Path], bool]) -> Path:
    """Return the path with each missing name replaced by one that looks like it, if any does."""
    found = Path(wanted.anchor)
    for name in wanted.parts[1:]:
        look = _look(name)
        twins: list[Path] = []
        if not os.path.lexists(found / name):
            with suppress(OSError, ValueError), os.scandir(found) as entries:
                names = (entry.name for entry in islice(entries, _MOST_ENTRIES))
                twins = [found / each for each in names if _look(each).lower() == look.lower()]
        shown = sorted(each for each in twins if not (hidden(each) or hidden(real_path(each))))
        found = min(shown, key=lambda each: _look(each.name) != look, default=found / name)
    return found


def _difference(given: str, real: str) -> str:
    if given.lower() == real.lower():
        return "They differ in letter case."
    start = len(commonprefix([given, real]))
    end = len(commonprefix([given[start:][::-1], real[start:][::-1]]))
    ours, theirs = (_spelled(text[start : len(text) - end]) for text in (given, real))
    return f"After `{given[:start]}`, yours has {ours} and that has {theirs}."


def _spelled(text: str) -> str:
    names = (f"U+{ord(char):04X} {unicodedata.name(char, '')}".strip() for char in text[:2])
    return ", ".join(names) + "…" * (len(text) > 2) or "nothing"
