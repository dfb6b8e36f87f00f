"""One turn with nobody to ask: signals, steering, reporting and the exit status."""

import asyncio
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quire.cli.output import show
from quire.cli.progress import ProgressReport
from quire.cli.steer_channel import SteerChannel
from quire.core.events import Event, Outcome, TurnEnded, TurnStarted
from quire.extensions.skills_plugin import SkillsPlugin
from quire.session.opening import open_session

if TYPE_CHECKING:
    from quire.cli.json_events import JsonEvents

_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


async def run_headless(
    text: str,
    files: Sequence[Path],
    options: Mapping[str, Any],
    json_events: str | None,
    steer_channel: Path | None,
) -> int:
    """Run the task and return the exit status."""
    stopper = SignalHandler()
    progress = ProgressReport(live=sys.stderr.isatty(), holds_verdict=True)
    stream = _json_stream(json_events) if json_events else None

    def report(event: Event) -> None:
        try:
            if isinstance(event, TurnStarted):  # by now the command is known to be sound
                progress.opened(session)
                if stream:
                    stream.opened(session)
            progress(event)
            if stream:
                stream(event)
            if stream and isinstance(event, TurnEnded):
                stream.close(event.outcome, stopper.status(event.outcome))
        except OSError:  # the reader or the terminal has gone
            stopper.lose_output()

    try:
        with ExitStack() as stack:
            channel = steer_channel and stack.enter_context(closing(SteerChannel(steer_channel)))
            async with open_session(on_event=report, **options) as session:
                if channel:
                    channel.follow(session)
                outcome = await session.run(
                    session.services.plugin(SkillsPlugin).expanded(text) or text, files
                )
    except asyncio.CancelledError:
        return stopper.status(None)
    if outcome.text and not stream:
        show(outcome.text.strip())
    progress.give_verdict()
    return stopper.status(outcome)


def _json_stream(which: str) -> "JsonEvents":
    from quire.cli.json_events import JsonEvents

    return JsonEvents(terminal=which == "terminal")


class SignalHandler:
    """Cancels the run on a signal, and remembers which."""

    def __init__(self) -> None:
        self._task = asyncio.current_task()
        self._signal: int | None = None
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, self._stop, number)

    def lose_output(self) -> None:
        with Path(os.devnull).open("w") as nowhere:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(nowhere.fileno(), stream.fileno())
        self._stop(signal.SIGPIPE)

    @property
    def signalled(self) -> int | None:
        """The exit status for the signal, if one came."""
        return self._signal and 128 + self._signal

    def status(self, outcome: Outcome | None) -> int:
        return self.signalled or int(not (outcome and outcome.status == "completed"))

    def _stop(self, number: int) -> None:
        if self._signal is None and self._task:
            self._signal = number
            self._task.cancel()
