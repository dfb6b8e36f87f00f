"""Hashes of what decides how the agent behaves, so that a comparison can say what changed."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.storage.reading import NewerFormatError

FORMAT_VERSION = 1

BUILT_IN_PATTERNS = {
    "prompt-fragment": ("agent/prompt.py", "context/summary_request.py", "dispatch/briefs.py"),
    "agent-recipe": ("dispatch/agents/*.md",),
    "tool-implementation": (
        "tools/**/[!_]*.py",
        "dispatch/tools.py",
        "dispatch/board.py",
        "extensions/mcp_servers.py",
        "memory/tasks.py",
    ),
    "safety-rule-pack": ("safety/[!_]*.py",),
    "skill": ("extensions/shipped/*/SKILL.md",),
}
_CONFIG_PATTERNS = {
    "agent-recipe": ("agents/*.md",),
    "safety-rule-pack": ("safety.yaml",),
    "skill": ("skills/*/SKILL.md", "extensions/*/skills/*/SKILL.md"),
    "hook": ("hooks*.yaml", "extensions/*/hooks.yaml"),
    "context-file": ("AGENTS.md", "profile.yaml", "rules/**/*.md"),
    "settings": ("settings*.yaml", "mcp.json"),
}
_HANDBOOK_PATTERNS: dict[str, tuple[str, ...]] = {
    "context-file": ("AGENTS*.md", "CLIO-CODER*.md", "CLAUDE.md")
}


class Component(Record, frozen=True):
    """One file that affects the agent's behaviour, and the hash of its content."""

    id: str
    kind: str
    path: str
    content_hash: str


class ComponentSnapshot(Record, frozen=True):
    """The components at one time, as `quire components snapshot` stores them."""

    version: int
    generated_at: str
    components: list[Component]


class ComponentChanges(Record, frozen=True, omit_defaults=False):
    """The ids of the components that differ between two snapshots."""

    added: list[str]
    removed: list[str]
    changed: list[str]

    @property
    def lines(self) -> list[str]:
        return [f"{how} {name}" for how in self.__struct_fields__ for name in getattr(self, how)]


def list_components(paths: Paths, project: Path | None) -> list[Component]:
    """List built-in, user and project components, by paths that are the same on any machine."""
    places = [
        ("quire", Path(__file__).parent.parent, BUILT_IN_PATTERNS),
        ("user", paths.config, _CONFIG_PATTERNS),
    ]
    if project:
        places += (
            (PROJECT_FOLDER, project / PROJECT_FOLDER, _CONFIG_PATTERNS),
            (".", project, _HANDBOOK_PATTERNS),
        )
    return [each for place in places for each in _hash_files(*place)]


def changes_between(before: Sequence[Component], after: Sequence[Component]) -> ComponentChanges:
    old, new = ({each.id: each.content_hash for each in side} for side in (before, after))
    changed = [name for name in old if name in new and old[name] != new[name]]
    return ComponentChanges(sorted(new.keys() - old), sorted(old.keys() - new), changed)


def read_snapshot(path: Path) -> list[Component]:
    """Read the components from a snapshot or from the result of an eval."""
    try:
        fields = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict)
        if "evalId" not in fields and fields["version"] > FORMAT_VERSION:
            raise NewerFormatError(path)
        return msgspec.convert(fields["components"], list[Component])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UsageError(f"{path} is not from `quire components snapshot`.") from None


def _hash_files(label: str, folder: Path, kinds: dict[str, tuple[str, ...]]) -> Iterator[Component]:
    for kind, patterns in kinds.items():
        files = (file for pattern in patterns for file in sorted(folder.glob(pattern)))
        for file in filter(Path.is_file, files):
            path = str(label / file.relative_to(folder))
            digest = hashlib.sha256(file.read_bytes()).hexdigest()
            yield Component(f"{kind}:{path}", kind, path, digest)
