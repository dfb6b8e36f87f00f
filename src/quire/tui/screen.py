"""The terminal's `Screen`, which handles the session's events and draws the live area."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from quire.chat.controller import ChatController
from quire.chat.input_syntax import is_shell_line
from quire.chat.ledger_events import events_from_ledger
from quire.chat.registry import Panel, commands, registered
from quire.core import events
from quire.core.commands import Cancel
from quire.core.screen import PickerRow, T, View
from quire.core.text import format_count, one_line
from quire.storage.spilling import SpillingDict
from quire.tui import approvals, panels
from quire.tui.call_rows import CallRow
from quire.tui.controls import Controls
from quire.tui.dialogs import DialogKind, Dialogs
from quire.tui.panels import LiveActivity
from quire.tui.rendering import render_line, render_text, styled
from quire.tui.terminal import Terminal
from quire.tui.transcript import Transcript

LONG_TURN_SECONDS = 10
MAX_REPLAYED = 400
"""How many entries of a resumed conversation are printed again."""

_USER_COMMAND = "the user's command"


class TerminalScreen:
    """The `Screen` of the terminal. It owns the controller, the transcript and the controls."""

    def __init__(self, terminal: Terminal, start: Path, options: Mapping[str, Any]) -> None:
        self.terminal = terminal
        self.dialogs = Dialogs(terminal)
        self.transcript = Transcript(terminal.scrollback, self._eviction_reason)
        self.activity = LiveActivity()
        self.chat = ChatController(start, options, commands(), self, self._on_event, wakes=True)
        self.controls = Controls(self.chat, terminal, self.transcript, self.activity, self.dialogs)
        self.is_ready = False
        self._requests: dict[str, asyncio.Task[None]] = {}
        self._request_lock = asyncio.Lock()
        terminal.above = self._render_above
        terminal.below = self._render_below

    def show(self, *views: View) -> None:
        self.transcript.show(views)

    def show_running(self, label: str | None, output: str = "") -> None:
        if label is None:
            self.activity.running.pop(_USER_COMMAND, None)
        else:
            self.activity.running[_USER_COMMAND] = label, output

    async def pick(self, title: str, choices: Sequence[PickerRow[T]], query: str = "") -> T | None:
        chosen: T | None = await self.dialogs.ask("picker", title, choices, query)
        return chosen

    async def ask_choice(self, title: str, options: Sequence[PickerRow[str]]) -> str | None:
        answered: str | None = await self.dialogs.ask("one", title, options, unprompted=True)
        return answered

    async def ask_text(self, title: str, text: str = "", *, secret: bool = False) -> str | None:
        kind: DialogKind = "secret" if secret else "line"
        entered: str | None = await self.dialogs.ask(kind, title, (), text)
        return entered

    def set_input(self, text: str) -> None:
        self.terminal.composer.prepend([text])

    def clear(self) -> None:
        self.terminal.clear()

    def copy(self, text: str) -> None:
        self.terminal.copy(text)

    def keys(self) -> Sequence[tuple[str, str]]:
        keymap = self.controls.keymap
        return [(keymap.label(a.id), f"{a.description} ({a.id})") for a in keymap.actions.values()]

    def quit(self) -> None:
        self.terminal.close()

    def redraw_conversation(self) -> None:
        journal = self.chat.journal
        transcript = self.transcript
        transcript.rows = SpillingDict()
        transcript.thoughts = SpillingDict()
        transcript.add(partial(panels.render_start_panel, self.chat))
        ids = journal.ledger.lineage()
        older = ids[:-MAX_REPLAYED]
        newer = ids[-MAX_REPLAYED:]
        if older:
            more = f"{format_count(len(older), 'earlier record')} not shown. /export has them all."
            transcript.add(lambda width: render_text(more, width, "quiet"))
            unprinted = events_from_ledger(journal.ledger.entries(older))
            self.terminal.spawn(self._index_calls(unprinted, transcript.rows))
        for event in events_from_ledger(journal.ledger.entries(newer)):
            transcript(event)
        self.controls.rebind()
        self.is_ready = True

    async def aclose(self) -> None:
        await self.controls.completer.aclose()
        await self.chat.aclose()
        if self.chat.is_open and self.chat.journal.view.turn:
            advice = f"To go on with it: quire --resume {self.chat.session.id}"
            self.transcript.add(lambda width: render_text(advice, width, "quiet"))

    async def keep_drawing(self) -> None:
        """Redraw forever, to move the spinner and the clocks and to show a change of git branch."""
        while True:
            await asyncio.sleep(0.1 if self.chat.is_busy else 0.5)
            self.terminal.app.invalidate()

    async def _index_calls(
        self, older: Iterator[events.Event], rows: SpillingDict[str, CallRow]
    ) -> None:
        """List the calls that are not printed, so that they can be unfolded too."""
        calls = (event for event in older if isinstance(event, events.ToolEnded))
        earlier = await asyncio.to_thread(lambda: {call.entry: CallRow.of(call) for call in calls})
        if self.transcript.rows is rows:
            self.transcript.rows = SpillingDict(earlier | dict(rows.oldest_first()))

    def _eviction_reason(self, entry: str) -> str | None:
        absent = self.chat.journal.view.absent.get(entry)
        return absent.reason if absent else None

    def _on_event(self, event: events.Event) -> None:
        started = self.activity.started
        self.activity(event)
        self.transcript(event)
        match event:
            case events.ApprovalRequested() | events.QuestionsAsked():
                self._requests[event.id] = self.terminal.spawn(self._ask_user(event))
            case events.TurnStarted():
                self.controls.rebind()
            case events.JobChanged() if event.state not in ("queued", "running", "stopped"):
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

    async def _ask_user(self, request: events.ApprovalRequested | events.QuestionsAsked) -> None:
        """Ask about one request at a time, so that a dialog is about what is printed above it."""
        async with self._request_lock:
            self.terminal.ring()
            session = self.chat.session
            if isinstance(request, events.ApprovalRequested):
                self.transcript.add(partial(approvals.render_request, request, str(self.chat.root)))
                answer = await approvals.ask_approval(self.dialogs, request)
                if isinstance(answer, Cancel):
                    return self.controls.cancel_work()
                session.send(answer)
            else:
                session.send(await approvals.ask_questions(self.dialogs, request))
        return self.activity.touch()

    def _render_above(self, width: int, rows: int) -> list[str]:
        if dialog := self.dialogs.current:
            return ["", *dialog.heading(width, rows)]
        stuck_ms = self.chat.settings.guardrails.status_stuck_ms if self.chat.is_open else None
        status = self.activity.status_lines(width, self.controls.keymap.label("cancel"), stuck_ms)
        fixed = [*status, *self._pending_lines(width)][:rows]
        room = rows - len(fixed) - 2
        flowing = [*self.transcript.preview(width, rows), *self.activity.call_lines(width)]
        return [*(flowing[-room:] if room > 0 else ()), *([""] if fixed else []), *fixed, ""]

    def _pending_lines(self, width: int) -> list[str]:
        """Render the steering and the lines that wait, and then the commands' panels."""
        if not self.chat.is_open:
            return []
        pending = [f"↳ steering: {text}" for text in self.chat.services.inbox.steering]
        pending += [f"↳ queued: {each.line}" for each in self.chat.queued]
        lines = [render_line(styled(one_line(text, width), "quiet"), width) for text in pending]
        from_panels = (w for panel in registered(Panel) for w in panel.read(self.chat, width))
        return lines + [render_line(styled(words.text, words.tone), width) for words in from_panels]

    def _render_below(self, width: int, rows: int) -> list[str]:
        composer = self.terminal.composer
        if self.dialogs.current:
            return self.dialogs.current.lines(width, rows)
        if not self.is_ready:
            return ["", render_line(styled("starting…", "quiet"), width)]
        if composer.suggestions:
            return panels.render_suggestions(composer.suggestions, composer.selected, width, rows)
        hint = self.controls.hint
        if not hint and is_shell_line(composer.message):
            hint = "This runs in your shell, outside the sandbox."
        footer = panels.render_footer(self.chat, width)
        return [render_line(styled(hint, "warning"), width), *footer]
