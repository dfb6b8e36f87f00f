"""The mounts of bubblewrap: the whole file system read-only, with holes and masks over it."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from quire.workspace.sandbox.host_resources import accelerators, temporary_folders
from quire.workspace.sandbox.rules import SandboxRules, is_under

_T = TypeVar("_T")

_WRITABLE, _READ_ONLY = "--bind", "--ro-bind"
_FEW = 2


def mount_options(rules: SandboxRules, sockets: Sequence[Path]) -> list[str]:
    """Return the options of `bwrap` that enforce the rules on files, and hide these sockets."""
    steps = [["--dev", "/dev"], ["--proc", "/proc"], *_steps(rules, sockets)]
    steps += [["--dev-bind-try", str(device), str(device)] for device in accelerators()]
    steps.sort(key=lambda step: step[-1].split("/"))  # a folder before what is in it
    covers = [step[-1] for step in steps if step[0] == "--tmpfs"]
    steps += [["--remount-ro", path] for path in covers if Path(path) not in rules.private]
    return [_READ_ONLY, "/", "/", *(word for step in steps for word in step)]


def _steps(rules: SandboxRules, sockets: Sequence[Path]) -> Iterator[list[str]]:
    """Yield the arguments of each mount that is needed. They end with its place."""
    is_open = dict.fromkeys(map(str, rules.shown), True)
    private = set(map(str, rules.private))
    is_open |= dict.fromkeys(map(str, (*rules.hidden, *private, *sockets)), False)
    stand_ins = {str(place): source for place, source in rules.stand_ins.items()}
    is_open |= _covers(is_open, rules)
    binds = _binds(rules)
    yield from (["--tmpfs", path] for path in private)
    for path in {*is_open, *binds, *stand_ins} - {"/dev", "/proc", *private}:
        is_in_view = _around(path, is_open, True)
        if source := stand_ins.get(path):
            yield [_WRITABLE if source in rules.writable else _READ_ONLY, str(source), path]
        elif not is_open.get(path, is_in_view):
            if is_in_view and os.path.isdir(path):  # noqa: PTH112
                yield ["--tmpfs", path]
            elif is_in_view and os.path.lexists(path):
                yield [_READ_ONLY, os.devnull, path]  # with no devices allowed, opening it fails
        elif is_in_view:
            if path in binds and _WRITABLE in (binds[path], _around(path, binds, _READ_ONLY)):
                yield [binds[path], path, path]
        elif os.path.islink(path):  # noqa: PTH114
            if not _around(path, dict.fromkeys(stand_ins, True), False):
                yield ["--symlink", os.readlink(path), path]  # noqa: PTH115
        else:
            yield [f"{binds.get(path, _READ_ONLY)}-try", path, path]


def _covers(is_open: Mapping[str, bool], rules: SandboxRules) -> dict[str, bool]:
    """Hide a read-only folder and show the rest of it again, where that takes fewer mounts."""
    hidden = defaultdict(set)
    for path in (path for path, answer in is_open.items() if not answer):
        hidden[path.rpartition("/")[0]].add(path)
    covers: dict[str, bool] = {}
    for folder, inside in sorted(hidden.items()):
        is_in_view = is_open.get(folder, _around(folder, is_open, True))
        if len(inside) > _FEW and folder and is_in_view and not _takes_new_files(folder, rules):
            with suppress(OSError):
                rest = {f"{folder}/{name}" for name in os.listdir(folder)} - inside  # noqa: PTH208
                is_in_use = (
                    rest and rules.is_writable(folder) and folder != os.path.realpath(Path.home())
                )
                if len(rest) + 2 < len(inside) and not is_in_use:
                    covers |= {folder: False, **dict.fromkeys(rest, True)}
    return covers


def _takes_new_files(folder: str, rules: SandboxRules) -> bool:
    """Tell whether a folder must stay writable.

    A home need not, for being in a temporary one. Nor need Quire's, if nothing else is in it.
    """
    holders = [path for path in rules.writable if is_under(folder, [path])]
    homes = Path.home(), os.environ.get("QUIRE_HOME")
    if holders and any(home and os.path.realpath(home) == folder for home in homes):
        return Path(folder) in holders or not set(holders) <= set(temporary_folders())
    return bool(holders)


def _binds(rules: SandboxRules) -> dict[str, str]:
    """Return each path's bind option. A guarded path's parents are mounted, to stop renames."""
    read_only = [path for path in rules.read_only if rules.is_writable(path)]
    hidden = list(filter(os.path.isdir, filter(rules.is_writable, rules.hidden)))
    parents = {parent for path in (*read_only, *hidden) for parent in _folders_around(str(path))}
    # A writable folder within a read-only one is there on purpose. A pinned one is not.
    pinned = [p for p in parents if rules.is_writable(p) and not is_under(p, read_only)]
    binds = dict.fromkeys(map(str, (*pinned, *rules.writable)), _WRITABLE)
    return binds | dict.fromkeys(map(str, read_only), _READ_ONLY)


def _around(path: str, values: Mapping[str, _T], default: _T) -> _T:
    """Return the value of the innermost folder that holds a path and has one."""
    return next((values[folder] for folder in _folders_around(path) if folder in values), default)


def _folders_around(path: str) -> Iterator[str]:
    """Yield the folders that hold a path, from the innermost."""
    while path := path.rpartition("/")[0]:
        yield path
    yield "/"
