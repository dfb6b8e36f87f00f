"""Putting a session's command, or a lone one, in the sandbox and under undo."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from quire.agent.masking import MaskBuilder
from quire.agent.safety_rules import SafetyRules
from quire.core.process import Runner, ignore
from quire.settings.paths import Paths
from quire.settings.safety_file import SafetyFileRules
from quire.settings.schema import SandboxSettings
from quire.workspace.files import real_path
from quire.workspace.git import common_folder, git_folder
from quire.workspace.sandbox.confinement import Access, Sandbox
from quire.workspace.sandbox.host_resources import temporary_folders, user_build_caches, user_cache
from quire.workspace.sandbox.rules import SandboxBackend, is_under

if TYPE_CHECKING:
    from quire.workspace.sandbox.isolation import Isolation
    from quire.workspace.undo.spans import Span
    from quire.workspace.undo.store import UndoStore

_MAX_UNCOPIED = 500  # each is a mount
_QUOTED = re.compile(r"""'[^']*'|"[^"`$]*\"""")
_ONLY_GIT = re.compile(r"git [^;&|`$<>\n]*(?:(?:&&|;|\n) *git [^;&|`$<>\n]*)*\s*")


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
    isolation: "Isolation | None" = None,
    *,
    sent: SafetyFileRules | None = None,
) -> Runner:
    """Return a runner under the safety files of `project`, of which the root may be a copy."""
    paths = Paths.from_environment()
    rules = SafetyRules(sandbox.root, paths, sandbox.settings, ignore, project, sent=sent)
    builder = MaskBuilder(sandbox.root, rules.paths, sandbox.runner)
    masks = await builder.masks(guarded, sandbox, Access())
    return await sandbox.confined_runner(masks, write_roots, Access(), isolation)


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
    temporary = [*temporary_folders(), *sandbox.package_stores]
    coverage = Coverage(
        store,
        granted=granted_folders(sandbox, folders),
        temporary=temporary if is_confined else [*temporary, user_cache()],
        caches=sandbox.caches if is_confined else [*sandbox.caches, *user_build_caches()],
        everywhere=not is_confined,
    )
    return span.intercept(runner, coverage, has_set_up=bool(backend and backend.has_set_up))


def granted_folders(sandbox: Sandbox, more: Sequence[Path]) -> list[Path]:
    """Return what undo covers outside the project: the user's folders, git's, and some `more`."""
    git = git_folder(sandbox.root)
    outer = [real_path(common_folder(git))] if git else []
    return [p for p in (*sandbox.granted, *more, *outer) if not is_under(p, [sandbox.root])]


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
