"""Loop guards. They stop repetition, not progress."""

import json
from collections import Counter, defaultdict

from quire.core.messages import ToolCall
from quire.storage.spilling import SpillingDict

WARN_AT = 3
"""How often a call must give one result, with nothing new in between, to draw a warning."""

MAX_MISSES = 6
"""How often in a row an edit of one file may fail, however the tries differ."""

WAIT_SECONDS = 10
"""A call that takes this long may be waiting for a job."""

SCOUT_AT = 9
"""How many looks in a turn draw the advice to send a scout, which rides on the last result."""

_PAGING = frozenset({"limit", "offset", "max_bytes", "context"})
_REFUSED_STEPS = 2
_IN_RESERVE = frozenset({"read", "write", "edit", "apply_patch", "artifact"})


class LoopGuard:
    """Watches the calls of one turn.

    A repeat draws a warning. A repeat after the model has seen the warning locks the tools,
    so that it answers. Two more steps with calls end the turn.
    """

    def __init__(self, budget: int, reserve: int = 0, *, has_scout: bool = False) -> None:
        self._looks_left = SCOUT_AT if has_scout else -1
        self.locked: str | None = None
        """Why no more calls may run."""
        self.is_winding_up = False
        """The tools were locked only so that a worker gives its answer."""
        self._budget, self._reserve = budget, reserve
        self._calls = 0
        self._locked_steps = 0
        self._seen = SpillingDict[int, None]()
        self._repeats: defaultdict[int, float] = defaultdict(float)
        self._warned: set[int] = set()
        self._misses = Counter[str]()

    @property
    def exhausted(self) -> bool:
        """Whether the model goes on calling although the tools are locked."""
        return self._locked_steps >= _REFUSED_STEPS

    @property
    def is_spent(self) -> bool:
        return self._calls >= self._budget

    def wind_up(self) -> None:
        self.is_winding_up = self.is_winding_up or self.is_spent or not self.locked
        self.locked = self.locked or "the tools are closed"

    def begin_step(self) -> None:
        self._locked_steps += bool(self.locked)
        self._warned = {key for key, count in self._repeats.items() if count >= WARN_AT}

    def admit(self, tool: str) -> str | None:
        """Count a call, and return what to tell the model if it must not run."""
        self._calls += 1
        if self._calls > self._budget and not self.locked:
            self.locked = (
                f"the turn has used its {self._budget} calls (guardrails.turnToolCallBudget)"
            )
        if self.locked:
            return f"Not run: {self.locked}. Give your final answer now."
        if self._calls > self._budget - self._reserve and tool not in _IN_RESERVE:
            return f"Not run: your last {self._reserve} calls may only read or write. Finish up."
        return None

    def observe(self, call: ToolCall, output: str, *, patient: bool, failed: bool) -> str | None:
        """Note a result, and return any advice that should follow it.

        `patient` gives ten times the room, to a call whose progress its output cannot show.
        """
        arguments = {name: value for name, value in call.arguments.items() if name not in _PAGING}
        key = hash((call.name, json.dumps(arguments, sort_keys=True), output))
        if key not in self._seen:
            self._seen[key] = None
            self._repeats.clear()
            self._warned.clear()
        self._repeats[key] += 0.1 if patient else 1
        is_miss = failed and call.name in ("edit", "apply_patch")
        self._misses = Counter({call.subject: (self._misses[call.subject] + 1 if is_miss else 0)})
        if self._misses.total() == MAX_MISSES:
            self.locked = f"the model kept repeating edits of {call.subject} that failed"
            return (
                f"That is {MAX_MISSES} failed edits in a row, so the tools are locked. Answer now."
            )
        if key in self._warned:
            self.locked = f"the model kept repeating a {call.name} call with the same result"
            return "You repeated this call after a warning, so the tools are locked. Answer now."
        if self._repeats[key] >= WARN_AT:
            return "This call keeps giving the same result. Do something else, or answer."
        return self._scout_advice(call)

    def _scout_advice(self, call: ToolCall) -> str | None:
        if call.name == "dispatch":
            self._looks_left = -1
        elif call.name in ("read", "grep", "find", "ls"):
            self._looks_left -= 1
            if self._looks_left == 0:
                return 'For a wide survey, dispatch(agent="scout") keeps your context small.'
        return None
