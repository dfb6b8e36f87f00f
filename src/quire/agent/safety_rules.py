"""The rules in force for a turn, read from the user's and the project's files as it starts."""

import glob
import os
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from quire.core.effects import Grant
from quire.core.events import Listener, Notice
from quire.safety.paths import SECRET, PathPolicy, PathRule, path_rules
from quire.settings.paths import Paths
from quire.settings.safety_file import NAME, SafetyFile, SafetyFileRules, load_safety_files
from quire.settings.schema import SandboxSettings
from quire.settings.trust import load_consent, update_consent
from quire.workspace.files import resolve

if TYPE_CHECKING:
    from quire.agent.open_places import OffloadedResults


class SafetyRules:
    """The safety files, the path policy and the lasting grants of a project.

    They are read at a turn's first call, which is before the model can have changed them.
    """

    def __init__(
        self,
        root: Path,
        paths: Paths,
        sandbox: SandboxSettings,
        emit: Listener,
        project: Path | None = None,
        *,
        ledger: Path | None = None,
        folders: Callable[[], Iterable[Path]] = tuple,
        sent: SafetyFileRules | None = None,
    ) -> None:
        """Take the rules for `root` or, if that is a worktree, for its `project`.

        The long results that a session's `ledger` names are open, as are its granted `folders`.
        On a node, `sent` stands for the user's own file.
        """
        self._sent = sent
        self._ledger = ledger
        self._folders = folders
        self._writable = sandbox.writable
        self._project = project or root
        self._root = root
        self._paths = paths
        self._emit = emit
        self._readable = [resolve(root, os.path.expandvars(path)) for path in sandbox.readable]
        self._known: tuple[list[SafetyFile], PathPolicy] | None = None

    def forget(self) -> None:
        """Have the files read again when they are next needed."""
        for name in ("grants", "_rules", "_open_places"):
            vars(self).pop(name, None)

    @property
    def files(self) -> list[SafetyFile]:
        return self._rules[0]

    @property
    def paths(self) -> PathPolicy:
        return self._rules[1]

    @cached_property
    def grants(self) -> set[Grant]:
        """What the user has approved for always."""
        return set(load_consent(self._paths, self._root).grants)

    @cached_property
    def _rules(self) -> tuple[list[SafetyFile], PathPolicy]:
        found = load_safety_files(self._paths, self._project)
        if self._sent:
            found.insert(0, SafetyFile(self._paths.config / NAME, self._project, self._sent))
        files = [
            replace(file, base=self._root) if file.base == self._project else file for file in found
        ]
        if self._known is None or self._known[0] != files:
            for warning in filter(None, (file.warning for file in files)):
                self._emit(Notice("warning", warning))
            own = Paths(*map(Path.resolve, self._paths.roots))
            home = Path.home().resolve()
            rules = path_rules(self._root, home, own, files)
            if self._project != self._root:  # the original's secrets stay hidden from a copy
                rules += (r for r in path_rules(self._project, home, own, found) if r.key == SECRET)
            rules += list(filter(None, map(_through_links, rules)))
            self._known = files, PathPolicy(rules, self._readable, self._opened, _holds_secret)
        return self._known

    def _opened(self) -> Collection[str]:
        results = self._results.paths() if self._results else ()
        return self._open_places.union(results, map(str, self._folders()))

    @cached_property
    def _open_places(self) -> set[str]:
        from quire.agent.open_places import OpenPlaces

        own = Paths(*map(Path.resolve, self._paths.roots))
        writable = (resolve(self._root, os.path.expandvars(each)) for each in self._writable)
        home = Path.home().resolve()
        return OpenPlaces(self._root, home, own, [self._project, *writable]).paths

    @cached_property
    def _results(self) -> "OffloadedResults | None":
        from quire.agent.open_places import OffloadedResults

        return OffloadedResults(self._ledger, self._paths.blobs) if self._ledger else None

    def remember(self, grants: tuple[Grant, ...]) -> None:
        self.grants.update(grants)
        update_consent(
            self._paths,
            self._root,
            lambda consent: replace(consent, grants=tuple(dict.fromkeys(consent.grants + grants))),
        )


def locate(program: str) -> Path | None:
    import shutil

    found = shutil.which(program)
    return Path(found).absolute() if found else None


def _holds_secret(path: str) -> bool:
    from quire.workspace.secrets.content import holds_secret

    return holds_secret(path)


def _through_links(rule: PathRule) -> PathRule | None:
    """Cover the place that a rule's path leads to, as when `~/.ssh` is a link."""
    if rule.mask == "closed":
        return None
    if glob.has_magic(rule.pattern) or (real := os.path.realpath(rule.pattern)) == rule.pattern:
        return None
    return replace(rule, pattern=glob.escape(real)) if real != os.devnull else None
