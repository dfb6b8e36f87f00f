"""Turning path rules into the masks of a sandbox, for a session or for a lone command."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from quire.agent.safety_rules import SafetyRules
from quire.core.process import Runner, ignore
from quire.safety.paths import SECRET, PathPolicy
from quire.settings.paths import Paths
from quire.settings.schema import SandboxSettings
from quire.workspace.files import real_path
from quire.workspace.git import (
    common_folder,
    filterless_launch,
    git_fields,
    git_folder,
    split_fields,
)
from quire.workspace.sandbox.confinement import Access, Masks, Sandbox
from quire.workspace.sandbox.finder import PathFinder
from quire.workspace.sandbox.host_resources import temporary_folders
from quire.workspace.sandbox.rules import SandboxBackend

if TYPE_CHECKING:
    from quire.workspace.undo.recorder import Span
    from quire.workspace.undo.store import UndoStore

_MAX_UNCOPIED = 500  # each is a mount
_QUOTED = re.compile(r"""'[^']*'|"[^"`$]*\"""")
_ONLY_GIT = re.compile(r"git [^;&|`$<>\n]*(?:(?:&&|;|\n) *git [^;&|`$<>\n]*)*\s*")
# A build must be able to remove the repositories that it has fetched.
_FETCHED = re.compile(r"(^|/)(_deps|_?build[^/]*|cmake-build-[^/]*|subprojects|target|\.?venv)/")


class MaskBuilder:
    """Finds the files that a path policy wants hidden from commands, or read-only.

    Patterns that fit at any depth are looked for in the project only.
    """

    def __init__(self, root: Path, policy: PathPolicy, runner: Runner) -> None:
        self.policy = policy
        self._root = root
        self._runner = runner
        self._matching = lru_cache(maxsize=10_000)(lambda path: list(policy.matching(path)))
        self.finder = PathFinder(
            root,
            lambda path: path.endswith("/.git") or self._matching(path),
            lambda names: ".git" in names or policy.has_masked_name(names),
        )
        self._in_git: dict[tuple[Path, int], bool] = {}

    async def masks(self, guarded: Iterable[Path]) -> Masks:
        """Return the masks for the files as they now are. `guarded` paths are read-only too."""
        found = self.finder.find()
        fixed = (
            r.pattern for r in self.policy.rules if r.mask != "never" and "**" not in r.pattern
        )
        named = [Path(name) for pattern in fixed for name in glob.iglob(pattern)]  # noqa: PTH207
        hidden: list[Path] = []
        unless_tracked: list[Path] = []
        read_only = list(guarded)
        for path in {*found, *named}:
            for rule in self._matching(str(path)):
                if rule.mask == "never" or (rule.files_only and path.is_dir()):
                    continue
                may_be_tracked = rule.mask != "always" and path.is_relative_to(self._root)
                secrets = unless_tracked if may_be_tracked else hidden
                (secrets if rule.key == SECRET else read_only).append(path)
        hidden += await self._not_in_git(unless_tracked)
        repositories = [path for path in found if path.name == ".git" and path.is_dir()]
        kept = [p for p in repositories if not _FETCHED.search(str(p.relative_to(self._root)))]
        return Masks(hidden, read_only, kept)

    async def _not_in_git(self, paths: list[Path]) -> list[Path]:
        """Choose those whose content, as it is now, a command could not get from git anyway."""
        versions = [(path, path.lstat().st_ctime_ns) for path in paths]
        if any(version not in self._in_git for version in versions):
            runner, root, changed = self._runner, self._root, bytearray()
            launch = await filterless_launch(runner, root, "ls-files", "--modified", "-z")
            await runner.run(launch, changed.extend, ignore)
            same = set(await git_fields(runner, root, "ls-files", "-z")) - set(
                split_fields(changed)
            )
            self._in_git = {v: str(v[0].relative_to(root)) in same for v in versions}
        return [version[0] for version in versions if not self._in_git[version]]


async def open_sandbox(root: Path, settings: SandboxSettings, runner: Runner) -> Sandbox:
    """Return a sandbox, with its backend chosen, for a command that belongs to no session."""
    cache = Paths.from_environment().build_cache
    made = Sandbox(root, settings, runner, spare_cache=cache, keys=(), emit=ignore)
    await made.choose_backend()
    return made


async def confined_runner(
    sandbox: Sandbox,
    project: Path,
    guarded: Iterable[Path] = (),
    write_roots: Sequence[Path] | None = None,
) -> Runner:
    """Return a runner under the safety files of `project`, of which the root may be a copy."""
    rules = SafetyRules(sandbox.root, Paths.from_environment(), sandbox.settings, ignore, project)
    masks = await MaskBuilder(sandbox.root, rules.paths, sandbox.runner).masks(guarded)
    return await sandbox.confined_runner(masks, write_roots, Access())


def intercepted(
    span: "Span",
    store: "UndoStore",
    sandbox: Sandbox,
    runner: Runner,
    *,
    backend: SandboxBackend | None,
    everywhere: bool = True,
    folders: Sequence[Path] = (),
) -> Runner:
    """Return a runner under which all that a command may write is saved first.

    `backend` is what confines the runner. With none, that is `everywhere`, or else only where the
    sandbox would let it write. `folders` have been granted to it.
    """
    from quire.workspace.undo.coverage import Coverage

    is_confined = bool(backend) or not everywhere
    git = git_folder(sandbox.root)
    outer = [real_path(common_folder(git))] if git else []
    home_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    coverage = Coverage(
        store,
        granted=[
            each
            for each in (*sandbox.granted, *folders, *outer)
            if not each.is_relative_to(sandbox.root)
        ],
        temporary=temporary_folders(),
        caches=sandbox.caches if is_confined else [*sandbox.caches, home_cache],
        everywhere=not is_confined,
    )
    return span.intercept(runner, coverage, has_set_up=bool(backend and backend.has_set_up))


def uncopied_paths(span: "Span", store: "UndoStore", commands: Sequence[str]) -> list[Path]:
    """Return what a span's snapshot has no copy of, and so must be read-only to its commands.

    What a build makes is left open. So is the repository, to git itself.
    """
    from quire.workspace.undo.build_files import BuildFolders, is_in_cache
    from quire.workspace.undo.new_paths import OWN, REPOSITORY

    is_git = all(_ONLY_GIT.fullmatch(_QUOTED.sub("", each)) for each in commands)
    open_reasons = ("", OWN, REPOSITORY) if is_git else ("", OWN)
    builds = BuildFolders(str(store.root))
    uncopied = store.notes(span.snapshot).uncopied if span.snapshot else {}
    names = (
        name
        for name, reason in uncopied.items()
        if reason not in open_reasons
        and not (is_in_cache(name) or builds.contains(f"{name}/") or builds.product(name, 0o100))
    )
    paths = (store.root / name for name in names if not (store.root / name).is_symlink())
    return sorted(paths, key=lambda path: not path.is_dir())[:_MAX_UNCOPIED]
