"""`quire targets check`: a short real session that finds what works and what a server lacks."""

import struct
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from quire.agent.compactor import summary_fault
from quire.agent.retries import reply_with_retries
from quire.agent.session import Session
from quire.context.summary_request import INSTRUCTION
from quire.core.errors import ModelError
from quire.core.events import Event, Listener, MessageAdded, Notice, Progress
from quire.core.messages import AssistantMessage, Usage
from quire.core.model import Request
from quire.core.process import ignore
from quire.core.records import Record
from quire.core.text import one_line
from quire.models.adapt.model import REFUSED_NOTICE, forget_adaptations
from quire.models.adaptations import CALLS_AS_TEXT
from quire.models.route import ASSUMED_WINDOW
from quire.models.text_calls.model import READS_CALLS_NOTICE
from quire.session.opening import open_session
from quire.settings.paths import Paths
from quire.settings.schema import Target

StepState = Literal["works", "limited", "fails", "skipped"]

_WORDS = {"first.txt": "marigold", "second.txt": "cobalt", "third.txt": "walnut"}
_MAX_CALLS = 6
_MAX_OUTPUT = 4_096
_MIN_CACHED_SHARE = 0.5

_Feature = Literal["tool_parser", "template", "cache", "vision", "window"]

_GOALS: dict[_Feature, str] = {
    "tool_parser": "For native tool calls",
    "template": "For a chat template that shows tools, calls and results",
    "cache": "For a prefix cache that is used and reported",
    "vision": "For images",
    "window": "For a window of 32,768 tokens or more",
}
_GENERIC_ADVICE: dict[_Feature, str] = {
    "tool_parser": "use a model that is trained for them, and turn on its server's parser",
    "template": "give the server such a template, or use a model that has one",
    "cache": "look for such an option of the server. Some keep a cache and do not report it",
    "vision": "use a model that can see, or set capabilities.vision to false",
    "window": "load the model with one, and raise capabilities.contextWindow if it is set",
}
_SERVER_FLAGS: dict[str, dict[_Feature, str]] = {
    "llamacpp": {
        "tool_parser": "--jinja, and a model that is trained for them",
        "template": "--chat-template-file FILE, if there is one for this model",
        "cache": "--cache-prompt, and --swa-full if the model has a sliding window",
        "vision": "--mmproj FILE",
        "window": "--ctx-size 32768 for each of its --parallel slots",
    },
    "vllm": {
        "tool_parser": "--enable-auto-tool-choice --tool-call-parser NAME",
        "template": "--chat-template FILE",
        "cache": "--enable-prefix-caching --enable-prompt-tokens-details",
        "vision": "--limit-mm-per-prompt '{\"image\": 8}'",
        "window": "--max-model-len 32768",
    },
    "sglang": {
        "tool_parser": "--tool-call-parser NAME",
        "template": "--chat-template FILE",
        "cache": "--enable-cache-report",
        "vision": "--enable-multimodal",
        "window": "--context-length 32768",
    },
}


class TargetCheckStep(Record, frozen=True, omit_defaults=False):
    """The result of one step of the check."""

    name: str
    state: StepState
    detail: str = ""


class TargetReport(Record, frozen=True):
    """The result of checking a target. The token counts cover every request but the first."""

    target: str
    model: str
    window: int
    steps: list[TargetCheckStep]
    adaptations: list[str]
    prompt_tokens: int
    cached_tokens: int
    advice: list[str]

    @property
    def passed(self) -> bool:
        return all(step.state != "fails" for step in self.steps)

    @property
    def rows(self) -> list[list[str]]:
        """The findings for people, as a name, a state and the details."""
        share = f"{self.cached_tokens / max(1, self.prompt_tokens):.0%}"
        counts = f"{self.cached_tokens:,} of {self.prompt_tokens:,} tokens after the first request"
        cache = [share, counts] if self.prompt_tokens else ["unknown", "No tokens were counted."]
        return [
            *([step.name, step.state, step.detail] for step in self.steps),
            ["The cache", *cache],
        ]

    @property
    def notes(self) -> list[str]:
        return [*(self.adaptations or ["Quire adapted nothing."]), *self.advice]


async def check_target(
    target: Target,
    model: str | None,
    api_key: str | None,
    on_step: Callable[[str], object],
    emit: Listener,
) -> TargetReport:
    """Run the check in a temporary folder, and relearn the server's adaptations.

    `on_step` is told the name of each step as it starts, and `emit` gets warnings and progress.
    None of the user's files is changed.
    """
    forget_adaptations(Paths.from_environment(), target)
    checker = _TargetChecker(emit)
    with tempfile.TemporaryDirectory(prefix="quire-check-") as folder:
        for name, word in _WORDS.items():
            Path(folder, name).write_text(f"The word is {word}.\n")
        Path(folder, "picture.png").write_bytes(_red_square_png())
        async with open_session(
            folder,
            target=target.id,
            model=model,
            api_key=api_key,
            autonomy="read-only",
            context_files=False,
            find_skills=False,
            on_event=checker.listen,
        ) as session:
            await session.configure({"guardrails.turnToolCallBudget": _MAX_CALLS})
            return checker.report(session, await checker.run_steps(session, on_step))


class _TargetChecker:
    """Runs the steps in one session, and collects its replies and adaptations."""

    def __init__(self, emit: Listener) -> None:
        self._emit = emit
        self._replies: list[AssistantMessage] = []
        self._adaptations: list[str] = []

    def listen(self, event: Event) -> None:
        match event:
            case MessageAdded(message=AssistantMessage() as reply):
                self._replies.append(reply)
            case Notice(topic="adaptation"):
                self._adaptations.append(event.text)
            case Notice() | Progress():
                self._emit(event)

    async def run_steps(
        self, session: Session, on_step: Callable[[str], object]
    ) -> list[TargetCheckStep]:
        checks = {
            "A call": self._check_one_call,
            "Two calls at once": self._check_two_calls,
            "A second turn": self._check_second_turn,
            "A summary": self._check_summary,
            "An image": self._check_image,
        }
        steps: list[TargetCheckStep] = []
        for name, check in checks.items():
            if steps and not self._replies:
                steps.append(TargetCheckStep(name, "skipped", "The model has not answered."))
                continue
            on_step(name)
            try:
                state, detail = await check(session)
                steps.append(TargetCheckStep(name, state, detail))
            except ModelError as error:
                steps.append(TargetCheckStep(name, "fails", str(error)))
        return steps

    def report(self, session: Session, steps: list[TargetCheckStep]) -> TargetReport:
        info = session.model
        later = sum((reply.usage for reply in self._replies[1:] if reply.usage), Usage())
        adapted = " ".join(self._adaptations)
        has_answered = bool(self._replies)
        as_text = next((each for each in self._adaptations if str(CALLS_AS_TEXT) in each), "")
        never_calls = has_answered and steps[0].state == "fails"
        missing: dict[_Feature, bool] = {
            "tool_parser": READS_CALLS_NOTICE in adapted
            or REFUSED_NOTICE in as_text
            or never_calls,
            "template": bool(as_text) and REFUSED_NOTICE not in as_text,
            "cache": has_answered and later.cache_read < _MIN_CACHED_SHARE * max(1, later.prompt),
            "vision": steps[-1].state == "fails",
            "window": info.window < ASSUMED_WINDOW,
        }
        advice = [
            _advise(feature, info.runtime) for feature, is_missing in missing.items() if is_missing
        ]
        return TargetReport(
            target=info.target,
            model=info.name,
            window=info.window,
            steps=steps,
            adaptations=self._adaptations,
            prompt_tokens=later.prompt,
            cached_tokens=later.cache_read,
            advice=advice,
        )

    async def _run_turn(self, session: Session, prompt: str, *files: str) -> tuple[str, int]:
        """Run a turn, and return its answer and the largest number of calls in one reply."""
        start = len(self._replies)
        outcome = await session.run(prompt, files)
        if outcome.status == "failed":
            raise ModelError(outcome.reason or "The turn failed.")
        return outcome.text, max((len(r.calls) for r in self._replies[start:]), default=0)

    async def _check_one_call(self, session: Session) -> tuple[StepState, str]:
        answer, calls = await self._run_turn(session, "Read first.txt and tell me the word in it.")
        if not calls:
            return "fails", f"The model made no call. {_quote(answer)}"
        return _grade(answer, _WORDS["first.txt"])

    async def _check_two_calls(self, session: Session) -> tuple[StepState, str]:
        prompt = "Read second.txt and third.txt, with two calls in one reply. Tell me both words."
        answer, calls = await self._run_turn(session, prompt)
        if not calls:
            return "fails", f"The model made no call. {_quote(answer)}"
        if calls == 1:
            return "limited", "The model makes one call a reply, which is only slower."
        return _grade(answer, _WORDS["second.txt"], _WORDS["third.txt"])

    async def _check_second_turn(self, session: Session) -> tuple[StepState, str]:
        answer, _ = await self._run_turn(session, "Call no tool. Which word was in first.txt?")
        return _grade(answer, _WORDS["first.txt"])

    async def _check_summary(self, session: Session) -> tuple[StepState, str]:
        """Send a summary request directly, since so short a session has nothing to compact."""
        services = session.services
        view = services.journal.view
        model = services.config.model
        max_output = min(model.info.max_output, model.info.window // 6, _MAX_OUTPUT)
        messages = [*view.messages, INSTRUCTION]
        request = Request(view.prompt, messages, max_output, services.paths.blobs, may_call=False)
        reply = await reply_with_retries(model, request, services.settings.retry, ignore)
        self._replies.append(reply)
        fault = summary_fault(reply)
        return ("fails", f"It cannot be used, because {fault}.") if fault else ("works", "")

    async def _check_image(self, session: Session) -> tuple[StepState, str]:
        if not session.model.vision:
            return "skipped", "The model is not known to see. If it can, set capabilities.vision."
        adapted = len(self._adaptations)
        answer, _ = await self._run_turn(session, "What colour is this picture?", "picture.png")
        if any("image" in each for each in self._adaptations[adapted:]):
            return "fails", "The server refused it."
        return _grade(answer, "red")


def _grade(answer: str, *words: str) -> tuple[StepState, str]:
    """Grade an answer by whether it has all of these words."""
    if all(word in answer.lower() for word in words):
        return "works", ""
    return "limited", f"The server took it, but the answer is wrong. {_quote(answer)}"


def _quote(answer: str) -> str:
    return f'It said: "{one_line(answer, 80)}"'


def _red_square_png(side: int = 64) -> bytes:
    header = struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0)
    pixels = zlib.compress((b"\0" + b"\xff\0\0" * side) * side)
    chunks = (b"IHDR" + header, b"IDAT" + pixels, b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def _advise(feature: _Feature, runtime: str | None) -> str:
    """Say how to get a missing feature, by its flags if this runtime's are known."""
    flags = _SERVER_FLAGS.get(runtime or "")
    action = f"start the server with {flags[feature]}" if flags else _GENERIC_ADVICE[feature]
    return f"{_GOALS[feature]}, {action}."
