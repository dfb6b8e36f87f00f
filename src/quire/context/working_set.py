"""The conversation that the next request carries: a projection of the ledger."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, groupby, takewhile
from typing import assert_never

from msgspec.structs import replace

from quire.context.access import moved_path
from quire.context.tokens import TokenMeter, message_tokens, prompt_tokens
from quire.context.units import Unit, group_steps, outline_of, timeline_unit, without_thinking
from quire.core.checks import standing_results
from quire.core.effects import Autonomy, Grant
from quire.core.messages import (
    AssistantMessage,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
    Usage,
    note,
)
from quire.core.model import ModelInfo, Prompt
from quire.core.records import Record, to_json
from quire.core.text import format_list
from quire.ledger import entries
from quire.ledger.entries import PromptCache
from quire.storage.spilling import SpillingDict

_LARGE_MISS = 2_000  # uncached tokens


def interrupted_result(call: ToolCall) -> ToolMessage:
    """Return the result of a call that never gave one."""
    text = (
        "This call was interrupted before it returned. It may have run in whole, in part or "
        "not at all, so check before you repeat it."
    )
    return ToolMessage((Text(text),), call.id, call.name, is_error=True)


def decisions_in(entry: entries.ToolReturned) -> list[str]:
    """Return what the user answered, or what the model recorded as decided."""
    match entry.details:
        case {"answers": _}:
            return [entry.message.text]
        case {"decisions": recorded, "summary": summary}:
            texts = (each if isinstance(each, str) else to_json(each).decode() for each in recorded)
            return list(filter(None, (*texts, summary)))
        case _:
            return []


_MAX_CHECKS = 30


class EvictedMessage(Record, frozen=True, gc=False):
    """The record of a message that has left the working set. Its body is only in the ledger."""

    reason: str
    call: str | None
    """The call that it answered, in a line."""
    label: str
    """What it was, in a line."""


class WorkingSet:
    """The model's view of a session, as a fold over one branch of its ledger.

    A live turn, a resumed one and a replay agree.

    Each call is followed by exactly one result, in the order of the calls, whatever the ledger
    lacks: a slot is made with the call and filled when its result comes.
    """

    def __init__(self, root: str, branch: Iterable[entries.Entry] = ()) -> None:
        self.root = root
        self.previous_root: str | None = None
        """The root that the model last replied under, if it has changed since."""
        self.prompt = Prompt("", ())
        self.model: ModelInfo | None = None
        self.autonomy: Autonomy | None = None
        self.grants: set[Grant] = set()
        self.protected: dict[str, entries.Protected] = {}
        self.board = entries.BoardSet()
        self.memory_bank = entries.MemorySet()
        self.shell: dict[str, entries.ShellDefinition] = {}
        self.shell_sandbox: str | None = None
        """The sandbox under which commands made those definitions."""
        self.decisions: list[str] = []
        self.checks: list[entries.Checked] = []
        """Whether each check passed when it last ran."""
        self.worker_checks: list[entries.WorkerCheck] = []
        self.last_turn: entries.TurnClosed | None = None
        self.last_run: str | None = None
        self.units: list[Unit] = []
        self.absent = SpillingDict[str, EvictedMessage](spills=False)
        """What can be recalled, by ref, in the order in which it left."""
        self.absent_call_count = 0
        """How many of those answered a call."""
        self.file_hashes = SpillingDict[str, str](spills=False)
        """The hash of each file as the model last knew it."""
        self.summary: entries.Summarised | None = None
        self.cold_reasons: list[entries.ColdReason] = []
        """Why the next request will miss the server's cache."""
        self.meter = TokenMeter()
        self.turn = self.step = 0
        self.added = 0
        """The estimated tokens of all that has ever entered."""
        self.recomputed = 0
        """Those that evictions and summaries have made the server compute a second time."""
        self._awaiting_result: dict[str, Unit] = {}
        self._settled: list[Message] = []
        """The messages of the first units, which only an eviction or a summary can change."""
        for entry in branch:
            self.advance(entry)

    @property
    def messages(self) -> list[Message]:
        messages = self._settled + [unit.message for unit in self.units[len(self._settled) :]]
        if not self._awaiting_result:
            self._settled += messages[len(self._settled) :]
        return messages

    @property
    def unanswered(self) -> list[ToolCall]:
        """The calls of the last reply that have no recorded result."""
        return [unit.call for unit in self._awaiting_result.values() if unit.call]

    @property
    def tokens(self) -> int:
        return self.meter.tokens

    def absent_calls(self) -> Iterator[tuple[str, str]]:
        """Yield the ref and the call of each result that has left, the last to leave first."""
        return ((ref, each.call) for ref, each in self.absent.newest_first() if each.call)

    def enable_spilling(self) -> None:
        """Keep on disk, from now on, what grows with each step. A resume is quicker without it."""
        self.absent.spills = self.file_hashes.spills = True

    def advance(self, entry: entries.Entry) -> None:  # noqa: C901 (one case for each kind)
        match entry:
            case entries.MessageEntry():
                self._apply_message(entry)
            case entries.ToolReturned():
                self._apply_result(entry)
            case entries.Evicted():
                self._apply_eviction(entry)
            case entries.Summarised():
                self._apply_summary(entry)
            case entries.PromptSet():
                self.prompt = entry.prompt
                self._invalidate_cache("prompt_change")
            case entries.ModelSet():
                self._apply_model(entry.model)
            case entries.AutonomySet():
                self.autonomy = entry.level
            case entries.RootChanged():
                self._apply_root(entry)
            case entries.Branched():
                self._invalidate_cache("branch")
            case entries.Granted():
                self.grants.update(entry.grants)
            case entries.Protected(released=True):
                self.protected.pop(entry.path, None)
            case entries.Protected():
                self.protected[entry.path] = entry
            case entries.TurnClosed():
                self.last_turn = entry
            case entries.WorkerRunEnded():
                self.worker_checks += entry.checks
            case entries.BoardSet():
                self.board = entry
            case entries.MemorySet():
                self.memory_bank = entry
            case entries.ShellChanged():
                self._apply_shell(entry)
            case entries.Checked():
                self._apply_check(entry)
            case entries.TurnOpened():
                self.last_run = entry.run
            case (
                entries.Recalled()
                | entries.RequestDiscarded()
                | entries.Snapshotted()
                | entries.RunJudged()
                | entries.WorkerRunStarted()
                | entries.Unrecognised()
            ):
                pass
            case _:
                assert_never(entry)

    def _apply_model(self, model: ModelInfo) -> None:
        if not self.model or (self.model.target, self.model.name) != (model.target, model.name):
            self.meter.scale = 1.0
            self._invalidate_cache("model_change")
        self.model = model

    def _apply_root(self, entry: entries.RootChanged) -> None:
        """Make each path under the old root name the same file in its new place."""
        moved = partial(moved_path, self.root, entry.moved_to)
        self.protected = {
            moved(path): replace(each, path=moved(path)) for path, each in self.protected.items()
        }
        self.grants = {
            Grant(each.kind, moved(each.subject)) if each.kind == "write" else each
            for each in self.grants
        }
        for path, digest in list(self.file_hashes.items()):
            if moved(path) != path:
                self.file_hashes[moved(path)] = digest
        for unit in self.units:
            unit.move(moved)
        self.previous_root = self.previous_root or self.root
        self.root = entry.root

    def _apply_message(self, entry: entries.MessageEntry) -> None:
        message = entry.message
        self._awaiting_result = {}
        if not isinstance(message, AssistantMessage):
            self.turn += message.origin != "quire"
            self._add(entry.id, message)
            return
        self.step += 1
        self.previous_root = None
        self.cold_reasons = []
        if message.usage and not message.usage.estimated:
            self.meter.calibrate(message.usage.prompt)
        self._add(entry.id, message)
        for call in message.calls:
            self._awaiting_result[call.id] = self._add("", interrupted_result(call), call)

    def _apply_result(self, entry: entries.ToolReturned) -> None:
        self.decisions += decisions_in(entry)
        if unit := self._awaiting_result.pop(entry.message.tool_call_id, None):
            unit.ref = entry.id
            unit.outcome = entry.outcome
            unit.hashes = entry.hashes
            unit.observation = entry.details.get("observation", {})
            unit.outline = outline_of(entry.message)
            self.added -= unit.tokens
            self._replace_message(unit, entry.message)
            unit.position = self.added
            self.added += unit.tokens
            for path, digest in entry.hashes.items():
                self.file_hashes[path] = digest

    def _apply_shell(self, entry: entries.ShellChanged) -> None:
        merged = self.shell | entry.changes
        self.shell = {key: each for key, each in merged.items() if each is not None}
        self.shell_sandbox = entry.sandbox

    def _apply_check(self, entry: entries.Checked) -> None:
        """Record a check's result, replacing what workers found for the same check and files."""
        self.checks = standing_results([*self.checks[-_MAX_CHECKS:], entry])
        same = entry.check, entry.tree and entry.tree.after
        self.worker_checks = [c for c in self.worker_checks if (c.check, c.tree) != same]

    def _apply_eviction(self, entry: entries.Evicted) -> None:
        items = {item.ref: item for item in entry.evicted}
        for unit in self.units:
            if (item := items.get(unit.ref)) is None or unit.evicted:
                continue
            if isinstance(unit.message, AssistantMessage):
                self._replace_message(unit, without_thinking(unit.message))
            else:  # providers reject a call with no result, so the slot stays
                self._note_absent(unit, item.reason)
                self._replace_message(unit, replace(unit.message, content=(Text(item.marker),)))
            unit.evicted = True
        changed = entry.reasons
        groups = group_steps(self.units)
        intact = sum(map(len, takewhile(lambda g: all(u.ref not in changed for u in g), groups)))
        self._fold(groups, entry)
        self._note_recomputed(self.units[intact:])
        self._invalidate_cache("working_set_evict")

    def _fold(self, groups: list[list[Unit]], entry: entries.Evicted) -> None:
        """Replace whole steps by their timelines, so that no call loses its result."""
        numbers = {ref: n for n, timeline in enumerate(entry.timelines) for ref in timeline.refs}

        def number_of(group: list[Unit]) -> int | None:
            return next((numbers[unit.ref] for unit in group if unit.ref in numbers), None)

        self.units = []
        for number, steps in groupby(groups, number_of):
            run = list(chain.from_iterable(steps))
            if number is not None:
                for unit in run:
                    self._note_absent(unit, entries.FOLDED)
                run = [timeline_unit(f"{entry.id}-{number}", entry.timelines[number], run[-1])]
            self.units += run

    def _note_recomputed(self, units: list[Unit]) -> None:
        """Count what the server must compute again. The newest step is new to it anyway."""
        self.recomputed += sum(unit.tokens for unit in units if unit.step < self.step)

    def _apply_summary(self, entry: entries.Summarised) -> None:
        refs = [unit.ref for unit in self.units]
        at = refs.index(entry.first_kept) if entry.first_kept in refs else len(refs)
        cut, tail = self.units[:at], self.units[at:]
        carried = [unit for unit in cut if unit.ref in entry.carried]
        for unit in cut:
            if unit.ref not in entry.carried:
                self._note_absent(unit, "summarised")
        step = cut[-1].step if cut else 0
        checkpoint = Unit(entry.id, note(entry.checkpoint), self.turn, step, self.root)
        user_units = [unit for unit in carried if unit.call is None]
        self.units = [*user_units, checkpoint, *_with_their_calls(carried, cut), *tail]
        self.summary = entry
        self._note_recomputed(self.units)
        self._invalidate_cache("compaction")

    def _note_absent(self, unit: Unit, reason: str) -> None:
        if not unit.ref or unit.is_absent or unit.timeline:
            return
        call = unit.call.summary if unit.call else None
        self.absent[unit.ref] = EvictedMessage(reason, call, call or _label(unit.message))
        self.absent_call_count += unit.call is not None

    def _add(self, ref: str, message: Message, call: ToolCall | None = None) -> Unit:
        self.units.append(unit := Unit(ref, message, self.turn, self.step, self.root, call))
        unit.position = self.added
        self.added += unit.tokens
        self.meter.estimate += unit.tokens
        return unit

    def _replace_message(self, unit: Unit, message: Message) -> None:
        tokens = message_tokens(message)
        self.meter.estimate += tokens - unit.tokens
        unit.message = message
        unit.tokens = tokens

    def _invalidate_cache(self, reason: entries.ColdReason) -> None:
        self._settled = []
        self.meter.estimate = prompt_tokens(self.prompt) + sum(unit.tokens for unit in self.units)
        self.meter.invalidate()
        if self.step and reason not in self.cold_reasons:
            self.cold_reasons.append(reason)


def _label(message: Message) -> str:
    calls = message.calls if isinstance(message, AssistantMessage) else []
    return f"your call of {format_list([c.summary for c in calls], 2)}" if calls else "message"


def _with_their_calls(carried: list[Unit], cut: list[Unit]) -> list[Unit]:
    """Put each carried result behind what is left of the reply that asked for it."""
    units: list[Unit] = []
    for reply in cut:
        results = [unit for unit in carried if unit.call and unit.step == reply.step]
        if results and isinstance(reply.message, AssistantMessage):
            calls = [unit.call for unit in results]
            blocks = without_thinking(reply.message).content
            kept = tuple(b for b in blocks if isinstance(b, Thinking) or b in calls)
            message = replace(reply.message, content=kept)
            units += [Unit("", message, reply.turn, reply.step, reply.root), *results]
    return units


def cache_verdict(view: WorkingSet, usage: Usage) -> PromptCache:
    """Classify the cache use of the request that `view` has just made."""
    reasons = tuple(view.cold_reasons)
    if usage.cache_read:
        return PromptCache("partial" if usage.input >= _LARGE_MISS else "hot", reasons)
    return PromptCache("cold" if usage.input >= _LARGE_MISS else "small", reasons)
