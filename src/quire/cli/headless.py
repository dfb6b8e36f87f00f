"""A headless run: one turn with nobody to ask, with its signals, steering and exit status."""

import asyncio
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quire.agent.session import Session
from quire.cli.output import show
from quire.cli.progress import ProgressReport
from quire.core.commands import Steer
from quire.core.events import Event, Outcome, TurnEnded, TurnStarted
from quire.core.text import MB
from quire.extensions.skills_plugin import SkillsPlugin
from quire.session.opening import open_session

if TYPE_CHECKING:
    from quire.cli.json_events import JsonEvents

_POLL_SECONDS = 0.05
_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


async def run_headless(
    text: str,
    files: Sequence[Path],
    options: Mapping[str, Any],
    json_events: str | None,
    steer_channel: Path | None,
) -> int:
    """Run the task and return the exit status."""
    signals = SignalHandler()
    progress = ProgressReport(live=sys.stderr.isatty(), holds_verdict=True)
    stream = _open_json_stream(json_events) if json_events else None

    def report(event: Event) -> None:
        try:
            if isinstance(event, TurnStarted):  # by now the command is known to be valid
                progress.show_header(session)
                if stream:
                    stream.start(session)
            progress(event)
            if stream:
                stream(event)
            if stream and isinstance(event, TurnEnded):
                stream.close(event.outcome, signals.exit_status(event.outcome))
        except OSError:  # the reader or the terminal has gone
            signals.stop_on_closed_output()

    try:
        with ExitStack() as stack:
            channel = steer_channel and stack.enter_context(closing(SteerChannel(steer_channel)))
            async with open_session(on_event=report, **options) as session:
                if channel:
                    channel.follow(session)
                task = session.services.plugin(SkillsPlugin).expand(text) or text
                outcome = await session.run(task, files)
    except asyncio.CancelledError:
        return signals.exit_status(None)
    if outcome.text and not stream:
        show(outcome.text.strip())
    progress.show_verdict()
    return signals.exit_status(outcome)


def _open_json_stream(which: str) -> "JsonEvents":
    from quire.cli.json_events import JsonEvents

    return JsonEvents(terminal=which == "terminal")


class SignalHandler:
    """Cancels the current task on a signal, and remembers which signal it was."""

    def __init__(self) -> None:
        self._task = asyncio.current_task()
        self._signal: int | None = None
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, self._stop, number)

    def stop_on_closed_output(self) -> None:
        """Stop as for SIGPIPE, and discard whatever is still printed."""
        with Path(os.devnull).open("w") as devnull:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(devnull.fileno(), stream.fileno())
        self._stop(signal.SIGPIPE)

    @property
    def signal_status(self) -> int | None:
        """The exit status for the signal, if one came."""
        return self._signal and 128 + self._signal

    def exit_status(self, outcome: Outcome | None) -> int:
        """Return the exit status: a signal's, or else 0 only if the turn completed."""
        return self.signal_status or int(not (outcome and outcome.status == "completed"))

    def _stop(self, number: int) -> None:
        if self._signal is None and self._task:
            self._signal = number
            self._task.cancel()


class SteerChannel:
    """Steers a headless run with the lines that another process writes.

    It reads a named pipe, or a file from its present end, without blocking.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._partial_line = b""
        self._timer: asyncio.TimerHandle | None = None
        if path.is_file():
            os.lseek(self._descriptor, 0, os.SEEK_END)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        os.close(self._descriptor)

    def follow(self, session: Session) -> None:
        """Send each new line to the session, and keep polling until `close`."""
        with suppress(BlockingIOError):
            self._partial_line += os.read(self._descriptor, MB)
        *lines, self._partial_line = self._partial_line.split(b"\n")
        for line in lines:
            if text := line.decode("utf-8-sig", errors="replace").strip():
                session.send(Steer(text))
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_POLL_SECONDS, self.follow, session)
