"""The shell state that lasts from one of a session's commands to the next."""

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from quire.agent.journal import Journal
from quire.agent.redaction import SessionRedactor
from quire.agent.shell_script import Definitions, ShellReports, value_in, with_state
from quire.core.process import Launch, Runner, Sink
from quire.core.records import Record, new_id
from quire.core.text import KB, format_list
from quire.ledger.entries import ShellChanged, ShellDefinition
from quire.workspace.files import store_blob
from quire.workspace.secrets.names import is_random

_MAX_INLINE = 2 * KB
_MIN_SECRET = 6  # a shorter value turns up in others by chance
_NOT_FOUND = 127
_EXPORTED = re.compile(r"declare -\w*x")
# What Quire gives to one command would be stale in the next.
_PER_COMMAND = re.compile(
    r"variable ((?i:\w+_proxy)|GIT_CONFIG_(COUNT|PARAMETERS|(KEY|VALUE)_\d+)|QUIRE_\w+)"
)


class ShellMemory:
    """The variables, functions and aliases that a session's commands have set or unset.

    They are in the ledger, except for secrets, which last only as long as this object.
    """

    def __init__(
        self,
        journal: Journal,
        blobs: Path,
        redactor: Callable[[], SessionRedactor],
        tell_model: Callable[[str], object],
    ) -> None:
        self._journal = journal
        self._blobs = blobs
        self._redactor = redactor
        self._tell_model = tell_model
        self._texts: dict[str, str] = {}
        """Each secret by its id, and each blob that has been read by its name."""

    def wrap(self, runner: Runner, sandbox: str) -> Runner:
        """Return a runner under which launches marked with `shell` have that state."""
        return _RememberingRunner(self, runner, sandbox)

    def recall(self, sandbox: str) -> Definitions:
        """Return the state. What cannot be restored is forgotten, and the model is told."""
        view = self._journal.view
        # What one sandbox let a command define unasked must not run under a weaker one.
        kept = view.shell if view.shell_sandbox == sandbox else {}
        state = {key: text for key, each in kept.items() if (text := self._load(each)) is not None}
        if gone := [key for key in view.shell if key not in state]:
            why = "secrets are not stored" if kept else "the sandbox has changed"
            self._tell_model(f"The shell has lost {format_list(gone, 20)}, since {why}.")
            self._journal.record(ShellChanged(sandbox, dict.fromkeys(gone)))
        return state

    def variables(self) -> dict[str, str]:
        """Return the variables that commands have exported, with their values."""
        saved = self._journal.view.shell.items()
        texts = {key: self._load(each) or "" for key, each in saved if key.startswith("variable ")}
        return {k.partition(" ")[2]: value_in(t) for k, t in texts.items() if _EXPORTED.match(t)}

    def forget(self, sandbox: str) -> None:
        if known := self._journal.view.shell:
            self._journal.record(ShellChanged(sandbox, dict.fromkeys(known)))

    def update(self, sandbox: str, old: Definitions, new: Definitions) -> None:
        """Record how the state has changed, if it has."""
        changes: dict[str, ShellDefinition | None] = dict.fromkeys(sorted(old.keys() - new.keys()))
        changed = {key: text for key, text in new.items() if text != old.get(key)}
        for key, text in changed.items():  # so that a command which prints one gives nothing away
            # A loop's `token` is no secret, and must not be hidden wherever its value turns up.
            if key.startswith("variable ") and (_EXPORTED.match(text) or is_random(value_in(text))):
                self._redactor().note_variables({key.partition(" ")[2]: value_in(text)})
        secrets = {key for key, text in changed.items() if self._is_secret(key, text)}
        held = {key for key, each in self._journal.view.shell.items() if each.secret and key in old}
        values = {value_in(old[key]) for key in held} | {value_in(new[key]) for key in secrets}
        for key, text in changed.items():
            is_secret = key in secrets or _holds_any(text, values)
            changes[key] = self._save(text, is_secret=is_secret)
        if changes:
            self._journal.record(ShellChanged(sandbox, changes))

    def advise_on_missing_program(self, state: Definitions) -> None:
        """Say how to get out of a `PATH` under which nothing is found."""
        if (path := state.get("variable PATH")) is None:
            return
        if not any(os.access(f"{each}/ls", os.X_OK) for each in value_in(path).split(":")):
            self._tell_model(
                'The shell\'s PATH has no `ls`. bash with options={"reset":true} starts afresh.'
            )

    def _is_secret(self, key: str, text: str) -> bool:
        kind, _, name = key.partition(" ")
        redactor = self._redactor()
        if kind == "variable" and text:
            return redactor.is_secret(name, value_in(text))
        return redactor(text) != text

    def _save(self, text: str, *, is_secret: bool) -> ShellDefinition:
        if is_secret:
            self._texts[secret := new_id()] = text
            return ShellDefinition(secret=secret)
        if len(text) <= _MAX_INLINE and text.isascii():  # others need not be Unicode at all
            return ShellDefinition(text)
        return ShellDefinition(blob=store_blob(self._blobs, os.fsencode(text), ".sh").name)

    def _load(self, saved: ShellDefinition) -> str | None:
        if saved.blob and saved.blob not in self._texts:
            with suppress(OSError):
                data = (self._blobs / Path(saved.blob).name).read_bytes()
                self._texts[saved.blob] = os.fsdecode(data)
        name = saved.blob or saved.secret
        return self._texts.get(name) if name else saved.text


class _RememberingRunner(Record, frozen=True):
    """A runner that restores the state in the shells of `bash` and `verify`, and keeps theirs."""

    memory: ShellMemory
    runner: Runner
    sandbox: str

    async def run(self, launch: Launch, out: Sink, err: Sink | None = None) -> int:
        if not (use := launch.shell):
            return await self.runner.run(launch, out, err)
        if use.reset:
            self.memory.forget(self.sandbox)
        state = self.memory.recall(self.sandbox)
        withheld = {f"variable {name}" for name, value in launch.env.items() if value is None}
        given = {key: text for key, text in state.items() if key not in withheld}
        reports = ShellReports()
        status = await self.runner.run(with_state(launch, given), reports, out)
        if both := reports.start_and_end():
            new = _difference(*both)
            # A check was not given everything, and must not make the session lose the rest.
            rest = (key for key in state if use.is_check and not key.startswith("variable "))
            new = {key: state[key] for key in rest} | new
            self.memory.update(self.sandbox, state, new)
            state = new
        if status == _NOT_FOUND:
            self.memory.advise_on_missing_program(state)
        return status


def _difference(start: Definitions, end: Definitions) -> Definitions:
    """Return what differs from the start, without what Quire sets for each command."""
    ended = dict.fromkeys(start, "") | end
    changed = (key for key, text in ended.items() if text != start.get(key))
    return {k: ended[k] for k in changed if not (k in start and _PER_COMMAND.fullmatch(k))}


def _holds_any(text: str, values: Collection[str]) -> bool:
    return any(len(value) >= _MIN_SECRET and value in value_in(text) for value in values)
