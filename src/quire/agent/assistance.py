"""Leading a small model through a repair, a step at a time.

Left alone, it edits files that it has not seen and runs nothing. It also reasons and codes far
better in prose with a code block than inside the JSON of a call, so that is what it is asked for.
"""

from quire.agent.gate import Gate
from quire.agent.task_check import CallRunner, Failure, TaskCheck
from quire.core.messages import AssistantMessage, ToolCall
from quire.core.records import new_id
from quire.project.suspects import is_test_file, suspect_files
from quire.workspace.code_blocks import rewrites

MAX_TRIES = 6

_FILE_BYTES = 6_000
# At a low temperature, the same question would get the same wrong answer.
_QUESTIONS = (
    "Name the bug in one sentence.",
    "That was not it. In two sentences: which values does the test give, and at which line do "
    "they go wrong?",
    "That was not it. In one sentence: what is the textbook way to compute this?",
)
_FORM = "Then write the corrected {} in a code block. Reply in plain words this time, not JSON."
_PASSES = "The check passes now. Say what you changed."


class Assistance:
    """Shows the failure and the likely files, applies the code in each reply, and checks again."""

    def __init__(self, gate: Gate, run: CallRunner, check: TaskCheck, task: str) -> None:
        self._gate = gate
        self._run = run
        self._check = check
        self._task = task
        self._tries = 0
        self._is_over = False
        self._shown: dict[str, str] = {}
        self._failure: Failure | None = None
        """One that the model has yet to be told of."""
        self.is_active = False
        """The next reply is asked for in prose, and is the answer only if its code passes."""

    async def before_step(self) -> str | None:
        """Return what the model should know before its next reply."""
        if self._is_over:
            return None
        self.is_active = False
        failure, self._failure = self._failure or await self._check.failure(), None
        if not failure:
            self._is_over = True
            return _PASSES if self._tries and not self._check.gave_up else None
        new = await self._new_files(failure) if failure.output else []
        sources = [path for path in self._shown if not is_test_file(path)]
        if not sources or self._tries == MAX_TRIES:
            self._is_over = True
            return str(failure)
        question = _QUESTIONS[self._tries % len(_QUESTIONS)]
        self._tries += 1
        self.is_active = True
        parts = [
            *(self._listing(path) for path in new if is_test_file(path)),
            str(failure),
            *(self._listing(path) for path in new if not is_test_file(path)),
            f"{question} {_FORM.format(sources[0] if len(sources) == 1 else 'code')}",
        ]
        return "\n\n".join(parts)

    async def apply(self, reply: AssistantMessage) -> bool:
        """Make the edits that a reply's code blocks amount to, and tell whether the check passes.

        A test is never changed in this way.
        """
        self.is_active = False
        for path, text in rewrites(reply.text, self._shown).items():
            if is_test_file(path):
                continue
            edit = {"oldText": self._shown[path], "newText": text}
            result = await self._run(ToolCall(new_id(9), "edit", {"path": path, "edits": [edit]}))
            if result.is_error:
                self._is_over = True
                self._gate.inbox.post(f"Your code could not be put into {path}. {result.text}")
                return False
        self._failure = await self._check.failure()
        self._is_over = self._failure is None
        return self._is_over

    async def _new_files(self, failure: Failure) -> list[str]:
        """Read the likely files, and name those that the model has not been shown as they are."""
        gate, clues = self._gate, f"{self._task}\n{failure.output}"
        hidden, runner = gate.workbench.rulebook.paths.hidden, gate.workbench.runner
        suspects = self._shown or await suspect_files(gate.root, runner, hidden, clues, _FILE_BYTES)
        new = []
        for path in list(suspects):
            call = ToolCall(new_id(9), "read", {"path": path})
            if not await gate.allows(call):
                continue
            result = await self._run(call)
            is_whole = not (result.is_error or result.details["observation"]["truncated"])
            if is_whole and self._shown.get(path) != result.text:
                self._shown[path] = result.text
                new.append(path)
        return new

    def _listing(self, path: str) -> str:
        return f"{path}:\n```\n{self._shown[path].rstrip()}\n```"
