"""Turning path rules into the masks of a sandbox, for a session or for a lone command."""

import glob
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from quire.agent.safety_rules import SafetyRules
from quire.core.process import Runner, ignore
from quire.safety.paths import SECRET, PathPolicy
from quire.settings.paths import Paths
from quire.settings.schema import SandboxSettings
from quire.workspace.git import filterless_launch, git_fields, split_fields
from quire.workspace.sandbox.confinement import Masks, Sandbox
from quire.workspace.sandbox.finder import PathFinder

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
        self.finder = PathFinder(
            root, lambda path: path.endswith("/.git") or policy.has_possible_match(path)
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
            for rule in self.policy.matching(str(path)):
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
    return await sandbox.confined_runner(masks, write_roots)
