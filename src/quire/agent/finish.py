"""The finish contract: what must be checked before a turn ends, and Quire's verdict on it."""

from quire.agent.gate import Gate
from quire.agent.task_check import TaskCheck
from quire.agent.verification import VerificationState
from quire.core.checks import untested_reason
from quire.core.messages import internal_call
from quire.core.text import format_list
from quire.project.validation.contract import VALIDATION_CHECK

MAX_DEMANDS = 3


class FinishContract:
    """Sends the model back to work while its check fails, or at high rigor until one passes."""

    def __init__(self, gate: Gate, task: str) -> None:
        self.needs_call = False
        """Whether the next reply must be a call, as words will not mend a failure."""
        self._gate = gate
        self._services = gate.services
        self._task = task
        self._check: TaskCheck | None = None
        self._demands = 0

    def begin(self) -> TaskCheck | None:
        """Take up the task's check and return it, unless the settings turn that off."""
        if self._services.settings.auto_check:
            self._check = TaskCheck(self._gate, self._task)
        return self._check

    async def next_demand(self) -> str | None:
        """Run the checks that are due, and return what the model must yet do."""
        tracker = self._services.verification
        state = await tracker.state()
        found = ""
        if state.changed and state.lacks_required:
            found = (
                await self._gate.run_internal_call(internal_call("verify", check=VALIDATION_CHECK))
            ).text
            state = await tracker.state()
        demand = await self._demand_for_check(state)
        if not demand and self._is_high_rigor and (state := await tracker.state()).needs_check:
            advice = "Go on until a check passes: use verify, or run the tests as a plain command."
            demand = (
                f"The turn cannot end yet: {state.unverified_reason}. {advice}\n{found}".strip()
            )
        if not demand or self._demands == MAX_DEMANDS:
            return None
        self._demands += 1
        return demand

    def verdict(self, state: VerificationState, answer: str) -> str | None:
        """Return Quire's own warning about the turn's checks, whatever the answer says."""
        from quire.project.heuristics import has_pass_claim

        warning = f"Not verified: {state.unverified_reason}." if state.needs_check else None
        if state.failed and not state.changed and self._check and self._check.named.must_pass:
            warning = f"Not verified: {format_list(state.failed, 3)} failed."
        if not has_pass_claim(answer):
            return warning
        earlier = self._services.journal.view.checks
        if state.failed:
            truth = f"{format_list(state.failed, 3)} failed"
        elif state.has_tested:
            return warning or _partial_run(state, answer)
        elif not state.changed_code and earlier and all(each.passed for each in earlier):
            return warning
        elif state.standing:
            return warning or "Only a build or a linter passed. No test has run on these files."
        else:
            truth = "none has run on these files"
        claim = f"The answer says that a check passes, but {truth}."
        return f"{warning} {claim}" if warning else claim

    @property
    def _is_high_rigor(self) -> bool:
        rigor = self._services.settings.rigor
        return rigor == "high" or (
            rigor == "auto" and self._services.tool_env.contract.raises_rigor
        )

    async def _demand_for_check(self, state: VerificationState) -> str | None:
        if not (check := self._check):
            return None
        named = check.named
        is_due = state.changed if named.command else state.changed_code and not state.has_tested
        if not (named.must_pass or is_due) or not (failure := await check.failure()):
            return None
        if not named.must_pass:
            advice = "Mend it if your change is the cause. Otherwise say so in your answer."
            return f"Quire ran a check after your changes. {failure}\n{advice}"
        if await self._services.verification.changed_sources():
            return f"{failure}\nThe task needs it to pass."
        self.needs_call = not failure.output
        return f"{failure}\nIt must pass. No file has changed: only a tool call changes one."


def _partial_run(state: VerificationState, answer: str) -> str | None:
    """Correct an answer that speaks of all the tests, if only some of them have run."""
    from quire.project.heuristics import speaks_of_all_tests

    has_tests = any(each.facts.kind == "test" for each in state.standing)
    if has_tests and speaks_of_all_tests(answer) and (reason := untested_reason(state.results)):
        return f"The answer speaks of all the tests, but {reason}."
    return None
