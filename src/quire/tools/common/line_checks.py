"""The checks in one command line of the `bash` tool."""

import time
from pathlib import Path

from msgspec.structs import replace

from quire.agent.services import SessionServices
from quire.core.text import one_line
from quire.core.tool import CheckEvidence
from quire.project.evidence.assessor import EndedCommand
from quire.project.evidence.runners import program_starts
from quire.project.evidence.suites import kind_of_name, words_of
from quire.project.evidence.variables import inherited_variables
from quire.project.evidence.watching import WatchedCommand, WatchedLine
from quire.workspace.files import display_path
from quire.workspace.jobs import describe_exit

_NAMED = "named"
"""What the assessor is told of a command that is a check only because the task calls it one."""


class LineChecks:
    """Finds a line's checks before it runs, and what they proved afterwards."""

    def __init__(self, services: SessionServices, line: str, folder: Path) -> None:
        self._services = services
        self._line = line.strip()
        self._folder = folder
        self._assessor = services.verification.assessor()
        self._names = {
            (each.command.strip(), each.folder): name
            for name, each in self._assessor.declared.items()
            if kind_of_name(name) != "other"
        }
        if named := services.verification.named_command():
            self._names.setdefault((named, services.root), _NAMED)
        defined = (key.split(" ", 1) for key in services.journal.view.shell)
        redefined = {name for kind, name in defined if kind != "variable"}
        self._watched = WatchedLine(line, [words_of(each) for each, _ in self._names], redefined)
        self._started = time.time_ns()

    async def begin(self) -> str | None:
        """Return the command to run in place of the line, if that has any check."""
        if not (self._watched.checks or self._name_of_line):
            return None
        only_checks = bool(self._name_of_line) or self._watched.only_checks
        await self._services.verification.begin_check(only_checks=only_checks)
        return self._watched.command

    async def evidence(self, status: int | None, output: str) -> tuple[CheckEvidence, ...]:
        """Return what the line proved, given its own status and output."""
        redact = self._services.redact_afresh
        ended = self._watched.ended_commands(redact, was_stopped=status is None)
        found = [each for pair in ended if (each := await self._assess(*pair))]
        if name := self._name_of_line:
            argv = "bash", "-c", self._line
            variables = inherited_variables() | self._services.tool_env.shell.variables()
            times = self._started, time.time_ns()
            run = EndedCommand(argv, self._folder, status, redact(output), *times, variables)
            if whole := await self._assessor.assess(run, name):
                passed = whole.passed and all(each.passed for each in found)
                found.append(CheckEvidence(self._line, passed, (), status, whole.facts))
        return tuple(found)

    @property
    def _name_of_line(self) -> str | None:
        """The name of a known check that is the whole line, and has several commands."""
        is_compound = words_of(self._line) == ["bash", "-c", self._line]
        return self._names.get((self._line, self._folder)) if is_compound else None

    async def _assess(self, watched: WatchedCommand, run: EndedCommand) -> CheckEvidence | None:
        name, added = self._name_of(run)
        if not (found := await self._assessor.assess(run, name, added)):
            return None
        facts = found.facts
        if watched.is_followed and self._watched.has_checkout:
            facts = replace(facts, scope="none", caveat="git had put other files in place")
        folder = display_path(self._services.root, run.folder)
        return CheckEvidence(
            watched.text + (f" in {folder}" if folder != "." else ""),
            found.passed,
            exit_code=run.status,
            facts=facts,
            started=run.started,
            is_followed=watched.is_followed,
        )

    def _name_of(self, run: EndedCommand) -> tuple[str, list[str]]:
        """Return the project's or the task's name for a command, and the arguments added to it."""
        for (command, folder), name in self._names.items():
            words = words_of(command)
            for at, _ in program_starts(run.argv) if folder.resolve() == run.folder else ():
                if list(run.argv[at : at + len(words)]) == words:
                    return name, list(run.argv[at + len(words) :])
        return "", []


def surprises(evidence: tuple[CheckEvidence, ...], status: int | None) -> list[str]:
    """Tell the model what it cannot see from the line's own status and output."""
    notes = []
    for each in evidence:
        name = f"`{one_line(each.check, 80)}`"
        if each.passed and each.facts.scope == "none":
            notes.append(f"[{name} does not count as a check, as {each.facts.caveat}]")
        elif not each.passed and status == 0:
            how = describe_exit(each.exit_code) if each.exit_code else ""
            notes.append(f"[{name} failed: {', '.join(filter(None, [how, each.facts.summary]))}]")
    return notes
