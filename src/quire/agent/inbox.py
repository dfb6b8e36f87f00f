"""The inbox, which holds what reaches a session from outside while it works."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

from quire.core.commands import Answer, Respond
from quire.core.events import ApprovalRequested, Listener, Question, QuestionsAsked
from quire.core.messages import UserMessage, note
from quire.core.process import ignore
from quire.core.records import new_id


class Inbox:
    """Messages that wait for the next step, and requests that wait for the user."""

    def __init__(self, emit: Listener, *, attended: bool) -> None:
        self.messages: deque[UserMessage] = deque()
        self._emit = emit
        self.attended = attended
        self._waiting: dict[str, asyncio.Future[Answer | Respond]] = {}
        self.on_waking_news: Callable[[], object] = ignore
        self._waking: deque[UserMessage] = deque()
        self._steered = asyncio.Event()

    def post(self, news: str, wakes: bool = False) -> None:
        """Leave a note for the next step. One that `wakes` is worth a turn of its own."""
        self.messages.append(note(news))
        if wakes:
            self._waking.append(self.messages[-1])
            self.on_waking_news()

    @property
    def has_waking_news(self) -> bool:
        """Whether a note that is worth a turn has had none, and the model has not seen it."""
        while self._waking and self._waking[0] not in self.messages:
            self._waking.popleft()
        return bool(self._waking)

    def take_waking_news(self) -> UserMessage | None:
        """Return the oldest such note. All stay among the messages, but ask for no other turn."""
        news = self._waking[0] if self.has_waking_news else None
        self._waking.clear()
        return news

    def steer(self, message: UserMessage) -> None:
        self.messages.append(message)
        self._steered.set()

    async def wait_for_steering(self) -> None:
        while not self.steering:
            self._steered.clear()
            await self._steered.wait()

    @property
    def steering(self) -> list[str]:
        """The user's words that wait for the model's next step."""
        return [message.text for message in self.messages if message.origin == "steer"]

    def withdraw_steering(self) -> list[str]:
        """Remove and return the user's words that the model has not had yet."""
        steering = self.steering
        self.messages = deque(message for message in self.messages if message.origin != "steer")
        return steering

    async def approval(self, request: ApprovalRequested) -> Answer:
        """Wait for an answer. When nobody is there to give one, refuse at once."""
        if not self.attended:
            return Answer(request.id, False, "Nobody is here to approve it.")
        reply = await self._reply_to(request)
        return reply if isinstance(reply, Answer) else Answer(request.id, False)

    async def answers(self, questions: Sequence[Question]) -> tuple[str, ...]:
        """Wait for an answer to each question. There are none if the user declines."""
        if not self.attended:
            return ()
        reply = await self._reply_to(QuestionsAsked(new_id(), tuple(questions)))
        return reply.answers if isinstance(reply, Respond) else ()

    def is_waiting_for(self, request: str) -> bool:
        return request in self._waiting

    def deliver(self, reply: Answer | Respond) -> None:
        """Give a waiting request its reply. One that comes too late is dropped."""
        if (waiting := self._waiting.get(reply.id)) and not waiting.done():
            waiting.set_result(reply)

    async def _reply_to(self, request: ApprovalRequested | QuestionsAsked) -> Answer | Respond:
        self._waiting[request.id] = asyncio.get_running_loop().create_future()
        try:
            self._emit(request)
            return await self._waiting[request.id]
        finally:
            del self._waiting[request.id]
