"""The check that Quire runs by itself: the one that the task names, or else the project's test."""

from functools import cached_property
from typing import TYPE_CHECKING

from quire.agent.gate import Gate
from quire.core.errors import ToolError
from quire.core.events import Notice
from quire.core.messages import internal_call
from quire.core.records import Record
from quire.core.text import one_line
from quire.core.tool import CheckEvidence

if TYPE_CHECKING:
    from quire.project.named_check import NamedCheck

UNASKED_MS = 300_000
"""How long each command of a check that nobody named may take."""


class CheckFailure(Record, frozen=True):
    """A check that fails on the present files. `output` is empty if the model has seen it."""

    check: str
    output: str

    def __str__(self) -> str:
        return f"{self.check[0].upper()}{self.check[1:]} fails" + (
            f":\n```\n{self.output}\n```" if self.output else "."
        )


def _falls_short(evidence: CheckEvidence) -> bool:
    return not evidence.passed or evidence.facts.scope == "none"


class TaskCheck:
    """Runs one turn's check through the gate, and never asks for an approval."""

    def __init__(self, gate: Gate, task: str) -> None:
        self._gate = gate
        self._services = gate.services
        self._task = task
        self.gave_up = False
        gate.services.verification.named_command = lambda: self.named.command

    @cached_property
    def named(self) -> "NamedCheck":
        """The check that the task names. It is read late, so as not to hold up a request."""
        from quire.project.named_check import find_named_check

        return find_named_check(self._task, self._services.root)

    async def failure(self) -> CheckFailure | None:
        """Run the check unless its result on these files is known, and return it if it failed."""
        command = self.named.command
        label = f"`{one_line(command, 200)}`" if command else "the project's test"
        names = [command or "test"]
        if command and self._is_projects_test(command):
            names.append("test")
        known = (await self._services.verification.state()).checks
        if results := [known[name] for name in names if name in known]:
            return None if all(results) else CheckFailure(label, "")
        call = internal_call("verify", check="test", timeout_ms=UNASKED_MS)
        if command:
            call = internal_call("bash", command=command)
        if self.gave_up or self.named.forbidden or not await self._gate.allows(call):
            return None
        self._services.journal.emit(Notice("info", f"Running {label}."))
        result = await self._gate.run_internal_call(call)
        # It timed out, found no tests or could not start, which says nothing of the change.
        self.gave_up = not result.evidence or result.details.get("exitCode", 0) is None
        if self.gave_up or not (result.is_error or any(map(_falls_short, result.evidence))):
            return None
        return CheckFailure(label, result.text.replace(f"{self._services.root}/", ""))

    def _is_projects_test(self, command: str) -> bool:
        """Tell whether `verify` runs just this command as the project's test."""
        from quire.project.check_commands import commands_for_check

        tool_env = self._services.tool_env
        try:
            plan = commands_for_check(
                "test", (), tool_env.root, tool_env.safety_rules.files, tool_env.contract
            )
        except ToolError:
            return False
        return plan.commands == (command,)
