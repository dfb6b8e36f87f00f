"""Rules under which a command leaves nothing in a temporary folder for a later one to find."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from quire.core.records import Record
from quire.workspace.sandbox.rules import SandboxRules, is_under

_MAX_SHOWN = 500  # of one folder, since each is a mount


class Isolation(Record, frozen=True):
    """What a command keeps of the folders that become private to it.

    It can write in `work`. It can read each of their entries whose path is in the text `needs`,
    or with `shows_all` the newest others too.
    """

    work: Path
    needs: str
    shows_all: bool = False


def isolated_rules(
    rules: SandboxRules,
    isolation: Isolation,
    folders: Sequence[Path],
    kept: Sequence[Path],
    is_hidden: Callable[[Path], bool],
) -> SandboxRules:
    """Return the rules with `folders` private. The folders `kept` in them stay writable."""
    private = [folder for folder in dict.fromkeys(folders) if not is_hidden(folder)]
    writable = [path for path in (*rules.writable, isolation.work, *kept) if path not in private]
    needs = "\n".join([isolation.needs, *map(str, (*writable, *rules.stand_ins))])
    entries = (path for each in private for path in _shown(each, needs, isolation.shows_all))
    inside = (path for path in writable if is_under(path, private))
    # A folder that another stands in for is private if that one is.
    private += [place for place, source in rules.stand_ins.items() if source in private]
    return replace(
        rules,
        writable=writable,
        shown=[*rules.shown, *(path for path in (*entries, *inside) if not is_hidden(path))],
        stand_ins={at: source for at, source in rules.stand_ins.items() if at not in private},
        private=private,
    )


def _shown(folder: Path, needs: str, shows_all: bool) -> list[Path]:
    """Return the entries of a folder that a command gets to read."""
    named, others = [], []
    with suppress(OSError):
        for path in list(folder.iterdir()):
            if str(path) in needs and re.search(rf"{re.escape(str(path))}(?![\w.-])", needs):
                named.append(path)
            elif shows_all and os.access(path, os.R_OK):
                with suppress(OSError):
                    others.append((path.lstat().st_mtime, path))
    return named + [path for _, path in sorted(others)[-_MAX_SHOWN:]]
