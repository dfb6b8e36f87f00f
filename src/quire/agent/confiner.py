"""Hiding files from a session's commands, and telling the model what the sandbox has stopped."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from quire.agent.masking import MaskBuilder
from quire.agent.redaction import SessionRedactor
from quire.agent.safety_rules import SafetyRules
from quire.core.text import format_list
from quire.workspace.files import display_path
from quire.workspace.sandbox.confinement import Access, Masks, Sandbox
from quire.workspace.sandbox.diagnosis import diagnose
from quire.workspace.sandbox.runner import SandboxedRunner

if TYPE_CHECKING:
    from quire.workspace.sandbox.isolation import Isolation


class _Session(Protocol):
    """The parts of a session that confine a command. New settings replace some of them."""

    safety_rules: SafetyRules
    tell_model: Callable[[str], object]

    @property
    def sandbox(self) -> Sandbox: ...

    @property
    def redactor(self) -> SessionRedactor: ...


class Confiner:
    """A source of sandboxed runners, by the session's rules and the files as they now are."""

    def __init__(
        self, session: _Session, key_folder: Path, warn: Callable[[str | None], object]
    ) -> None:
        self._session = session
        self._key_folder = key_folder
        self._warn = warn
        self._masker: MaskBuilder | None = None
        self._masks: Masks | None = None
        self._named_stand_ins: set[Path] = set()

    async def runner(
        self,
        guarded: list[Path],
        write_roots: Sequence[Path] | None,
        access: Access,
        isolation: "Isolation | None" = None,
    ) -> SandboxedRunner:
        sandbox, policy = self._session.sandbox, self._session.safety_rules.paths
        if self._masker is None or self._masker.policy is not policy:
            self._masker = MaskBuilder(sandbox.root, policy, sandbox.runner)
        # Only what exists can be hidden, and the key may be made while a job is running.
        with suppress(OSError):
            self._key_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        masks = await sandbox.prepare_during(self._masker.masks(guarded, sandbox, access))
        runner = await sandbox.confined_runner(masks, write_roots, access, isolation)
        self._masks = masks
        self._name_stand_ins(runner.stand_ins)
        self._session.redactor.note_secret_files(masks.hidden)
        self._warn(sandbox.warning)
        self._warn(self._masker.warning)
        return runner

    def explain(self, output: str, refusals: Sequence[str]) -> list[str]:
        """Say what the sandbox kept from a command, by its output and the proxy's `refusals`."""
        sandbox = self._session.sandbox
        reasons = list(dict.fromkeys(refusals))
        if sandbox.backend and self._masks:
            # The proxy's own word on a host is better than a guess.
            is_explained = sandbox.settings.network or bool(reasons)
            found = diagnose(output, self._masks, sandbox.backend.name, network=is_explained)
            reasons += filter(None, [found])
        return reasons

    def _name_stand_ins(self, paths: Sequence[Path]) -> None:
        """Tell the model of each file that reads as a placeholder, since that gives no error."""
        if new := [path for path in paths if path not in self._named_stand_ins]:
            self._named_stand_ins.update(new)
            names = format_list([display_path(self._session.sandbox.root, p) for p in new], 10)
            self._session.tell_model(
                f"Commands see only a placeholder for {names}, which may hold secrets, and git "
                "shows no change there. The user can open a file with sandbox.readable."
            )
