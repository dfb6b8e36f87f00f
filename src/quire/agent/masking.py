"""Finding what a path policy wants kept from a command, and choosing how to keep it."""

import asyncio
import glob
import os
import re
import threading
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from functools import partial
from pathlib import Path

from quire.agent.path_guard import MadePaths, PathGuard
from quire.core.errors import ToolError
from quire.core.paths import as_path
from quire.core.process import Runner, ignore
from quire.safety.paths import BUILT_IN, SECRET, PathPolicy, PathRule
from quire.workspace.git import filterless_launch, git_fields, split_fields
from quire.workspace.interception.operations import CallGuard
from quire.workspace.path_finder import MAX_FOLDERS, PathFinder, WatchingFinder, is_skipped
from quire.workspace.sandbox.confinement import Access, Masks, Sandbox
from quire.workspace.sandbox.neighbours import NeighbourFinder
from quire.workspace.sandbox.rules import is_under

MAX_MOUNTS = 64
"""The most that one rule gets, if calls can be intercepted. Each costs about half a millisecond."""
MAX_FALLBACK_MOUNTS = 500
_MAX_EXAMINED = 1_000  # files of one rule that are looked at for each command
_MAX_GRANTED_FOLDERS = 2_000
# A build must be able to remove the repositories that it has fetched.
_FETCHED = re.compile(r"(^|/)(_deps|_?build[^/]*|cmake-build-[^/]*|subprojects|target|\.?venv)/")


class MaskBuilder:
    """Finds the files that a path policy wants hidden from commands, or read-only.

    A rule that fits too many files to mount is left, from then on, to a `PathGuard`.
    """

    def __init__(self, root: Path, policy: PathPolicy, runner: Runner) -> None:
        self.policy = policy
        self.warning: str | None = None
        self._root = root
        self._runner = runner
        self._can_guard = self._has_searched = self._has_asked_git = False
        self._searching = threading.Lock()
        self._crowded: set[PathRule] = set()
        self._mounted = [rule for rule in policy.rules if rule.mask not in ("never", "closed")]
        self._sought = PathPolicy(rule for rule in self._mounted if "**" in rule.pattern)
        self._fitting: dict[str, list[PathRule]] = {}
        self._counts: dict[PathRule, int] = defaultdict(int)
        self._finders: dict[Path, PathFinder] = {root: WatchingFinder(root, self._select)}
        self._neighbours = NeighbourFinder(root, self._select)
        self._in_git: dict[tuple[str, int], bool] = {}
        self._tracked: dict[tuple[str, ...], list[str]] = {(): []}
        self._known_to_git: list[str] = []
        self._made = MadePaths(lambda name: name == ".git" or self._sought.has_masked_name(name))

    async def masks(self, guarded: Iterable[Path], sandbox: Sandbox, access: Access) -> Masks:
        """Return the masks for the files as they now are. `guarded` paths are read-only too."""
        self._can_guard = not await sandbox.interception_fault()
        sandbox.make_caches()
        granted = [*sandbox.granted, *access.folders]
        search = partial(self._search, granted)
        # The first search lists every folder, which can take long.
        named = search() if self._has_searched else await asyncio.to_thread(search)
        self._has_searched = True
        deep = await self._deep_files() if self._can_guard and not self._is_complete else set()
        found = [path for path in (*named, *sorted(deep)) if not self._made.includes(path)]
        hidden: list[Path] = []
        read_only = list(guarded)
        for rule, fitting in self._group(found).items():
            paths = self._limit(rule, await self._confirm(rule, fitting))
            (hidden if rule.key == SECRET else read_only).extend(paths)
        closed, shown = self.policy.closed_and_shown(access.folders)
        unmounted = [rule.pattern for rule in self._crowded if _hides_by_name(rule)]
        return Masks(
            list(dict.fromkeys(hidden)),
            read_only,
            self._repositories(found, granted),
            closed,
            shown,
            sorted(unmounted),
            await self._guard(hidden, granted, deep),
        )

    def _search(self, granted: Sequence[Path]) -> list[str]:
        """Search the project, the granted folders, where the user's rules start, and next door."""
        with self._searching:
            own = (rule for rule in self._sought.rules if rule.origin != BUILT_IN)
            starts = (Path(rule.start) for rule in own if rule.key == SECRET and rule.start)
            outer = [top for top in {*granted, *starts} if not top.is_relative_to(self._root)]
            for top in set(outer) - set(self._finders):
                self._finders[top] = PathFinder([top], self._select, _MAX_GRANTED_FOLDERS)
            found = [path for top in (self._root, *outer) for path in self._finders[top].find()]
            if not self._is_complete and self._can_guard:
                self._give_up(rule for rule in self._sought.rules if rule.origin != BUILT_IN)
            elif not self._is_complete:
                self.warning = (
                    f"Only the {MAX_FOLDERS:,} shallowest folders are searched for secret files. "
                    "Add the names of deeper ones to zeroAccessPaths."
                )
            return [*found, *self._neighbours.find()]

    @property
    def _is_complete(self) -> bool:
        return self._finders[self._root].is_complete

    async def _deep_files(self) -> set[str]:
        """Return what the search would choose, too deep for it, among the files that git sees.

        Unless these are mounted, git fails on reading them. It is asked again only after a
        command has been refused some other.
        """
        if not self._has_asked_git:
            self._has_asked_git = True
            listing = "ls-files", "-z", "--cached", "--others", "--exclude-standard"
            names = await git_fields(self._runner, self._root, *listing)
            suspects = filter(self._sought.has_masked_name, names)
            places = (f"{self._root}/{name}".rpartition("/") for name in suspects)
            self._known_to_git = [
                f"{folder}/{name}" for folder, _, name in places if self._select(folder, [name])
            ]
        return set(filter(self._finders[self._root].has_missed, self._known_to_git))

    def _select(self, folder: str, names: Collection[str]) -> list[str]:
        """Choose among a folder's names. What fits a rule that gets crowded is not looked at."""
        chosen = [".git"] if ".git" in names else []
        if not self._sought.has_masked_name("/".join(names)):
            return chosen
        for name in names:
            if not self._sought.has_masked_name(name):
                continue
            path = f"{folder}/{name}"
            if path not in self._fitting:
                self._fitting[path] = list(self._sought.fitting(path))
                for rule in self._fitting[path]:
                    self._counts[rule] += 1
                    if self._can_guard and self._counts[rule] > _MAX_EXAMINED:
                        self._give_up([rule])
            if self._fitting[path]:
                chosen.append(name)
        return chosen

    def _give_up(self, rules: Iterable[PathRule]) -> None:
        if added := set(rules) - self._crowded:
            self._crowded |= added
            self._sought = PathPolicy(rule for rule in self._sought.rules if rule not in added)

    def _group(self, found: Iterable[str]) -> dict[PathRule, list[str]]:
        """Return the paths that fit each rule by their names."""
        groups: dict[PathRule, list[str]] = defaultdict(list)
        for path in dict.fromkeys(found):
            for rule in self._fitting.get(path, ()):
                groups[rule].append(path)
        for rule in self._mounted:
            if "**" not in rule.pattern and rule not in self._crowded:
                groups[rule] = rule.existing()
        return {
            rule: paths for rule, paths in groups.items() if paths and rule not in self._crowded
        }

    async def _confirm(self, rule: PathRule, paths: list[str]) -> list[str]:
        """Keep the paths for which a rule holds, by what they are and what they hold."""
        paths = [path for path in paths if self.policy.holds(rule, path)]
        if rule.files_only:
            paths = list(filter(os.path.isfile, paths))
        if rule.mask not in ("untracked", "content"):
            return paths
        spared = await self._as_in_git([p for p in paths if p.startswith(f"{self._root}/")])
        return [path for path in paths if path not in spared]

    async def _as_in_git(self, paths: list[str]) -> set[str]:
        """Choose those whose content, as it is now, a command could get from git anyway."""
        versions = [(path, os.lstat(path).st_ctime_ns) for path in paths]
        if any(version not in self._in_git for version in versions):
            runner, root, changed = self._runner, self._root, bytearray()
            launch = await filterless_launch(runner, root, "ls-files", "--modified", "-z")
            await runner.run(launch, changed.extend, ignore)
            tracked = await git_fields(runner, root, "ls-files", "-z")
            same = set(tracked) - set(split_fields(changed))
            self._in_git |= {v: v[0].removeprefix(f"{root}/") in same for v in versions}
        return {version[0] for version in versions if self._in_git[version]}

    def _limit(self, rule: PathRule, paths: list[str]) -> list[Path]:
        """Return few enough mounts: none if a guard can take over, or else whole folders."""
        if self._can_guard and len(paths) > MAX_MOUNTS:
            self._give_up([rule])
            return []
        mounts = set(paths)
        while len(mounts) > MAX_FALLBACK_MOUNTS:
            deepest = max(path.count("/") for path in mounts)
            mounts = {p.rpartition("/")[0] if p.count("/") == deepest else p for p in mounts}
        folders = list(map(as_path, mounts))
        if len(paths) > MAX_FALLBACK_MOUNTS:
            trouble = (
                f"{rule.pattern} in {rule.key} fits {len(paths):,} files, which are too many to "
                "mount, and system calls cannot be intercepted here"
            )
            if is_under(self._root, folders):
                raise ToolError(f"Not run: {trouble}. Move them into a folder, and name that.")
            self.warning = f"{trouble}. For commands, the rule covers their whole folders."
        return folders

    async def _guard(
        self, hidden: list[Path], granted: list[Path], deep: Container[str]
    ) -> CallGuard | None:
        """Return a guard for what mounts cannot stop: a move with the folder, or a new file."""
        if not self._can_guard:
            return None
        own = (rule for rule in self.policy.rules if rule.origin != BUILT_IN)
        rules = {*self._crowded, *(r for r in own if r.key in (SECRET, "noDeletePaths"))}
        # Under another name, git would commit a tracked file's stand-in. It may be read.
        tracked = await self._tracked_in_subfolders(hidden)
        why = "a hidden file that git tracks"
        rules.update(PathRule("noWritePaths", glob.escape(path), why) for path in tracked)
        if granted and is_under(home := Path.home().resolve(), granted):
            start = f"{glob.escape(str(home))}/."
            rules.update(rule for rule in self.policy.rules if rule.pattern.startswith(start))
        pauses_reads = any(rule.key == SECRET for rule in self._crowded)
        return PathGuard(
            self.policy.with_rules(rules),
            self._made,
            pauses_reads=pauses_reads,
            hidden=hidden,
            is_sought=self._is_sought,
            unmasked=None if self._is_complete else partial(self._unmasked, deep),
        )

    def _is_sought(self, path: str) -> bool:
        """Tell whether a secret file would be hidden at a path."""
        return not (is_skipped(path.removeprefix(f"{self._root}/")) or self.policy.is_exempt(path))

    def _unmasked(self, found: Container[str], path: str) -> PathRule | None:
        """Return the rule that hides a file too deep for the search, unless git has `found` it."""
        if not self._sought.has_masked_name(path.rpartition("/")[2]) or path in found:
            return None
        is_missed = self._finders[self._root].has_missed(path) and os.path.isfile(path)  # noqa: PTH113
        rules = self._sought.fitting(path) if is_missed and not self._made.includes(path) else ()
        rule = next((r for r in rules if r.key == SECRET and self.policy.holds(r, path)), None)
        if rule:
            self._has_asked_git = False
        return rule

    async def _tracked_in_subfolders(self, hidden: list[Path]) -> list[str]:
        root = self._root
        deep = tuple(sorted(str(each) for each in hidden if _is_deep_in(root, each)))
        if deep not in self._tracked:
            query = "--literal-pathspecs", "ls-files", "-z", "--", *deep
            names = await git_fields(self._runner, root, *query)
            self._tracked[deep] = [f"{root}/{name}" for name in names[:MAX_MOUNTS]]
        return self._tracked[deep]

    def _repositories(self, found: Iterable[str], granted: list[Path]) -> list[Path]:
        repositories = (path for path in found if path.endswith("/.git"))
        kept = (
            Path(path)
            for path in repositories
            for top in (self._root, *granted)
            if path.startswith(f"{top}/") and not _FETCHED.search(path.removeprefix(f"{top}/"))
        )
        return list(filter(Path.is_dir, dict.fromkeys(kept)))


def _hides_by_name(rule: PathRule) -> bool:
    return rule.key == SECRET and rule.mask == "always"


def _is_deep_in(root: Path, path: Path) -> bool:
    folder = str(path).rpartition("/")[0]
    return folder != str(root) and is_under(folder, [root])
