"""The environment in which calls run: the sandbox or a node, and the recording of changes.

Its parts are loaded when a call first needs them, so a turn that only reads pays for none.
"""

from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from msgspec.structs import replace

from quire.agent.journal import Journal
from quire.agent.safety_rules import SafetyRules
from quire.core.effects import Calls, Delegates, Effect, Runs, Unknown, Writes
from quire.core.errors import QuireError, describe_error
from quire.core.events import Listener, warn_once
from quire.core.process import Runner, WithEnvironment
from quire.core.records import Record, now
from quire.core.tool import ToolResult
from quire.core.work import TreeInterval
from quire.ledger.entries import UNSANDBOXED, Snapshotted
from quire.models.keys import known_keys
from quire.project.validation.contract import PinnedContract
from quire.settings.paths import Paths
from quire.settings.schema import Settings

if TYPE_CHECKING:
    from quire.agent.sandboxing import MaskBuilder
    from quire.workspace.sandbox.confinement import Sandbox
    from quire.workspace.snapshots.recorder import ChangeRecorder
    from quire.workspace.snapshots.store import SnapshotStore

HIDDEN_KEY = "[key hidden]"


class RemoteCall(Record, frozen=True):
    """A call that is to run on a node, with the limits that it would have here."""

    node: str
    root: Path
    session: str
    project: Path
    guarded: Sequence[Path]
    write_roots: Sequence[Path] | None
    paths: Paths
    settings: Settings
    runner: Runner
    emit: Listener


class RemoteRunner(Runner, Protocol):
    """A runner for the commands of one `RemoteCall`."""

    @property
    def facts(self) -> dict[str, str]:
        """Where the latest command ran, and what confined it there."""


class CallStart(Record, frozen=True):
    """When a call began, and the project's tree then."""

    at: str
    tree: str


class CallEnvironment(Record, frozen=True):
    """Where one call runs.

    `sandbox` names what confines the runner, if it is meant for commands on this machine.
    """

    runner: Runner
    sandbox: str | None = None
    start: CallStart | None = None
    remote: RemoteRunner | None = None


class ToolEnvironment:
    """The sandbox, the snapshots and the safety rules in which a session's calls run."""

    def __init__(
        self,
        root: Path,
        paths: Paths,
        settings: Settings,
        journal: Journal,
        runner: Runner,
        api_key: str | None = None,
        write_roots: Sequence[Path] | None = None,
        covered: bool = False,
        project: Path | None = None,
        *,
        on_node: Callable[[RemoteCall], RemoteRunner],
    ) -> None:
        """A session is `covered` if it is a worker whose changes its orchestrator records too.

        If `root` is a worktree, the safety files are those of its `project`.
        """
        self._covered = covered
        self.project = project or root
        self._on_node = on_node
        self._in_turn = True
        self.root = root
        self.runner = runner
        self.write_roots = write_roots
        self.contract = PinnedContract(root, paths)
        self.safety_rules = SafetyRules(root, paths, settings.sandbox, journal.emit, self.project)
        self._paths = paths
        self._settings = settings
        self._api_key = api_key
        self._journal = journal
        self._masker: MaskBuilder | None = None
        self._hidden: Sequence[Path] = ()
        self._task = ""
        self._has_tree = False
        self._borrowed_spans: set[int] = set()
        self._warn_once = warn_once(journal.emit)

    @cached_property
    def sandbox(self) -> "Sandbox":
        from quire.workspace.sandbox.confinement import Sandbox

        return Sandbox(
            self.root,
            self._settings.sandbox,
            self.runner,
            spare_cache=self._paths.build_cache,
            keys=self.keys,
            emit=self._journal.emit,
        )

    @cached_property
    def keys(self) -> set[str]:
        return known_keys(self._settings.targets, self._paths, self._api_key)

    @cached_property
    def store(self) -> "SnapshotStore":
        from quire.workspace.snapshots.store import SnapshotStore

        return SnapshotStore(self._paths, self.root, self.runner, self._settings.undo)

    @cached_property
    def recorder(self) -> "ChangeRecorder":
        from quire.workspace.snapshots.recorder import ChangeRecorder

        session = self._journal.ledger.header.id
        emit = self._journal.emit
        return ChangeRecorder(
            self.store, session, self._task, emit, self._covered, in_turn=self._in_turn
        )

    @property
    def has_recorded(self) -> bool:
        return "recorder" in vars(self)

    def configure(self, settings: Settings) -> None:
        """Work by new settings from now on. Jobs that are running keep their sandbox."""
        if (settings.sandbox, settings.targets) != (self._settings.sandbox, self._settings.targets):
            vars(self).pop("sandbox", None)
            vars(self).pop("keys", None)
            self.safety_rules = SafetyRules(
                self.root, self._paths, settings.sandbox, self._journal.emit, self.project
            )
        if "store" in vars(self):
            self.store.limits = settings.undo
        self._settings = settings

    async def begin_turn(self, task: str) -> None:
        self._task = task
        self._has_tree = False
        self._in_turn = True
        self._borrowed_spans.clear()
        self.safety_rules.forget()
        self.contract.reload()
        self._warn_once(self.contract.fault)
        if self.has_recorded:
            self.sandbox.forget_repository()
            await self.recorder.begin_turn(task)

    async def end_turn(self) -> str | None:
        """End a turn, and return the tree that it leaves if it could have changed that."""
        self._in_turn = False
        if self.has_recorded:
            await self.recorder.end_turn()
        return await self.recorder.tree() if self._has_tree else None

    async def aclose(self) -> None:
        if self.has_recorded:
            from quire.workspace.snapshots.pruning import prune

            await self.recorder.aclose()
            with suppress(QuireError, OSError):  # it is tried again tomorrow
                await prune(self.store)

    def protected_from(self, effects: Sequence[Effect]) -> dict[str, str]:
        """Give the reason for each protected path. A project's checks may renew their outputs."""
        is_check = any(isinstance(effect, Runs) and effect.routine for effect in effects)
        every = self._journal.view.protected.values()
        return {p.path: p.reason for p in every if not (is_check and p.source == "validation")}

    @asynccontextmanager
    async def open_call(
        self, effects: Sequence[Effect], *, unsandboxed: bool
    ) -> AsyncIterator[CallEnvironment]:
        """Give one call its runner, and record what changes until the block ends."""
        written = [Path(effect.path) for effect in effects if isinstance(effect, Writes)]
        if any(isinstance(effect, Runs | Unknown) for effect in effects):
            call_env = self._place_on_node(effects) or await self._confine(
                effects, unsandboxed, self.write_roots
            )
            is_plan = any(isinstance(effect, Delegates) and effect.digest for effect in effects)
            if is_plan and call_env.sandbox != UNSANDBOXED:  # its set-up can write only to copies
                yield call_env
                return
            async with self.recording(written) as start:
                await self._note_borrowing(effects)
                yield replace(call_env, runner=self._with_trailers(call_env.runner), start=start)
        elif any(isinstance(effect, Calls) for effect in effects):
            async with self.recording() as start:
                yield CallEnvironment(self.runner, UNSANDBOXED, start)
        elif written:
            async with self.recording(written, whole=False):
                yield CallEnvironment(self.runner)
        else:
            yield CallEnvironment(self.runner)

    @asynccontextmanager
    async def recording(
        self, paths: Sequence[Path] = (), *, whole: bool = True, job: bool = False
    ) -> AsyncIterator[CallStart]:
        """Record what changes in the block. The turn's first tree goes into the ledger."""
        async with self.recorder.watch(paths, whole=whole, job=job) as before:
            if not self._has_tree:
                self._journal.record(Snapshotted(before.tree))
                self._has_tree = True
            yield CallStart(now(), before.tree)

    async def borrowed(self, changed: Collection[str]) -> tuple[str, ...]:
        """Choose the files that changed only as git brought in what was already written."""
        if not self._borrowed_spans:
            return ()
        own = await self.recorder.changed(lambda span, _: span not in self._borrowed_spans)
        return tuple(sorted(set(changed).difference(own)))

    async def interval_since(self, start: CallStart | None) -> TreeInterval | None:
        """Return the project's trees at the start of a command and now that it has ended."""
        after = start and await self.recorder.tree()
        return TreeInterval(start.at, start.tree, after) if start and after else None

    def redact(self, text: str) -> str:
        """Take keys out of a text, in case a file or a command held one."""
        for key in self.keys:
            text = text.replace(key, HIDDEN_KEY)
        return text

    def annotate(self, result: ToolResult, call_env: CallEnvironment) -> ToolResult:
        """Record what confined a call, and tell the model if that may have stopped a command."""
        if call_env.remote:
            return replace(result, details={**result.details, **call_env.remote.facts})
        if call_env.sandbox:
            result = replace(result, details={**result.details, "sandbox": call_env.sandbox})
        if "exitCode" not in result.details or call_env.sandbox == UNSANDBOXED:
            return result
        from quire.workspace.sandbox.diagnosis import diagnose

        backend, network = self.sandbox.backend, self._settings.sandbox.network
        names = [path.name for path in self._hidden if path.is_file() or path.name[:1] == "."]
        why = backend and diagnose(result.text, names, backend.name, network=network)
        return replace(result, text=f"{result.text}\n[sandbox] {why}") if why else result

    async def confined_to(self, folder: Path) -> Runner:
        """Return a runner that can write to no other part of the project."""
        return (await self._confine((), False, [folder])).runner

    async def _confine(
        self, effects: Sequence[Effect], unsandboxed: bool, write_roots: Sequence[Path] | None
    ) -> CallEnvironment:
        from quire.agent.sandboxing import MaskBuilder

        if unsandboxed:
            return CallEnvironment(self.sandbox.unconfined_runner(), UNSANDBOXED)
        if self._masker is None or self._masker.policy is not self.safety_rules.paths:
            self._masker = MaskBuilder(self.root, self.safety_rules.paths, self.runner)
        # Only what exists can be hidden, and the key may be made while a job is running.
        with suppress(OSError):
            self._paths.signing_key.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        masks = await self._masker.masks(self._guarded_paths(effects))
        runner = await self.sandbox.confined_runner(masks, write_roots)
        self._hidden = masks.hidden
        self._warn_once(self.sandbox.warning)
        self._warn_once(self._masker.finder.warning)
        return CallEnvironment(
            runner, self.sandbox.backend.name if self.sandbox.backend else UNSANDBOXED
        )

    def _place_on_node(self, effects: Sequence[Effect]) -> CallEnvironment | None:
        if not (node := next((e.node for e in effects if isinstance(e, Runs) and e.node), None)):
            return None
        call = RemoteCall(
            node,
            self.root,
            session=self._journal.ledger.header.id,
            project=self.project,
            guarded=self._guarded_paths(effects),
            write_roots=self.write_roots,
            paths=self._paths,
            settings=self._settings,
            runner=self.runner,
            emit=self._journal.emit,
        )
        remote = self._on_node(call)
        return CallEnvironment(remote, remote=remote)

    def _guarded_paths(self, effects: Sequence[Effect]) -> list[Path]:
        original = [self.project] if self.project != self.root else []
        return [*map(Path, self.protected_from(effects)), *self.contract.reference_files, *original]

    async def _note_borrowing(self, effects: Sequence[Effect]) -> None:
        from quire.safety.routine import is_history_checkout

        if any(isinstance(each, Runs) and is_history_checkout(each.command) for each in effects):
            self._borrowed_spans.add(await self.recorder.position())

    def _with_trailers(self, runner: Runner) -> Runner:
        """Return a runner under which `git commit` adds Quire's trailers."""
        from quire.receipts.commits.hooks import attributing_environment

        try:
            added = attributing_environment(self._paths, self.root, self._settings.attribution)
        except OSError as error:
            self._warn_once(f"The agent's commits get no trailers: {describe_error(error)}.")
            return runner
        return WithEnvironment(runner, added)
