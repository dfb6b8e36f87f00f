"""The environment in which calls run: the sandbox or a node, and the recording of changes.

Its parts are loaded when a call first needs them, so a turn that only reads pays for none.
"""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from quire.agent.journal import Journal
from quire.agent.remote_calls import RemoteCall, RemoteRunner, has_own_copy
from quire.agent.safety_rules import SafetyRules
from quire.core.effects import Calls, Delegates, Effect, Grant, Runs, Unknown, Writes
from quire.core.errors import QuireError, ToolError, describe_error
from quire.core.events import warn_once
from quire.core.paths import as_path
from quire.core.process import Runner, WithEnvironment, ignore
from quire.core.records import Record
from quire.core.tool import ToolResult
from quire.core.work import ParentSpan
from quire.ledger.entries import UNSANDBOXED, Snapshotted
from quire.models.keys import known_keys
from quire.project.validation.contract import PinnedContract
from quire.settings.paths import Paths
from quire.settings.schema import Settings
from quire.workspace.files import real_path

if TYPE_CHECKING:
    from quire.agent.confiner import Confiner
    from quire.agent.redaction import SessionRedactor
    from quire.agent.shell import ShellMemory
    from quire.workspace.sandbox.confinement import Access, JobView, Sandbox
    from quire.workspace.sandbox.isolation import Isolation
    from quire.workspace.undo.coverage import Coverage
    from quire.workspace.undo.log import Author
    from quire.workspace.undo.recorder import ChangeRecorder
    from quire.workspace.undo.spans import Span
    from quire.workspace.undo.store import UndoStore

_current_span = ContextVar["Span"]("span")
_current_remote = ContextVar["RemoteRunner | None"]("remote", default=None)


class CallEnvironment(Record, frozen=True):
    """Where one call runs.

    `sandbox` names what confines the runner, if it is meant for commands on this machine.
    """

    runner: Runner
    sandbox: str | None = None
    span: "Span | None" = None
    remote: RemoteRunner | None = None
    refusals: Sequence[str] = ()
    """Why the proxy has turned the requests of its commands down."""


class ToolEnvironment:
    """The sandbox, the record of changes and the safety rules in which a session's calls run."""

    def __init__(
        self,
        root: Path,
        paths: Paths,
        settings: Settings,
        journal: Journal,
        runner: Runner,
        api_key: str | None = None,
        write_roots: Sequence[Path] | None = None,
        parent: ParentSpan | None = None,
        project: Path | None = None,
        *,
        on_node: Callable[[RemoteCall], RemoteRunner],
    ) -> None:
        """Set up the environment. A worker's changes are undone as part of its `parent`.

        If `root` is a worktree, the safety files are those of its `project`.
        """
        self._parent = parent
        self.job: JobView | None = None
        """The scheduler's job that a worker runs in."""
        self.project = project or root
        self._on_node = on_node
        self._in_turn = True
        self.root = root
        self.runner = runner
        self.write_roots = write_roots
        self.contract = PinnedContract(root, paths)
        self._paths = paths
        self._settings = settings
        self._api_key = api_key
        self._journal = journal
        self.safety_rules = self._load_rules(settings)
        self._builds_on_nodes: dict[str, dict[str, tuple[int, int]]] = {}
        self._retired: list[Sandbox] = []
        self._task = ""
        self._has_taken_tree = False
        self.tell_model: Callable[[str], object] = ignore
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
            job=self.job,
        )

    @cached_property
    def keys(self) -> set[str]:
        return known_keys(self._settings.targets, self._paths, self._api_key)

    @cached_property
    def redactor(self) -> "SessionRedactor":
        from quire.agent.redaction import SessionRedactor

        return SessionRedactor({self.root, self.project}, self.keys)

    @cached_property
    def shell(self) -> "ShellMemory":
        from quire.agent.shell import ShellMemory

        return ShellMemory(self._journal, self._paths.blobs, lambda: self.redactor, self.tell_model)

    @cached_property
    def store(self) -> "UndoStore":
        from quire.workspace.undo.store import UndoStore

        return UndoStore(self._paths, self.root, self.runner, self._settings.undo)

    @cached_property
    def recorder(self) -> "ChangeRecorder":
        from quire.workspace.undo.recorder import ChangeRecorder

        session = self._journal.ledger.header.id
        recorder = ChangeRecorder(self.store, session, self._journal.emit, self._parent)
        recorder.tell_model = lambda reason: self.tell_model(reason)
        if self._in_turn:
            recorder.begin_turn(self._task)
        return recorder

    @cached_property
    def _confiner(self) -> "Confiner":
        from quire.agent.confiner import Confiner

        return Confiner(self, self._paths.signing_key.parent, self._warn_once)

    @property
    def has_recorded(self) -> bool:
        return "recorder" in vars(self)

    def configure(self, settings: Settings) -> None:
        """Work by new settings from now on. Jobs that are running keep their sandbox."""
        if (settings.sandbox, settings.targets) != (self._settings.sandbox, self._settings.targets):
            self._retired += filter(None, [vars(self).pop("sandbox", None)])
            vars(self).pop("keys", None)
            self.safety_rules = self._load_rules(settings)
        if "store" in vars(self):
            self.store.limits = settings.undo
        self._settings = settings
        if "redactor" in vars(self):
            self.redactor.add(self.keys)

    async def begin_turn(self, task: str) -> None:
        self._task = task
        self._has_taken_tree = False
        self._in_turn = True
        self.safety_rules.forget()
        self.contract.reload()
        self._warn_once(self.contract.fault)
        if self.has_recorded:
            self.sandbox.forget_repository()
            self.recorder.begin_turn(task)

    async def end_turn(self, *, has_changed: bool) -> str | None:
        """End a turn, and return the tree that it leaves, if it changed or checked anything.

        The tree from before its changes goes into the ledger.
        """
        self._in_turn = False
        if not self.has_recorded:
            return None
        from quire.receipts.changed_tests import changed_tests

        try:
            if tree := await self.tree() if has_changed or self._has_taken_tree else None:
                before = await self.recorder.tree_before_turn()
                tests = await changed_tests(self.store, before, tree, self.root)
                self._journal.record(Snapshotted(before, tuple(tests)))
        except (ToolError, OSError) as error:
            self._warn_once(f"The receipt will name no tree: {describe_error(error)}.")
            return None
        finally:
            self.recorder.end_turn()
        return tree

    async def tree(self) -> str | None:
        """Return the tree of the project's source files, unless it cannot be taken."""
        try:
            tree = await self.recorder.tree()
        except (ToolError, OSError) as error:
            self._warn_once(f"The receipt will name no tree: {describe_error(error)}.")
            return None
        self._has_taken_tree = True
        return tree

    async def aclose(self) -> None:
        for sandbox in filter(None, (*self._retired, vars(self).get("sandbox"))):
            await sandbox.aclose()
        if self.has_recorded:
            from quire.workspace.undo.pruning import prune

            self.recorder.close()
            with suppress(QuireError, OSError):  # it is tried again tomorrow
                await prune(self.store)

    @property
    def grants(self) -> set[Grant]:
        """What the user has approved for this session, or for always."""
        return self._journal.view.grants | self.safety_rules.grants

    def access(self, effects: Sequence[Effect] = ()) -> "Access":
        """Return the folders and hosts that are granted, with those of an approved call.

        A run that is held to write roots gets no folder.
        """
        from quire.workspace.sandbox.confinement import Access

        runs = [effect for effect in effects if isinstance(effect, Runs)]
        folders = {grant.subject for grant in self.grants if grant.kind == "folder"}
        hosts = {grant.subject for grant in self.grants if grant.kind == "host"}
        # Nobody was asked about a folder that is open already, so it must open nothing more.
        known = [self.root, as_path("/dev/shm"), *self.sandbox.scratch, *map(Path, folders)]
        asked = (each for run in runs for each in run.folders)
        folders.update([each for each in asked if not any(map(Path(each).is_relative_to, known))])
        hosts.update(*(run.hosts for run in runs))
        # A link that has taken a folder's place leads somewhere that was not granted.
        real = [path for path in map(Path, sorted(folders)) if real_path(path) == path]
        return Access(real if self.write_roots is None else [], sorted(hosts))

    def coverage(self, named: Sequence[Path] = ()) -> "Coverage":
        """Return what undo covers of a program that keeps state of its own elsewhere."""
        from quire.agent.sandboxing import granted_folders
        from quire.workspace.undo.coverage import Coverage

        granted = granted_folders(self.sandbox, self.access().folders)
        others = [p for p in named if not any(map(p.is_relative_to, (self.root, *granted)))]
        return Coverage(self.store, granted=granted, named=others, caches=self.sandbox.caches)

    def is_unsaved(self, path: Path) -> bool:
        """Tell whether a path is in a shared build cache, or is or holds what undo excludes."""
        from quire.workspace.undo.coverage import is_excluded

        name = str(path).removeprefix(f"{self.root}/")
        patterns = self._settings.undo.exclude
        holds_excluded = any(each.startswith(f"{name}/") for each in patterns)
        is_shared = any(map(path.is_relative_to, self.sandbox.shared_caches))
        is_stored = any(map(path.is_relative_to, self.sandbox.package_stores))
        return (is_shared and not is_stored) or holds_excluded or is_excluded(name, patterns)

    def protected_from(self, effects: Sequence[Effect]) -> dict[str, str]:
        """Give the reason for each protected path. A project's checks may renew their outputs."""
        is_check = any(isinstance(effect, Runs) and effect.routine for effect in effects)
        every = self._journal.view.protected.values()
        return {p.path: p.reason for p in every if not (is_check and p.source == "validation")}

    @property
    def span(self) -> "Span":
        """The span of the call that is running."""
        return _current_span.get()

    @property
    def remote(self) -> RemoteRunner | None:
        """The runner of the call that is running, if its commands go to a node."""
        return _current_remote.get()

    @asynccontextmanager
    async def open_call(
        self,
        effects: Sequence[Effect],
        *,
        unsandboxed: bool,
        write_roots: Sequence[Path] | None = None,
        by_user: bool = False,
    ) -> AsyncIterator[CallEnvironment]:
        """Give one call its runner, and record what it changes.

        `write_roots` narrow where in the project its commands may write. Quire takes no credit for
        the changes or commits of a call `by_user`, such as a hook's. A tool that `Calls` another
        program records that program's changes itself, in the call's `span`.
        """
        written = [Path(effect.path) for effect in effects if isinstance(effect, Writes)]
        runs = any(isinstance(effect, Runs | Unknown) for effect in effects)
        is_unseen = any(isinstance(effect, Calls | Unknown) for effect in effects)
        is_plan = any(isinstance(effect, Delegates) and effect.digest for effect in effects)
        if is_plan or not (runs or is_unseen or written):  # a plan's set-up is a call of its own
            yield CallEnvironment(self.runner)
            return
        node = next((each.node for each in effects if isinstance(each, Runs) and each.node), None)
        runs_here = runs and not node
        scan = runs_here and not await self.can_intercept()
        is_privileged = runs_here and self._is_privileged(effects, unsandboxed)
        can_intercept = not (scan or is_privileged)
        is_python = Unknown() in effects
        # This comes first, since the sandbox shows only the hooks that exist.
        can_commit = runs and not has_own_copy(self._settings, node)
        trailers = self._trailer_variables("other" if by_user else "agent") if can_commit else {}
        async with (
            self.recorder.span(written, scan=scan, in_doubt=is_privileged or is_python) as span,
            AsyncExitStack() as stack,
        ):
            if node:
                call_env = self._place_on_node(node, effects, span)
            elif runs:
                roots = self.write_roots if write_roots is None else write_roots
                call_env = await self._confine(effects, unsandboxed, roots, span, can_intercept)
            else:
                call_env = CallEnvironment(self.runner, UNSANDBOXED if is_unseen else None)
            if runs:
                from quire.agent.credit import assign_credit

                assign_credit(effects, span, by_user=by_user)
                call_env = replace(call_env, runner=WithEnvironment(call_env.runner, trailers))
            if is_python:
                from quire.workspace.undo.python_writes import saving_python_writes

                await stack.enter_async_context(saving_python_writes(span, self.coverage()))
            token = _current_span.set(span)
            remote_token = _current_remote.set(call_env.remote)
            try:
                yield replace(call_env, span=span)
            finally:
                _current_span.reset(token)
                _current_remote.reset(remote_token)

    @asynccontextmanager
    async def open_delegate(self) -> AsyncIterator[Runner]:
        """Give another agent a runner that confines nothing, and record its work in the project."""
        from quire.agent.sandboxing import intercepted

        can_intercept = not await self.sandbox.interception_fault()
        runner: Runner = WithEnvironment(self.runner, self._trailer_variables("delegate"))
        async with self.recorder.span(scan=not can_intercept) as span:
            span.credit("delegate")
            if can_intercept:
                runner = intercepted(
                    span, self.store, self.sandbox, runner, backend=None, everywhere=False
                )
            yield runner

    async def read_only_runner(
        self, effects: Sequence[Effect], guarded: Sequence[Path], isolation: "Isolation | None"
    ) -> Runner:
        """Return a runner with the shell's state, which cannot write the project or `guarded`.

        Undo does not pause its writes, so that they can be timed.
        """
        access = self.access(effects)
        runner = await self._confiner.runner([*guarded, *access.folders], [], access, isolation)
        backend = self.sandbox.backend
        return self.shell.wrap(runner, backend.name if backend else UNSANDBOXED)

    async def can_intercept(self) -> bool:
        """Tell whether writes can be intercepted on this machine, and warn if not."""
        if fault := await self.sandbox.interception_fault():
            self._warn_once(
                f"Undo falls back on snapshots, because {fault}. "
                "`quire doctor` says what they lack."
            )
        return not fault

    def redact(self, text: str) -> str:
        """Take secrets out of a text, in case a file or a command held one."""
        return self.redactor(text)

    def annotate(self, result: ToolResult, call_env: CallEnvironment) -> ToolResult:
        """Record what confined a call, and tell the model if that or undo stopped a command."""
        if call_env.span and call_env.span.refusals:
            notes = "".join(f"\n[undo] {each}" for each in call_env.span.advice)
            result = replace(result, text=result.text + notes)
        if call_env.remote:
            return replace(result, details={**result.details, **call_env.remote.facts})
        if call_env.sandbox:
            result = replace(result, details={**result.details, "sandbox": call_env.sandbox})
        if "exitCode" not in result.details or call_env.sandbox == UNSANDBOXED:
            return result
        reasons = self._confiner.explain(result.text, call_env.refusals)
        return replace(result, text=result.text + "".join(f"\n[sandbox] {why}" for why in reasons))

    def _load_rules(self, settings: Settings) -> SafetyRules:
        return SafetyRules(
            self.root,
            self._paths,
            settings.sandbox,
            self._journal.emit,
            self.project,
            ledger=self._journal.ledger.path,
            folders=lambda: self.access().folders,
        )

    def _is_privileged(self, effects: Sequence[Effect], unsandboxed: bool) -> bool:
        from quire.workspace.interception.privileges import needs_privileges

        commands = (effect.command for effect in effects if isinstance(effect, Runs))
        is_confined = self.sandbox.backend and not unsandboxed
        return not is_confined and any(map(needs_privileges, commands))

    async def _confine(
        self,
        effects: Sequence[Effect],
        unsandboxed: bool,
        write_roots: Sequence[Path] | None,
        span: "Span",
        can_intercept: bool,
    ) -> CallEnvironment:
        from quire.agent.sandboxing import intercepted, uncopied_paths

        backend = None if unsandboxed else self.sandbox.backend
        access = self.access(effects)
        if unsandboxed:
            wrapped = self.sandbox.unconfined_runner()
        else:
            commands = [effect.command for effect in effects if isinstance(effect, Runs)]
            uncopied = [] if can_intercept else uncopied_paths(span, self.store, commands)
            guarded = [*self._guarded_paths(effects), *uncopied]
            wrapped = await self._confiner.runner(guarded, write_roots, access)
        runner: Runner = wrapped
        if can_intercept:
            runner = intercepted(
                span, self.store, self.sandbox, runner, backend=backend, folders=access.folders
            )
        name = backend.name if backend else UNSANDBOXED
        if not unsandboxed:
            runner = self.shell.wrap(runner, name)
        return CallEnvironment(runner, name, refusals=wrapped.refusals)

    def _place_on_node(self, node: str, effects: Sequence[Effect], span: "Span") -> CallEnvironment:
        access, sandbox = self.access(effects), self._settings.sandbox
        sandbox = replace(
            sandbox,
            writable=[*sandbox.writable, *map(str, access.folders)],
            hosts=[*sandbox.hosts, *access.hosts],
        )
        call = RemoteCall(
            node,
            self.root,
            session=self._journal.ledger.header.id,
            project=self.project,
            guarded=self._guarded_paths(effects),
            write_roots=self.write_roots,
            paths=self._paths,
            settings=replace(self._settings, sandbox=sandbox),
            runner=self.runner,
            emit=self._journal.emit,
            parent=span.as_parent,
            outputs=[glob for each in effects if isinstance(each, Runs) for glob in each.outputs],
            record=partial(self.recorder.saving, span),
            builds=self._builds_on_nodes,
        )
        remote = self._on_node(call)
        return CallEnvironment(remote, remote=remote)

    def _guarded_paths(self, effects: Sequence[Effect]) -> list[Path]:
        original = [self.project] if self.project != self.root else []
        return [*map(Path, self.protected_from(effects)), *self.contract.reference_files, *original]

    def _trailer_variables(self, author: "Author") -> Mapping[str, str | None]:
        from quire.agent.credit import trailer_variables

        attribution = self._settings.attribution
        return trailer_variables(author, self._paths, self.root, attribution, self._warn_once)
