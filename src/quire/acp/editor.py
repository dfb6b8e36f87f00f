"""The connection to the editor, as the `Screen` of one session."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import acp
from acp import schema

from quire.acp.translation import fence_text, message_chunk, notice_chunk
from quire.core.errors import UsageError
from quire.core.records import new_id
from quire.core.screen import Patch, PickerRow, StackedBar, StyledText, T, Table, View
from quire.core.text import one_line, repair_unicode

MAX_CHOICES = 12

PermissionOptions = Mapping[str, tuple[str, schema.PermissionOptionKind]]
"""The name and the kind of each option, by its id."""


class EditorConnection:
    """One session's channel to the editor. Updates are queued in order until `begin`."""

    def __init__(self, client: acp.Client, timeout: float | None) -> None:
        self._client = client
        self._timeout = timeout
        self._session_id = ""
        self._unsent: asyncio.Queue[Any] = asyncio.Queue()
        self._sender: asyncio.Task[None] | None = None

    def begin(self, session_id: str) -> None:
        """Start sending updates, now that the editor knows the session's id."""
        self._session_id = session_id
        self._sender = self._sender or asyncio.create_task(self._send())

    def update(self, *updates: Any) -> None:
        for update in updates:
            self._unsent.put_nowait(update)

    async def flush(self) -> None:
        """Wait until every queued update has been sent."""
        await self._unsent.join()

    async def ask_permission(
        self, call: Mapping[str, Any], options: PermissionOptions
    ) -> str | None:
        """Ask for permission, and return the chosen option's id, or None if no answer comes."""
        await self.flush()
        offered = [
            schema.PermissionOption(option_id=key, name=repair_unicode(name), kind=kind)
            for key, (name, kind) in options.items()
        ]
        with suppress(acp.RequestError, OSError, ValueError):
            async with asyncio.timeout(self._timeout):
                asked = schema.ToolCallUpdate(**call)
                reply = await self._client.request_permission(self._session_id, asked, offered)
            chosen = getattr(reply.outcome, "option_id", None)
            return chosen if chosen in options else None
        return None

    def close(self) -> None:
        if self._sender:
            self._sender.cancel()

    def show(self, *views: View) -> None:
        self.update(*map(_view_chunk, views))

    def show_running(self, label: str | None, output: str = "") -> None:
        """Do nothing: an editor is shown a command's output only when it ends."""

    async def pick(self, title: str, choices: Sequence[PickerRow[T]], query: str = "") -> T | None:
        """Offer the choices as a permission, the protocol's only menu. Only show a long list."""
        matches = [each for each in choices if query.lower() in each.label.lower()]
        if len(matches) > MAX_CHOICES:
            self.show(Table(title, [(each.label, each.note) for each in matches]))
            return None
        options: PermissionOptions = {
            **{str(n): (one_line(c.label, 100), "allow_once") for n, c in enumerate(matches)},
            "none": ("None of these", "reject_once"),
        }
        chosen = await self.ask_permission({"tool_call_id": new_id(), "title": title}, options)
        return matches[int(chosen)].value if chosen and chosen != "none" else None

    async def ask_choice(self, title: str, options: Sequence[PickerRow[str]]) -> str | None:
        return await self.pick(title, options) if options else None

    async def ask_text(self, title: str, text: str = "", *, secret: bool = False) -> str | None:
        raise UsageError(f"An editor cannot ask for that ({title}). Use Quire in a terminal.")

    def set_input(self, text: str) -> None:
        self.show(StyledText(f"Now send: {text}…"))

    def redraw_conversation(self) -> None:
        """Do nothing: no command that an editor is offered moves to another session."""

    def clear(self) -> None:
        """Do nothing: the editor owns what it shows."""

    def copy(self, text: str) -> None:
        """Do nothing: an editor has its own way to copy."""

    def keys(self) -> Sequence[tuple[str, str]]:
        return ()

    def quit(self) -> None:
        """Do nothing: it is the editor that ends the program."""

    async def _send(self) -> None:
        while True:
            update = await self._unsent.get()
            try:
                with suppress(OSError, ValueError):  # the editor has gone, or it is not JSON
                    await self._client.session_update(self._session_id, update)
            finally:
                self._unsent.task_done()


def _view_chunk(view: View) -> schema.AgentMessageChunk:
    match view:
        case StyledText():
            return notice_chunk(view.text)
        case Patch():
            return message_chunk(f"\n{fence_text(view.text, 'diff')}\n")
        case Table():
            rows = [" · ".join(filter(None, row)) for row in view.rows]
            return notice_chunk("\n".join([view.title, *rows]))
        case StackedBar():
            rows = [f"{name} · {size:,}" for name, size in view.parts]
            return notice_chunk("\n".join([view.title, *rows]))
