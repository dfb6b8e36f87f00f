"""Command lines reduced to their programs and subcommands, which are safe to show to anyone."""

import re

from quire.core.records import Record
from quire.safety.invocations import Invocation, parse_command_line
from quire.safety.routine import is_read_only

_MAX_PROGRAMS = 6
# Only a closed list can tell a subcommand from an argument, such as a private make target.
_SUBCOMMANDS = re.compile(
    r"git (add|bisect|blame|branch|checkout|clone|commit|diff|fetch|grep|log|ls-files|merge|pull"
    r"|push|rebase|reset|restore|rev-parse|show|stash|status|submodule|switch|tag|worktree)"
    r"|(g?make|ninja) (all|check|clean|install|lint|test)|cmake --(build|install)"
    r"|python[\d.]* -m (build|mypy|pip|pytest|ruff|unittest|venv)"
    r"|(apptainer|cargo|conda|docker|fpm|go|mamba|meson|module|npm|pip[\d.]*|ruff|spack|uv)"
    r" (add|avail|bench|build|check|clippy|compile|create|exec|fmt|format|install|list|load|purge"
    r"|run|setup|sync|test|unload|vet)"
)
_WELL_KNOWN = re.compile(r"pytest|ctest|g?make|ninja|cmake|git|python[\d.]*")


class CommandShape(Record, frozen=True):
    """A command line without its arguments, such as `cmake --build && ctest | tail`."""

    text: str
    only_looks: bool

    @property
    def is_worth_keeping(self) -> bool:
        """Whether a script could save work. An interpreter alone may have run anything."""
        return not (self.only_looks or re.fullmatch(r"python[\d.]*|(ba)?sh|node|perl", self.text))


def shape_of(command: str) -> CommandShape | None:
    """Return a command's shape, or None if its programs cannot be told from their arguments."""
    line = parse_command_line(command)
    shown = [each for each in line.invocations if _is_shown(each)][:_MAX_PROGRAMS]
    if line.uncertainty or not shown:
        return None
    text = _program_name(shown[0]) + "".join(
        _separator_before(each) + _program_name(each) for each in shown[1:]
    )
    return CommandShape(text, all(map(is_read_only, shown)))


def _is_shown(invocation: Invocation) -> bool:
    if invocation.part.within or invocation.name == "cd":
        return False
    if invocation.wrappers:  # what follows a wrapper's option may be its value, as in `srun -p gpu`
        program = _program_name(invocation)
        return bool(_WELL_KNOWN.fullmatch(program) or _SUBCOMMANDS.fullmatch(program))
    return bool(re.fullmatch(r"[\w.+-]+", invocation.name))


def _separator_before(invocation: Invocation) -> str:
    if invocation.wrappers:
        return " "
    return f" {invocation.part.after} " if invocation.part.after else "; "


def _program_name(invocation: Invocation) -> str:
    starts = (" ".join(invocation.texts[:count]) for count in (3, 2))
    return next(filter(_SUBCOMMANDS.fullmatch, starts), invocation.name)
