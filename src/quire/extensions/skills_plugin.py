"""A session's skills and templates: listing them, loading one, and holding a turn to its tools."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from quire.agent.config import TurnConfig
from quire.agent.plugin import Plugin
from quire.agent.prompt import WHOLE_PROMPT_ABOVE, prompt_window
from quire.core.errors import ToolError, UsageError
from quire.core.events import Listener, warning_once
from quire.core.messages import ToolCall
from quire.core.text import did_you_mean, listed, one_line
from quire.extensions.places import ResourceFolders
from quire.extensions.skills import Skill, find_skills, skill_named
from quire.settings.paths import Paths
from quire.settings.schema import Settings
from quire.workspace.files import real

if TYPE_CHECKING:
    from quire.extensions.templates import Template

_OPENING = 'Load a skill that fits the task, with context(scope="skills", query=NAME):'
_MOST_READ = 200_000


class SkillsPlugin(Plugin):
    """The prompt lists the skills as they were at the start. One installed later can be loaded."""

    def __init__(
        self, paths: Paths, root: Path, emit: Listener, explicit: Sequence[Path], only: bool
    ) -> None:
        self._paths, self._root = paths, root
        self._explicit, self._only, self._settings = explicit, only, Settings()
        self._invoked: Skill | None = None
        self._in_force: list[Skill] = []
        self._warn = warning_once(emit)

    @property
    def places(self) -> ResourceFolders:
        return ResourceFolders(self._paths, self._root, self._settings, self._warn)

    @property
    def skills(self) -> dict[str, Skill]:
        return find_skills(self.places, self._explicit, only=self._only)

    @property
    def templates(self) -> "dict[str, Template]":
        from quire.extensions.templates import find_templates

        return find_templates(self.places)

    def configure(self, config: TurnConfig) -> str:
        self._settings, window = config.settings, prompt_window(config.model.info)
        offered = [s for s in self._first if window > WHOLE_PROMPT_ABOVE or s.origin == "--skill"]
        lines, room = [], window // 6
        for skill in offered:
            line = f"- {skill.name}: {one_line(skill.description, 300)}"
            if (room := room - len(line)) >= 0:
                lines.append(line)
        more = (
            [f"- and {len(offered) - len(lines)} more; give no query to list all"]
            if room < 0
            else []
        )
        return "\n".join([_OPENING, *lines, *more]) if offered else ""

    def expanded(self, line: str) -> str | None:
        """Return the prompt that `/skill NAME task` or a template stands for, if it is one."""
        if not (found := re.fullmatch(r"(?s)/([\w.-]+)(?:\s+(.*))?", line.strip())):
            return None
        name, given = found[1].lower(), found[2] or ""
        if name == "skill" and given:
            wanted, *task = given.split(maxsplit=1)
            self._invoked = skill = self._usable(wanted)
            return "".join(task) or f"Use the skill {skill.name}."
        if template := (templates := self.templates).get(name):
            return template.filled(given)
        if os.path.exists(f"/{found[1]}"):  # noqa: PTH110
            return None
        advice = did_you_mean(name, templates)
        raise UsageError(
            f"There is no template /{name}. {advice} Start the task with another word."
        )

    def load(self, name: str, file: str) -> str:
        """For the model: list the skills, or give one's instructions or one of its files."""
        if not name:
            return "\n".join(f"{s.name}: {s.description}" for s in self._offered()) or "No skills."
        try:
            skill = self._usable(name)
        except UsageError as error:
            raise ToolError(str(error)) from None
        if skill.is_manual and skill not in self._in_force:
            raise ToolError(f"Only the user can invoke `{skill.name}`.")
        if not file:
            return self._taken_up(skill)
        folder = real(skill.path.parent)
        if not ((path := real(folder / file)).is_relative_to(folder) and path.is_file()):
            raise ToolError(f"`{skill.name}` has no file `{file}`.")
        with path.open(encoding="utf-8-sig", errors="replace") as opened:
            return opened.read(_MOST_READ)

    async def begin_turn(self, task: str) -> Iterable[str]:
        invoked, self._invoked, self._in_force = self._invoked, None, []
        return [f"The user has invoked this skill.\n{self._taken_up(invoked)}"] if invoked else []

    async def before_call(self, call: ToolCall) -> str | None:
        for skill in (skill for skill in self._in_force if not skill.permits(call.name)):
            return f"the skill `{skill.name}` does not allow `{call.name}` in this turn."
        return None

    def pinned_notes(self) -> Iterable[str]:
        return (
            f"The skill `{s.name}` is in use. Load it again if need be." for s in self._in_force
        )

    @cached_property
    def _first(self) -> list[Skill]:
        return self._offered()

    def _offered(self) -> list[Skill]:
        """The nearest first."""
        return [s for s in reversed(self.skills.values()) if not (s.distrust or s.is_manual)]

    def _usable(self, name: str) -> Skill:
        if (skill := skill_named(self.skills, name)).distrust:
            raise UsageError(f"{skill.path} is not used. {skill.distrust}")
        return skill

    def _taken_up(self, skill: Skill) -> str:
        from quire.extensions.market import has_drifted

        folder = skill.path.parent
        if skill not in self._in_force:
            self._in_force.append(skill)
        try:
            if has_drifted(folder):
                self._warn(f"The skill `{skill.name}` has been changed since it was installed.")
        except UsageError as error:
            self._warn(str(error))
        near = (path for pattern in ("[!.]*", "[!.]*/[!.]*") for path in folder.glob(pattern))
        files = sorted(str(p.relative_to(folder)) for p in near if p.is_file() and p != skill.path)
        more = f"\nIts files in {folder}, which `path` reads: {listed(files, 30)}" if files else ""
        body = skill.body.replace("${CLAUDE_SKILL_DIR}", str(folder))
        return f'<skill name="{skill.name}">\n{body}\n</skill>{more}'
