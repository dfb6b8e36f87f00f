"""A Makefile's rules and variables, as far as its text alone tells them."""

import os
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property

_RULE = re.compile(
    r"^(?P<targets>[^\s:=#][^:=#\n]*+)::?+(?P<needs>[^=;#\n]*+)(?!=)"
    r"(?P<recipe>.*(?:\n(?:[\t#].*|(?:ifn?eq|ifn?def|else|endif)\b.*|$))*+)",
    re.MULTILINE,
)
_RECIPE_LINE = re.compile(r"^[\t;][ \t@+-]*+([^#\n].*)", re.MULTILINE)
_ASSIGNMENT = re.compile(
    r"^(?!\t)(?P<target>[^:=#\n]++:(?![:=]))? *+(?P<words>(?:(?:export|override|private) ++)*+)"
    r"(?P<name>\w++)[ \t]*+(?P<sign>:{0,3}=|[?+!]=)[ \t]*+(?P<value>[^#\n]*+)",
    re.MULTILINE,
)
_DEFINITION = re.compile(r"(?m)^ *+(?:(?:export|override) ++)*+define ++(\w++)")
_EXPORT = re.compile(r"(?m)^ *+(?:export|\.EXPORT_ALL_VARIABLES:)((?: ++\w++)*+) *+$")
_CONDITIONAL = re.compile(r"(?m)^ *+(?:(ifn?eq|ifn?def)|endif)\b")
_READS_MORE = re.compile(r"(?m)^ *+[-s]?include |\$[({]eval ")
_INCLUDE = re.compile(r"(?m)^ *+[-s]?include ++([^#\n]*+)")
_REFERENCE = re.compile(r"\$(?:(\$)|\((\w++)\)|\{(\w++)\})")
_BUILT_IN = {"MAKE": "make", "CURDIR": "."}
_MAX_DEPTH = 8
_MAX_VALUE = 4_000


class Makefile:
    """One file's rules as they are written. The files that it includes are not read.

    `given` names the variables that make got from outside, which may replace the file's own.
    """

    def __init__(self, text: str, given: Collection[str] = ()) -> None:
        self._given = given
        self.text = text.replace("\\\n", " ")
        self.needs: dict[str, list[str]] = defaultdict(list)
        self._commands: dict[str, list[str]] = defaultdict(list)
        self._values: dict[str, str | None] = {}
        self._spans: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for rule in _RULE.finditer(self.text):
            needs = rule["needs"].split()
            commands = _RECIPE_LINE.findall(rule["recipe"])
            for target in rule["targets"].split():
                self.needs[target] += needs
                self._commands[target] += commands
                self._spans[target].append(rule.span())

    def commands_for(self, goal: str) -> list[str]:
        """Return the commands of a target and of all that it needs."""
        return [each for target in self._reached(goal) for each in self._commands.get(target, ())]

    def scripts_for(self, goal: str) -> list[str]:
        """Return the same commands, with those that share a shell joined."""
        if ".ONESHELL" not in self.needs:
            return self.commands_for(goal)
        return ["\n".join(self._commands.get(target, ())) for target in self._reached(goal)]

    def has_conditional_rule(self, goal: str) -> bool:
        """Tell whether a condition decides any of what a target needs or runs."""
        return any(
            self._is_conditional(start) or re.search(r"(?m)^if.*\n\s*\t", self.text[start:end])
            for target in self._reached(goal)
            for start, end in self._spans.get(target, ())
        )

    def _reached(self, goal: str) -> list[str]:
        reached = set()
        waiting = [goal]
        while waiting:
            if (target := waiting.pop()) not in reached:
                reached.add(target)
                waiting += self.needs.get(target, ())
        return sorted(reached)

    def expand(self, text: str, depth: int = 0) -> str:
        """Put in the variables whose values are certain. Others stay, as do calls of functions."""

        def value(reference: re.Match[str]) -> str:
            if reference[1]:
                return "$"
            known = self._value(reference[2] or reference[3], depth)
            return reference[0] if known is None else known

        return _REFERENCE.sub(value, text)

    @property
    def included(self) -> list[str]:
        """The names or globs of the files that it includes."""
        lines = map(self.expand, _INCLUDE.findall(self.text))
        return [word for line in lines for word in re.findall(r"[^\s()]+", line)]

    @cached_property
    def exported(self) -> dict[str, str]:
        """The variables that the file gives to its commands."""
        lists = [each.split() for each in _EXPORT.findall(self.text)]
        return {
            name: self.expand(f"$({name})")
            for name, found in self._assignments.items()
            if any(name in names or not names for names in lists)
            or any("export" in each["words"] for each in found)
        }

    @cached_property
    def _assignments(self) -> dict[str, list[re.Match[str]]]:
        found = defaultdict(list)
        for each in _ASSIGNMENT.finditer(self.text):
            found[each["name"]].append(each)
        return found

    @cached_property
    def _defined(self) -> set[str]:
        return set(_DEFINITION.findall(self.text))

    @cached_property
    def _last_include(self) -> int:
        return max((each.start() for each in _READS_MORE.finditer(self.text)), default=-1)

    def _value(self, name: str, depth: int) -> str | None:
        if name not in self._values and depth < _MAX_DEPTH:
            written = self._written(name)
            value = written and self.expand(written, depth + 1)
            self._values[name] = None if len(value or "") > _MAX_VALUE else value
        return self._values.get(name)

    def _written(self, name: str) -> str | None:
        """Return a variable's value before it is expanded, unless it could have several."""
        found = self._assignments.get(name, [])
        added = [each["value"].strip() for each in found if each["sign"] == "+="]
        plain = [each for each in found if each["sign"] != "+="]
        first = plain[0] if plain else None
        if len(plain) > 1 or name in self._defined or not all(map(self._is_certain, found)):
            return None
        if name in self._given or (first and first.start() < self._last_include):
            return None
        if first and first is not found[0]:  # which replaces what was added, or does nothing
            return None
        start = first["value"].strip() if first else _BUILT_IN.get(name, "")
        if name not in _BUILT_IN and (not first or first["sign"] == "?="):
            if self._last_include >= 0:
                return None
            start = os.environ.get(name, start)
        return " ".join(filter(None, [start, *added]))

    def _is_certain(self, assignment: re.Match[str]) -> bool:
        """Tell whether an assignment always holds, and means the same whenever it is expanded."""
        at = assignment.start()
        if assignment["target"] or assignment["sign"] == "!=" or self._is_conditional(at):
            return False
        is_immediate = any(":" in each["sign"] for each in self._assignments[assignment["name"]])
        return not (is_immediate and self._uses_later(assignment["value"], at))

    def _is_conditional(self, at: int) -> bool:
        return bisect(self._conditional_edges, at) % 2 == 1

    def _uses_later(self, value: str, at: int) -> bool:
        """Tell whether a value depends on a variable that is set after a place in the file."""
        reached: set[str] = set()
        waiting = [value]
        while waiting:
            for name in {a or b for _, a, b in _REFERENCE.findall(waiting.pop())} - reached:
                reached.add(name)
                waiting += (each["value"] for each in self._assignments.get(name, ()))
        return any(e.start() >= at for name in reached for e in self._assignments.get(name, ()))

    @cached_property
    def _conditional_edges(self) -> list[int]:
        """Where each outermost conditional starts and ends."""
        edges = []
        depth = 0
        for line in _CONDITIONAL.finditer(self.text):
            before, depth = depth, max(0, depth + (1 if line[1] else -1))
            if bool(before) != bool(depth):
                edges.append(line.start())
        return edges
