"""Writing the body of a request."""

from quire.core.messages import AssistantMessage, Thinking
from quire.core.model import Request, ToolSpec
from quire.core.records import Record
from quire.models.adapt.tuning import Tuning
from quire.models.anthropic.breakpoints import breakpoints
from quire.models.anthropic.options import ModelTraits, sampling_options, thinking_options
from quire.models.anthropic.reply import NAME
from quire.models.anthropic.transcript import RequestBlocks, cached
from quire.models.chat.wire import Json
from quire.models.route import Route


class EncodedRequest(Record, frozen=True):
    """A body, with the digests of the whole conversation and of each cached prefix."""

    body: Json
    digest: bytes
    prefixes: frozenset[bytes]


class MessagesRequestWriter:
    """Encodes requests for one route, and remembers what its server has cached and refused."""

    def __init__(self, route: Route) -> None:
        self._route, self._traits = route, ModelTraits.of(route)
        self._cached: frozenset[bytes] = frozenset()
        self._refused: set[str] = set()

    def options(self, request: Request, tuning: Tuning) -> Json:
        return self._options(request, tuning, self._conversation(request)[0])

    def write(self, request: Request, tuning: Tuning) -> EncodedRequest:
        thinking, transcript = self._conversation(request)
        marks = breakpoints(transcript.pieces, self._cached)
        body: Json = {
            "model": self._route.info.name,
            "stream": True,
            "max_tokens": request.max_tokens,
            **self._options(request, tuning, thinking),
            "messages": transcript.messages(marks),
        }
        if request.prompt.system.strip():  # its breakpoint covers the tools too
            body["system"] = [cached({"type": "text", "text": request.prompt.system})]
        if request.prompt.tools:
            body["tools"] = list(map(self._tool, request.prompt.tools))
        prefixes = frozenset(transcript.pieces[at].digest for at in marks)
        return EncodedRequest(body, transcript.digest, prefixes)

    def accepted(self, written: EncodedRequest) -> None:
        self._cached = written.prefixes

    def withdraw_thinking(self, request: Request) -> bool:
        """Never again send the thinking in this request. Tell whether that changes anything."""
        blocks = (block for message in request.messages for block in message.content)
        opaque = (block.opaque or {} for block in blocks if isinstance(block, Thinking))
        fresh = {each["signature"] for each in opaque if "signature" in each} - self._refused
        self._refused |= fresh
        return bool(fresh)

    def _options(self, request: Request, tuning: Tuning, thinking: Json) -> Json:
        options = thinking | sampling_options(self._route, self._traits, thinks=bool(thinking))
        if not (thinking or self._traits.claude or self._route.thinking == "default"):
            options["thinking"] = {"type": "disabled"}  # such a model may think unless told not to
        if request.prompt.tools and not request.may_call:
            options["tool_choice"] = {"type": "none"}
        if request.schema:
            form = {"type": "json_schema", "schema": request.schema}
            options.setdefault("output_config", {})["format"] = form
        return tuning.allowed(options)

    def _conversation(self, request: Request) -> tuple[Json, RequestBlocks]:
        traits, vision = self._traits, self._route.info.vision
        thinking = thinking_options(self._route, traits, request.max_tokens)
        if thinking or not traits.claude:
            transcript = RequestBlocks(request, vision, self._replays)
            # On a budget, Claude cannot start to think in the middle of a tool loop.
            if traits.adaptive or not traits.claude or not transcript.loop_lacks_thinking:
                return thinking, transcript
        return {}, RequestBlocks(request, vision, lambda *_: False)

    def _replays(self, reply: AssistantMessage, opaque: Json, digest: bytes) -> bool:
        return (
            (reply.wire, reply.model) == (NAME, self._route.info.name)
            and reply.stop in ("stop", "toolUse")  # any other has lost some of its blocks
            and opaque["signature"] not in self._refused
            and (not self._traits.bound or opaque.get("after") == digest.hex())
        )

    def _tool(self, tool: ToolSpec) -> Json:
        written: Json = {
            "name": tool.name,
            "description": tool.description,
            "input_schema": tool.parameters,
        }
        if self._route.runtime.is_cloud or self._traits.modern:
            # Otherwise a long argument is held back until it is whole, which looks like a stall.
            written["eager_input_streaming"] = True
        return written
