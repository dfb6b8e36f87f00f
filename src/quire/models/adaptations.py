"""The ways in which a request can be changed for a server that would not take it as it is."""

from collections.abc import Iterable
from typing import Literal

from quire.core.records import Record

Kind = Literal[
    "without_field",
    "without_effort",
    "output_cap",
    "short_ids",
    "reply_after_results",
    "one_call",
    "calls_without_text",
    "no_reasoning",
    "no_system_role",
    "calls_as_text",
    "without_images",
    "without_text",
]


class Adaptation(Record, frozen=True):
    """One change to requests. The `subject` is a field, an effort, a number or a digest."""

    kind: Kind
    subject: str = ""

    def __post_init__(self) -> None:
        if self.kind == "output_cap" and not self.subject.isdecimal():
            raise ValueError("An output cap is a number.")

    def __str__(self) -> str:
        if (self.kind, self.subject) == ("without_field", "max_completion_tokens"):
            return "sends no output cap"
        if (self.kind, self.subject) == ("without_field", "max_tokens"):
            return "sends `max_completion_tokens` in place of `max_tokens`"
        return _DESCRIPTIONS[self.kind].format(self.subject)


Adaptations = frozenset[Adaptation]

CALLS_AS_TEXT = Adaptation("calls_as_text")

_DESCRIPTIONS: dict[Kind, str] = {
    "without_field": "leaves out `{}`",
    "without_effort": "leaves out the reasoning efforts that it does not take",
    "output_cap": "asks for at most {} tokens a reply",
    "short_ids": "shortens the ids of calls",
    "reply_after_results": "puts a reply between a result and a user turn",
    "one_call": "sends one call a message",
    "calls_without_text": "leaves out the words beside a call",
    "no_reasoning": "does not send reasoning back",
    "no_system_role": "puts the system text in the first user turn",
    "calls_as_text": "gives tools, calls and results as text",
    "without_images": "sends a note in place of an image",
    "without_text": "sends a note in place of the text that was refused",
}


def subjects_of(adaptations: Adaptations, kind: Kind) -> frozenset[str]:
    return frozenset(each.subject for each in adaptations if each.kind == kind)


def describe(adaptations: Iterable[Adaptation]) -> list[str]:
    """Return a clause for each change, with Quire as its subject."""
    return sorted(set(map(str, adaptations)))
