"""Where skills, templates and hooks are looked for, and whether what is there is trusted."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from quire.core.records import Record
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.settings.schema import Settings
from quire.settings.trust import is_trusted

if TYPE_CHECKING:
    from quire.extensions.packages import Extension

Kind = Literal["skills", "prompts"]

_OTHERS: dict[Kind, list[tuple[str, str]]] = {
    "skills": [
        *((each, each) for each in (".agents/skills", ".claude/skills", ".codex/skills")),
        (".config/opencode/skills", ".opencode/skills"),
        (".copilot/skills", ".github/skills"),
    ],
    "prompts": [
        *((each, each) for each in (".claude/commands", ".codex/prompts")),
        (".config/opencode/command", ".opencode/command"),
    ],
}
"""Other agents' folders, in the user's home and in a project."""
_RUN_TRUST = "The project is not trusted as it stands. Read its files, then run `quire trust`."
_SET_TRUST = "It is another agent's. Read it, then set skills.trustProjectCompatRoots to true."


class ResourceFolder(Record, frozen=True):
    """With a `distrust`, which says what to do about it, nothing from there is used."""

    path: Path
    origin: str
    distrust: str | None = None


class ResourceFolders:
    """Each list has the weakest first."""

    def __init__(
        self, paths: Paths, root: Path, settings: Settings, warn: Callable[[str], object]
    ) -> None:
        self.paths, self.root, self.warn = paths, root, warn
        self._compat = None if settings.skills.trust_project_compat_roots else _SET_TRUST

    def folders(self, kind: Kind) -> list[ResourceFolder]:
        others = _OTHERS[kind]
        own = [self._in(e, getattr(e.manifest.resources, kind)) for e in self.extensions]
        own += (ResourceFolder(Path.home() / name, f"~/{name}") for name, _ in others)
        own.append(ResourceFolder(self.paths.config / kind, "user"))
        own += (
            ResourceFolder(self.root / name, name, self._compat)
            for _, name in others
            if self.root != Path.home()
        )
        return [place for place in (*own, *self._own(kind)) if place.path.is_dir()]

    def hook_files(self) -> list[ResourceFolder]:
        found = [self._in(each, "hooks.yaml") for each in self.extensions]
        return [
            *(place for place in found if place.path.is_file()),
            *self.files("hooks.yaml", "hooks.local.yaml"),
        ]

    def files(self, *names: str) -> list[ResourceFolder]:
        """Find the user's file of the first name, and the project's of each."""
        user = ResourceFolder(self.paths.config / names[0], "user")
        return [
            *([user] if user.path.is_file() else []),
            *(p for name in names for p in self._own(name)),
        ]

    @cached_property
    def extensions(self) -> "list[Extension]":
        homes = self.paths.config, self.root / PROJECT_FOLDER
        if not any((home / "extensions").is_dir() for home in homes):
            return []
        from quire.extensions.packages import installed

        every = installed(self.paths, self.root, self.warn)
        in_trust = sorted(every, key=lambda each: each.scope == "user" if self._distrust else False)
        return [e for e in {each.manifest.id: each for each in in_trust}.values() if e.is_enabled]

    def _own(self, name: str) -> list[ResourceFolder]:
        path = self.root / PROJECT_FOLDER / name
        return [ResourceFolder(path, "project", self._distrust)] if path.exists() else []

    def _in(self, extension: "Extension", name: str) -> ResourceFolder:
        distrust = self._distrust if extension.scope == "project" else None
        return ResourceFolder(
            extension.folder / name, f"extension {extension.manifest.id}", distrust
        )

    @cached_property
    def _distrust(self) -> str | None:
        return None if is_trusted(self.paths, self.root) else _RUN_TRUST
