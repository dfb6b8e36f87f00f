"""A job that has a terminal: typing into it, and reading its replies."""

import asyncio
import re
from collections import deque

from msgspec.structs import replace

from quire.agent.services import SessionServices
from quire.core.effects import Effect, Runs, UsesSession
from quire.core.errors import ToolError
from quire.core.process import Launch, Runner
from quire.core.text import KB, format_count
from quire.core.tool import ToolContext, ToolResult
from quire.tools.common.running import showing_output
from quire.workspace.capture import OutputCapture
from quire.workspace.jobs import Job
from quire.workspace.pseudo_terminal import PseudoTerminal

REPLY_MS = 10_000

_INTERRUPT = "\x03"
_KEYS = {"^C": _INTERRUPT, "^D": "\x04", _INTERRUPT: _INTERRUPT, "\x04": "\x04"}
# With these, the line that runs would not be the one that was judged.
_EDITING = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]|\\\n\Z")
_CONTEXT = 32 * KB  # which holds any private key


class InteractiveJob(Job):
    """A job whose program is driven a line at a time. Its end is never a check."""

    def __init__(self, services: SessionServices, run: Runs) -> None:
        super().__init__(services.jobs.next_id(), run.command)
        self._services = services
        self._run = run
        self._sandbox = services.settings.sandbox
        self._span = services.tool_env.span
        self._terminal: PseudoTerminal | None = None
        self._unread = OutputCapture()
        self._read = ""
        """The end of what earlier replies held."""

    async def run(self, launch: Launch, runner: Runner) -> int:
        self._terminal = PseudoTerminal(self._receive)
        try:
            return await super().run(self._terminal.attach(launch), runner)
        finally:
            self._terminal.close()

    def effect_of(self, text: str) -> Effect:
        """Return the effect of typing a text: that of the job's command, given this input."""
        if self.has_ended:
            raise ToolError(f"Job {self.summary} has ended. Start it again.")
        if (typed := "".join(_keystrokes(text))) == _INTERRUPT:
            return UsesSession()
        if self._services.settings.sandbox != self._sandbox:
            raise ToolError(f"The sandbox has changed since {self.id} began. Start it again.")
        return replace(self._run, typed=typed)

    async def send(self, session: ToolContext, text: str, timeout_ms: int | None) -> ToolResult:
        """Type a text, so that what it changes belongs to the running call, and get the reply."""
        if any(isinstance(effect, Runs) for effect in session.effects):
            self._services.tool_env.span.take_over(self._span)
        return await self.reply(session, timeout_ms, deque(_keystrokes(text)))

    async def reply(
        self, session: ToolContext, timeout_ms: int | None = None, lines: deque[str] | None = None
    ) -> ToolResult:
        """Type any `lines`, and return what is new once the program waits, ends or time is up."""
        services = self._services
        typing = asyncio.create_task(self._type(lines or deque()))
        try:
            with showing_output(lambda: self.output, session.show):
                seconds = (timeout_ms or REPLY_MS) / 1000
                await services.jobs.wait(self, seconds, typing, services.inbox.wait_for_steering())
        finally:
            typing.cancel()
        state = "is busy. Use wait for more, or send ^C"
        if typing.done() and not typing.cancelled():
            typing.result()
            state = "waits for input"
        notes = [f"[job {self.summary}]" if self.has_ended else f"[job {self.id} {state}]"]
        notes += [f"[not typed: the last {format_count(len(lines), 'line')}]"] if lines else []
        text = "\n".join(filter(None, [self._take_unread(), *notes]))
        return ToolResult(text, is_error=self.has_failed, details={"exitCode": self.status})

    async def _type(self, lines: deque[str]) -> None:
        """Type each line at a prompt, or else the program that the one before starts may eat it."""
        if not self._terminal:  # none could be opened, so the job is about to end
            await asyncio.wait([self.task])
            return
        if not lines:
            await self._terminal.wait_for_prompt()
        while lines:
            await self._terminal.type(lines.popleft())
            await self._terminal.wait_for_prompt()

    def _receive(self, chunk: bytes) -> None:
        self.output(chunk)
        self._unread(chunk)

    def _take_unread(self) -> str:
        """Return the new output from the start of its first line. A secret may begin earlier."""
        if not self._unread.size:
            return ""
        whole = self._read + self._unread.text
        known = self._read.count("\n")
        self._read = whole[-_CONTEXT:]
        self._unread = OutputCapture()
        return self._services.redact_afresh(whole).split("\n", known)[-1].rstrip()


def _keystrokes(text: str) -> list[str]:
    """Return one control key, or the lines of a text, each with its Enter."""
    if key := _KEYS.get(text.strip().upper()):
        return [key]
    lines = re.sub(r"\r\n?", "\n", text).expandtabs(4).removesuffix("\n") + "\n"
    if _EDITING.search(lines):
        raise ToolError(
            "Nothing was typed. Send whole lines of plain text, with no backslash at the very end, "
            "or ^C or ^D alone."
        )
    return re.findall(r".*\n", lines)
