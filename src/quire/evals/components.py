"""Hashes of what decides how the agent behaves, so that a comparison can say what changed."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.storage.stored import NewerFormatError

FORMAT_VERSION = 1

_OWN = {
    "prompt-fragment": ("agent/prompt.py", "context/summary_request.py", "dispatch/briefs.py"),
    "agent-recipe": ("dispatch/agents/*.md",),
    "tool-implementation": ("tools/[!_]*.py", "*/*_tool.py"),
    "safety-rule-pack": ("safety/[!_]*.py",),
    "skill": ("extensions/shipped/*/SKILL.md",),
}
_CONFIGURED = {
    "agent-recipe": ("agents/*.md",),
    "safety-rule-pack": ("safety.yaml",),
    "skill": ("skills/*/SKILL.md", "extensions/*/skills/*/SKILL.md"),
    "hook": ("hooks*.yaml", "extensions/*/hooks.yaml"),
    "context-file": ("AGENTS.md", "profile.yaml", "rules/**/*.md"),
    "settings": ("settings*.yaml", "mcp.json"),
}
_HANDBOOKS: dict[str, tuple[str, ...]] = {
    "context-file": ("AGENTS*.md", "CLIO-CODER*.md", "CLAUDE.md")
}


class Component(Record, frozen=True):
    id: str
    kind: str
    path: str
    content_hash: str


class ComponentSnapshot(Record, frozen=True):
    version: int
    generated_at: str
    components: list[Component]


class ComponentChanges(Record, frozen=True, omit_defaults=False):
    added: list[str]
    removed: list[str]
    changed: list[str]

    @property
    def lines(self) -> list[str]:
        return [f"{how} {name}" for how in self.__struct_fields__ for name in getattr(self, how)]


def components_of(paths: Paths, project: Path | None) -> list[Component]:
    """List Quire's own, the user's and the project's, by paths that hold on any machine."""
    places = [("quire", Path(__file__).parent.parent, _OWN), ("user", paths.config, _CONFIGURED)]
    if project:
        places += (
            (PROJECT_FOLDER, project / PROJECT_FOLDER, _CONFIGURED),
            (".", project, _HANDBOOKS),
        )
    return [each for place in places for each in _hashed(*place)]


def changes_between(before: Sequence[Component], after: Sequence[Component]) -> ComponentChanges:
    old, new = ({each.id: each.content_hash for each in side} for side in (before, after))
    changed = [name for name in old if name in new and old[name] != new[name]]
    return ComponentChanges(sorted(new.keys() - old), sorted(old.keys() - new), changed)


def read_snapshot(path: Path) -> list[Component]:
    """The result of an eval will do too."""
    try:
        fields = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict)
        if "evalId" not in fields and fields["version"] > FORMAT_VERSION:
            raise NewerFormatError(path)
        return msgspec.convert(fields["components"], list[Component])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UsageError(f"{path} is not from `quire components snapshot`.") from None


def _hashed(label: str, folder: Path, kinds: dict[str, tuple[str, ...]]) -> Iterator[Component]:
    for kind, patterns in kinds.items():
        for file in (
            p for pattern in patterns for p in sorted(folder.glob(pattern)) if p.is_file()
        ):
            path = str(label / file.relative_to(folder))
            yield Component(
                f"{kind}:{path}", kind, path, hashlib.sha256(file.read_bytes()).hexdigest()
            )
