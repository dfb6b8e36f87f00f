"""The terminal's `Screen`: it takes the session's events and draws all that is live."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from quire.chat.controller import ChatController
from quire.chat.ledger_events import events_from_ledger
from quire.chat.registry import Panel, commands, registered
from quire.chat.shell_escape import is_shell_line
from quire.core import events
from quire.core.commands import Cancel
from quire.core.screen import PickerRow, T, View
from quire.core.text import counted, one_line
from quire.storage.spilling import SpillingDict
from quire.tui import asking, panels
from quire.tui.activity import LiveActivity
from quire.tui.controls import Controls
from quire.tui.dialog import Kind
from quire.tui.dialogs import Dialogs
from quire.tui.drawings import verbatim
from quire.tui.ink import line_of, styled
from quire.tui.rows import CallRow
from quire.tui.terminal import Terminal
from quire.tui.transcript import Transcript

LONG_TURN_SECONDS = 10
MOST_REPLAYED = 400
"""Entries of an earlier conversation that are printed again."""

_USER = "the user's command"


class TerminalScreen:
    def __init__(self, terminal: Terminal, root: Path, options: Mapping[str, Any]) -> None:
        self.terminal, self.dialogs = terminal, Dialogs(terminal)
        self.transcript = Transcript(terminal.scrollback, self._why_absent)
        self.activity = LiveActivity()
        self.chat = ChatController(root, options, commands(), self, self._hear)
        self.controls = Controls(self.chat, terminal, self.transcript, self.activity, self.dialogs)
        self.is_ready = False
        self._requests: dict[str, asyncio.Task[None]] = {}
        self._asking = asyncio.Lock()
        terminal.above, terminal.below = self._above, self._below

    def show(self, *views: View) -> None:
        self.transcript.show(views)

    def show_running(self, label: str | None, output: str = "") -> None:
        if label is None:
            self.activity.running.pop(_USER, None)
        else:
            self.activity.running[_USER] = label, output

    async def pick(self, title: str, choices: Sequence[PickerRow[T]], query: str = "") -> T | None:
        chosen: T | None = await self.dialogs.ask("picker", title, choices, query)
        return chosen

    async def answer(self, title: str, options: Sequence[PickerRow[str]]) -> str | None:
        answered: str | None = await self.dialogs.ask("one", title, options, unbidden=True)
        return answered

    async def enter(self, title: str, text: str = "", *, secret: bool = False) -> str | None:
        kind: Kind = "secret" if secret else "line"
        entered: str | None = await self.dialogs.ask(kind, title, (), text)
        return entered

    def compose(self, text: str) -> None:
        self.terminal.composer.put_before([text])

    def keys(self) -> Sequence[tuple[str, str]]:
        keymap = self.controls.keymap
        return [(keymap.label(name), f"{a.does} ({name})") for name, a in keymap.actions.items()]

    def leave(self) -> None:
        self.terminal.close()

    def rewound(self) -> None:
        journal, transcript = self.chat.journal, self.transcript
        transcript.rows, transcript.thoughts = SpillingDict(), SpillingDict()
        transcript.add(partial(panels.start_panel, self.chat))
        ids = journal.ledger.lineage()
        older, newer = ids[:-MOST_REPLAYED], ids[-MOST_REPLAYED:]
        if older:
            more = f"{counted(len(older), 'earlier record')} not shown. /export has them all."
            transcript.add(lambda width: verbatim(more, width, "quiet"))
            unprinted = events_from_ledger(journal.ledger.entries(older))
            self.terminal.spawn(self._index(unprinted, transcript.rows))
        for event in events_from_ledger(journal.ledger.entries(newer)):
            transcript(event)
        self.controls.rebind()
        self.is_ready = True

    async def aclose(self) -> None:
        await self.controls.completer.aclose()
        await self.chat.aclose()
        if self.chat.is_open and self.chat.journal.view.turn:
            again = f"To go on with it: quire --resume {self.chat.session.id}"
            self.transcript.add(lambda width: verbatim(again, width, "quiet"))

    async def keep_drawing(self) -> None:
        """Move the spinner and the clocks, and notice a change of branch."""
        while True:
            await asyncio.sleep(0.1 if self.chat.is_busy else 0.5)
            self.terminal.app.invalidate()

    async def _index(self, older: Iterator[events.Event], rows: SpillingDict[str, CallRow]) -> None:
        """List the calls that are not printed, so that they can be unfolded too."""
        earlier = await asyncio.to_thread(
            lambda: {e.entry: CallRow.of(e) for e in older if isinstance(e, events.ToolEnded)}
        )
        if self.transcript.rows is rows:
            self.transcript.rows = SpillingDict(earlier | dict(rows.oldest_first()))

    def _why_absent(self, entry: str) -> str | None:
        absent = self.chat.journal.view.absent.get(entry)
        return absent.reason if absent else None

    def _hear(self, event: events.Event) -> None:
        started = self.activity.started
        self.activity(event)
        self.transcript(event)
        match event:
            case events.ApprovalRequested() | events.QuestionsAsked():
                self._requests[event.id] = self.terminal.spawn(self._put_to_user(event))
            case events.TurnStarted():
                self.controls.rebind()
            case events.JobChanged() if event.state not in ("running", "stopped"):
                command = one_line(event.command, 60)
                self.transcript.notice("info", f"Job {event.id} ended, {event.state}: {command}")
            case events.TurnEnded():
                is_long = started is not None and time.monotonic() - started >= LONG_TURN_SECONDS
                if is_long and event.outcome.status != "cancelled":
                    self.terminal.ring()
        for name in list(self._requests):
            if not self.chat.services.inbox.is_waiting_for(name):
                self._requests.pop(name).cancel()
        self.terminal.app.invalidate()

    async def _put_to_user(self, request: events.ApprovalRequested | events.QuestionsAsked) -> None:
        """One at a time, so that what is printed above a dialog is what it asks about."""
        async with self._asking:
            self.terminal.ring()
            session = self.chat.session
            if isinstance(request, events.ApprovalRequested):
                self.transcript.add(partial(asking.request_lines, request, str(self.chat.root)))
                answer = await asking.approve(self.dialogs, request)
                if isinstance(answer, Cancel):
                    return self.controls.cancel_work()
                session.send(answer)
            else:
                session.send(await asking.answer(self.dialogs, request))
        return self.activity.touch()

    def _above(self, width: int, rows: int) -> list[str]:
        if dialog := self.dialogs.current:
            return ["", *dialog.heading(width, rows)]
        status = self.activity.status(width, self.controls.keymap.label("cancel"))
        fixed = [*status, *self._waiting(width)][:rows]
        room = rows - len(fixed) - 2
        flowing = [*self.transcript.preview(width, rows), *self.activity.calls(width)]
        return [*(flowing[-room:] if room > 0 else ()), *([""] if fixed else []), *fixed, ""]

    def _waiting(self, width: int) -> list[str]:
        if not self.chat.is_open:
            return []
        said = [f"↳ steering: {text}" for text in self.chat.services.inbox.steering]
        said += [f"↳ queued: {each.line}" for each in self.chat.queued]
        lines = [line_of(styled(one_line(text, width), "quiet"), width) for text in said]
        panelled = (w for panel in registered(Panel) for w in panel.read(self.chat, width))
        return lines + [line_of(styled(words.text, words.tone), width) for words in panelled]

    def _below(self, width: int, rows: int) -> list[str]:
        composer = self.terminal.composer
        if self.dialogs.current:
            return self.dialogs.current.lines(width, rows)
        if not self.is_ready:
            return ["", line_of(styled("starting…", "quiet"), width)]
        if composer.suggestions:
            return panels.suggestion_lines(composer.suggestions, composer.chosen, width, rows)
        hint = self.controls.hint
        if not hint and is_shell_line(composer.message):
            hint = "This runs in your shell, outside the sandbox."
        return [line_of(styled(hint, "warning"), width), *panels.footer(self.chat, width)]
