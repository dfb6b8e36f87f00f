"""The parts of a streamed event that Quire reads."""

from typing import Any

from msgspec import Struct

from quire.core.messages import Usage
from quire.models.chat import chunks

WIRE = "openai-responses"


class ResponsesPart(Struct):
    text: str | None = None
    refusal: str | None = None


class ResponsesItem(Struct):
    """A message, a piece of reasoning or a call."""

    type: str
    id: str | None = None
    status: str | None = None
    content: list[ResponsesPart] | None = None
    phase: str | None = None
    summary: list[dict[str, Any]] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None

    @property
    def text(self) -> str:
        summaries = "\n\n".join(str(part.get("text", "")) for part in self.summary or ())
        return summaries or "".join(part.text or part.refusal or "" for part in self.content or ())


class ResponsesUsage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: chunks.TokenDetails | None = None
    output_tokens_details: chunks.TokenDetails | None = None

    @property
    def usage(self) -> Usage | None:
        counts = chunks.ChatUsage(
            self.input_tokens,
            self.output_tokens,
            prompt_tokens_details=self.input_tokens_details,
            completion_tokens_details=self.output_tokens_details,
        )
        return chunks.usage_of(counts, chunks.Timings())


class Incomplete(Struct):
    reason: str | None = None


class FinishedResponse(Struct):
    output: list[ResponsesItem] | None = None
    usage: ResponsesUsage | None = None
    incomplete_details: Incomplete | None = None


class ResponsesEvent(Struct):
    type: str
    delta: Any = None
    item: ResponsesItem | None = None
    response: FinishedResponse | None = None
