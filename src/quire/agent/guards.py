"""The loop guard, which stops a model that repeats itself or has used up its calls."""

from collections import defaultdict

from quire.core.messages import ToolCall
from quire.core.records import to_json
from quire.storage.spilling import SpillingDict

WARN_AT = 3
"""How often a call must give one result, with nothing new in between, to draw a warning."""

MAX_MISSES = 6
"""How often in a row an edit of one file may fail, however the tries differ."""

WAIT_SECONDS = 10
"""A call that takes this long may be waiting for a job."""

_PAGING = frozenset({"limit", "offset", "max_bytes", "context"})
_REFUSED_STEPS = 2
_IN_RESERVE = frozenset({"read", "write", "edit", "apply_patch", "artifact"})


class LoopGuard:
    """Counts the calls of one turn, and watches them for repeats.

    A repeat draws a warning. A repeat after the model has seen the warning locks the tools,
    so that it answers. Two more steps with calls end the turn.
    """

    def __init__(self, budget: int) -> None:
        self.lock_reason: str | None = None
        """Why no more calls may run."""
        self.awaits_answer = False
        """The tools were locked only so that the model gives its answer."""
        self.set_budget(budget)
        self._calls = 0
        self._locked_steps = 0
        self._seen = SpillingDict[int, None]()
        self._repeats: defaultdict[int, float] = defaultdict(float)
        self._warned: set[int] = set()
        self._misses: dict[str, int] = {}

    @property
    def ignores_lock(self) -> bool:
        """Whether the model goes on calling although the tools are locked."""
        return self._locked_steps >= _REFUSED_STEPS

    @property
    def is_out_of_calls(self) -> bool:
        return self._calls >= self._budget

    def set_budget(self, calls: int, *, reserve: int = 0) -> None:
        """Allow the turn this many calls, of which the last `reserve` may only read or write."""
        self._budget = calls
        self._reserve = reserve

    def lock_for_answer(self) -> None:
        """Lock the tools so that the model answers. The turn does not count as stopped."""
        self.awaits_answer = self.awaits_answer or self.is_out_of_calls or not self.lock_reason
        self.lock_reason = self.lock_reason or "the tools are closed"

    def begin_step(self) -> None:
        self._locked_steps += bool(self.lock_reason)
        self._warned = {key for key, count in self._repeats.items() if count >= WARN_AT}

    def admit(self, tool: str) -> str | None:
        """Count a call, and return what to tell the model if it must not run."""
        self._calls += 1
        if self._calls > self._budget and not self.lock_reason:
            self.lock_reason = (
                f"the turn has used its {self._budget} calls (guardrails.turnToolCallBudget)"
            )
        if self.lock_reason:
            return f"Not run: {self.lock_reason}. Give your final answer now."
        if self._calls > self._budget - self._reserve and tool not in _IN_RESERVE:
            return f"Not run: your last {self._reserve} calls may only read or write. Finish up."
        return None

    def observe(self, call: ToolCall, output: str, *, is_polling: bool, failed: bool) -> str | None:
        """Note a result, and return any advice that should follow it.

        `is_polling` gives ten times the room, to a call whose progress its output cannot show.
        """
        arguments = {name: value for name, value in call.arguments.items() if name not in _PAGING}
        key = hash((call.name, to_json(sorted(arguments.items())), output))
        if key not in self._seen:
            self._seen[key] = None
            self._repeats.clear()
            self._warned.clear()
        self._repeats[key] += 0.1 if is_polling else 1
        is_miss = failed and call.name in ("edit", "apply_patch")
        self._misses = {call.subject: self._misses.get(call.subject, 0) + 1} if is_miss else {}
        if MAX_MISSES in self._misses.values():
            self.lock_reason = f"the model kept repeating edits of {call.subject} that failed"
            return (
                f"That is {MAX_MISSES} failed edits in a row, so the tools are locked. Answer now."
            )
        if key in self._warned:
            self.lock_reason = f"the model kept repeating a {call.name} call with the same result"
            return "You repeated this call after a warning, so the tools are locked. Answer now."
        if self._repeats[key] >= WARN_AT:
            return "This call keeps giving the same result. Do something else, or answer."
        return None
