"""Putting approved lessons in the system prompt."""

from functools import cached_property
from pathlib import Path

from quire.agent.config import TurnConfig
from quire.agent.plugin import Plugin
from quire.core.errors import UsageError
from quire.core.events import Listener, Notice
from quire.settings.paths import Paths


class LessonsPlugin(Plugin):
    """Plugin that puts approved lessons in the prompt. It reads them once, so that stays fixed."""

    def __init__(self, paths: Paths, root: Path, emit: Listener) -> None:
        self._paths = paths
        self._root = root
        self._emit = emit

    def configure(self, config: TurnConfig) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        if not self._paths.lessons.exists():
            return ""
        from quire.memory.lessons import in_use, lessons_text, read_lessons

        try:
            return lessons_text(in_use(read_lessons(self._paths), self._root))
        except UsageError as error:
            self._emit(Notice("warning", f"No lessons are used. {error}"))
            return ""
