"""One session's sandbox: it builds the walls for each command and runs it within them."""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from quire.core.errors import ToolError
from quire.core.events import Listener, Notice
from quire.core.process import Launch, Runner, Sink
from quire.core.records import Record, new_id
from quire.settings.paths import OUTPUT_FOLDERS, PROJECT_FOLDER
from quire.settings.schema import SandboxSettings
from quire.workspace.environment import secret_variables, user_environment
from quire.workspace.files import real, resolve
from quire.workspace.sandbox.choice import choose_backend
from quire.workspace.sandbox.repository import GitFolders, controls_of, repository_of
from quire.workspace.sandbox.surroundings import build_caches, temporary_folders
from quire.workspace.sandbox.walls import SandboxBackend, SandboxRules


class Masks(Record, frozen=True):
    """What policy wants kept from a command. `repositories` are git folders in the project."""

    hidden: Sequence[Path] = ()
    read_only: Sequence[Path] = ()
    repositories: Sequence[Path] = ()


class Sandbox:
    """Keeps credentials from every command, and confines all that may not leave."""

    def __init__(
        self,
        root: Path,
        settings: SandboxSettings,
        runner: Runner,
        *,
        spare_cache: Path,
        keys: Collection[str],
        emit: Listener,
    ) -> None:
        self.settings = settings
        self.backend: SandboxBackend | None = None
        self.failures: list[str] = []
        """Why the better sandboxes cannot be used."""
        self.root, self.runner, self._emit = root, runner, emit
        self._spare_cache, self._keys = spare_cache, keys
        self._repository: GitFolders | None = None
        self.is_chosen = False

    async def choose(self) -> None:
        """Find out, once, which sandbox works here."""
        if not self.is_chosen:
            chosen = await choose_backend(self.settings.backend, self.runner, self.root)
            (self.backend, self.failures), self.is_chosen = chosen, True

    @property
    def gaps(self) -> list[str]:
        """What is not enforced."""
        if self.backend is None:
            return ["commands can read, write and reach all that you can"]
        return self.backend.gaps(SandboxRules(network=self.settings.network))

    @property
    def is_required(self) -> bool:
        """Whether the user named a sandbox, so that no command may run without it."""
        return self.settings.backend not in ("auto", "off")

    @property
    def warning(self) -> str | None:
        """What the user should hear before the first command, unless all is enforced."""
        if self.backend and self.backend.name == "bubblewrap":
            return None
        state = (
            f"under {self.backend.name}, a weaker sandbox" if self.backend else "with no sandbox"
        )
        because = f", because {' and '.join(self.failures)}" if self.failures else ""
        return f"Commands run {state}{because}. `quire doctor` says what is not enforced."

    @cached_property
    def scratch(self) -> list[Path]:
        """Where commands may write besides the project."""
        own = (resolve(self.root, os.path.expandvars(each)) for each in self.settings.writable)
        return [*temporary_folders(), *self._caches[0], *own]

    def look_again(self) -> None:
        """Forget what is known of the repository, which the user may have set up anew."""
        self._repository = None

    def outside(self) -> Runner:
        """Return a runner that confines nothing, but still withholds credentials."""
        return _Wrapping(self.runner, lambda _: [], self._environment, lambda: None)

    async def inside(self, masks: Masks, write_roots: Sequence[Path] | None) -> Runner:
        await self.choose()
        if (backend := self.backend) is None:
            if self.is_required:
                raise ToolError(f"Not run: {self.failures[0]}. Change sandbox.backend.")
            return self.outside()
        if self._repository is None or not self._repository.controls:
            self._repository = await repository_of(self.root, self.runner)
        nested = (path for folder in masks.repositories for path in controls_of(folder))
        controls = {*self._repository.controls, *nested}
        walls = self._walls(masks, write_roots, controls, self._repository.writable)
        absent = [p for p in controls if not os.path.lexists(p) and walls.is_writable(real(p))]
        return _Wrapping(
            self.runner,
            lambda cwd: backend.prefix(walls, cwd),
            self._environment | self._caches[1],
            lambda: self._set_aside(absent),
        )

    def _walls(
        self,
        masks: Masks,
        write_roots: Sequence[Path] | None,
        controls: Iterable[Path],
        git_folders: Sequence[Path],
    ) -> SandboxRules:
        own = self.root / PROJECT_FOLDER
        outputs = [path for name in OUTPUT_FOLDERS if (path := own / name) == real(path)]
        open_to_it = [self.root, *outputs, *git_folders] if write_roots is None else write_roots
        # Programs in a temporary folder would run unconfined the next time they are called.
        programs = _existing(map(Path, (sys.prefix, *os.get_exec_path())))
        closed = [p for p in programs if not (p.is_relative_to(self.root) or p in self.scratch)]
        if write_roots is not None and self.root not in write_roots:
            closed.append(self.root)
        return SandboxRules(
            writable=_existing([*self.scratch, *open_to_it]),
            read_only=_existing([own, *controls, *closed, *masks.read_only]),
            hidden=_existing(masks.hidden),
            network=self.settings.network,
        )

    def _set_aside(self, absent: list[Path]) -> None:
        """What does not exist cannot be masked without leaving a file behind."""
        for path in filter(os.path.lexists, absent):
            aside = path.rename(path.with_name(f"{path.name}.blocked-{new_id(4)}"))
            told = f"A command made {path}, which decides what git runs. It is now {aside.name}."
            self._emit(Notice("warning", told))

    @cached_property
    def _caches(self) -> tuple[list[Path], dict[str, str]]:
        return build_caches(self._spare_cache)

    @cached_property
    def _environment(self) -> dict[str, str | None]:
        withheld = secret_variables(self._keys) - set(self.settings.keep_env)
        return {"PATH": user_environment(self.root).get("PATH"), **dict.fromkeys(withheld)}


class _Wrapping(Record, frozen=True):
    runner: Runner
    prefix: Callable[[Path], list[str]]
    environment: dict[str, str | None]
    afterwards: Callable[[], None]

    async def run(self, launch: Launch, out: Sink, err: Sink | None = None) -> int:
        argv = [*self.prefix(launch.cwd), *launch.argv]
        wrapped = replace(launch, argv=argv, env={**self.environment, **launch.env})
        try:
            return await self.runner.run(wrapped, out, err)
        finally:
            self.afterwards()


def _existing(paths: Iterable[Path]) -> list[Path]:
    found = (real(path) for path in paths if os.path.exists(path))  # noqa: PTH110
    return list(dict.fromkeys(found))
