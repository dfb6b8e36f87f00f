"""The plugins that keep the session's memory, its open tasks and lessons before the model."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace

from quire.agent.config import TurnConfig
from quire.agent.journal import Journal
from quire.agent.plugin import Plugin
from quire.core.errors import QuireError, UsageError
from quire.core.events import Event, Listener, Notice, StepStarted, ToolEnded, TurnEnded
from quire.core.patterns import lazy_pattern
from quire.core.process import Runner
from quire.core.records import to_json
from quire.core.text import one_line, wrap_in_tag
from quire.dispatch.lazy import LazyDispatcher
from quire.memory.notes import memory_lines, with_note, without_note
from quire.memory.tasks import task_line
from quire.settings.paths import Paths
from quire.settings.schema import Settings

_VARYING = lazy_pattern(r"\b\d+(\.\d+)? ?m?s(ec)?\b|\S*/blobs/\S+|0x[0-9a-f]+|\n\[quire\] .*")
"""Parts of a result that differ although the failure is the same."""
_MAX_CHECKS = 5

_MAX_DECISIONS = 20


class TaskMemoryPlugin(Plugin):
    """Plugin that notes repeated failures, and runs the optional background model."""

    def __init__(
        self, paths: Paths, journal: Journal, runner: Runner, secrets: Callable[[], Collection[str]]
    ) -> None:
        self._paths = paths
        self._journal = journal
        self._runner = runner
        self._secrets = secrets
        self._settings = Settings()
        self._max_characters = 0
        self._failures = defaultdict[str, Counter[int]](Counter)
        self._notes: list[str] = []
        self._calls = self._consecutive_errors = 0
        self._is_stuck = False
        self._reflecting: asyncio.Task[None] | None = None

    def configure(self, config: TurnConfig) -> str:
        self._settings = config.settings
        self._max_characters = config.model.info.window // 8
        return ""

    def listen(self, event: Event) -> None:
        if not self._settings.memory.intervention.enabled:
            return
        if isinstance(event, ToolEnded):
            self._observe(event)
        elif isinstance(event, StepStarted | TurnEnded) and self._is_time_to_reflect:
            self._reflecting = asyncio.create_task(self._reflect(self._is_stuck))
            self._calls = 0
            self._is_stuck = False

    def before_step(self) -> list[str]:
        notes = self._notes
        self._notes = []
        return [f"Memory: {text}" for text in notes]

    def pinned_notes(self) -> Iterator[str]:
        view = self._journal.view
        results = [
            f"{one_line(each.check, 80)} last {'passed' if each.passed else 'failed'}"
            + " (not the whole suite)" * bool(each.facts.caveat)
            for each in view.checks[-_MAX_CHECKS:]
        ]
        yield wrap_in_tag(
            "memory", [*results, *memory_lines(view.memory_bank, self._max_characters)]
        )

    def hand_off(self) -> Path:
        """Write the session's handoff file, and return its path."""
        from quire.memory.handoffs import write_handoff
        from quire.receipts.redaction import ReceiptRedactor

        view = self._journal.view
        session = self._journal.ledger.header.id
        redact = ReceiptRedactor(self._secrets())
        return write_handoff(Path(view.root), session, view.board, view.memory_bank, redact)

    async def aclose(self) -> None:
        """Stop the background model, and leave what it has learnt for the next session."""
        if self._reflecting:
            self._reflecting.cancel()
            await asyncio.wait([self._reflecting])
            with suppress(QuireError, OSError):
                if self._journal.view.memory_bank.knowledge:
                    self.hand_off()

    def _observe(self, ended: ToolEnded) -> None:
        """Count a call. A failure is remembered from its second time until the call succeeds."""
        self._calls += 1
        self._consecutive_errors = self._consecutive_errors + 1 if ended.outcome == "error" else 0
        self._is_stuck |= self._consecutive_errors == 2
        memory = self._journal.view.memory_bank
        if not (self._consecutive_errors or self._failures or memory.procedural):
            return
        summary = f"`{one_line(ended.call.summary, 200)}` has failed twice in the same way"
        notes = memory.procedural.items()
        earlier = next((name for name, text in notes if text.startswith(summary)), None)
        if ended.outcome == "ok":
            self._failures.pop(summary, None)
            if earlier:
                self._journal.record(replace(without_note(memory, earlier), usage=None))
        elif ended.outcome == "error":
            error = _VARYING.sub("", ended.message.text).strip()
            self._failures[summary][failure := hash((to_json(ended.call.arguments), error))] += 1
            if self._failures[summary][failure] == 2:
                self._notes.append(f"{summary}. Find the cause before you try it again.")
                note = f"{summary}: {one_line(error, 200)}"
                memory = with_note(memory, "procedural", note, earlier)
                self._journal.record(replace(memory, usage=None))
                self._is_stuck = True

    @property
    def _is_time_to_reflect(self) -> bool:
        background = self._settings.background
        every = self._settings.memory.intervention.every_n_tools
        is_free = not self._reflecting or self._reflecting.done()
        is_due = self._is_stuck or self._calls >= every
        return bool(background.target or background.model) and is_free and is_due

    async def _reflect(self, is_stuck: bool) -> None:
        from quire.memory.reflection import reflect

        if reminder := await reflect(
            self._paths, self._settings, self._journal, self._runner, is_stuck
        ):
            self._notes.append(reminder)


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
        from quire.memory.lessons import lessons_text, read_lessons, select_lessons

        try:
            return lessons_text(select_lessons(self._paths, read_lessons(self._paths), self._root))
        except UsageError as error:
            self._emit(Notice("warning", f"No lessons are used. {error}"))
            return ""


class TaskReminder(Plugin):
    """Plugin that keeps open tasks, decisions and uncollected workers before the model."""

    def __init__(self, journal: Journal, dispatcher: LazyDispatcher) -> None:
        self._journal = journal
        self._dispatcher = dispatcher
        self._reminded_turn = 0
        self._reminded_tasks: set[str] = set()

    async def before_finish(self) -> str | None:
        """Send on a turn that did some work and leaves tasks open, once for each task."""
        view = self._journal.view
        open_tasks = {task.id: task_line(task) for task in view.board.tasks if task.is_open}
        is_due = open_tasks.keys() - self._reminded_tasks and self._reminded_turn != view.turn
        this_turn = takewhile(lambda unit: unit.turn == view.turn, reversed(view.units))
        if not (is_due and any(unit.call for unit in this_turn)):
            return None
        self._reminded_turn = view.turn
        self._reminded_tasks.update(open_tasks)
        advice = "Go on with them, or mark each as done, blocked or dropped. Then answer in full."
        return "\n".join(["These tasks are still open:", *open_tasks.values(), advice])

    def pinned_notes(self) -> Iterator[str]:
        view = self._journal.view
        dispatcher = self._dispatcher.instance
        unfinished = (t for t in view.board.tasks if t.is_open or t.status == "blocked")
        yield wrap_in_tag("open-tasks", list(map(task_line, unfinished)))
        yield wrap_in_tag(
            "decisions", [one_line(each, 400) for each in view.decisions[-_MAX_DECISIONS:]]
        )
        workers = [
            f"batch {batch.id}, assignment {each.id}, {'ended' if each.is_over else 'running'}: "
            f"{each.step.recipe.id} on {one_line(each.step.worker_task.task, 120)}"
            for batch in (dispatcher.batches.values() if dispatcher else ())
            for each in batch.assignments.values()
            if batch.is_detached and not batch.is_collected
        ]
        yield wrap_in_tag("workers-to-collect", workers)
