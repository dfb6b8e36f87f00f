"""The files that a shell command showed or changed. An unknown command touches nothing."""

import re
from collections.abc import Sequence
from posixpath import basename

from quire.context.access import ALL_LINES, LAST_LINE, FileView, Lines, PathAccess, absolute_path
from quire.safety.shell import SimpleCommand, parse_script

_PRINTERS = frozenset({"cat", "nl", "bat", "less", "more"})
_SEARCHERS = frozenset({"grep", "egrep", "rg", "awk"})
_SILENT = frozenset({"cd", "echo", "printf", "true", "set", "export"})
_PATCHERS = frozenset({"apply_patch", "patch", "git"})
# Options whose value is the next word.
_TAKES_VALUE = {
    "head": "nc",
    "tail": "nc",
    "sed": "ef",
    "perl": "e",
    "nl": "bsvw",
    "awk": "Fv",
    **dict.fromkeys(("grep", "egrep"), "ABCefm"),
    "rg": "ABCefmgt",
}
_PATCHED = re.compile(
    r"^(?:\*\*\* (?:(?:Add|Update|Delete) File|Move to): |\+\+\+ (?:b/)?)([^\t\n]+)", re.MULTILINE
)
_SED_RANGE = re.compile(r"(\d{1,15})(?:,(\+?)(\d{1,15}|\$))?p(?:;.*q)?")
_HEAD_COUNT = re.compile(r"(?:^| )(?:-n ?|--lines=|-)(\d{1,15})(?: |$)")


def shell_access(command: str, folder: str) -> PathAccess:
    """Return what a command line that starts in `folder` printed and wrote."""
    parts = [part for part in parse_script(command).parts if not part.within]
    shown: list[FileView] = []
    in_pipe: list[FileView] = []  # what the last part printed, which the next may filter
    writes: list[str] = []
    mixed = False
    for part in parts:
        name, options, operands = _split_command(part)
        if not part.piped:
            shown = shown + in_pipe
            in_pipe = []
        changed = [*_redirected_paths(part, writes=True), *_changed_paths(name, options, operands)]
        if name in _PATCHERS:
            changed += (path for each in parts for path in _PATCHED.findall(each.here))
        writes += (absolute_path(folder, path) for path in changed if not path.startswith("/dev/"))
        read = (*_printed_paths(name, options, operands), *_redirected_paths(part, writes=False))
        files = [absolute_path(folder, path) for path in read]
        lines = _printed_lines(name, options, operands, part)
        if files:
            in_pipe = [FileView(path, lines) for path in files]
        else:
            in_pipe = [FileView(view.path, _nested_range(view.lines, lines)) for view in in_pipe]
            mixed |= not (in_pipe or changed or name in _SILENT or not part.words)
        if any(each.writes and each.descriptor in ("", "1") for each in part.redirects):
            in_pipe = []
        if name == "cd" and operands and operands[0]:
            folder = absolute_path(folder, operands[0])
    return PathAccess(tuple(shown + in_pipe), tuple(dict.fromkeys(writes)), mixed)


def _redirected_paths(part: SimpleCommand, *, writes: bool) -> list[str]:
    paths = (each.target.value for each in part.redirects if each.writes == writes)
    return [path for path in paths if path and not path.startswith("/dev/")]


def _split_command(part: SimpleCommand) -> tuple[str, list[str], list[str | None]]:
    """Split a command into its name, its options and its operands."""
    name = basename(part.words[0].value or "") if part.words else ""
    options: list[str] = []
    operands: list[str | None] = []
    words = (word.value for word in part.words[1:])
    for word in words:
        if word is None or not word.startswith("-"):
            operands.append(word)
            continue
        options.append(word)
        takes_value = word[-1] in _TAKES_VALUE.get(name, "") and (len(word) == 2 or word[-1] == "e")
        if takes_value and not word.startswith("--"):
            value = next(words, None)
            if word[-1] in "ef" and not any(o[-1] in "ef" for o in options[:-1]):
                operands.insert(0, value)  # the script, which otherwise is the first operand
    return name, options, operands


def _is_in_place_edit(name: str, options: Sequence[str]) -> bool:
    return name in ("sed", "perl") and any(
        re.match(r"-[a-zA-Z0-9]*i|--in-place", o) for o in options
    )


def _changed_paths(name: str, options: Sequence[str], operands: Sequence[str | None]) -> list[str]:
    if _is_in_place_edit(name, options):
        # BSD sed takes the backup suffix, usually empty, as a word of its own.
        operands = operands[2:] if operands[:1] == [""] else operands[1:]
    elif name == "cp":
        operands = operands[-1:]
    elif name == "git" and operands[:1] == ["restore"]:
        operands = operands[1:]
    elif name not in ("tee", "rm", "mv"):
        return []
    return [path for path in operands if path]


def _printed_paths(name: str, options: Sequence[str], operands: Sequence[str | None]) -> list[str]:
    if name in _SEARCHERS or (name == "sed" and not _is_in_place_edit(name, options)):
        operands = operands[1:]
    elif name not in (*_PRINTERS, "head", "tail"):
        return []
    return [path for path in operands if path]


def _printed_lines(
    name: str, options: list[str], operands: Sequence[str | None], part: SimpleCommand
) -> Lines | None:
    """Return which lines of its input a command prints, if that is plain to see."""
    if name in _PRINTERS:
        return ALL_LINES
    if name == "head":
        count = _HEAD_COUNT.search(" ".join(word.text for word in part.words))
        return (1, int(count[1])) if count else None if options else (1, 10)
    script = operands[0] if name == "sed" and "-n" in options and operands else None
    if not (found := _SED_RANGE.fullmatch(script or "")):
        return None
    first, plus, last = found.groups()
    return int(first), LAST_LINE if last == "$" else int(last or first) + (
        int(first) if plus else 0
    )


def _nested_range(outer: Lines | None, inner: Lines | None) -> Lines | None:
    if outer is None or inner is None:
        return None
    return outer[0] + inner[0] - 1, min(outer[1], outer[0] + inner[1] - 1)
