"""The editor, as one session sees it: a screen, and someone to ask."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import acp
from acp import schema

from quire.acp.updates import as_written, aside, said
from quire.core.errors import UsageError
from quire.core.records import new_id
from quire.core.screen import Patch, PickerRow, StackedBar, StyledText, T, Table, View
from quire.core.text import one_line, well_formed

MAX_CHOICES = 12

Options = Mapping[str, tuple[str, schema.PermissionOptionKind]]
"""The name and the kind of each, by its id."""


class EditorConnection:
    """Updates go out in order, and wait until the session has an id that the editor knows."""

    def __init__(self, client: acp.Client, patience: float | None) -> None:
        self._client, self._patience, self._session = client, patience, ""
        self._unsent: asyncio.Queue[Any] = asyncio.Queue()
        self._sending: asyncio.Task[None] | None = None

    def begin(self, session: str) -> None:
        self._session, self._sending = session, self._sending or asyncio.create_task(self._send())

    def update(self, *updates: Any) -> None:
        for update in updates:
            self._unsent.put_nowait(update)

    async def caught_up(self) -> None:
        await self._unsent.join()

    async def permission(self, call: Mapping[str, Any], options: Options) -> str | None:
        """Return the id of the option chosen. An editor that fails to answer has chosen none."""
        await self.caught_up()
        offered = [
            schema.PermissionOption(option_id=key, name=well_formed(name), kind=kind)
            for key, (name, kind) in options.items()
        ]
        with suppress(acp.RequestError, OSError, ValueError):
            async with asyncio.timeout(self._patience):
                asked = schema.ToolCallUpdate(**call)
                reply = await self._client.request_permission(self._session, asked, offered)
            chosen = getattr(reply.outcome, "option_id", None)
            return chosen if chosen in options else None
        return None

    def close(self) -> None:
        if self._sending:
            self._sending.cancel()

    def show(self, *views: View) -> None:
        self.update(*map(_drawn, views))

    def show_running(self, label: str | None, output: str = "") -> None:
        """Only the end of a command is shown."""

    async def pick(self, title: str, choices: Sequence[PickerRow[T]], query: str = "") -> T | None:
        """The protocol's only menu is that of a permission, so a long list is just shown."""
        fitting = [each for each in choices if query.lower() in each.label.lower()]
        if len(fitting) > MAX_CHOICES:
            self.show(Table(title, [(each.label, each.note) for each in fitting]))
            return None
        options: Options = {
            **{str(n): (one_line(c.label, 100), "allow_once") for n, c in enumerate(fitting)},
            "none": ("None of these", "reject_once"),
        }
        chosen = await self.permission({"tool_call_id": new_id(), "title": title}, options)
        return fitting[int(chosen)].value if chosen and chosen != "none" else None

    async def answer(self, title: str, options: Sequence[PickerRow[str]]) -> str | None:
        return await self.pick(title, options) if options else None

    async def enter(self, title: str, text: str = "", *, secret: bool = False) -> str | None:
        raise UsageError(f"An editor cannot ask for that ({title}). Use Quire in a terminal.")

    def compose(self, text: str) -> None:
        self.show(StyledText(f"Now send: {text}…"))

    def rewound(self) -> None:
        """No command that an editor is offered moves to another session."""

    def keys(self) -> Sequence[tuple[str, str]]:
        return ()

    def leave(self) -> None:
        """It is the editor that ends the program."""

    async def _send(self) -> None:
        while True:
            update = await self._unsent.get()
            try:
                with suppress(OSError, ValueError):  # the editor has gone, or it is not JSON
                    await self._client.session_update(self._session, update)
            finally:
                self._unsent.task_done()


def _drawn(view: View) -> schema.AgentMessageChunk:
    match view:
        case StyledText():
            return aside(view.text)
        case Patch():
            return said(f"\n{as_written(view.text, 'diff')}\n")
        case Table():
            return aside("\n".join([view.title, *(" · ".join(filter(None, r)) for r in view.rows)]))
        case StackedBar():
            return aside("\n".join([view.title, *(f"{name} · {n:,}" for name, n in view.parts)]))
