"""The commands that a front end sends to a running session. Every command can be serialised."""

from typing import Literal

from quire.core.records import Record

Scope = Literal["once", "session", "always"]


class Steer(Record, frozen=True, tag=True):
    """A message for the model to read before its next step."""

    text: str


class Cancel(Record, frozen=True, tag=True):
    """A request to end the running turn now."""


class Answer(Record, frozen=True, tag=True):
    """The reply to the `ApprovalRequested` with this `id`. The model reads a refusal's reason.

    With a `scope` beyond `once`, the request's `grants` hold for the session or the project.
    """

    id: str
    allow: bool
    reason: str = ""
    scope: Scope = "once"


class Respond(Record, frozen=True, tag=True):
    """The reply to the `QuestionsAsked` with this `id`: a text for each, or none to decline."""

    id: str
    answers: tuple[str, ...] = ()


Command = Steer | Cancel | Answer | Respond
