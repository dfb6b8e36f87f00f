"""Reading the rules of `safety.yaml` as people type and paste them.

A rule that matches nothing protects nothing. So each is respelt where its meaning is plain, and
is otherwise a `SchemaError`.
"""

import os
import re
import shlex
from pathlib import Path

from quire.core.patterns import lazy_pattern
from quire.core.schema import SchemaError

MAX_READINGS = 256

_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("“”„«»", '"')
    | dict.fromkeys("‘’‚", "'")
    | dict.fromkeys("\u00a0\u2007\u2009\u202f\u3000\t", " ")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", "")
    | dict.fromkeys("\u2010\u2011", "-")
    | {"，": ",", "＊": "*", "∗": "*"}
)
_COMMENT = lazy_pattern(r" (#|//).*|# .*")
# Quotes, or the name of a tool as other agents' rules have it.
_WRAPPED = lazy_pattern(r"""(["'`])((?:(?!\1).)*)\1|(?:Bash|Shell|Read|Edit|Write)\((.*)\)""")
_CLASS = lazy_pattern(r"\[([\w.-]+)\]")
_REGEX = lazy_pattern(r"^\^|\$$|\[[!^]|\\[dws][+*]|\.[*+]\\\.|\(\?|\(\w+\|")
_VARIABLE = lazy_pattern(r"\$[{(]?[A-Za-z_]|%[A-Z_]+%")
_HERE = lazy_pattern(r"^\$(PWD|\{PWD\}|\(pwd\))(?=/|$)")


def path_readings(entry: str, base: Path, *, has_variables: bool) -> list[str]:
    """Return the paths that an entry may mean, with the entry itself, since a name can be odd."""
    if os.path.lexists(base / entry.strip()):
        return [entry]
    readings = [entry]
    for item in _items(entry, r"[,;](?![^{}]*\})| - "):
        if _REGEX.search(item) or item.startswith("!"):
            raise SchemaError(f"`{item}` is not a path. Only `*`, `?`, `[ab]` and `{{a,b}}` vary.")
        path = item.replace("\\ ", " ").replace("\\", "/").removeprefix("file://")
        path = _expand_variables(_HERE.sub(".", path), has_variables)
        path = re.sub(r"(?<=/)\*\*(?=[^/*])", "**/*", path)
        words = path.split()
        is_list = words[1:] and all("*" in word or os.path.lexists(base / word) for word in words)
        for each in [path, *words] if is_list else [path]:
            readings += [each, *_alternatives(each)]
    return list(dict.fromkeys(filter(str.strip, readings)))


def _expand_variables(path: str, is_allowed: bool) -> str:
    """Expand variables. A project's file may not, or its errors could show their values."""
    expanded = os.path.expandvars(path) if is_allowed else path
    if _VARIABLE.search(expanded):
        why = "that is not set" if is_allowed else "which a project's file cannot use"
        raise SchemaError(f"`{path}` has a variable {why}. Write the path out.")
    is_unknown_user = re.match(r"~\w+/", expanded) and os.path.expanduser(expanded) == expanded  # noqa: PTH111
    if is_unknown_user or re.match(r"[A-Za-z]:/", expanded):
        raise SchemaError(f"`{path}` is no place on this machine. Correct it.")
    return expanded


def command_readings(entry: str, *, tightens: bool) -> list[str]:
    """Return the starts of commands that an entry means. One that `tightens` is read widely."""
    readings = []
    for item in _items(entry, r",(?: |$)|(?<=[\w\"'`)]),(?=[\"'`A-Z])" if tightens else ", "):
        command = re.sub(r"^\$ |(:\*|( (\*+|\.\*|\.\.\.|…))+)$", "", item)
        command = re.sub(r"^\.\\", "./", command)
        joined = re.split(r"(?<=[a-z]),(?=[a-z./])", command) if tightens else []
        for each in _alternatives(command) + (joined if joined[1:] and "{" not in command else []):
            program, *rest = _words(each)
            name = program.rpartition("/")[2]
            spellings = [name, name.lower()] if tightens and name else []
            readings += [each, *(shlex.join([s, *rest]) for s in spellings if s != program)]
    if not readings:
        raise SchemaError(f"`{entry}` names no command. Give the words that it starts with.")
    return list(dict.fromkeys(readings))


def _words(command: str) -> list[str]:
    """Split the start of a command, or say why no command can start like that."""
    try:
        words = shlex.split(command)
    except ValueError:
        raise SchemaError(f"`{command}` has an unclosed quote. Close it.") from None
    bare = re.sub(r"""'[^']*'|"[^"]*\"""", "_", command)
    faults = {
        "names no command": not words,
        "has a shell operator, and a rule is for one command": re.search(r"[|&;<>()`]", bare),
        "starts with a variable": re.match(r"\w+=|\$[^/ ]*( |$)", bare),
        "has a typographic dash in place of `-` or `--`": re.search(r"[–—−]", bare),
        # A pattern of file names can match as it is typed, as in `rm *.nc`.
        "has a wildcard, and a rule needs none": _REGEX.search(bare)
        or re.search(r"^\S*[*?]|(^| )([\w:=-]*[*?][\w*?-]*|\.\*)( |$)", bare),
    }
    for fault in (fault for fault, holds in faults.items() if holds):
        raise SchemaError(f"`{command}` {fault}. Give the words that the command starts with.")
    return words


def _items(entry: str, separator: str) -> list[str]:
    """Return the rules in one entry, without their comments and wrappings."""
    items: list[str] = []
    for line in entry.translate(_TYPOGRAPHY).splitlines():
        text = _unwrap(line.strip().removeprefix("- "))
        parts = re.split(separator, text)
        is_in_quotes = any(part.count(quote) % 2 for part in parts for quote in "\"'")
        items += [text] if is_in_quotes else map(_unwrap, parts)
    return list(filter(None, items))


def _unwrap(text: str) -> str:
    uncommented = _COMMENT.sub("", text)
    text = (text if uncommented.count('"') % 2 else uncommented).strip()
    while wrapped := _WRAPPED.fullmatch(text):
        text = (wrapped[2] or wrapped[3] or "").strip()
    return text


def _alternatives(text: str) -> list[str]:
    """Spell out `{a,b}` and `[a-c]`."""
    if not (_CLASS.search(text) or re.search(r"\{.*(,|\.\.).*\}", text)):
        return [text]
    import bracex

    def as_braces(found: re.Match[str]) -> str:
        ranges = re.findall(r"(.)(?:-(.))?", found[1])
        letters = [chr(n) for a, b in ranges for n in range(ord(a), ord(b or a) + 1)]
        return f"{{{','.join(letters)}}}" if letters[1:] else "".join(letters)

    try:
        return bracex.expand(_CLASS.sub(as_braces, text).replace(", ", ","), limit=MAX_READINGS)
    except bracex.ExpansionLimitException:
        raise SchemaError(f"`{text}` has over {MAX_READINGS} spellings. Use `*` or `?`.") from None
