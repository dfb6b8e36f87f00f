"""A short real session against a target, to find what works and what its server lacks."""

import struct
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from quire.admin.server_flags import Lack, remedy_for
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
from quire.models.adapt.adaptations import CALLS_AS_TEXT
from quire.models.adapt.model import REFUSED
from quire.models.adapt.saved import forget_adaptations
from quire.models.route import ASSUMED_WINDOW
from quire.models.text_calls.model import READS_CALLS
from quire.session.opening import open_session
from quire.settings.paths import Paths
from quire.settings.schema import Target

State = Literal["works", "limited", "fails", "skipped"]

_WORDS = {"first.txt": "marigold", "second.txt": "cobalt", "third.txt": "walnut"}
_MOST_CALLS = 6
_MOST_OUTPUT = 4_096
_WARM = 0.5


class TargetCheckStep(Record, frozen=True, omit_defaults=False):
    name: str
    state: State
    detail: str = ""


class TargetReport(Record, frozen=True):
    """The cache's figures are over every request but the first."""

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
    doing: Callable[[str], object],
    emit: Listener,
) -> TargetReport:
    """Play the session in a temporary folder, and learn the server anew. It changes no file.

    `doing` is told the name of each step as it starts, and `emit` gets warnings and progress.
    """
    forget_adaptations(Paths.from_environment(), target)
    trial = _Trial(emit)
    with tempfile.TemporaryDirectory(prefix="quire-check-") as folder:
        for name, word in _WORDS.items():
            Path(folder, name).write_text(f"The word is {word}.\n")
        Path(folder, "picture.png").write_bytes(_red_square())
        async with open_session(
            folder,
            target=target.id,
            model=model,
            api_key=api_key,
            autonomy="read-only",
            context_files=False,
            find_skills=False,
            on_event=trial.listen,
        ) as session:
            await session.configure({"guardrails.turnToolCallBudget": _MOST_CALLS})
            return trial.report(session, await trial.play(session, doing))


class _Trial:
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

    async def play(self, session: Session, doing: Callable[[str], object]) -> list[TargetCheckStep]:
        trials = {
            "A call": self._one_call,
            "Two calls at once": self._two_calls,
            "A second turn": self._second_turn,
            "A summary": self._summary,
            "An image": self._image,
        }
        steps: list[TargetCheckStep] = []
        for name, trial in trials.items():
            if steps and not self._replies:
                steps.append(TargetCheckStep(name, "skipped", "The model has not answered."))
                continue
            doing(name)
            try:
                steps.append(TargetCheckStep(name, *await trial(session)))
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
        lacks: dict[Lack, bool] = {
            "tool_parser": READS_CALLS in adapted or REFUSED in as_text or never_calls,
            "template": bool(as_text) and REFUSED not in as_text,
            "cache": has_answered and later.cache_read < _WARM * max(1, later.prompt),
            "vision": steps[-1].state == "fails",
            "window": info.window < ASSUMED_WINDOW,
        }
        advice = [remedy_for(lack, info.runtime) for lack, holds in lacks.items() if holds]
        return TargetReport(
            *(info.target, info.name, info.window, steps, self._adaptations),
            *(later.prompt, later.cache_read, advice),
        )

    async def _turn(self, session: Session, prompt: str, *files: str) -> tuple[str, int]:
        """Return the answer, and the most calls that one reply made."""
        start = len(self._replies)
        outcome = await session.run(prompt, files)
        if outcome.status == "failed":
            raise ModelError(outcome.reason or "The turn failed.")
        return outcome.text, max((len(r.calls) for r in self._replies[start:]), default=0)

    async def _one_call(self, session: Session) -> tuple[State, str]:
        answer, calls = await self._turn(session, "Read first.txt and tell me the word in it.")
        if not calls:
            return "fails", f"The model made no call. {_quoted(answer)}"
        return _judged(answer, _WORDS["first.txt"])

    async def _two_calls(self, session: Session) -> tuple[State, str]:
        prompt = "Read second.txt and third.txt, with two calls in one reply. Tell me both words."
        answer, calls = await self._turn(session, prompt)
        if not calls:
            return "fails", f"The model made no call. {_quoted(answer)}"
        if calls == 1:
            return "limited", "The model makes one call a reply, which is only slower."
        return _judged(answer, _WORDS["second.txt"], _WORDS["third.txt"])

    async def _second_turn(self, session: Session) -> tuple[State, str]:
        answer, _ = await self._turn(session, "Call no tool. Which word was in first.txt?")
        return _judged(answer, _WORDS["first.txt"])

    async def _summary(self, session: Session) -> tuple[State, str]:
        """Make a summary's request, since so short a session has nothing to cut."""
        services = session.services
        view, model = services.journal.view, services.config.model
        most = min(model.info.max_output, model.info.window // 6, _MOST_OUTPUT)
        messages = [*view.messages, INSTRUCTION]
        request = Request(view.prompt, messages, most, services.paths.blobs, may_call=False)
        reply = await reply_with_retries(model, request, services.settings.retry, ignore)
        self._replies.append(reply)
        fault = summary_fault(reply)
        return ("fails", f"It cannot be used, because {fault}.") if fault else ("works", "")

    async def _image(self, session: Session) -> tuple[State, str]:
        if not session.model.vision:
            return "skipped", "The model is not known to see. If it can, set capabilities.vision."
        adapted = len(self._adaptations)
        answer, _ = await self._turn(session, "What colour is this picture?", "picture.png")
        if any("image" in each for each in self._adaptations[adapted:]):
            return "fails", "The server refused it."
        return _judged(answer, "red")


def _judged(answer: str, *words: str) -> tuple[State, str]:
    if all(word in answer.lower() for word in words):
        return "works", ""
    return "limited", f"The server took it, but the answer is wrong. {_quoted(answer)}"


def _quoted(answer: str) -> str:
    return f'It said: "{one_line(answer, 80)}"'


def _red_square(side: int = 64) -> bytes:
    """Return a PNG file."""
    header = struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0)
    pixels = zlib.compress((b"\0" + b"\xff\0\0" * side) * side)
    chunks = (b"IHDR" + header, b"IDAT" + pixels, b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
