"""The plugin that gives the model the project's guidance."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate, islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from quire.agent.config import TurnConfig
from quire.agent.journal import Journal
from quire.agent.plugin import Plugin
from quire.agent.tool_environment import ToolEnvironment
from quire.context.access import absolute_path
from quire.context.units import Unit
from quire.core.events import warn_once
from quire.core.messages import AssistantMessage, UserMessage
from quire.core.patterns import lazy_pattern
from quire.handbook.files import HandbookPage, find_handbook, format_pages, load_handbooks
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.workspace.files import real_path

if TYPE_CHECKING:
    from quire.handbook.rules import HandbookRule

MAX_ROOM = 32_000
"""Characters of guidance in the system prompt. A small window gives an eighth of itself."""

_OPENING = "Keep to these instructions of the project's. Where they differ, a later one wins."
_CHANGED = "The project's instructions"
_MAX_WORDS = 40
_PATH_WORD = lazy_pattern(r"[\w./-]+")


class HandbookPlugin(Plugin):
    """Plugin that puts guidance in the system prompt, and later adds what changes or applies.

    It adds whatever the model cannot see just now, so a summary or a branch needs no special care.
    """

    def __init__(
        self, paths: Paths, tool_env: ToolEnvironment, journal: Journal, start: Path | None = None
    ) -> None:
        self._paths = paths
        self._tool_env = tool_env
        self._root = tool_env.root
        self._start = start or tool_env.root
        self._journal = journal
        self._room = 0
        self._change_note = ""
        self._initial: tuple[list[HandbookPage], str] | None = None
        self._handbooks: dict[Path, HandbookPage | None] = {}
        self._in_prompt: set[Path] = set()
        """The real paths of the handbooks that hold everywhere, and of what they import."""
        self._warn = warn_once(journal.emit)

    def configure(self, config: TurnConfig) -> str:
        is_on = config.settings.context.files
        self._room = min(MAX_ROOM, config.model.info.window // 2) if is_on else 0
        if not is_on:
            return ""
        pages, profile = self._initial = self._initial or self._read_general()
        given = format_pages(pages, self._root, self._room)
        return "\n\n".join(filter(None, (_OPENING if given else "", *given, profile)))

    async def begin_turn(self, task: str) -> Iterable[str]:
        """Work out how the files now differ from the system prompt."""
        self._handbooks.clear()
        vars(self).pop("_rules", None)
        self._change_note = ""
        if self._room and self._initial and (now := self._read_general()) != self._initial:
            from difflib import unified_diff

            before = self._to_lines(*self._initial)
            lines = list(unified_diff(before, self._to_lines(*now), n=1))[2:]
            diff = "\n".join(line for line in lines if not line.startswith("@@"))
            rest = "\n[There is more. Read the files.]" if len(diff) > self._room // 2 else ""
            legend = "have changed. Lines with - no longer hold, and those with + do:"
            self._change_note = f"{_CHANGED} {legend}\n{diff[: self._room // 2]}{rest}"
        elif self._latest_note(_CHANGED):
            self._change_note = f"{_CHANGED} are again those of the system prompt."
        return ()

    def before_step(self) -> Iterator[str]:
        if self._change_note and self._change_note not in self._latest_note(_CHANGED):
            yield self._change_note
        for page, opening in dict(self._local_guidance() if self._room else ()).items():
            (block,) = format_pages([page], self._root, self._room // 2)
            if block not in self._latest_note(block.partition("\n")[0]):
                yield f"{opening}\n{block}"

    def _read_general(self) -> tuple[list[HandbookPage], str]:
        """Return the pages that hold everywhere, and the profile."""
        always = [rule.page for rule in self._rules if not rule.paths]
        handbooks = load_handbooks(self._paths.config, self._root)
        for page in (page for page in (*handbooks, *always) if "\ufffd" in page.text):
            self._warn(f"Some of {page.path} cannot be read. Save it as UTF-8.")
        self._in_prompt = {real_path(page.path) for page in handbooks}
        pages = [self._with_imports(page, self._in_prompt) for page in handbooks]
        return [*pages, *always], self._read_profile()

    def _with_imports(self, page: HandbookPage, seen: set[Path]) -> HandbookPage:
        """Return a handbook as the model gets it: with its imports, and without secrets."""
        if "@" not in page.text:
            return self._redacted(page)
        from quire.handbook.imports import with_imports

        return with_imports(page, seen, self._tool_env, self._warn)

    def _redacted(self, page: HandbookPage) -> HandbookPage:
        return HandbookPage(page.path, self._tool_env.redact(page.text))

    def _to_lines(self, pages: list[HandbookPage], profile: str) -> list[str]:
        whole = format_pages(pages, self._root, len(pages) * sum(len(page.text) for page in pages))
        return "\n".join([*whole, profile]).split("\n")

    def _local_guidance(self) -> Iterator[tuple[HandbookPage, str]]:
        """Yield the guidance for the user's folder and the last step's paths, with its opening."""
        units = reversed(self._journal.view.units)
        latest = takewhile(lambda unit: not isinstance(unit.message, AssistantMessage), units)
        unblocked = (unit for unit in latest if unit.outcome != "blocked")
        paths = {str(self._start), *(path for unit in unblocked for path in self._paths_in(unit))}
        top = f"{self._root}/".replace("//", "/")
        for name in sorted(path.removeprefix(top) for path in paths if path.startswith(top)):
            for page in self._handbooks_above(name):
                how = "in place of any other" if page.is_override else "too"
                folder = page.path.parent.relative_to(self._root)
                yield page, f"Under {folder}/, keep to this {how}:"
            for rule in (rule for rule in self._rules if rule.paths and rule.covers(name)):
                yield rule.page, f"For {name} and its like, keep to this:"

    def _paths_in(self, unit: Unit) -> Iterator[str]:
        """Yield the paths that a call touched or that its arguments name."""
        yield from (touched := unit.access.paths)
        given = unit.call.arguments if unit.call and not unit.tool_access.views else {}
        for key in given.keys() & {"path", "query", "cwd", "command"}:
            words = _PATH_WORD.findall(str(given[key]))[:_MAX_WORDS]
            near = {absolute_path(str(self._root), word) for word in words}
            yield from filter(os.path.exists, near.difference(touched))

    def _handbooks_above(self, name: str) -> list[HandbookPage]:
        """Return the handbooks of the folders between the project's own and a path."""
        pages: list[HandbookPage] = []
        places = accumulate(name.split("/"), "{}/{}".format, initial=str(self._root).rstrip("/"))
        for folder in map(Path, filter(os.path.isdir, islice(places, 1, None))):
            if folder not in self._handbooks:
                found = find_handbook(folder)
                self._handbooks[folder] = found and self._with_imports(found, set(self._in_prompt))
            if page := self._handbooks[folder]:
                pages = [page] if page.is_override else [*pages, page]
        return pages

    def _latest_note(self, part: str) -> str:
        """Return the newest visible note of Quire's that contains `part`."""
        messages = reversed(self._journal.view.messages)
        notes = (m.text for m in messages if isinstance(m, UserMessage) and m.origin == "quire")
        return next((text for text in notes if part in text), "")

    @cached_property
    def _rules(self) -> "list[HandbookRule]":
        if not (folder := self._root / PROJECT_FOLDER / "rules").is_dir():
            return []
        from quire.handbook.rules import read_rules

        rules = read_rules(folder, self._warn)
        return [replace(rule, page=self._redacted(rule.page)) for rule in rules]

    def _read_profile(self) -> str:
        folders = self._paths.config, self._root / PROJECT_FOLDER
        if not (files := [path for each in folders if (path := each / "profile.yaml").is_file()]):
            return ""
        from quire.handbook.rules import profile_text

        return profile_text(files, self._warn)
