"""The session: a conversation that outlives its turns, with commands in and events out."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, assert_never

from quire.agent.attachments import Attachment, attachment_blocks
from quire.agent.config import ConfigReloader, TurnConfig
from quire.agent.history import LedgerHistory
from quire.agent.lifecycle import TurnLifecycle
from quire.agent.prompt import AUTONOMY_NEWS, build_prompt, prompt_window
from quire.agent.services import SessionServices
from quire.agent.toolset import Toolset
from quire.agent.window import ContextWindow
from quire.core.commands import Answer, Cancel, Command, Respond, Steer
from quire.core.effects import Autonomy
from quire.core.errors import UsageError
from quire.core.events import Event, Listener, Notice, Outcome
from quire.core.messages import Text, UserMessage, note
from quire.core.model import ModelInfo
from quire.core.records import map_strings
from quire.core.text import as_list, repair_unicode
from quire.ledger.entries import Protected
from quire.ledger.store import SessionStore
from quire.workspace.files import resolve

if TYPE_CHECKING:
    from quire.agent.undo import Direction
    from quire.workspace.undo.history import TurnChanges
    from quire.workspace.undo.moves import OnConflict


class Session:
    """One conversation with a model in one project. Get one from `open_session`."""

    def __init__(
        self,
        services: SessionServices,
        config_source: ConfigReloader,
        build_toolset: Callable[[SessionServices], Toolset],
        persona: str = "",
    ) -> None:
        """Make a session. A worker's has a `persona`, which goes into its system text."""
        self.services = services
        """For Quire's own front ends. It is not part of the public API."""
        self._journal = services.journal
        self._store = SessionStore(services.paths.sessions)
        self._config_source = config_source
        self._build_toolset = build_toolset
        self._persona = persona
        self._turn: TurnLifecycle | None = None
        self._is_closed = False
        self._is_cancelled = False
        self._apply(config_source.latest)

    @property
    def id(self) -> str:
        return self._journal.ledger.header.id

    @property
    def project(self) -> Path:
        return self.services.root

    @property
    def ledger_path(self) -> Path:
        return self._journal.ledger.path

    @property
    def model(self) -> ModelInfo:
        return self.services.config.model.info

    @property
    def autonomy(self) -> Autonomy:
        return self.services.autonomy

    async def configure(self, values: Mapping[str, Any]) -> None:
        """Change settings, given by dotted key, for this session alone."""
        self._require_idle()
        config = await self._config_source.change(values)
        if "autonomy" in values:
            self.services.imposed_autonomy = None
        self._reconfigure(config)

    def tell(self, news: str) -> None:
        """Let the model know something, now or before its next step, without starting a turn."""
        self._require_open()
        if self._turn:
            self.services.inbox.post(news)
        else:
            self._journal.add_message(note(news))

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Call `listener` with each event from now on. Return a function that stops that."""
        return self.services.events.subscribe(listener)

    def send(self, command: Command) -> None:
        """Steer, cancel or answer. Steering between turns waits for the next one."""
        match command:
            case Steer():
                self.services.inbox.steer(UserMessage((_user_text(command.text),), "steer"))
            case Answer() | Respond():
                self.services.inbox.deliver(command)
            case Cancel():
                self._is_cancelled = True
                if self._turn:
                    self._turn.cancel()
            case _:
                assert_never(command)

    async def run(self, text: str, attachments: Iterable[Attachment] = ()) -> Outcome:
        """Work on a prompt to the end of the turn. A failed turn is an outcome, not an error."""
        await self._reload_settings()
        services = self.services
        files = attachment_blocks(
            as_list(attachments), self.project, services.start, services.paths.blobs, self.model
        )
        files = map_strings(files, services.redact_afresh)
        return await self._take_turn(UserMessage((*files, _user_text(text))), text)

    async def answer_note(self, news: UserMessage) -> Outcome:
        """Take a turn whose prompt is a note from the inbox. It is not part of the public API."""
        await self._reload_settings()
        self.services.inbox.messages.remove(news)
        # The note holds a job's output, which must not be read as a task that names its check.
        return await self._take_turn(news, "Go on after a job has ended")

    async def compact(self, focus: str = "") -> Outcome:
        """Summarise the conversation now. All that is cut can still be recalled."""
        await self._reload_settings()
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
        return await self._undo_or_redo("undo", turn, on_conflict)

    async def redo(self, on_conflict: "OnConflict" = "stop") -> "TurnChanges":
        """Reverse the last undo."""
        return await self._undo_or_redo("redo", None, on_conflict)

    def protect(self, path: str | Path, reason: str = "the user protected it") -> None:
        """Keep a file or folder from being written or deleted for the rest of the session."""
        self._require_open()
        if not (target := resolve(self.services.start, str(path))).exists():
            raise UsageError(f"{path} does not exist, so it cannot be protected.")
        self._journal.protect(Protected(str(target), reason, "user"))

    def release(self, path: str | Path) -> None:
        """End a protection."""
        self._require_open()
        target = str(resolve(self.services.start, str(path)))
        if target not in self._journal.view.protected:
            raise UsageError(f"{path} is not protected.")
        self._journal.protect(Protected(target, "the user released it", "user", released=True))

    async def aclose(self) -> None:
        """End a turn that is still running. Leaving `open_session` does this."""
        self._is_closed = True
        self.send(Cancel())
        while self._turn:
            await asyncio.sleep(0.01)
        for job in self.services.jobs.running_here:
            self.services.events(
                Notice("warning", f"The session has ended, so job {job.summary} is stopped.")
            )
        budget = self.services.settings.guardrails.shutdown_hook_ms
        for plugin in self.services.plugins:
            try:
                async with asyncio.timeout(budget and budget / 1000):
                    await plugin.aclose()
            except TimeoutError:
                cut = f"A step of closing took over {budget} ms, and was cut short."
                self.services.events(Notice("warning", cut))
        await self.services.jobs.aclose()
        await self.services.tool_env.aclose()

    async def _undo_or_redo(
        self, direction: "Direction", turn: str | None, on_conflict: "OnConflict"
    ) -> "TurnChanges":
        from quire.agent.undo import undo_or_redo

        self._require_idle()
        for plugin in self.services.plugins:
            await plugin.before_undo()
        store = self.services.tool_env.store
        return await undo_or_redo(
            direction, store, self._store, turn, on_conflict, also_tell=self.id
        )

    async def _reload_settings(self) -> None:
        """Take in settings that were edited since the last turn."""
        self._require_idle()
        self._is_cancelled = False
        if (config := await self._config_source.current()) is not self.services.config:
            self._reconfigure(config)

    def _reconfigure(self, config: TurnConfig) -> None:
        earlier = self.services.window
        self._apply(config)
        self.services.window.learn_from(earlier)
        self._journal.on_limits_changed()

    def _apply(self, config: TurnConfig) -> None:
        """Make the tools, the prompt and the window that follow from a model and settings."""
        services = self.services
        services.config = config
        services.tool_env.configure(config.settings)
        toolset = self._build_toolset(services)
        services.set_tools(toolset.tools)
        offered = [toolset.tools[name] for name in toolset.offered]
        added = [plugin.configure(config) for plugin in services.plugins]
        services.prompt = build_prompt(
            self.project, offered, prompt_window(self.model), self._persona, added
        )
        services.window = ContextWindow(
            config, self._journal, services.paths.blobs, self._pinned_notes
        )

    async def _take_turn(self, prompt: UserMessage | None, task: str) -> Outcome:
        self._require_idle()
        self._turn = TurnLifecycle(self.services, prompt, task)
        if self._is_cancelled:  # while the settings were read
            asyncio.get_running_loop().call_soon(self._turn.cancel)
        try:
            return await self._turn.run()
        finally:
            self._turn = None

    def _pinned_notes(self) -> list[str]:
        """Return what the model must still know after a summary."""
        protected = ", ".join(self._journal.view.protected)
        return [
            AUTONOMY_NEWS[self.autonomy],
            *(f"Job {job.summary}" for job in self.services.jobs.running),
            *([f"Protected, and not to be changed: {protected}"] if protected else []),
            *(text for plugin in self.services.plugins for text in plugin.pinned_notes()),
        ]

    def _require_open(self) -> None:
        if self._is_closed:
            raise UsageError(f"This session is closed. Open it again with resume={self.id!r}.")

    def _require_idle(self) -> None:
        self._require_open()
        if self._turn:
            raise UsageError("A turn is running. Wait for it, steer it or cancel it.")


def _user_text(text: str) -> Text:
    if not text.strip():
        raise UsageError("The task is empty. Say what the agent should do.")
    return Text(repair_unicode(text))
