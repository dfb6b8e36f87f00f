"""Git commands that sign, with keys that the sandbox hides, or that are told not to."""

import re
from typing import Literal

from quire.safety.damage import with_subcommand
from quire.safety.invocations import CommandLine, Invocation

_COMMITTING = ("commit", "merge", "rebase", "cherry-pick", "revert", "am", "pull")
_MAKES = {"git:tag": "tag"} | {f"git:{name}": "commit" for name in _COMMITTING}
_SETTING = re.compile(r"(?i)(?:commit|tag)\.gpgsign(?:=(.*))?")
_FALSE = ("", "0", "false", "no", "off")

Signing = Literal["signs", "declines"]


def signing_in(line: CommandLine, signed: frozenset[str]) -> set[Signing]:
    """`signed` has the kinds of object that git is set to sign. To decline is to go against it."""
    return {found for each in line.invocations if (found := _signing(each, signed))}


def _signing(invocation: Invocation, signed: frozenset[str]) -> Signing | None:
    command = with_subcommand(invocation)
    kind = _MAKES.get(command.name)
    if kind is None or _makes_nothing(command):
        return None
    asked = command.has("su", "--sign") if kind == "tag" else command.has("S", "--gpg-sign")
    given = [found[1] for found in map(_SETTING.fullmatch, invocation.texts) if found]
    is_off = [value is not None and value.lower() in _FALSE for value in given]
    if {"--no-gpg-sign", "--no-sign"}.intersection(command.texts) or (any(is_off) and not asked):
        return "declines" if kind in signed else None
    return "signs" if asked or given or kind in signed else None


def _makes_nothing(command: Invocation) -> bool:
    if command.name == "git:tag":
        return not command.operands or command.has("dlv", "--delete", "--list", "--verify")
    return not {"--abort", "--quit", "--dry-run", "--ff-only", "--no-commit"}.isdisjoint(
        command.texts
    )
