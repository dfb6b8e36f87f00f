"""A session's sandbox: the rules under which each command runs."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from msgspec.structs import replace

from quire.core.errors import ToolError
from quire.core.events import Listener, Notice
from quire.core.paths import as_path
from quire.core.process import Runner, WithPrefix
from quire.core.records import Record, new_id
from quire.settings.paths import OUTPUT_FOLDERS, PROJECT_FOLDER, private_cache
from quire.settings.schema import SandboxSettings
from quire.settings.site import local_site
from quire.workspace.environment import secret_variables, user_environment
from quire.workspace.files import RealPaths, real_path, resolve
from quire.workspace.sandbox.backend_choice import best_backend
from quire.workspace.sandbox.host_resources import build_caches, package_stores, temporary_folders
from quire.workspace.sandbox.network import CommandNetwork, SessionNetwork
from quire.workspace.sandbox.repository import GitFolders, controls_of, find_git_folders
from quire.workspace.sandbox.rules import SandboxBackend, SandboxRules, is_under
from quire.workspace.sandbox.runner import SandboxedRunner

if TYPE_CHECKING:
    from quire.workspace.interception.operations import CallGuard
    from quire.workspace.interception.peers import PeerGuard
    from quire.workspace.sandbox.git_view import GitView
    from quire.workspace.sandbox.isolation import Isolation

_T = TypeVar("_T")


class Masks(Record, frozen=True):
    """The paths that policy keeps from a command. `repositories` are git folders in the project."""

    hidden: Sequence[Path] = ()
    read_only: Sequence[Path] = ()
    repositories: Sequence[Path] = ()
    closed: Sequence[Path] = ()
    """The home's dot entries and Quire's folders: hidden too, but for what is open inside them."""
    shown: Sequence[Path] = ()
    unmounted: Sequence[str] = ()
    """The globs of hidden files that are too many to mount, which the `guard` keeps."""
    guard: "CallGuard | None" = None

    def hides(self, path: Path) -> bool:
        """Tell whether a real path, which need not exist, is behind a mount that hides it."""
        masked = {*self.hidden, *self.closed}
        around = (each for each in (path, *path.parents) if each in masked or each in self.shown)
        return next(around, None) in masked


class Access(Record, frozen=True):
    """What the user has opened to a command, beyond what the settings do."""

    folders: Sequence[Path] = ()
    hosts: Sequence[str] = ()


class JobView(Protocol):
    """What a sandbox inside a scheduler's job needs, for its commands to use that job's nodes."""

    hidden: Sequence[Path]
    shown: Sequence[Path]
    stand_ins: Mapping[Path, Path]
    sockets: Sequence[Path]
    peers: "PeerGuard | None"
    """With one, commands are on the node's network, and it keeps them to the job's nodes."""

    def runner(
        self,
        sandbox: "Sandbox",
        guarded: Sequence[Path],
        write_roots: Sequence[Path] | None,
        access: Access,
    ) -> Runner:
        """Return what starts the sandbox of a command with these limits."""


class Sandbox:
    """A source of runners that withhold credentials and, if asked, confine their commands."""

    def __init__(
        self,
        root: Path,
        settings: SandboxSettings,
        runner: Runner,
        *,
        spare_cache: Path,
        keys: Collection[str],
        emit: Listener,
        job: JobView | None = None,
    ) -> None:
        self.job = job
        self.settings = local_site().bind_sandbox(settings)
        self.backend: SandboxBackend | None = None
        self.failures: list[str] = []
        """Why the better sandboxes cannot be used."""
        self.root = root
        self.runner = runner
        self._emit = emit
        self._private_cache = private_cache(real_path(spare_cache), root)
        self._git_view: GitView | None = None
        self._keys = keys
        self._repository: GitFolders | None = None
        self._interception: str | None = None
        self.is_chosen = False
        self._network = SessionNetwork(root, runner)

    async def aclose(self) -> None:
        await self._network.aclose()
        if self._git_view:
            self._git_view.close()

    async def choose_backend(self) -> None:
        """Find out, once, which sandbox works here."""
        if not self.is_chosen:
            wanted = self.settings.backend
            self.backend, self.failures = await best_backend(wanted, self.runner, self.root)
            self.is_chosen = True

    @property
    def gaps(self) -> list[str]:
        """The protections that this sandbox does not enforce."""
        if self.backend is None:
            return ["commands can read, write and reach all that you can"]
        return self.backend.gaps(SandboxRules(network=self.settings.network))

    @property
    def is_required(self) -> bool:
        """Whether the user named a sandbox, so that no command may run without it."""
        return self.settings.backend not in ("auto", "off")

    @property
    def warning(self) -> str | None:
        """The warning to show before the first command, or None if everything is enforced."""
        if self.backend and self.backend.name == "bubblewrap":
            return None
        backend = self.backend
        state = f"under {backend.name}, a weaker sandbox" if backend else "with no sandbox"
        because = f", because {' and '.join(self.failures)}" if self.failures else ""
        return f"Commands run {state}{because}. `quire doctor` says what is not enforced."

    @cached_property
    def scratch(self) -> list[Path]:
        """Where commands may write besides the project."""
        return [*temporary_folders(), *self.caches, *self.granted]

    @property
    def caches(self) -> list[Path]:
        return self._caches[0]

    @property
    def shared_caches(self) -> list[Path]:
        """The caches that the user's other projects use too."""
        return [each for each in self.caches if each != self._private_cache]

    @cached_property
    def package_stores(self) -> list[Path]:
        """The folders among the shared caches in which undo covers what was already there."""
        return package_stores()

    @cached_property
    def granted(self) -> list[Path]:
        """The folders outside the project that the user has opened to commands."""
        return [resolve(self.root, os.path.expandvars(each)) for each in self.settings.writable]

    @property
    def withheld(self) -> list[str]:
        """The variables that commands do not get."""
        return [name for name, value in self._environment.items() if value is None]

    async def is_whole(self) -> bool:
        """Tell whether a command in the sandbox can leak nothing, and change nothing unsaved."""
        await self.choose_backend()
        is_closed = self.backend and self.backend.name == "bubblewrap" and not self.settings.network
        return bool(is_closed) and not await self.interception_fault()

    async def interception_fault(self) -> str | None:
        """Say why the writes of commands in this sandbox cannot be intercepted, if they cannot."""
        from quire.workspace.interception.probe import interception_fault

        if self._interception is None:
            await self.choose_backend()
            runner, has_set_up = self.runner, False
            if backend := self.backend:
                runner, has_set_up = backend.confine(runner, SandboxRules()), backend.has_set_up
            fault = await interception_fault(runner, self.root, has_set_up=has_set_up)
            self._interception = fault or ""
        return self._interception or None

    async def prepare_during(self, work: Awaitable[_T]) -> _T:
        """Do some work, and meanwhile make the network that a first confined command needs."""
        is_wrapped = self.backend and self.backend.name == "bubblewrap"
        if not is_wrapped or self.job or self.settings.network or self._network.was_started:
            return await work
        starting = asyncio.create_task(self._network.start())
        try:
            result = await work
            await starting
        finally:
            starting.cancel()
            await asyncio.wait([starting])
        return result

    def forget_repository(self) -> None:
        """Forget what is known of the repository, which the user may have set up anew."""
        self._repository = None

    def unconfined_runner(self) -> SandboxedRunner:
        """Return a runner that confines nothing, but still withholds credentials."""
        return SandboxedRunner(self.runner, self._environment)

    async def confined_runner(
        self,
        masks: Masks,
        write_roots: Sequence[Path] | None,
        access: Access,
        isolation: "Isolation | None" = None,
    ) -> SandboxedRunner:
        """Return a confining runner. Any `write_roots` limit where in the project it writes.

        Only bubblewrap enforces an `isolation`.
        """
        await self.choose_backend()
        job = self.job
        runner = job.runner(self, masks.read_only, write_roots, access) if job else self.runner
        if (backend := self.backend) is None:
            if self.is_required:
                remedy = local_site().sandbox_refusal() or "Change sandbox.backend."
                raise ToolError(f"Not run: {self.failures[0]}. {remedy}")
            return replace(self.unconfined_runner(), runner=runner)
        if self._repository is None or not self._repository.controls:
            self._repository = await find_git_folders(self.root, self.runner)
        nested = (path for folder in masks.repositories for path in controls_of(folder))
        controls = {*self._repository.controls, *nested}
        network, peers = await self._open_network(backend, access)
        if job:
            masks = replace(masks, hidden=[*masks.hidden, *_existing_paths(job.hidden)])
            masks = replace(masks, shown=[*masks.shown, *filter(masks.hides, job.shown)])
        rules = self._build_rules(masks, write_roots, controls, self._repository.writable, access)
        rules = replace(rules, network=self.settings.network or bool(network.prefix or peers))
        rules = replace(rules, sockets=job.sockets if job else ())
        if masks.guard:
            masks.guard.refusals = network.refusals
        caches = self._caches[1]
        if backend.name == "bubblewrap":
            stand_ins = await self._git_stand_ins(rules, masks, access)
            if self._user_cache in masks.closed:
                stand_ins[self._user_cache] = self._private_cache
                caches = self._share_user_cache(rules)
            rules = replace(rules, stand_ins={**stand_ins, **(job.stand_ins if job else {})})
            if isolation:
                rules = self._isolate(rules, masks, isolation)
                caches = {**caches, **self._tool_caches}
        real = RealPaths()
        absent = [p for p in controls if not os.path.lexists(p) and rules.is_writable(real[str(p)])]
        return SandboxedRunner(
            backend.confine(WithPrefix(runner, lambda _: network.prefix), rules),
            {**self._environment, **caches, **network.environment},
            lambda: self._quarantine(absent),
            network.refusals,
            masks.guard,
            backend.has_set_up,
            [path for path in masks.hidden if path in rules.stand_ins],
            peers,
        )

    async def _open_network(
        self, backend: SandboxBackend, access: Access
    ) -> "tuple[CommandNetwork, PeerGuard | None]":
        """Return a command's network, and the guard of it if that is the node's own."""
        if self.settings.network:
            return CommandNetwork(), None
        peers = self.job.peers if self.job and not await self.interception_fault() else None
        if backend.name != "bubblewrap":
            return CommandNetwork(), peers
        hosts = (*self.settings.hosts, *access.hosts)
        allowed = [host for host in hosts if not local_site().host_refusal(host)]
        return await self._network.for_command(allowed, on_node=bool(peers)), peers

    def _isolate(self, rules: SandboxRules, masks: Masks, isolation: "Isolation") -> SandboxRules:
        """Make the temporary folders and the cache private, but for the caches of build tools."""
        from quire.workspace.sandbox.isolation import isolated_rules

        tools = [Path(each) for each in self._tool_caches.values()]
        for folder in tools:
            with suppress(OSError):
                folder.mkdir()
        kept = [folder for folder in tools if folder.is_dir() and not folder.is_symlink()]
        folders = [*temporary_folders(), self._private_cache]
        outside = [folder for folder in folders if not is_under(folder, [self.root])]
        is_hidden = replace(masks, shown=rules.shown).hides
        return isolated_rules(rules, isolation, outside, kept, is_hidden)

    @property
    def _tool_caches(self) -> dict[str, str]:
        return {name: path for name, path in self._caches[1].items() if name != "XDG_CACHE_HOME"}

    def make_caches(self) -> None:
        """Make the folders of the caches. Only what exists can be hidden, or mounted over."""
        for folder in (self._user_cache, self._private_cache):
            with suppress(OSError):
                folder.mkdir(mode=0o700, parents=folder == self._private_cache, exist_ok=True)

    async def _git_stand_ins(
        self, rules: SandboxRules, masks: Masks, access: Access
    ) -> dict[Path, Path]:
        """Return the mounts under which git leaves alone the hidden files that it could change."""
        tops = [self.root, *self.granted, *access.folders]
        hidden = [path for path in rules.hidden if is_under(path, tops)]
        if not (hidden or masks.unmounted):
            return {}
        from quire.workspace.sandbox.git_view import GitView

        self._git_view = self._git_view or GitView(self._private_cache.parent, self.runner)
        tops += self._repository.writable if self._repository else ()
        return await self._git_view.stand_ins(
            self.root, hidden, masks.unmounted, lambda p: is_under(p, tops) and not masks.hides(p)
        )

    def _share_user_cache(self, rules: SandboxRules) -> dict[str, str]:
        """Make room in the private cache for what is open in the user's. Return the variables."""
        usual, private = self._user_cache, self._private_cache
        inside = [path for path in rules.shown if is_under(path, [usual])]
        for relative in (path.relative_to(usual) for path in inside):
            for step in (*reversed(relative.parents), relative):
                if (private / step).is_symlink():  # a command left it where a mount is to go
                    (private / step).unlink(missing_ok=True)
        variables = self._caches[1]
        if any(path != private for path in inside):  # which tools find only by the usual name
            return {k: v.replace(str(private), str(usual), 1) for k, v in variables.items()}
        return variables

    def _build_rules(
        self,
        masks: Masks,
        write_roots: Sequence[Path] | None,
        controls: Iterable[Path],
        git_folders: Sequence[Path],
        access: Access,
    ) -> SandboxRules:
        own = self.root / PROJECT_FOLDER
        real = RealPaths()
        outputs = [own / name for name in OUTPUT_FOLDERS if real.is_real(f"{own}/{name}")]
        writable = [self.root, *outputs, *git_folders] if write_roots is None else write_roots
        granted = [*self.granted, *access.folders]
        # A program that a command could change would later run unconfined.
        opened = [*self.scratch, *access.folders]
        protected = [p for p in self._program_folders if p not in opened and is_under(p, opened)]
        protected += (folder / PROJECT_FOLDER for folder in granted)
        if write_roots is not None and self.root not in write_roots:
            protected.append(self.root)
        writable = _existing_paths([*self.scratch, *access.folders, *writable], real)
        hidden = _existing_paths(masks.hidden, real)
        # These open a closed folder, but not a secret one.
        needed = [p for p in writable if is_under(p.parent, masks.closed)]
        shown = [path for path in needed if not is_under(path, hidden)]
        return SandboxRules(
            writable=writable,
            read_only=_existing_paths([own, *controls, *protected, *masks.read_only], real),
            hidden=list(dict.fromkeys([*hidden, *masks.closed])),
            shown=list(dict.fromkeys([*shown, *filter(os.path.lexists, masks.shown)])),
        )

    def _quarantine(self, absent: list[Path]) -> None:
        """Rename git control files that a command created. Absent paths could not be masked."""
        for path in filter(os.path.lexists, absent):
            aside = path.rename(path.with_name(f"{path.name}.blocked-{new_id(4)}"))
            message = f"A command made {path}, which decides what git runs. It is now {aside.name}."
            self._emit(Notice("warning", message))

    @cached_property
    def _program_folders(self) -> list[Path]:
        programs = _existing_paths(map(Path, (sys.prefix, *os.get_exec_path())))
        return [path for path in programs if not path.is_relative_to(self.root)]

    @cached_property
    def _caches(self) -> tuple[list[Path], dict[str, str]]:
        return build_caches(self._private_cache)

    @cached_property
    def _user_cache(self) -> Path:
        return real_path(Path.home() / ".cache")

    @cached_property
    def _environment(self) -> dict[str, str | None]:
        withheld = secret_variables(self._keys) - set(self.settings.keep_env)
        return {"PATH": user_environment(self.root).get("PATH"), **dict.fromkeys(withheld)}


def _existing_paths(paths: Iterable[Path], real: RealPaths | None = None) -> list[Path]:
    real = RealPaths() if real is None else real
    found = {real[str(path)]: path for path in paths if os.access(path, os.F_OK)}
    return [path if name == str(path) else as_path(name) for name, path in found.items()]
