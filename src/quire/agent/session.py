"""A conversation that outlives its turns: commands in, events out."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, assert_never

from msgspec.structs import replace

from quire.agent.archive import LedgerHistory
from quire.agent.attachments import Attachment, attached
from quire.agent.broadcast import Broadcast
from quire.agent.gate import Gate
from quire.agent.lifecycle import TurnLifecycle
from quire.agent.prompt import AUTONOMY_NEWS, build_prompt
from quire.agent.prompt_size import prompt_window
from quire.agent.receipt_writer import ReceiptWriter
from quire.agent.services import SessionServices
from quire.agent.turn_config import Toolset, TurnConfig, TurnConfigSource
from quire.agent.window import ContextWindow
from quire.core.commands import Answer, Cancel, Command, Respond, Steer
from quire.core.effects import Autonomy
from quire.core.errors import UsageError
from quire.core.events import Event, Listener, Notice, Outcome
from quire.core.messages import Text, UserMessage, note
from quire.core.model import ModelInfo
from quire.core.text import one_or_more, well_formed
from quire.ledger.entries import Protected
from quire.ledger.store import SessionStore
from quire.workspace.files import resolve
from quire.workspace.jobs import Jobs

if TYPE_CHECKING:
    from quire.agent.undoing import Direction
    from quire.workspace.snapshots.history import TurnChanges
    from quire.workspace.snapshots.undo import OnConflict


class Session:
    """One conversation with a model in one project. Get one from `open_session`."""

    def __init__(
        self,
        setup: TurnConfig,
        config_source: TurnConfigSource,
        build_toolset: Callable[[TurnConfig], Toolset],
        gate: Gate,
        jobs: Jobs,
        store: SessionStore,
        events: Broadcast,
        receipt_writer: ReceiptWriter | None,
    ) -> None:
        self._receipt_writer = receipt_writer
        self._config_source, self._build_toolset, self._gate, self._jobs = (
            config_source,
            build_toolset,
            gate,
            jobs,
        )
        self._store, self._events, self._journal = store, events, gate.journal
        self._frame: TurnLifecycle | None = None
        self._closed = self._is_cancelled = False
        self._adopt(setup)

    @property
    def id(self) -> str:
        return self._journal.ledger.header.id

    @property
    def project(self) -> Path:
        return self._gate.root

    @property
    def ledger_path(self) -> Path:
        return self._journal.ledger.path

    @property
    def model(self) -> ModelInfo:
        return self._setup.model.info

    @property
    def autonomy(self) -> Autonomy:
        return self._setup.configuration.settings.autonomy

    @property
    def services(self) -> SessionServices:
        """What Quire's own front ends show. It is not part of the public API."""
        return SessionServices(
            self._setup,
            self._journal,
            self._gate,
            self._jobs,
            self._window.size,
            self._prompt,
        )

    async def configure(self, values: Mapping[str, Any]) -> None:
        """Change settings, given by dotted key, for this session alone."""
        self._require_idle()
        self._change(await self._config_source.change(values))

    def tell(self, news: str) -> None:
        """Let the model know something, now or before its next step, without starting a turn."""
        self._require_open()
        if self._frame:
            self._gate.inbox.post(news)
        else:
            self._journal.say(note(news))

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Call `listener` with each event from now on. Return a function that stops that."""
        return self._events.subscribe(listener)

    def send(self, command: Command) -> None:
        """Steer, cancel or answer. Steering between turns waits for the next one."""
        match command:
            case Steer():
                self._gate.inbox.messages.append(UserMessage((_words(command.text),), "steer"))
            case Answer() | Respond():
                self._gate.inbox.settle(command)
            case Cancel():
                self._is_cancelled = True
                if self._frame:
                    self._frame.cancel()
            case _:
                assert_never(command)

    async def run(self, text: str, attachments: Iterable[Attachment] = ()) -> Outcome:
        """Work on a prompt to the end of the turn. A failed turn is an outcome, not an error."""
        await self._refresh()
        files = attached(one_or_more(attachments), self.project, self._gate.blobs, self.model)
        return await self._take_turn(UserMessage((*files, _words(text))), text)

    async def compact(self, focus: str = "") -> Outcome:
        """Summarise the conversation now. All that is cut can still be recalled."""
        await self._refresh()
        return await self._take_turn(None, focus)

    def recall(self, ref: str) -> str:
        """Return the text of an evicted or summarised message. The model does not get it."""
        self._require_open()
        return UserMessage(LedgerHistory(self._journal).recall(ref)).text

    async def stream(
        self, text: str, attachments: Iterable[Attachment] = ()
    ) -> AsyncIterator[Event]:
        """Do as `run` does, and yield the events. Closing the iterator cancels the turn."""
        queue: asyncio.Queue[Event | None] = asyncio.Queue()
        unsubscribe = self.subscribe(queue.put_nowait)
        running = asyncio.create_task(self.run(text, attachments))
        running.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while (event := await queue.get()) is not None:
                yield event
        finally:
            unsubscribe()
            running.cancel()
            with suppress(asyncio.CancelledError):
                await running

    def branch(self, entry: str) -> None:
        """Go on from an earlier entry. What followed it stays in the ledger; files stay too."""
        self._require_idle()
        self._journal.branch_from(entry)

    def fork(self, entry: str | None = None) -> str:
        """Copy the conversation, up to `entry` if given, to a new session and return its id."""
        return self._store.fork(self._journal.ledger, entry).parent.name

    async def undo(
        self, turn: str | None = None, on_conflict: "OnConflict" = "stop"
    ) -> "TurnChanges":
        """Put back what the project's last turn changed, and return what was done.

        Where the user has changed a file since, `stop` raises `QuireError`, `keep` passes over
        the file, and `overwrite` saves it and goes on.
        """
        return await self._move("undo", turn, on_conflict)

    async def redo(self, on_conflict: "OnConflict" = "stop") -> "TurnChanges":
        """Take back the last undo."""
        return await self._move("redo", None, on_conflict)

    def protect(self, path: str | Path, reason: str = "the user protected it") -> None:
        """Keep a file or folder from being written or deleted for the rest of the session."""
        self._require_open()
        if not (target := resolve(self.project, str(path))).exists():
            raise UsageError(f"{path} does not exist, so it cannot be protected.")
        self._journal.protect(Protected(str(target), reason, "user"))

    def release(self, path: str | Path) -> None:
        """End a protection."""
        self._require_open()
        target = str(resolve(self.project, str(path)))
        if target not in self._journal.view.protected:
            raise UsageError(f"{path} is not protected.")
        self._journal.protect(Protected(target, "the user released it", "user", released=True))

    async def aclose(self) -> None:
        """End a turn that is still running. Leaving `open_session` does this."""
        self._closed = True
        self.send(Cancel())
        while self._frame:
            await asyncio.sleep(0.01)
        for job in self._jobs.running:
            self._events(
                Notice("warning", f"The session has ended, so job {job.summary} is stopped.")
            )
        for plugin in self._gate.plugins:
            await plugin.aclose()
        await self._jobs.aclose()
        await self._gate.tool_env.aclose()

    async def _move(
        self, direction: "Direction", turn: str | None, on_conflict: "OnConflict"
    ) -> "TurnChanges":
        from quire.agent.undoing import move

        self._require_idle()
        store = self._gate.tool_env.store
        return await move(direction, store, self._store, turn, on_conflict, also_tell=self.id)

    async def _refresh(self) -> None:
        """Take in settings that were edited since the last turn."""
        self._require_idle()
        self._is_cancelled = False
        if (setup := await self._config_source.current()) is not self._setup:
            self._change(setup)

    def _change(self, setup: TurnConfig) -> None:
        earlier = self._window
        self._adopt(setup)
        self._window.learn_from(earlier)

    def _adopt(self, setup: TurnConfig) -> None:
        self._setup, settings = setup, setup.configuration.settings
        self._gate.tool_env.adopt(settings)
        toolset = self._build_toolset(setup)
        self._gate = replace(self._gate, tools=toolset.tools)
        offered = [toolset.tools[name] for name in toolset.offered]
        self._worker_limits, persona = (
            toolset.worker_limits,
            toolset.worker_limits.persona if toolset.worker_limits else "",
        )
        added = [plugin.configure(setup) for plugin in self._gate.plugins]
        self._prompt = build_prompt(
            self.project, offered, prompt_window(self.model), persona, added
        )
        self._window = ContextWindow(
            setup.model, self._journal, settings, self._gate.blobs, self._standing
        )

    async def _take_turn(self, prompt: UserMessage | None, task: str) -> Outcome:
        self._require_idle()
        model, settings = self._setup.model, self._setup.configuration.settings
        self._frame = TurnLifecycle(
            model,
            self._gate,
            self._window,
            settings,
            self._prompt,
            self._receipt_writer,
            self._worker_limits,
        )
        if self._is_cancelled:  # while the settings were read
            asyncio.get_running_loop().call_soon(self._frame.cancel)
        try:
            return await self._frame.run(prompt, task)
        finally:
            self._frame = None

    def _standing(self) -> list[str]:
        """Return what the model must still know after a summary."""
        protected = ", ".join(self._journal.view.protected)
        return [
            AUTONOMY_NEWS[self.autonomy],
            *(f"Job {job.summary}" for job in self._jobs.running),
            *([f"Protected, and not to be changed: {protected}"] if protected else []),
            *(text for plugin in self._gate.plugins for text in plugin.pinned_notes()),
        ]

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError(f"This session is closed. Open it again with resume={self.id!r}.")

    def _require_idle(self) -> None:
        self._require_open()
        if self._frame:
            raise UsageError("A turn is running. Wait for it, steer it or cancel it.")


def _words(text: str) -> Text:
    if not text.strip():
        raise UsageError("The task is empty. Say what the agent should do.")
    return Text(well_formed(text))
