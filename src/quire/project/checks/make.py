"""The targets of a Makefile, unless they only pass the work on to another system."""

import re
from collections import defaultdict
from pathlib import Path

from quire.project.checks.check import Check, Name
from quire.project.checks.reading import matching, text_of

_TARGETS: dict[Name, tuple[str, ...]] = {
    "build": ("all", "build"),
    "test": ("test", "tests", "check"),
    "lint": ("lint",),
}
_RULE = re.compile(
    r"^(?P<targets>[^\s:=#][^:=#\n]*+)::?+(?P<needs>[^=;#\n]*+)(?!=)"
    r"(?P<recipe>.*(?:\n(?:[\t#].*|(?:ifn?eq|ifn?def|else|endif)\b.*|$))*+)",
    re.MULTILINE,
)
_COMMAND = re.compile(r"^[\t;][ \t@+-]*+([^#\n].*)", re.MULTILINE)
_CHORE = re.compile(r"(?:echo|mkdir|rm|touch)\b[^;&|]*$")
_CALLS = {"CMake": r"cmake|ctest|make\W* -C \W*build\w*", "Meson": "meson|ninja"}


def make(folder: Path, others: list[Check]) -> list[Check]:
    """Return a check for each usual target that does more than call one of the `others`."""
    files = matching(folder, "GNUmakefile", "makefile", "Makefile")
    text = text_of(files[0]) if files else ""
    if text.startswith("# CMAKE generated file"):
        return []
    rules = _Rules(text)
    checks = []
    for name, usual in _TARGETS.items():
        targets = [target for target in usual if target in rules.needs]
        if name == "build":
            targets += rules.first_product()
        if targets and not _only_wraps(rules.commands_for(targets[0]), name, others):
            # A default target may be spelt with a variable, which only make can expand.
            goal = targets[:1] if targets[0] in usual else []
            # No -j: many Makefiles, Fortran's above all, rely on the order of their lists.
            checks.append(Check(name, "Make", (("make", *goal),)))
    return checks


def _only_wraps(commands: list[str], name: Name, others: list[Check]) -> bool:
    if all(other.name != name for other in others):
        return False
    programs = "|".join(_CALLS.get(other.system, other.system) for other in others)
    call = re.compile(rf"(?<![\w.-])(?:{programs})(?![\w./-])", re.IGNORECASE)
    work = [command for command in commands if not _CHORE.match(command)]
    return bool(work) and all(call.search(command) for command in work)


class _Rules:
    """The rules as written: variables are not expanded, nor included files read."""

    def __init__(self, text: str) -> None:
        self.needs: dict[str, list[str]] = defaultdict(list)
        self._commands: dict[str, list[str]] = defaultdict(list)
        for rule in _RULE.finditer(text.replace("\\\n", " ")):
            needs, commands = rule["needs"].split(), _COMMAND.findall(rule["recipe"])
            for target in rule["targets"].split():
                self.needs[target] += needs
                self._commands[target] += commands

    def first_product(self) -> list[str]:
        """Return the default target if it is a file, and not an action that could do anything."""
        actions = {"help", "run", "clean", "install", *self.needs.get(".PHONY", ())}
        actions.update(*_TARGETS.values())
        first = [target for target in self.needs if target[0] != "." and "%" not in target][:1]
        return [target for target in first if target not in actions]

    def commands_for(self, goal: str) -> list[str]:
        """Return the commands of a target and of all that it needs."""
        reached, waiting = set(), [goal]
        while waiting:
            if (target := waiting.pop()) not in reached:
                reached.add(target)
                waiting += self.needs.get(target, ())
        return [command for target in reached for command in self._commands.get(target, ())]
