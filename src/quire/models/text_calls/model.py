"""The wrapper that keeps markup off the screen and turns it into calls."""

from collections.abc import Callable

from quire.core.events import Delta, Listener, Notice, Retracted, TextDelta
from quire.core.messages import AssistantMessage
from quire.core.model import Model, ModelInfo, Prompt, Request
from quire.models.text_calls.scanner import MarkdownScanner, known_tools

READS_CALLS_NOTICE = "reads calls from the text"


class TextCallModel:
    """A `Model` wrapper that turns the calls that a model wrote as text into real calls."""

    def __init__(self, inner: Model, notify: Listener) -> None:
        self._inner = inner
        self._notify = notify
        self._has_notified = False

    @property
    def info(self) -> ModelInfo:
        return self._inner.info

    async def reply(self, request: Request, emit: Callable[[Delta], None]) -> AssistantMessage:
        if not (request.may_call and request.prompt.tools):
            return await self._inner.reply(request, emit)
        stream = _TextFilter(request.prompt, emit)
        reply = await self._inner.reply(request, stream.relay)
        text = stream.finish()
        if reply.stop in ("stop", "length") and (stream.is_holding or not reply.text):
            from quire.models.text_calls.reading import extract_calls

            reply, text = extract_calls(reply, text, request)
            if reply.calls and not self._has_notified:
                self._has_notified = True
                message = (
                    f"`{self.info.target}` sent a call as text, so Quire {READS_CALLS_NOTICE}."
                )
                self._notify(Notice("info", message, "adaptation"))
        stream.show_rest_of(text)
        return reply


class _TextFilter:
    """Filter that forwards text up to where a call may begin, the same for any chunking."""

    def __init__(self, prompt: Prompt, emit: Callable[[Delta], None]) -> None:
        self._prompt = prompt
        self._emit = emit
        self._restart()

    def relay(self, delta: Delta) -> None:
        if isinstance(delta, TextDelta):
            self._pieces.append(delta.text)
            self._forward(delta.text, is_last=False)
            return
        if isinstance(delta, Retracted):
            self._restart()
        self._emit(delta)

    def finish(self) -> str:
        """Return all the text that came."""
        self._forward("", is_last=True)
        return "".join(self._pieces)

    def show_rest_of(self, text: str) -> None:
        if rest := text[self._shown :]:
            self._emit(TextDelta(rest))

    def _restart(self) -> None:
        self._scanner: MarkdownScanner | None = None
        self.is_holding = False
        self._pieces: list[str] = []
        self._pending = ""
        self._shown = 0

    def _forward(self, piece: str, *, is_last: bool) -> None:
        if self.is_holding or not (text := self._pending + piece):
            return
        self._scanner = self._scanner or MarkdownScanner(known_tools(self._prompt))
        end, self.is_holding = self._scanner.scan(text, 0, is_whole=is_last)
        self._pending = text[end:]
        if end:
            self._shown += end
            self._emit(TextDelta(text[:end]))
