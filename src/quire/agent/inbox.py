"""The inbox, which holds what reaches a session from outside while it works."""

import asyncio
from collections import deque
from collections.abc import Sequence

from quire.core.commands import Answer, Respond
from quire.core.events import ApprovalRequested, Listener, Question, QuestionsAsked
from quire.core.messages import UserMessage, note
from quire.core.records import new_id


class Inbox:
    """Messages that wait for the next step, and requests that wait for the user."""

    def __init__(self, emit: Listener, *, attended: bool) -> None:
        self.messages: deque[UserMessage] = deque()
        self._emit = emit
        self.attended = attended
        self._waiting: dict[str, asyncio.Future[Answer | Respond]] = {}

    def post(self, news: str) -> None:
        self.messages.append(note(news))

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
