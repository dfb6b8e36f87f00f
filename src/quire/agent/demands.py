"""What stands between the model's last answer and the end of its turn."""

from quire.agent.task_check import CallRunner, TaskCheck
from quire.agent.verification import TURN_START, VerificationState, VerificationTracker
from quire.core.messages import own_call
from quire.project.validation.keeper import VALIDATION

MAX_DEMANDS = 3


class Demands:
    """Sends the model back to work while its check fails, or at high rigor while none has passed.

    A worker has no `check`: its changes are checked in the turn of the agent that sent it.
    """

    def __init__(
        self, finish: VerificationTracker, run: CallRunner, check: TaskCheck | None
    ) -> None:
        self._finish = finish
        self._run = run
        self._check = check
        self._made = 0
        self.only_talks = False
        """The model has twice answered a failure in words, where only a change would do."""

    @property
    def must_pass(self) -> bool:
        """Whether the task demands that its check pass."""
        return self._check is not None and self._check.named.must_pass

    async def next(self, *, high_rigor: bool) -> str | None:
        """Run the checks that are due, and return what the model must yet do."""
        review, found = await self._finish.review(), ""
        if review.changed and review.lacks_required:
            found = (await self._run(own_call("verify", check=VALIDATION))).text
            review = await self._finish.review()
        demand = await self._failed_check(review)
        if not demand and high_rigor and (review := await self._finish.review()).needs_check:
            advice = "Go on until a check passes: use verify, or run the tests as a plain command."
            demand = f"The turn cannot end yet: {review.complaint}. {advice}\n{found}".strip()
        if not demand or self._made == MAX_DEMANDS:
            return None
        self._made += 1
        return demand

    async def _failed_check(self, review: VerificationState) -> str | None:
        if not (check := self._check):
            return None
        named = check.named
        is_due = review.changed if named.command else review.changed_code and not review.has_tested
        if not (named.must_pass or is_due):
            return None
        if not (failure := await check.failure()):
            return None
        if not named.must_pass:
            advice = "Mend it if your change is the cause. Otherwise say so in your answer."
            return f"Quire ran a check after your changes. {failure}\n{advice}"
        if await self._finish.changed(TURN_START):
            return f"{failure}\nThe task needs it to pass."
        self.only_talks = not failure.output
        return f"{failure}\nIt must pass. No file has changed: only a tool call changes one."
