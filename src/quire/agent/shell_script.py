"""The script that gives a shell its remembered state, and the reading of the shell's reports.

Both go through pipes. So the state is in no file, and in the environment of no program outside the
sandbox. What a shell reports is never run anywhere but in a later shell.
"""

import codecs
import os
import re
from collections.abc import Container
from functools import cache
from itertools import filterfalse
from pathlib import Path
from shlex import quote

from msgspec.structs import replace

from quire.core.process import Launch
from quire.core.text import KB

Definitions = dict[str, str]
"""Bash's own text for each `variable NAME`, `function NAME` or `alias NAME`. Empty means unset."""

MAX_DEFINITION = 127 * KB  # Linux starts no program with a longer variable

_REPORT = re.compile(rb"\0variables\n([^\0]*)\0([^\0]*)\0([^\0]*)\0")
_WORDS = r"""(?:[^\n"'$\\]++|"(?:[^"\\]++|\\.)*+"|\$'(?:[^'\\]++|\\.)*+'|'[^']*+'|\\.|\$)*+"""
_VARIABLE = re.compile(rf"(?ms)^(declare -\S+ (\w+)(?:={_WORDS})?)$")
_ALIAS = re.compile(rf"(?ms)^(alias (?:-- )?([^\s=]+)={_WORDS})$")
_FUNCTION_START = re.compile(r"(?m)^(?=(?:function )?(\S+) \(\) \n\{ $)")
_READ_ONLY = re.compile(r"^(declare -[a-zA-Z]*?)r")
_PART_START = re.compile(rb"(?=\0|\ndeclare -\S+ \w+[=\n])")
_NOT_KEPT = re.compile(
    r"variable (_|BASH(?!_ENV$)(_\w+|OPTS|PID)?|(OLD)?PWD|SHLVL|S?RANDOM|SECONDS|EPOCH(SECONDS"
    r"|REALTIME)|LINENO|PIPESTATUS|FUNC(NAME|NEST)|HISTCMD|DIRSTACK|GROUPS|PPID|E?UID|SHELLOPTS"
    r"|POSIXLY_CORRECT|OPT(IND|ARG|ERR)|IFS|REPLY|MAPFILE|COMP_WORDBREAKS|COPROC(_PID)?|__quire_\w+)"
    r"|function (builtin|trap)|alias builtin"
)
# One program with its arguments, which can set nothing.
_SIMPLE_COMMAND = re.compile(r"(?!time |coproc )([\w./+-]+)( [^\n;&|(){}$`]*)?")
# By `env` below, and the last by a sandbox's helper that is written in Python.
_CHANGED_ON_THE_WAY = ("BASH_ENV", "POSIXLY_CORRECT", "LC_CTYPE")
_KINDS = ("variable", "function", "alias")


def with_state(launch: Launch, state: Definitions) -> Launch:
    """Return the launch of a `bash -c` that starts with this state, and may report its own.

    The reports come on its standard output, and all that the command prints on its standard error.
    """
    assert launch.shell
    reports = launch.shell.keeps_changes
    opening, helpers = _startup().split("# -- helpers --")
    lines = [opening, "{"]
    for name in _CHANGED_ON_THE_WAY:
        value = launch.env.get(name, os.environ.get(name))
        lines.append(f"unset {name}" if value is None else f"export {name}={quote(value)}")
    lines += ["} 2>&253", '[[ -r ${BASH_ENV-} ]] && . "$BASH_ENV"', "{"]
    if reports:
        lines.append("__quire_report")
    # A function may have been written with extended patterns.
    lines += [helpers, "builtin shopt -s extglob"]
    for key in sorted(state, key=lambda key: _KINDS.index(key.partition(" ")[0])):
        lines.append(_restoring(key, state[key], is_check=launch.shell.is_check))
    lines += ["builtin shopt -u extglob", "__quire_define_tools"]
    if reports:  # A trap would keep bash from giving its place to a lone program.
        simple = _SIMPLE_COMMAND.fullmatch(launch.argv[-1])
        lines.append(f"__quire_is_internal {simple[1]} &&" if simple else "")
        lines.append("__quire_report_on_exit")
    if any(key.startswith("alias ") for key in state):
        lines.append("builtin shopt -s expand_aliases")
    lines.append("__quire_remove_helpers; } >&253 2>&1\n")
    # Bash reads no BASH_ENV in POSIX mode, nor without `--norc` if sshd seems to have started it.
    argv = ["env", "-u", "POSIXLY_CORRECT", "BASH_ENV=/dev/stdin", "bash", "--norc"]
    script = os.fsencode("\n".join(lines))
    return replace(launch, argv=[*argv, *launch.argv[1:]], stdin=script, gathers_output=True)


def value_in(definition: str) -> str:
    """Return roughly what a definition holds, without bash's quoting."""
    value = definition.partition("=")[2] if definition.startswith("declare") else definition
    if value.startswith("$'"):
        return os.fsdecode(codecs.escape_decode(os.fsencode(value[2:-1].replace(r"\E", "\x1b")))[0])
    return re.sub(r'\\(["$`\\])', r"\1", value[1:-1]) if value.startswith('"') else value


class ShellReports:
    """A sink for one shell's reports, which does not hold on to oversized variables."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._trim_at = 8 * MAX_DEFINITION

    def __call__(self, chunk: bytes) -> None:
        self.data += chunk
        if len(self.data) > self._trim_at:
            self.data = bytearray().join(map(_trimmed, _PART_START.split(self.data)))
            self._trim_at = 2 * len(self.data) + 8 * MAX_DEFINITION

    def start_and_end(self) -> tuple[Definitions, Definitions] | None:
        """Return the state before any was restored and at the exit, if the shell gave both.

        What is the same in both is left out.
        """
        reports = _REPORT.findall(self.data)
        if len(reports) < 2:
            return None
        start, end = _definitions(*reports[0]), _definitions(*reports[-1])
        same = start.items() & end.items()
        return _worth_keeping(start, same), _worth_keeping(end, same)


def _trimmed(part: bytes) -> bytes:
    """Unset an oversized variable. The end stays, as it may hold the start of the next one."""
    if len(part) > MAX_DEFINITION and (start := re.match(rb"\ndeclare -\S+ (\w+)", part)):
        return b"\ndeclare -- %b\n#%b" % (start[1], part[-256:])
    return part


def _definitions(variables: bytes, functions: bytes, aliases: bytes) -> Definitions:
    parts = _FUNCTION_START.split(os.fsdecode(functions))
    return {
        **{f"variable {name}": text for text, name in _VARIABLE.findall(os.fsdecode(variables))},
        **{f"function {name}": text for name, text in zip(parts[1::2], parts[2::2], strict=True)},
        **{f"alias {name}": text for text, name in _ALIAS.findall(os.fsdecode(aliases))},
    }


def _worth_keeping(found: Definitions, same: Container[tuple[str, str]]) -> Definitions:
    kept = {}
    for key, text in filterfalse(same.__contains__, found.items()):
        is_ours = key.startswith("function") and "__quire_" in text
        is_unset = text == f"declare -- {key.partition(' ')[2]}" or len(text) > MAX_DEFINITION
        if not (is_ours or is_unset or _NOT_KEPT.fullmatch(key)):
            kept[key] = text
    return kept


def _restoring(key: str, definition: str, *, is_check: bool) -> str:
    """Return the line that restores one definition. If it fails, the others still run."""
    kind, _, name = key.partition(" ")
    name = quote(name)
    if kind == "variable":  # it is left writable, so that a script can be sourced again
        definition = _READ_ONLY.sub(r"\1", definition).replace("declare - ", "declare -- ", 1)
        return f"unset -v {name}; eval {quote(definition)}"
    remove = "unset -f" if kind == "function" else "unalias"
    line = f"{{ builtin {remove} {name}; builtin eval {quote(definition)}; }}"
    return f"__quire_could_fake_check {name} || {line}" if is_check else line


@cache
def _startup() -> str:
    return Path(__file__).with_name("shell_startup.bash").read_text()
