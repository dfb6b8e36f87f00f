"""The actions that keys run in the terminal, and the suggestions for `/commands` and `@paths`."""

import asyncio
import heapq
import os
import re
import shlex
import shutil
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import starmap
from pathlib import Path

from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import merge_key_bindings

from quire.chat.controller import ChatController
from quire.chat.input_syntax import is_shell_line
from quire.chat.registry import commands
from quire.core.errors import UsageError
from quire.core.screen import PickerRow
from quire.core.text import format_list
from quire.tui.composer import Suggestion, editing_keys
from quire.tui.dialogs import Dialogs
from quire.tui.keymap import Action, Keymap
from quire.tui.panels import LiveActivity
from quire.tui.terminal import Terminal
from quire.tui.transcript import Expander, Transcript
from quire.workspace.walk import walk

MAX_PATHS = 50_000

_MAX_SUGGESTIONS = 30
_FRESH_SECONDS = 10

_EXIT_HINT = "Press it again to leave."
_EXIT_HINT_SECONDS = 2


class Completer:
    """The source of the composer's suggestions. It calls `on_listed` with each new file list."""

    def __init__(self, chat: ChatController, on_listed: Callable[[], None]) -> None:
        self._chat = chat
        self._on_listed = on_listed
        self._paths: list[str] = []
        self._listed_at = -float("inf")
        self._listing: asyncio.Task[None] | None = None

    def __call__(self, before: str) -> list[Suggestion]:
        """Return the suggestions for the text before the cursor."""
        if found := re.fullmatch(r"/([\w-]*)", before):
            known = {name: each.summary for name, each in commands().items()}
            known |= {n: t.description for n, t in self._chat.templates.items() if n not in known}
            matches = (name for name in known if name.startswith(found[1].lower()))
            return [Suggestion(f"/{name}", before, known[name]) for name in matches]
        if (found := re.fullmatch(r"/([\w-]+) +(\w+)", before)) and found[1] in commands():
            words = commands()[found[1]].words
            return [Suggestion(w, found[2]) for w in words if w.startswith(found[2])]
        if found := re.search(r"(?<!\S)@((?:\\ |\S)*)\Z", before[-500:]):
            paths = self._matching_paths(found[1].replace("\\ ", " "))
            files = [Suggestion("@" + path.replace(" ", "\\ "), found[0]) for path in paths]
            agents = self._matching_agents(before)
            # Enter takes the first, which must not turn an agent's whole name into some path.
            return sorted([*files, *agents], key=lambda each: not each.note or each.text != before)
        return []

    async def aclose(self) -> None:
        if self._listing:
            self._listing.cancel()
            await asyncio.wait([self._listing])

    def _matching_agents(self, before: str) -> list[Suggestion]:
        if not re.fullmatch(r"@[\w-]+", before):
            return []
        recipes = (each for each in self._chat.dispatcher.recipes().all if each.is_for_users)
        every = (Suggestion(f"@{each.id}", before, each.description) for each in recipes)
        return [each for each in every if each.text.startswith(before.lower())]

    def _matching_paths(self, typed: str) -> list[str]:
        if not typed or typed.startswith(("/", "~", "../")) or typed.endswith("/"):
            return _folder_entries(self._chat.start, typed)
        if time.monotonic() - self._listed_at > _FRESH_SECONDS:
            self._listed_at = time.monotonic()
            self._listing = asyncio.create_task(self._list_files())
        wanted = typed.lower()
        matches = [path for path in self._paths if wanted in path.lower()]

        def rank(path: str) -> tuple[bool, int]:
            return wanted not in path.rstrip("/").rpartition("/")[2].lower(), len(path)

        best = heapq.nsmallest(_MAX_SUGGESTIONS, matches, rank)
        return list(dict.fromkeys([*_folder_entries(self._chat.start, typed), *best]))

    async def _list_files(self) -> None:
        root = self._chat.root
        start = self._chat.start
        paths = []
        with suppress(OSError):
            async for entry in walk(start, root, self._chat.services.tool_env.runner, None, False):
                paths.append(entry.path.removeprefix(f"{start}/") + ("/" if entry.is_dir() else ""))
                if len(paths) == MAX_PATHS:
                    break
        self._paths = paths
        self._on_listed()


def _folder_entries(root: Path, typed: str) -> list[str]:
    folder, slash, start = typed.rpartition("/")
    try:
        with os.scandir(root / os.path.expanduser(folder + slash)) as entries:  # noqa: PTH111
            return sorted(
                folder + slash + entry.name + ("/" if entry.is_dir() else "")
                for entry in entries
                if entry.name.startswith(start) and (start or entry.name[0] != ".")
            )[:_MAX_SUGGESTIONS]
    except (OSError, ValueError):
        return []


class Controls:
    """The actions behind the keys, and the bindings that the settings give them."""

    def __init__(
        self,
        chat: ChatController,
        terminal: Terminal,
        transcript: Transcript,
        activity: LiveActivity,
        dialogs: Dialogs,
    ) -> None:
        self._chat = chat
        self._terminal = terminal
        self._composer = terminal.composer
        self._transcript = transcript
        self._activity = activity
        self._dialogs = dialogs
        self._expander = Expander(transcript, dialogs, lambda: chat.journal.ledger)
        self.completer = Completer(chat, self._composer.refresh)
        self.keymap = Keymap(self._actions(), {})
        self.hint = ""
        """A short message that a key has put under the composer."""
        self._overrides: Mapping[str, str | list[str]] | None = None
        self._keys_since_leader = 2
        terminal.app.key_processor.after_key_press += lambda _: self._count_key()

    def rebind(self) -> None:
        """Bind the keys as the settings now say."""
        if self._chat.settings.keybindings == self._overrides:
            return
        self._overrides = self._chat.settings.keybindings
        self.keymap = Keymap(self._actions(), self._overrides)
        for warning in self.keymap.warnings:
            self._transcript.notice("warning", warning)
        rebindable = self.keymap.bindings(Condition(lambda: self._keys_since_leader == 1))
        usual = merge_key_bindings([editing_keys(self._composer, self._send), rebindable])
        self._composer.suggest = self.completer
        self._terminal.bindings = self._dialogs.bindings(usual, self.cancel_work)

    def cancel_work(self) -> None:
        """Cancel whatever is running, and return the waiting messages to the composer."""
        if self._chat.is_busy:
            self._restore(self._chat.cancel())

    def submit(self, line: str, *, follow_up: bool = False) -> bool:
        """Send a line to the controller. If it is refused, show why and return False."""
        try:
            self._chat.submit(line, follow_up=follow_up)
        except UsageError as error:
            self._transcript.notice("error", str(error))
            return False
        return True

    def _restore(self, lines: list[str]) -> None:
        """Return waiting messages to the composer. A command is dropped, as it would run them."""
        commands_left = [line for line in lines if is_shell_line(line) or line.startswith("/")]
        self._composer.prepend([line for line in lines if line not in commands_left])
        if commands_left:
            self._transcript.notice("info", f"Not run: {format_list(commands_left, 5)}")

    def _actions(self) -> Iterator[Action]:
        composer = self._composer
        expander = self._expander
        terminal = self._terminal
        follow_up = partial(self._send, follow_up=True)
        newline = partial(composer.buffer.insert_text, "\n")
        table: list[tuple[str, str, str, Callable[[], object]]] = [
            ("message.followUp", "alt+enter", "Send once this turn has ended", follow_up),
            ("message.interrupt", "alt+i", "Cancel the turn, and send", self._interrupt),
            ("message.dequeue", "alt+up", "Take back what is waiting", self._dequeue),
            ("cancel", "esc", "Cancel the turn", self._escape),
            ("clear", "ctrl+c", "Cancel, clear, or leave", self._cancel_clear_or_exit),
            ("editor.newline", "ctrl+j", "New line; so do Shift+Enter and \\ Enter", newline),
            ("editor.external", "alt+g", "Write in $EDITOR", self._open_editor),
            ("history.previous", "ctrl+p", "Earlier message", lambda: composer.browse(True)),
            ("history.next", "ctrl+n", "Later message", lambda: composer.browse(False)),
            ("history.search", "ctrl+r", "Search your messages", self._in_task(self._search)),
            ("tool.expand", "alt+o", "Unfold the last tool call", expander.expand_last_call),
            ("tool.expandAll", "ctrl+alt+o", "Unfold calls from here on", expander.toggle_calls),
            ("tool.pick", "ctrl+o", "Pick any call to unfold", self._in_task(expander.pick_call)),
            ("tool.liveOutput", "alt+p", "Show or hide live output", self._toggle_output),
            ("thinking.expand", "alt+r", "Unfold the last reasoning", expander.expand_last_thought),
            (
                "thinking.expandAll",
                "ctrl+alt+r",
                "Unfold reasoning from here on",
                expander.toggle_thoughts,
            ),
            ("screen.clear", "ctrl+l", "Clear the screen", terminal.clear),
            ("leader", "ctrl+g", "Stands in for Alt before the next key", self._press_leader),
            ("suspend", "ctrl+z", "Suspend Quire", terminal.app.suspend_to_background),
        ]
        yield from starmap(Action, table)
        is_empty = Condition(lambda: not composer.buffer.text)
        yield Action("exit", "ctrl+d", "Leave, if nothing is typed", terminal.close, is_empty)
        for command in commands().values():
            for key in command.keys:
                line = f"/{command.name} {key.argument}".strip()
                yield Action(key.id, key.default, key.description, partial(self.submit, line))

    def _in_task(self, work: Callable[[], Coroutine[None, None, None]]) -> Callable[[], object]:
        return lambda: self._terminal.spawn(work())

    def _dequeue(self) -> None:
        self._restore(self._chat.withdraw())

    def _send(self, *, follow_up: bool = False) -> None:
        if self._composer.handle_enter() and self.submit(
            self._composer.message, follow_up=follow_up
        ):
            self._composer.clear()

    def _interrupt(self) -> None:
        """Cancel the turn and send the message. A command replaces no work, so it only waits."""
        message = self._composer.message
        if message and not (message.startswith("/") or is_shell_line(message)):
            self._restore(self._chat.cancel())
        self._send(follow_up=True)

    def _open_editor(self) -> None:
        editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
        with suppress(ValueError, IndexError):
            if shutil.which(shlex.split(editor)[0]):
                self._composer.buffer.open_in_editor()
                return
        self._transcript.notice("error", f"Cannot run the editor `{editor}`. Set $EDITOR.")

    def _escape(self) -> None:
        if self._composer.suggestions:
            self._composer.suggestions = ()
        else:
            self.cancel_work()

    def _cancel_clear_or_exit(self) -> None:
        if self._chat.is_busy:
            self.cancel_work()
        elif self._composer.buffer.text:
            self._composer.clear()
        elif self.hint == _EXIT_HINT:
            self._terminal.close()
        else:
            self.hint = _EXIT_HINT
            asyncio.get_running_loop().call_later(_EXIT_HINT_SECONDS, setattr, self, "hint", "")

    async def _search(self) -> None:
        rows = [PickerRow(line, line, detail=line) for line in self._composer.history.lines[::-1]]
        query = self._composer.buffer.text[:80]
        if not rows:
            self._transcript.notice("info", "You have sent nothing in this project yet.")
        elif line := await self._dialogs.ask("picker", "Your messages", rows, query):
            self._composer.set_text(line)

    def _toggle_output(self) -> None:
        self._activity.shows_output = not self._activity.shows_output

    def _press_leader(self) -> None:
        self._keys_since_leader = 0

    def _count_key(self) -> None:
        self._keys_since_leader += 1
