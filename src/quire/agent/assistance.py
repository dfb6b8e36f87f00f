"""Leading a small model through a repair, a step at a time.

Left alone, it edits files that it has not seen and runs nothing. It also reasons and codes far
better in prose with a code block than inside the JSON of a call, so that is what it is asked for.
"""

from quire.agent.gate import Gate
from quire.agent.task_check import CheckFailure, TaskCheck
from quire.core.messages import AssistantMessage, internal_call
from quire.core.text import CUT_MARK
from quire.project.fault_locations import LikelyLocation, is_test_file, likely_locations
from quire.project.named_check import is_change_forbidden
from quire.workspace.code_blocks import find_rewrites

MAX_TRIES = 6

_CODE_BYTES = 6_000
# At a low temperature, the same question would get the same wrong answer.
_QUESTIONS = (
    "Name the bug in one sentence.",
    "That was not it. In two sentences: which values does the test give, and at which line do "
    "they go wrong?",
    "That was not it. In one sentence: what is the textbook way to compute this?",
)
_FORM = "Then write the corrected {} in a code block. Reply in plain words this time, not JSON."
_NO_CODE = "That reply had no code block. Write only the corrected {}, and begin with ```."
_PASSES = "The check passes now. Say what you changed."
_USE_TOOLS = "Find the code at fault with your tools, read it, and mend it with edit."


class SmallModelAssistant:
    """Shows the failure and the likely code, applies the code in each reply, and checks again."""

    def __init__(self, gate: Gate, check: TaskCheck, task: str) -> None:
        self._gate = gate
        self._check = check
        self._task = task
        self._tries = 0
        self._is_over = False
        self._lacked_code = False
        self._suspects: list[LikelyLocation] = []
        self._shown: dict[str, str] = {}
        self._edits: list[tuple[str, str, str]] = []
        """The path, the old text and the new text of each that was made from a code block."""
        self._failure: CheckFailure | None = None
        """One that the model has yet to be told of."""
        self.is_active = False
        """The next reply is asked for in prose, and is the answer only if its code passes."""

    async def before_step(self) -> str | None:
        """Return what the model should know before its next reply."""
        if self._is_over:
            return None
        self.is_active = False
        lacked_code = self._lacked_code
        self._lacked_code = False
        failure, self._failure = self._failure or await self._check.failure(), None
        if not failure:
            self._is_over = True
            return _PASSES if self._tries and not self._check.gave_up else None
        new = await self._read_likely_code(failure) if failure.output else []
        sources = list(filter(self._may_change, self._shown))
        if not sources or self._tries == MAX_TRIES:
            return await self._give_up(failure)
        question = _QUESTIONS[self._tries % len(_QUESTIONS)]
        is_one_file = len(sources) == 1 and all(not each.limit for each in self._suspects)
        self._tries += 1
        self.is_active = True
        wanted = sources[0] if is_one_file else "function"
        if lacked_code:
            return _NO_CODE.format(wanted)
        parts = [
            *(self._listing(path) for path in new if path not in sources),
            str(failure),
            *(self._listing(path) for path in new if path in sources),
            f"{question} {_FORM.format(wanted)}",
        ]
        return "\n\n".join(parts)

    async def apply(self, reply: AssistantMessage) -> bool:
        """Make the edits that a reply's code blocks amount to, and tell if the check passes."""
        self.is_active = False
        self._lacked_code = reply.text.count("```") < 2
        for path, text in find_rewrites(reply.text, self._shown).items():
            if not self._may_change(path):
                continue
            if fault := await self._edit(path, self._shown[path], text):
                self._is_over = True
                self._gate.services.inbox.post(f"Your code could not be put into {path}. {fault}")
                return False
            self._edits.append((path, self._shown[path], text))
        self._failure = await self._check.failure()
        self._is_over = self._failure is None
        return self._is_over

    async def _give_up(self, failure: CheckFailure) -> str:
        """Reverse the tries, so that a failed repair leaves no guesses in the code."""
        self._is_over = True
        for path, old, new in reversed(self._edits):
            await self._edit(path, new, old)
        told = "None of that helped, so Quire took it back." if self._edits else failure
        return f"{told}\n{_USE_TOOLS}"

    def _may_change(self, path: str) -> bool:
        """Tell whether a code block may replace what is shown of a file, which must be whole."""
        is_shortened = CUT_MARK.search(self._shown[path])
        return not (is_shortened or is_test_file(path) or is_change_forbidden(self._task, path))

    async def _edit(self, path: str, old: str, new: str) -> str | None:
        """Make an edit, and return what went wrong, if anything did."""
        edits = [{"oldText": old, "newText": new}]
        result = await self._gate.run_internal_call(internal_call("edit", path=path, edits=edits))
        return result.text if result.is_error else None

    async def _read_likely_code(self, failure: CheckFailure) -> list[str]:
        """Read the likely code, and name the files whose present text is new to the model."""
        gate = self._gate
        if not self._suspects:
            env = gate.services.tool_env
            hidden = env.safety_rules.paths.is_hidden
            clues = f"{self._task}\n{failure.output}"
            self._suspects = await likely_locations(
                env.root, env.runner, hidden, clues, _CODE_BYTES
            )
        new = []
        for each in self._suspects:
            call = internal_call("read", path=each.path, offset=each.offset, limit=each.limit)
            if (
                not await gate.allows(call)
                or (result := await gate.run_internal_call(call)).is_error
            ):
                continue
            text = result.text
            if result.details["observation"]["truncated"] or CUT_MARK.search(text):
                # Its last line says how to read the rest.
                text = text[: text.rfind("\n") + 1]
            if self._shown.get(each.path) != text:
                self._shown[each.path] = text
                new.append(each.path)
        return new

    def _listing(self, path: str) -> str:
        return f"{path}:\n```\n{self._shown[path].rstrip()}\n```"
