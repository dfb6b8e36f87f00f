"""Finding and reading skills, templates and hooks, and deciding whether they are trusted."""

import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from quire.core.errors import UsageError
from quire.core.patterns import lazy_pattern
from quire.core.records import Record
from quire.core.text import KB, format_size
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.settings.schema import Settings
from quire.settings.trust import is_trusted
from quire.storage.documents import FRONT_MATTER, parse_mapping, read_start

if TYPE_CHECKING:
    from quire.extensions.packages import Extension

Kind = Literal["skills", "prompts"]

_OTHER_AGENTS_FOLDERS: dict[Kind, list[tuple[str, str]]] = {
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

MAX_BYTES = 256 * KB

_PLAIN_KEY = lazy_pattern(r"""(?m)^([\w-]+):[ \t]+([^\s|>"'].*)$(?!\n+[ \t]+\S)""")
_PROSE_KEYS = ("description", "argument-hint")
"""The keys whose values may hold a `#`. In any other value, that starts a comment."""


class ResourceFolder(Record, frozen=True):
    """A folder or a file of resources. If it is untrusted, the reason says what to do."""

    path: Path
    origin: str
    untrusted_reason: str | None = None


class ResourceFolders:
    """The search paths for one project. In each list, a later entry takes precedence."""

    def __init__(
        self,
        paths: Paths,
        root: Path,
        settings: Settings,
        warn: Callable[[str], object],
        *,
        as_if_trusted: bool = False,
    ) -> None:
        """`as_if_trusted` is for checking a project's files before they are trusted."""
        self._as_if_trusted = as_if_trusted
        self.paths = paths
        self.root = root
        self.warn = warn
        self.hook_budget_ms = settings.guardrails.hook_budget_ms
        self._compat_reason = None if settings.skills.trust_project_compat_roots else _SET_TRUST

    def find_folders(self, kind: Kind) -> list[ResourceFolder]:
        """Find the folders of skills or of prompts, with those of extensions and other agents."""
        others = _OTHER_AGENTS_FOLDERS[kind]
        found = [
            self._in_extension(e, getattr(e.manifest.resources, kind)) for e in self.extensions
        ]
        found += (ResourceFolder(Path.home() / name, f"~/{name}") for name, _ in others)
        found.append(ResourceFolder(self.paths.config / kind, "user"))
        if self.root != Path.home():
            found += (ResourceFolder(self.root / n, n, self._compat_reason) for _, n in others)
        return [each for each in (*found, *self._in_project(kind)) if each.path.is_dir()]

    def hook_files(self) -> list[ResourceFolder]:
        found = [self._in_extension(each, "hooks.yaml") for each in self.extensions]
        existing = [each for each in found if each.path.is_file()]
        return existing + self.find_files("hooks.yaml", "hooks.local.yaml")

    def find_files(self, *names: str) -> list[ResourceFolder]:
        """Find the user's file of the first name, and the project's of each."""
        user = ResourceFolder(self.paths.config / names[0], "user")
        in_project = [each for name in names for each in self._in_project(name)]
        return [user, *in_project] if user.path.is_file() else in_project

    @cached_property
    def extensions(self) -> "list[Extension]":
        """The enabled extensions. Of two with one id, the project's wins only if it is trusted."""
        every = self._installed
        ordered = sorted(every, key=lambda e: bool(self._untrusted_reason) and e.scope == "user")
        return [e for e in {each.manifest.id: each for each in ordered}.values() if e.is_enabled]

    def lost_hook_files(self) -> list[Path]:
        """Find the hook files of trusted extensions that could not be read."""
        sound = {each.folder for each in self._installed}
        homes = [ResourceFolder(self.paths.config / "extensions", "user")]
        homes += self._in_project("extensions")
        trusted = (each.path for each in homes if not each.untrusted_reason)
        found = (path for home in trusted for path in sorted(home.glob("[!.]*/hooks.yaml")))
        return [path for path in found if path.parent not in sound]

    @cached_property
    def _installed(self) -> "list[Extension]":
        homes = self.paths.config, self.root / PROJECT_FOLDER
        if not any((home / "extensions").is_dir() for home in homes):
            return []
        from quire.extensions.packages import list_installed

        return list(list_installed(self.paths, self.root, self.warn))

    def _in_project(self, name: str) -> list[ResourceFolder]:
        path = self.root / PROJECT_FOLDER / name
        return [ResourceFolder(path, "project", self._untrusted_reason)] if path.exists() else []

    def _in_extension(self, extension: "Extension", name: str) -> ResourceFolder:
        distrust = self._untrusted_reason if extension.scope == "project" else None
        origin = f"extension {extension.manifest.id}"
        return ResourceFolder(extension.folder / name, origin, distrust)

    @cached_property
    def _untrusted_reason(self) -> str | None:
        return None if self._as_if_trusted or is_trusted(self.paths, self.root) else _RUN_TRUST


def read_markdown(path: Path) -> tuple[dict[str, Any], str]:
    """Return a file's front matter, with keys in lower case, and its body.

    Other agents' front matter is not always valid YAML, so a key on a plain line is taken as it
    stands: a colon or a bracket in it is common.
    """
    text = read_start(path, MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise UsageError(f"{path} is over {format_size(MAX_BYTES)}.")
    if not (parts := re.fullmatch(FRONT_MATTER, text)):
        return {}, text.strip()
    values: dict[str, Any] = {}
    for key, value in _PLAIN_KEY.findall(parts[1]):
        is_prose = key.lower() in _PROSE_KEYS
        values[key] = (value if is_prose else re.split(r"(?:^|\s)#", value)[0]).strip()
    if _PLAIN_KEY.sub("", parts[1]).strip():  # else there is no need to load a parser
        values |= parse_mapping(_PLAIN_KEY.sub("", f"\n{parts[1]}").encode(), path, newest=None)
    return {key.lower(): value for key, value in values.items()}, parts[2].strip()
