"""The plugin that lists skills, loads them, and holds a turn to the tools that they allow."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from quire.agent.config import TurnConfig
from quire.agent.plugin import Plugin
from quire.agent.prompt import WHOLE_PROMPT_ABOVE, prompt_window
from quire.core.errors import ToolError, UsageError
from quire.core.events import Listener, warn_once
from quire.core.messages import ToolCall
from quire.core.text import did_you_mean, format_list, one_line
from quire.extensions.resources import ResourceFolders
from quire.extensions.skills import SHIPPED, Skill, find_skills, get_skill
from quire.settings.paths import Paths
from quire.settings.schema import Settings
from quire.storage.reading import read_text
from quire.workspace.files import real_path

if TYPE_CHECKING:
    from quire.extensions.templates import Template

_OPENING = 'Load a skill that fits the task, with context(scope="skills", query=NAME):'
_MAX_FILE_CHARACTERS = 200_000


class SkillsPlugin(Plugin):
    """Plugin for skills and templates. The prompt lists the skills that were there at the start."""

    def __init__(
        self,
        paths: Paths,
        root: Path,
        emit: Listener,
        redact: Callable[[str], str],
        explicit: Sequence[Path],
        only: bool,
    ) -> None:
        self._redact = redact
        self._paths = paths
        self._root = root
        self._explicit = explicit
        self._only = only
        self._settings = Settings()
        self._invoked: Skill | None = None
        self._active: list[Skill] = []
        self._warn = warn_once(emit)

    @property
    def folders(self) -> ResourceFolders:
        return ResourceFolders(self._paths, self._root, self._settings, self._warn)

    @property
    def skills(self) -> dict[str, Skill]:
        return find_skills(self.folders, self._explicit, only=self._only)

    @property
    def templates(self) -> "dict[str, Template]":
        from quire.extensions.templates import find_templates

        return find_templates(self.folders)

    def configure(self, config: TurnConfig) -> str:
        self._settings = config.settings
        window = prompt_window(config.model.info)
        has_room = window > WHOLE_PROMPT_ABOVE
        offered = [skill for skill in self._initial_skills if has_room or skill.origin == "--skill"]
        lines = []
        room = window // 6
        for skill in offered:
            is_shipped = SHIPPED in skill.path.parents  # then the redactor need not be loaded
            about = skill.description if is_shipped else self._redact(skill.description)
            line = f"- {skill.name}: {one_line(about, 300)}"
            if (room := room - len(line)) >= 0:
                lines.append(line)
        if room < 0:
            lines.append(f"- and {len(offered) - len(lines)} more; give no query to list all")
        return "\n".join([_OPENING, *lines]) if offered else ""

    def expand(self, line: str) -> str | None:
        """Return the prompt that `/skill NAME task` or a template stands for, if it is one."""
        if not (found := re.fullmatch(r"(?s)/([\w.-]+)(?:\s+(.*))?", line.strip())):
            return None
        name = found[1].lower()
        given = found[2] or ""
        if name == "skill" and given:
            wanted, *task = given.split(maxsplit=1)
            self._invoked = skill = self._find_trusted(wanted)
            return "".join(task) or f"Use the skill {skill.name}."
        if template := (templates := self.templates).get(name):
            return replace(template, body=self._redact(template.body)).fill(given)
        if os.path.exists(f"/{found[1]}"):  # noqa: PTH110
            return None
        advice = did_you_mean(name, templates)
        raise UsageError(
            f"There is no template /{name}. {advice} Start the task with another word."
        )

    def load(self, name: str, file: str) -> str:
        """Answer the model with the list of skills, or one's instructions or one of its files.

        A skill that was installed after the start can be loaded too.
        """
        if not name:
            lines = (f"{skill.name}: {skill.description}" for skill in self._list_offered())
            return "\n".join(lines) or "No skills."
        try:
            skill = self._find_trusted(name)
        except UsageError as error:
            raise ToolError(str(error)) from None
        if skill.is_manual and skill not in self._active:
            raise ToolError(f"Only the user can invoke `{skill.name}`.")
        if not file:
            return self._activate(skill)
        folder = real_path(skill.path.parent)
        if not ((path := real_path(folder / file)).is_relative_to(folder) and path.is_file()):
            raise ToolError(f"`{skill.name}` has no file `{file}`.")
        return read_text(path, _MAX_FILE_CHARACTERS)

    async def begin_turn(self, task: str) -> Iterable[str]:
        invoked = self._invoked
        self._invoked = None
        self._active = []
        return [f"The user has invoked this skill.\n{self._activate(invoked)}"] if invoked else []

    async def before_call(self, call: ToolCall) -> str | None:
        for skill in (skill for skill in self._active if not skill.permits(call.name)):
            return f"the skill `{skill.name}` does not allow `{call.name}` in this turn."
        return None

    def pinned_notes(self) -> Iterable[str]:
        return (f"The skill `{s.name}` is in use. Load it again if need be." for s in self._active)

    @cached_property
    def _initial_skills(self) -> list[Skill]:
        return self._list_offered()

    def _list_offered(self) -> list[Skill]:
        """List the skills that the model may load, in order of precedence."""
        return [
            s for s in reversed(self.skills.values()) if not (s.untrusted_reason or s.is_manual)
        ]

    def _find_trusted(self, name: str) -> Skill:
        if (skill := get_skill(self.skills, name)).untrusted_reason:
            raise UsageError(f"{skill.path} is not used. {skill.untrusted_reason}")
        return skill

    def _activate(self, skill: Skill) -> str:
        """Put a skill in force for this turn, and return its instructions."""
        from quire.extensions.skill_installer import has_drifted

        folder = skill.path.parent
        if skill not in self._active:
            self._active.append(skill)
        try:
            if has_drifted(folder):
                self._warn(f"The skill `{skill.name}` has been changed since it was installed.")
        except UsageError as error:
            self._warn(str(error))
        nearby = (path for pattern in ("[!.]*", "[!.]*/[!.]*") for path in folder.glob(pattern))
        others = (path for path in nearby if path.is_file() and path != skill.path)
        files = sorted(str(path.relative_to(folder)) for path in others)
        more = (
            f"\nIts files in {folder}, which `path` reads: {format_list(files, 30)}"
            if files
            else ""
        )
        body = self._redact(skill.body).replace("${CLAUDE_SKILL_DIR}", str(folder))
        return f'<skill name="{skill.name}">\n{body}\n</skill>{more}'
