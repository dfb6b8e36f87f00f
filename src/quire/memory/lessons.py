"""Lessons, which outlast sessions. Each rests on evidence, and is used only once it is approved."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

import msgspec

from quire.core.errors import UsageError
from quire.core.records import Record, timestamp, to_json
from quire.settings.paths import Paths
from quire.settings.project_ids import ProjectRegistry
from quire.settings.project_root import project_folders
from quire.storage.reading import read_stored
from quire.storage.saving import file_lock, save_atomically

FORMAT_VERSION = 1
MAX_RECORDS = 500
MAX_TEXT = 500
MAX_IN_PROMPT = 5
MAX_PROMPT_CHARACTERS = 1_600  # about 400 tokens
KEPT_DAYS = {False: 30, True: 180}
"""The days until a lesson is stale, by whether it is approved."""

_OPENING = "Lessons that the user has approved from earlier work:"


class Lesson(Record, frozen=True, omit_defaults=False):
    """A stored lesson. One of the scope `repo` holds only in its `project`."""

    id: str
    scope: Literal["global", "repo"]
    project: str
    lesson: str
    evidence_refs: list[str]
    created_at: datetime
    approved: bool = False
    last_verified_at: datetime | None = None
    rejected_at: datetime | None = None

    @property
    def state(self) -> str:
        return "approved" if self.approved else "rejected" if self.rejected_at else "proposed"

    @property
    def is_stale(self) -> bool:
        age = datetime.now(UTC) - (self.last_verified_at or self.created_at).astimezone(UTC)
        return age > timedelta(days=KEPT_DAYS[self.approved])


class _LessonsFile(Record, frozen=True):
    version: int
    records: list[Lesson]


def read_lessons(paths: Paths) -> list[Lesson]:
    if not paths.lessons.exists():
        return []
    remedy = "Mend or delete it"
    return read_stored(paths.lessons, _LessonsFile, newest=FORMAT_VERSION, remedy=remedy).records


@contextmanager
def edit_lessons(paths: Paths) -> Iterator[list[Lesson]]:
    """Yield the lessons to be changed in place, and then save them, under a lock."""
    with file_lock(paths.lessons):
        yield (lessons := read_lessons(paths))
        if len(lessons) > MAX_RECORDS:
            raise UsageError(f"There are {MAX_RECORDS} lessons. Run `quire memory prune`.")
        file = _LessonsFile(FORMAT_VERSION, lessons)
        save_atomically(paths.lessons, msgspec.json.format(to_json(file)) + b"\n")


def select_lessons(paths: Paths, lessons: list[Lesson], root: Path) -> list[Lesson]:
    """Choose the lessons for the prompt: the project's first, then the latest approved."""
    if not lessons:
        return []
    registry = ProjectRegistry(paths.state)
    folders = project_folders(paths.state, root)
    eligible = [
        each
        for each in lessons
        if each.approved and each.evidence_refs and not each.is_stale
        if each.scope == "global"
        or registry.locate(each.project, timestamp(each.created_at)) in folders
    ]
    eligible.sort(key=lambda each: (each.scope == "repo", str(each.last_verified_at)), reverse=True)
    chosen: list[Lesson] = []
    for each in eligible:
        if (
            len(chosen) < MAX_IN_PROMPT
            and len(lessons_text([*chosen, each])) <= MAX_PROMPT_CHARACTERS
        ):
            chosen.append(each)
    return chosen


def lessons_text(lessons: list[Lesson]) -> str:
    return "\n".join([_OPENING, *(f"- {each.lesson}" for each in lessons)]) if lessons else ""
