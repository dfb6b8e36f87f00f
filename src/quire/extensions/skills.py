"""Skills in the Agent Skills format: a folder with a SKILL.md, whose body is read on demand."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from quire.core.errors import UsageError
from quire.core.patterns import lazy_pattern
from quire.core.records import Record
from quire.core.text import did_you_mean, one_line
from quire.extensions.resources import ResourceFolder, ResourceFolders, read_markdown

SHIPPED = Path(__file__).with_name("shipped")
INSTALL_RECORD = ".quire-source.json"
"""The file that marks a skill that Quire installed. Such a skill is named after its folder."""
MAX_DESCRIPTION = 1_024
NAME = lazy_pattern(r"(?!.{65})[a-z0-9]+(-[a-z0-9]+)*")

_ALWAYS_ALLOWED = ("context", "ask_user")
_TOOL_ALIASES = {
    "glob": "find",
    "multiedit": "edit",
    "apply_patch": "edit",
    "webfetch": "web_fetch",
    "task": "dispatch",
}


class Skill(Record, frozen=True):
    """One skill. Only the user can invoke one that `is_manual`. `allowed` excludes other tools."""

    name: str
    description: str
    path: Path
    origin: str
    body: str
    untrusted_reason: str | None = None
    is_manual: bool = False
    allowed: tuple[str, ...] = ()
    denied: tuple[str, ...] = ()

    def permits(self, tool: str) -> bool:
        is_listed = tool in self.allowed or not self.allowed
        return tool in _ALWAYS_ALLOWED or (is_listed and tool not in self.denied)

    @property
    def format_warnings(self) -> list[str]:
        """The ways in which it departs from the format, though it can be used."""
        is_too_long = len(self.description) > MAX_DESCRIPTION
        is_misnamed = not NAME.fullmatch(self.name)
        faults = {
            "its name should be up to 64 small letters, digits and hyphens": is_misnamed,
            "its name should be that of its folder": self.name != self.path.parent.name,
            f"its description is over {MAX_DESCRIPTION} characters": is_too_long,
            "it has no instructions": not self.body,
        }
        return [fault for fault, holds in faults.items() if holds]


def skill_file(path: Path) -> Path | None:
    """Return a skill's file, given that or its folder."""
    names = (path / name for name in ("SKILL.md", "skill.md", "Skill.md", "SKILL.MD"))
    return next(filter(Path.is_file, (path, *names)), None)


def skill_files(folder: Path) -> Iterator[Path]:
    """Yield the skills' files in a folder, where they may be grouped one level deeper."""
    for each in sorted(filter(Path.is_dir, folder.glob("[!.]*"))):
        inner = [each] if skill_file(each) else sorted(filter(Path.is_dir, each.glob("[!.]*")))
        yield from filter(None, map(skill_file, inner))


def read_skill(path: Path, origin: str = "", distrust: str | None = None) -> Skill:
    if (file := skill_file(path)) is None:
        raise UsageError(f"{path} has no SKILL.md.")
    keys, body = read_markdown(file)
    if not (description := " ".join(str(keys.get("description", "")).split())):
        raise UsageError(f"{file} needs a `description`, between two `---` lines at its top.")
    declared = None if file.with_name(INSTALL_RECORD).exists() else keys.get("name")
    name = one_line(str(declared or file.resolve().parent.name), 80).lower()
    is_manual = str(keys.get("disable-model-invocation")).lower() == "true"
    allowed = _parse_tools(keys.get("allowed-tools", ""))
    denied = _parse_tools(keys.get("disallowed-tools", ""))
    return Skill(name, description, file, origin, body, distrust, is_manual, allowed, denied)


def find_skills(
    folders: ResourceFolders, explicit: Sequence[Path] = (), *, only: bool = False
) -> dict[str, Skill]:
    """Find the skills by name: with `only`, just the `explicit` ones.

    An untrusted skill never hides a trusted one.
    """
    found: dict[str, Skill] = {}
    for source in (
        () if only else (ResourceFolder(SHIPPED, "built-in"), *folders.find_folders("skills"))
    ):
        for path in skill_files(source.path):
            try:
                skill = read_skill(path, source.origin, source.untrusted_reason)
            except UsageError as error:
                folders.warn(f"Skipped a skill. {error}")
                continue
            if not (skill.untrusted_reason and skill.name in found):
                found[skill.name] = skill
    given = (read_skill(path, "--skill") for path in explicit)
    return found | {skill.name: skill for skill in given}


def get_skill(skills: dict[str, Skill], name: str) -> Skill:
    if (skill := skills.get(name.strip().lower())) is None:
        raise UsageError(f"There is no skill `{name}`. {did_you_mean(name, skills)}")
    return skill


def _parse_tools(listed: object) -> tuple[str, ...]:
    """Parse a list of tools, which limits and never approves. `Bash(git:*)` means all of `bash`."""
    names = re.findall(r"\w+", re.sub(r"\([^)]*\)", " ", str(listed).lower()))
    return tuple("mcp" if n.startswith("mcp_") else _TOOL_ALIASES.get(n, n) for n in names)
